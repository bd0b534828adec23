"""What quantisation costs a model's predictions, here and in llama.cpp, as a Markdown table.

    python scripts/quantised_accuracy.py MODEL [FILE.gguf ...]

The files are quantised versions of the model, and need ctx2lora[llama-cpp].
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctx2lora import MultiLoraModel
from ctx2lora.bench.harness.processes import in_new_process
from ctx2lora.bench.models.workload import real_text

ROWS, LENGTH = 8, 128


def main(name: str, *files: str) -> None:
    ids = real_text(name, ROWS, LENGTH)

    def ours(source: str, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor:
        model = MultiLoraModel.from_pretrained(source, dtype=dtype, **options)
        logits: Tensor = model(ids).logits
        return logits

    expected = ours(name).log_softmax(-1)

    def report(weights: str, route: str, logits: Tensor) -> None:
        divergence = (expected.exp() * (expected - logits.float().log_softmax(-1))).sum(-1).mean()
        same = (logits.argmax(-1) == expected.argmax(-1)).float().mean()
        print(f"| {weights} | {route} | {divergence:.4f} | {same:.1%} |", flush=True)

    print("| Weights | Run | KL divergence | Same top token |\n|---|---|---|---|")
    report("floats", "bf16", ours(name, dtype=torch.bfloat16))
    for source, quantize in [(name, "int8"), (name, "int4"), *((file, None) for file in files)]:
        weights = quantize or Path(source).stem
        report(weights, "exact", ours(source, quantize=quantize))
        report(weights, "int8 activations", ours(source, quantize=quantize, activations="int8"))
        if quantize is None:
            from ctx2lora.bench.models.llama_cpp_process import all_logits

            logits = in_new_process(all_logits, source, ids.tolist(), torch.get_num_threads())
            report(weights, "llama.cpp", torch.from_numpy(logits))


if __name__ == "__main__":
    main(*sys.argv[1:])
