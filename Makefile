PYTHON ?= python3
VENV ?= .venv
BIN ?= $(VENV)/bin
JOBS ?= auto
# More for pytest, as in `make test ARGS="-m amd -x"`.
ARGS ?=
# With BIN set, the tools in that folder are used as they are, and nothing is installed.
INSTALLED := $(if $(filter $(VENV)/bin,$(BIN)),$(VENV)/installed)
# The newest and the oldest that the plug-in serves.
VLLM ?= 0.36.0
OLDEST_VLLM := 0.35.0
VLLM_VENV := $(VENV)/vllm-$(VLLM)
PYTEST := -m pytest -n $(JOBS) --dist worksteal --durations 10

.PHONY: demo test test-slow test-gpu test-without-triton test-oldest test-installs test-vllm test-vllm-oldest \
	vllm-environment lint

demo: $(INSTALLED)
	$(BIN)/lowprec compare HuggingFaceTB/SmolLM2-135M-Instruct

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

# A GPU machine brings its own torch, so this installs nothing.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(PYTHON) $(PYTEST) -m "not slow" $(ARGS)

# The other folders behave alike with Triton and without.
test-without-triton: $(INSTALLED)
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
		$(BIN)/python .ci/borrow.py "$$scratch" triton flashinfer && \
		"$$scratch/venv/bin/python" $(PYTEST) -m "not slow" $(ARGS) \
			tests/cli tests/core tests/nn tests/project/test_main_job.py lowprec/testing/suite

# The interpreter of that torch's Triton fails on a later NumPy.
test-oldest:
	$(MAKE) test test-slow VENV=$(VENV)/oldest TORCH='"torch==2.11.*" "numpy<2.4" "transformers==5.17.*"'

test-installs: $(INSTALLED)
	$(BIN)/python .ci/check_installs.py

# A real engine on the CPU. vLLM pins transformers and more, so it has an environment of its own.
test-vllm: $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/python $(PYTEST) tests/serving $(ARGS)

vllm-environment: $(VLLM_VENV)/installed

test-vllm-oldest:
	$(MAKE) test-vllm VLLM=$(OLDEST_VLLM)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(TORCH)
	touch $@

$(VLLM_VENV)/installed: pyproject.toml .ci/install_vllm.py
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python .ci/install_vllm.py $(VLLM)
	touch $@
