"""Benchmarks, installed as `ctx2lora.bench`."""

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
