# Each target does its own set-up, given Python 3.11 or later, make and pip.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/.product
	$(BIN)/python -m experiments.mnist_ensembles

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.peers
	$(BIN)/python -m benchmarks.peers $(ROWS)
	$(BIN)/python -m benchmarks.bounds

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

# The last three pin old versions of their dependencies, or ask for ones that they do not use here.
$(VENV)/.peers: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --editable '.[benchmark]'
	$(BIN)/python -m pip install --quiet --no-deps torchattacks pyautoattack eclipse-nn
	touch $@
