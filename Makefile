PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-real test-peers notebooks lint

demo: $(VENV)/.installed  ## Read a chat into fast weights and answer from them
	$(BIN)/jaxmem demo

test: $(VENV)/.installed-dev  ## The quick tests: no download, no torch
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-slow: $(VENV)/.installed-dev  ## The manual's examples, and the tests that compile for long
	$(BIN)/pytest -q -n 2 -m slow

test-real: $(VENV)/.installed-dev  ## The tests on real SmolLM2 checkpoints
	$(BIN)/pytest -q -m real_model

test-peers: VENV := .venv-peers
test-peers:  ## The comparisons with transformers, in an environment of their own
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q $(TORCH) -e '.[dev,peers]'
	$(VENV)/bin/pytest -q -m peers

notebooks: $(VENV)/.installed-dev  ## Run the tutorials
	$(BIN)/jupyter execute notebooks/*.ipynb

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
