PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

NATIVE_SOURCES := $(shell find csrc -type f)
HARNESS_SOURCES := $(wildcard tests/gpu_code/harness/*)
TYPED := build/typecheck
OLDEST := build/oldest

.PHONY: build demo test test-slow test-oldest test-gpu-code emulate rehearse gpu-check lint format clean

build: $(VENV)/.built

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Without build isolation, which would download a second torch. The build finds ninja on the PATH.
$(VENV)/.built: export PATH := $(abspath $(BIN)):$(PATH)
$(VENV)/.built: pyproject.toml setup.py $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet "setuptools>=77" ninja numpy "torch>=2.11"
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[dev,serve]"
	touch $@

demo: build
	$(BIN)/ctx2lora demo

# Threads that spin while they wait would take the cores from the other process.
test: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal -m slow

# These come before the environment's own packages. That torch uses the environment's CUDA libraries,
# and that triton's interpreter needs the older NumPy.
$(OLDEST)/.installed: pyproject.toml | build
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(OLDEST) --no-deps \
		$$($(BIN)/python scripts/oldest_requirements.py torch triton peft)
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(OLDEST) \
		$$($(BIN)/python scripts/oldest_requirements.py transformers) "numpy<2.4"
	touch $@

test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) OMP_WAIT_POLICY=PASSIVE PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin -n 2 @tests/oldest.txt

# Compiles the GPU kernels, runs the CUDA ones in emulation, and rehearses gpu-check. Needs nvcc, and no GPU.
test-gpu-code: build
	$(MAKE) -j 2 --output-sync compile-0 compile-1 compile-2 emulate rehearse

compile-%:
	TRITON_INTERPRET=0 TRITON_DISABLE_LINE_INFO=1 $(BIN)/pytest -q tests/gpu_code/test_compiled.py --shard=$*/3

emulate:
	TRITON_INTERPRET=0 $(BIN)/pytest -q tests/gpu_code/test_standalone.py

rehearse:
	$(BIN)/python scripts/gpu_check.py --rehearse --output build/rehearsal/gpu-check.jsonl

# For a machine with a card. Uses the Python that it finds, and no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py --output "$(or $(OUT),.)/gpu-check.jsonl" $(if $(VLLM),--vllm "$(VLLM)")

# mypy and the check of imports read the packages as they are installed, with benchmarks/ as ctx2lora.bench.
lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) $(HARNESS_SOURCES)
	rm -rf $(TYPED) && mkdir -p $(TYPED)
	cp -R ctx2lora kernels/ctx2lora_kernels $(TYPED) && cp -R benchmarks $(TYPED)/ctx2lora/bench
	cd $(TYPED) && $(abspath $(BIN))/lint-imports --no-cache $(CURDIR)/pyproject.toml
	$(BIN)/mypy $(TYPED)/ctx2lora $(TYPED)/ctx2lora_kernels scripts

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES) $(HARNESS_SOURCES)

clean:
	rm -rf build dist *.egg-info kernels/ctx2lora_kernels/*.so $(VENV)/.built
