# Most targets set up what they need in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Compiling every file of torch and transformers takes longer than compiling the ones in use.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# So those must be allowed to keep their bytecode, or each new process compiles them again.
unexport PYTHONDONTWRITEBYTECODE
# Where test-oldest and test-newest build their environments.
ENVS ?= .envs

.PHONY: demo test test-oldest test-newest test-cuda test-deepspeed lint docs bench bench-overhead bench-cuda

demo: .venv/.demo
	$(BIN)/python examples/lightning_demo.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal

test-deepspeed: .venv/.dev
	$(BIN)/pytest -m "" tests/deepspeed

test-oldest test-newest: test-%: $(ENVS)/%/.ready
	$(ENVS)/$*/bin/python -m pytest -n 2 --dist worksteal

# These two run in $(PYTHON) as it is, and install nothing.
test-cuda:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('no CUDA device')"
	$(PYTHON) -m pytest tests/cuda

bench-cuda:
	$(PYTHON) -m benchmarks.overhead --device cuda --models gpt2-small --details snapshot launches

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

.venv/.dev: requirements-dev.txt requirements-test.txt .venv/.demo
	$(INSTALL) -r $<
	touch $@

.venv/.bench: benchmarks/requirements.txt .venv/.demo
	$(INSTALL) -r $<
	touch $@

# conda-forge has CPU builds of every torch, so these need micromamba.
CONDA_oldest := python=3.10 "pytorch=2.4.*=cpu*" "numpy=1.26"
PIP_oldest := "lightning==2.4.*" "pytorch-lightning==2.4.*" "transformers==4.51.*" \
	"accelerate==1.6.*" "scipy==1.11.*" "pydantic==2.5.*" "jsonargparse==4.35.*"
CONDA_newest := python=3.13 "pytorch=*=cpu*"
PIP_newest := bitsandbytes galore-torch torchao peft trl wandb mlflow-skinny

$(ENVS)/%/.ready: pyproject.toml requirements-test.txt
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge pip $(CONDA_$*)
	$(@D)/bin/python -c "import torch; print('torch==' + torch.__version__)" > $(@D)/torch.txt
	$(@D)/bin/python -m pip install --quiet --no-compile -c $(@D)/torch.txt \
		-r requirements-test.txt $(PIP_$*)
	touch $@
