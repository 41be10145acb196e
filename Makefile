VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu-check priors

demo: $(VENV)/.runtime
	$(BIN)/dop-rt classify examples/images --labels examples/labels.txt

# Idle threads must not spin, since two processes share the cores.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The style tokens and the background of common nouns that the package holds for each named backbone.
priors: $(VENV)/.runtime
	$(BIN)/python -m dop_rt.cli.build_priors

# This installs nothing, so that it works offline: it runs the source tree with .venv's Python, or else PYTHON.
gpu-check: RUN = PYTHONPATH=.:export:kernels$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON),python3)
gpu-check:
	$(RUN) -m benchmarks.gpu --tests $(ARGS)

$(BIN)/python:
	$(or $(PYTHON),python$(shell cat .python-version)) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@ $(VENV)/.runtime

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.runtime $(VENV)/.bench
