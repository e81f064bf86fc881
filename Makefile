PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= notebooks/*.ipynb
BIN = $(VENV)/bin
INSTALL ?= $(BIN)/pip install -q

.PHONY: demo test test-slow test-mesh test-real test-large test-peers gpu-compile gpu-check tpu-check notebooks lint docs

demo: $(VENV)/.installed  ## Read a chat into fast weights and answer from them
	$(BIN)/jaxmem demo

test: $(VENV)/.installed-dev  ## The quick tests: no download, no torch
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-slow: $(VENV)/.installed-dev  ## The manual's examples, and the tests that compile for long
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow

test-mesh: $(VENV)/.installed-dev  ## Meshes of 8 virtual devices, and two processes over loopback
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 $(BIN)/pytest -q -n 2 --dist loadfile -m mesh

test-real: $(VENV)/.installed-dev  ## The tests on real SmolLM2 checkpoints
	$(BIN)/pytest -q -m real_model

test-large: $(VENV)/.installed-dev  ## Real Granite 4, OLMo 2 and SmolLM3 against transformers' logits
	$(BIN)/pytest -q -s -m large_model

test-peers: VENV := .venv-peers
test-peers:  ## The comparisons with transformers, in an environment of their own
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH) -e '.[dev,peers]'
	$(VENV)/bin/pytest -q -m peers

# This one installs nothing: it uses PYTHON's own jax[cuda], torch, transformers, peft,
# pytest, pytest-xdist and hypothesis, beside jaxmem's dependencies.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels:$(PYTHONPATH)
gpu-check: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu-check:  ## The GPU kernels' tests, and the benchmarks in runs/gpu-check.json
	$(PYTHON) -c 'from jaxmem_kernels.choice import candidates; \
	assert "gpu:128" in candidates(), "The kernels need a Hopper GPU and jax 0.11.2 or later."'
	$(PYTHON) -m pytest -q -n 8 tests/kernels -m 'not libtpu and not cuda_compiler' -k 'not tpu and not lower'
	$(PYTHON) -m experiments.gpu_check

gpu-compile: VENV := .venv-cuda
gpu-compile:  ## Compile the GPU kernels for an H100, with no GPU. Needs Python 3.12
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e '.[dev]' 'jax[cuda13]'
	JAX_PLATFORMS=cpu $(BIN)/pytest -q -m cuda_compiler

# Without these settings, libtpu looks for a cloud's metadata server.
tpu-check: VENV := .venv-tpu
tpu-check:  ## Compile the kernels and a training step for a v5e and a v6e, with no TPU. Needs Python 3.12
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e '.[dev,tpu]'
	JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_ID=0 \
	TPU_WORKER_HOSTNAMES=localhost ENABLE_RUNTIME_UPTIME_TELEMETRY=0 TPU_LOG_DIR=$(VENV) \
	unshare -rn $(VENV)/bin/pytest -q -m libtpu

notebooks: $(VENV)/.installed-dev  ## Run the tutorials
	$(BIN)/jupyter execute $(NOTEBOOKS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev  ## Build the manual and the API reference as a site, in site/
	$(INSTALL) -e '.[docs]'
	$(BIN)/mkdocs build --quiet --strict

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev]'
	touch $@
