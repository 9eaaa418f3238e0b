PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
OUTDIR ?= release
TYPES ?= bf16,q8_0,q4_k_m
BIN := .venv/bin
# References that would pull in CUDA or hold other packages back, so they stand apart, without their dependencies.
PRODUCERS := auto-gptq==0.7.1 autoawq==0.2.9 auto-round==0.16.1 mistral-common==1.13.1
# Idle threads must not spin beside other tests, nor each of the tests' many processes compile the source again.
PYTEST = OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup $(if $(FAMILY),--family "$$FAMILY")

# Passed through the environment, so that the shell never reads them as code.
override MODEL := $(value MODEL)
override PEER := $(value PEER)
override OUTDIR := $(value OUTDIR)
export FAMILY MODEL OUTDIR PEER TYPES

.PHONY: convert release check test lint bench tools

convert: .venv/installed
	$(BIN)/python -m convert hf2gguf "$$MODEL" $(ARGS)

release: .venv/installed
	$(BIN)/python -m convert release "$$MODEL" --outdir "$$OUTDIR" --types "$$TYPES" $(ARGS)

check: lint
	$(PYTEST) -q -m quick $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-test
	$(BIN)/python -m tests.benchmark --peer "$$PEER" $(ARGS)

# The runtimes of --target compat and --target ollama, for the tests that use them.
# Each brings its own ggml, so they cannot share a prefix.
CONDA_CREATE := micromamba create --yes --quiet --override-channels -c conda-forge --prefix
tools: .tools/ollama/bin/ollama

.tools/bin/llama-quantize:
	$(CONDA_CREATE) "$(CURDIR)/.tools" "llama.cpp=9222=cpu*"

.tools/ollama/bin/ollama: | .tools/bin/llama-quantize
	$(CONDA_CREATE) "$(CURDIR)/.tools/ollama" "ollama=0.24.0=cpu*"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests of projectors need libmtmd. pip keeps a wheel that was built without it, so that one is built again.
.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[test]"
	$(BIN)/python -c "import llama_cpp.mtmd_cpp" 2>/dev/null || $(BIN)/pip install --quiet --force-reinstall \
		--no-deps --no-cache-dir "$$($(BIN)/pip freeze | grep -i '^llama.cpp.python==')"
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/producers $(PRODUCERS)
	touch $@ .venv/installed
