# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Compiling every file of torch and transformers takes longer than compiling the ones in use.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# So those must be allowed to keep their bytecode, or each new process compiles them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cuda lint docs bench bench-overhead

demo: .venv/.demo
	$(BIN)/python examples/lightning_demo.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-cuda: .venv/.dev .venv/.bench
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('no CUDA device')"
	$(BIN)/pytest -m cuda
	$(BIN)/python -m benchmarks.overhead --device cuda --models gpt2-small 5M 50M

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/.bench
	$(BIN)/python -m benchmarks.rescue --workers 2 --report runs/bench

bench-overhead: .venv/.bench
	$(BIN)/python -m benchmarks.overhead

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) -e . matplotlib
	touch $@

.venv/.dev: requirements-dev.txt .venv/.demo
	$(INSTALL) -r $<
	touch $@

.venv/.bench: benchmarks/requirements.txt .venv/.demo
	$(INSTALL) -r $<
	touch $@
