"""The time that each guard adds to a training step. Run `python -m benchmarks.overhead`."""
