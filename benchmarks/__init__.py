"""Benchmarks, installed as `ctx2lora.bench`."""

from pathlib import Path

DATA = Path(__file__).parent / "data"
FORMAT, VERSION = "ctx2lora-bench", 1  # of their JSON
OURS = "ctx2lora"
NO_GRAPH = ", no graph"  # after a variant that a GPU had to launch call by call
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
