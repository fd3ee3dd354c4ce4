# Each target installs what it needs into a local virtual environment. For example:
#   make test PYTHON=python3.12 VENV=.venv312
#   make bench ARGS="overhead --jit"
#   make notebook EXTRA=gpt2
PYTHON ?= python3
VENV ?= .venv
EXTRA ?= notebook
BIN = $(VENV)/bin
# Modules are compiled once, when first imported: most that are installed never are, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo notebook test lint bench ops clean

demo: $(VENV)/installed-demo
	$(BIN)/python notebooks/digits_demo.py $(ARGS)

notebook: $(VENV)/installed-$(EXTRA)
	$(BIN)/python -m jupyterlab --ip=127.0.0.1 notebooks $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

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
	rm -rf $(VENV) dist .hypothesis .*_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: try PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	@touch $@
