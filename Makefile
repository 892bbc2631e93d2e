PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Starts a recipe line, and gives it an empty folder that goes when the line ends.
SCRATCH := scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT &&

.PHONY: demo test test-without-triton test-oldest test-installs examples lint

demo: $(VENV)/installed
	$(BIN)/lowprec compare $(MODEL)

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto

test-without-triton: $(VENV)/installed
	$(SCRATCH) $(BIN)/python .ci/borrow.py "$$scratch" triton flashinfer && \
		"$$scratch/venv/bin/python" -m pytest -n auto

test-oldest:
	$(MAKE) test VENV=$(VENV)/oldest TORCH='"torch==2.11.*"'

test-installs: $(VENV)/installed
	$(BIN)/python .ci/check_installs.py

examples: $(VENV)/installed
	$(BIN)/python examples/sentence_embeddings.py
	$(BIN)/python examples/qat.py distilbert/distilgpt2 1
	$(SCRATCH) $(BIN)/lowprec quantize $(MODEL) "$$scratch" --recipe fp8_w8a16 && \
		$(BIN)/torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py "$$scratch"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(TORCH)
	touch $@
