PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

NATIVE_SOURCES := $(shell find csrc -type f)
TYPED := build/typecheck

.PHONY: build demo test lint format clean

build: $(VENV)/.built

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Without build isolation, which would download a second torch.
$(VENV)/.built: pyproject.toml setup.py $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet "setuptools>=77" ninja numpy "torch>=2.11"
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@

demo: build
	$(BIN)/ctx2lora demo

test: build
	$(BIN)/pytest

# mypy reads the packages as they are installed, with benchmarks/ as ctx2lora.bench.
lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	cp -R ctx2lora kernels/ctx2lora_kernels $(TYPED) && cp -R benchmarks $(TYPED)/ctx2lora/bench
	$(BIN)/mypy $(TYPED)/ctx2lora $(TYPED)/ctx2lora_kernels scripts

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist *.egg-info kernels/ctx2lora_kernels/*.so $(VENV)/.built
