# The commands behind the published figures. `make results MACHINE=name` runs each one whose file is
# missing from benchmarks/results/name, and saves what it prints with --json.

MACHINE ?= epyc-zen5
RESULTS := benchmarks/results/$(MACHINE)

SMALL := HuggingFaceTB/SmolLM2-135M-Instruct
LARGE := HuggingFaceTB/SmolLM2-1.7B-Instruct
GRANITE := ibm-granite/granite-3.1-1b-a400m-instruct
OLMO := allenai/OLMo-2-0425-1B-Instruct
ENCODER := sentence-transformers/all-MiniLM-L6-v2

# Both engines get the same batches, so that the faster one can be named for each.
SMALL_BATCHES := --batch 1x16 --batch 8x16 --batch 32x16 --batch 8x512 --batch 1x2048 --adapters 32
LARGE_BATCHES := --batch 1x128 --batch 8x16 --batch 32x16 --adapters 32 --rounds 3
RANDOM_BATCHES := --batch 1x512 --batch 8x16 --adapters 8 --rounds 3
ROUNDED := --activations int8

llama-cpp-135m := model $(SMALL) --llama-cpp $(SMALL_BATCHES)
llama-cpp-1.7b := model $(LARGE) --llama-cpp $(LARGE_BATCHES)
llama-cpp-granite := model $(GRANITE) --llama-cpp
llama-cpp-olmo := model $(OLMO) --llama-cpp --rounds 3
llama-cpp-qwen3.5 := model build/qwen3.5-0.8b --llama-cpp $(RANDOM_BATCHES)
llama-cpp-gpt-oss := model build/gpt-oss-20b-slice --llama-cpp $(RANDOM_BATCHES)
llama-cpp-gemma-4 := model build/gemma-4-e2b-slice --llama-cpp $(RANDOM_BATCHES)
llama-cpp-1.7b-q4_0 := model build/smollm2-1.7b-Q4_0.gguf --llama-cpp $(ROUNDED) $(LARGE_BATCHES)
llama-cpp-1.7b-q4_k_m := model build/smollm2-1.7b-Q4_K_M.gguf --llama-cpp $(ROUNDED) --rounds 3
llama-cpp-1.7b-q8_0 := model build/smollm2-1.7b-Q8_0.gguf --llama-cpp $(ROUNDED) --rounds 3
llama-cpp-granite-q4_0 := model build/granite-Q4_0.gguf --llama-cpp $(ROUNDED) --rounds 3
openvino-135m := model $(SMALL) --openvino $(SMALL_BATCHES)
openvino-1.7b := model $(LARGE) --openvino $(LARGE_BATCHES)
openvino-1.7b-int4 := model $(LARGE) --openvino --quantize int4 $(ROUNDED) $(LARGE_BATCHES)
exact-int4 := model $(LARGE) --quantize int4 --rounds 3
peft := model $(SMALL) --rounds 3
transformers-moe := model $(GRANITE) --rounds 3
encoder := model $(ENCODER) --rounds 15
vllm := vllm --rounds 3
lora := lora --rounds 3
moe := moe --rounds 3
attention := attention --rounds 3
train := train --rounds 3
serve := serve --requests 400
adapters := adapters --rounds 25
host := host
doc := doc --rounds 3
distill = distill $(REAL_DATA)/documents/xquad.jsonl --skip 64
placement = placement $(wildcard $(addprefix $(REAL_DATA)/routing/,*.json *.csv)) --model $(GRANITE)

LLAMA_CPP_RUNS := $(addprefix llama-cpp-,135m 1.7b granite olmo qwen3.5 gpt-oss gemma-4 \
	1.7b-q4_0 1.7b-q4_k_m 1.7b-q8_0 granite-q4_0)
OPENVINO_RUNS := openvino-135m openvino-1.7b openvino-1.7b-int4
RUNS := $(OPENVINO_RUNS) $(LLAMA_CPP_RUNS) exact-int4 peft transformers-moe encoder vllm lora moe \
	attention train serve adapters host doc distill placement
result = $(patsubst %,$(RESULTS)/%.json,$(1))

.PHONY: results
results: $(call result,$(RUNS))

BENCH = $(BIN)/ctx2lora bench
$(RESULTS)/%.json: | $(VENV)/.built
	mkdir -p $(@D)
	$(BENCH) $($*) --json > $@.new
	mv $@.new $@

$(call result,$(LLAMA_CPP_RUNS)): BENCH = PYTHONPATH=$(LLAMA_CPP) $(BIN)/ctx2lora bench
$(call result,$(LLAMA_CPP_RUNS)): | $(LLAMA_CPP)/.installed
$(call result,$(OPENVINO_RUNS)): BENCH = PYTHONPATH=$(OPENVINO) $(BIN)/ctx2lora bench
$(call result,$(OPENVINO_RUNS)): | $(OPENVINO)/.installed
# Left alone, vLLM keeps one core for its scheduler.
$(call result,vllm): BENCH = VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=$$(nproc) \
	$(ENGINES)/bin/ctx2lora bench
$(call result,vllm): | $(ENGINES)/.ours

# A run waits for the files under build/ that its command names.
$(foreach run,$(RUNS),$(eval $(call result,$(run)): | $(filter build/%,$($(run)))))

build/qwen3.5-0.8b build/gpt-oss-20b-slice build/gemma-4-e2b-slice: | $(VENV)/.built
	$(BIN)/python scripts/write_random_model.py $(@F) $@

build/smollm2-1.7b-%.gguf: | $(LLAMA_CPP)/.installed
	PYTHONPATH=$(LLAMA_CPP) $(BIN)/python scripts/write_gguf.py $(LARGE) $* $@

build/granite-%.gguf: | $(LLAMA_CPP)/.installed
	PYTHONPATH=$(LLAMA_CPP) $(BIN)/python scripts/write_gguf.py $(GRANITE) $* $@
