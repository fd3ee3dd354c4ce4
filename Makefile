# Each target installs what it needs into a local virtual environment. For example:
#   make test PYTHON=python3.12 VENV=.venv312
#   make bench ARGS="overhead --jit"
#   make notebook EXTRA=gpt2
#   make test-gpu ARGS="-m quick"
PYTHON ?= python3
VENV ?= .venv
GPU_VENV ?= .venv-gpu
EXTRA ?= notebook
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
# Modules are compiled once, when first imported: most that are installed never are, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo notebook test test-gpu lint bench ops clean

demo: $(VENV)/installed-demo
	$(BIN)/python notebooks/digits_demo.py $(ARGS)

notebook: $(VENV)/installed-$(EXTRA)
	$(BIN)/python -m jupyterlab --ip=127.0.0.1 notebooks $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# With an NVIDIA GPU the programs run on it. With none they are compiled for an H100, which takes only XLA's GPU compiler.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo present || echo absent)
JAX_PLATFORMS_present = cuda,cpu
JAX_PLATFORMS_absent = cpu

test-gpu:
	@$(MAKE) --no-print-directory VENV=$(GPU_VENV) $(GPU_VENV)/gpu-$(GPU)
	JAX_PLATFORMS=$(JAX_PLATFORMS_$(GPU)) XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(GPU_VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal tests/gpu $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

ops: $(VENV)/installed-demo
	$(BIN)/python docs/op_table.py

clean:
	rm -rf $(VENV) $(GPU_VENV) dist .hypothesis .*_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: try PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(VENV)/gpu-present: $(VENV)/installed-test-gpu $(VENV)/installed-cuda
	@touch $@

$(VENV)/gpu-absent: $(VENV)/installed-test-gpu
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)') && $(INSTALL) --no-deps \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12
	@touch $@
