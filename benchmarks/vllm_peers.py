"""vLLM's kernels as peers, where it is installed. They are not a stable interface."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ctx2lora.bench.cases import ExpertCase, ExpertProblem, LoraCase, LoraProblem
from ctx2lora.errors import first_line


@cache
def problem() -> str:
    """Why vLLM is left out, or "" if it is not."""
    if find_spec("vllm") is None:
        return "vLLM is not installed"
    try:
        dense = LoraProblem(LoraCase([0], [16], 128, [128]), torch.bfloat16, "cuda")
        lora(dense, 1, [dense.x[:, 0].clone()])[0]()
        moe = ExpertProblem(ExpertCase([-1], 8, 2, 128, 128), torch.bfloat16, "cuda")
        experts(moe.x[:, 0], moe.ids, moe.weights, moe.up, moe.down)
    except Exception as error:  # another release, with other names or arguments
        warnings.warn(f"vLLM is left out: {first_line(error)}", stacklevel=1)
        return first_line(error)
    return ""


def is_usable() -> bool:
    return not problem()


def lora(p: LoraProblem, copies: int, outs: list[Tensor]) -> list[Callable[[], object]]:
    """Adds the deltas to `outs[0]`, which holds all projections side by side."""
    from vllm.lora.ops.triton_ops import LoRAKernelMeta, lora_expand, lora_shrink, utils

    # It remembers strides by address, and freed addresses come back with other shapes.
    utils._LORA_A_PTR_DICT.clear()
    utils._LORA_B_PTR_DICT.clear()
    x, tokens = p.x[:, 0], len(p.case.ids)
    meta = LoRAKernelMeta.make(max_loras=len(p.adapters), max_num_tokens=tokens, device=x.device)
    meta.prepare_tensors(torch.tensor(list(p.case.ids), dtype=torch.int32, device=x.device))
    newer = "specialize_active_lora" in inspect.signature(meta.meta_args).parameters
    rows = meta.meta_args(token_nums=tokens, **({"specialize_active_lora": False} if newer else {}))
    shrunk = x.new_zeros(len(p.weights), tokens, p.case.ranks[0], dtype=torch.float32)
    sites = list(zip(*p.adapters, strict=True))

    def call(a: list[Tensor], b: list[Tensor]) -> None:
        lora_shrink(x, a, shrunk, *rows, 1.0)  # which clears its output first
        lora_expand(shrunk, b, outs[0], *rows, offset_start=0, add_inputs=True)

    a = [torch.stack([w.a for w in site]) for site in sites]
    b = [torch.stack([w.b * w.scale for w in site]) for site in sites]
    return [partial(call, [t.clone() for t in a], [t.clone() for t in b]) for _ in range(copies)]


def experts(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe import fused_experts

    out: Tensor = fused_experts(x, up, down, weights.float(), ids.int())
    return out
