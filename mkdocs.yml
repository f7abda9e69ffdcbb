site_name: autoguard
site_description: Keeps PyTorch training runs from dying, and says why when it cannot.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
nav:
  - Getting started: index.md
  - run.md
  - How it decides: how-it-decides.md
  - My loss is NaN: my-loss-is-nan.md
  - Configuration: configuration.md
  - Training stacks: support.md
  - deepspeed.md
  - Reading the log: reading-the-log.md
  - names.md
  - Replay a past run: replay.md
  - Rescue benchmark: benchmark.md
  - Time and memory: overhead.md
  - Log format: log-format.md
  - API reference: api.md
  - Contributing: contributing.md
markdown_extensions:
  - admonition
  - attr_list
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
validation:
  anchors: warn
