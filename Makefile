PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint benchmark gpu-check

setup: .venv/installed

demo: setup
	$(BIN)/python train_vlm.py configs/vlm/demo.yaml

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# GPU_PYTHON names an environment that is installed already, such as a GPU image's own.
gpu-check: $(if $(GPU_PYTHON),,.venv/installed-dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

.venv/installed: requirements.txt constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt -c constraints.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt -c constraints.txt
	touch $@
