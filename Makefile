PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST_FLAGS = -q -n auto --maxprocesses 4 --dist worksteal --durations 10
PYTEST = $(BIN)/pytest $(PYTEST_FLAGS)
CUDA_TESTS ?= cuda
SOFTCUDA = tests/tools/softcuda/run.py
PEERS = instanttensor fastsafetensors runai-model-streamer safetensors==0.9.0rc1 vllm-gguf-plugin==0.0.3 diffusers
TOOLS = gguf regex obstore peft humanize accelerate psutil rich markdown-it-py mdurl pygments pytest pluggy iniconfig importlib-metadata zipp

.PHONY: demo demo-cuda test test-slow test-scripts test-cuda test-driver lint host-costs wheels
.PHONY: test-triton-3.6 test-triton-3.9 test-oldest test-newest test-vllm

demo: $(VENV)/.installed
	$(BIN)/gpuload demo

demo-cuda: $(VENV)/.installed
	@echo "The software driver executes the kernels' PTX on the CPU. Its times are not a GPU's."
	$(BIN)/python $(SOFTCUDA) --devices 1 --counters -- -m gpuload demo --device cuda --backend triton

# Triton is either interpreted or compiled for the life of a process, hence two passes.
test: $(VENV)/.installed-dev
	$(PYTEST) -m "not compiled and not slow"
	TRITON_INTERPRET=0 $(PYTEST) -m "compiled and not slow"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m "not compiled and slow"
	TRITON_INTERPRET=0 $(PYTEST) -m "compiled and slow"

test-scripts: $(VENV)/.installed-dev
	$(PYTEST) tests/test_examples.py -m slow

# On a GPU if there is one, and otherwise on two devices of the software driver.
test-cuda: $(VENV)/.installed-dev
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(PYTEST) -m "$(CUDA_TESTS)"; \
	else \
		$(BIN)/python $(SOFTCUDA) --devices 2 -- -m pytest $(PYTEST_FLAGS) -m "$(CUDA_TESTS)"; \
	fi

test-driver: $(VENV)/.installed-dev
	$(BIN)/python tests/tools/softcuda/selftest.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-triton-3.6 test-triton-3.9: test-triton-%: $(VENV)/.installed-dev
	test -d $(VENV)/triton-$* || $(BIN)/pip install -q --no-deps --target $(VENV)/triton-$* 'triton==$*.*'
	PYTHONPATH=$(abspath $(VENV))/triton-$* $(PYTEST) tests/kernels -m "not compiled and not slow"
	PYTHONPATH=$(abspath $(VENV))/triton-$* TRITON_INTERPRET=0 $(PYTEST) tests/kernels -m "compiled and not slow"

test-oldest:
	$(MAKE) test test-slow test-cuda PYTHON=python3.12 VENV=.venv-oldest PINS="'torch==2.11.*' 'triton==3.6.*' 'transformers==5.17.*'"

# The newest releases that install together, and the newest Triton, which torch does not yet allow.
test-newest:
	rm -rf .venv-newest
	$(MAKE) test test-driver test-cuda test-triton-3.9 VENV=.venv-newest PINS= CUDA_TESTS="cuda and not slow"

# vLLM pins its own torch. Its wheel has no CPU kernels, so a plug-in stands in for the few that generating needs.
VLLM ?= 0.35.0
test-vllm:
	test -d .venv-vllm || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install -q uv
	.venv-vllm/bin/uv pip install -q --python .venv-vllm/bin/python vllm==$(VLLM) ./tests/tools/vllm_on_cpu pytest -e '.[remote]'
	GPULOAD_HUB=1 .venv-vllm/bin/pytest -q tests/integrations/test_vllm.py

host-costs: $(VENV)/.installed
	$(BIN)/python $(SOFTCUDA) --null --memory 80 -- bench/host_costs.py

# What bench/gpu_check.py needs on an offline machine that has Python 3.12, torch, Triton and transformers.
wheels: $(BIN)/pip
	$(BIN)/pip download -q --no-deps --only-binary :all: --python-version 3.12 -d wheels $(PEERS) $(TOOLS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . $(PINS)
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]' $(PINS)
	touch $@ $(VENV)/.installed
