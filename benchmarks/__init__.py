"""Benchmarks, installed as `ctx2lora.bench`."""

FORMAT, VERSION = "ctx2lora-bench", 1  # of their JSON
OURS = "ctx2lora"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
