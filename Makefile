PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-without-triton test-oldest test-installs lint

demo: $(VENV)/installed
	$(BIN)/lowprec compare HuggingFaceTB/SmolLM2-135M-Instruct

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto

test-without-triton: $(VENV)/installed
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
		$(BIN)/python .ci/borrow.py "$$scratch" triton flashinfer && \
		"$$scratch/venv/bin/python" -m pytest -n auto

# The interpreter of that torch's Triton fails on a later NumPy.
test-oldest:
	$(MAKE) test VENV=$(VENV)/oldest TORCH='"torch==2.11.*" "numpy<2.4"'

test-installs: $(VENV)/installed
	$(BIN)/python .ci/check_installs.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(TORCH)
	touch $@
