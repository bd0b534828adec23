"""Writes a model as a GGUF file that llama.cpp has quantised. It needs ctx2lora[llama-cpp].

python scripts/write_gguf.py HuggingFaceTB/SmolLM2-1.7B-Instruct Q4_0 smollm2-q4_0.gguf
"""

import sys
import tempfile
from pathlib import Path

import llama_cpp

from ctx2lora.bench.models.gguf_writer import write_gguf
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer


def main(name: str, kind: str, output: str) -> int:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(load_model(name), floats := Path(folder, "floats.gguf"), load_tokenizer(name))
        return int(llama_cpp.llama_model_quantize(bytes(floats), output.encode(), settings))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
