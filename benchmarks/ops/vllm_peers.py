"""vLLM's kernels as peers, from the wheel that CTX2LORA_VLLM_WHEEL names, or else as installed.

They are not a stable interface, so each is tried once, and left out with the cause if it fails.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from ctx2lora.bench.ops import vllm_wheel
from ctx2lora.errors import first_line
from ctx2lora_kernels.testing.cases import ExpertCase, ExpertProblem, LoraCase, LoraProblem


@cache
def why_no_lora(device: torch.device) -> str:
    """Why vLLM's LoRA is left out, or "" if it is not."""
    try:
        _find_vllm()
        p = LoraProblem(LoraCase([0], [16], 128, [128]), torch.float16, str(device))
        lora(p, 1, [p.x[:, 0].clone()])[0]()
    except Exception as error:  # another release, with other names or arguments
        return first_line(error)
    return ""


@cache
def why_no_experts(device: torch.device) -> str:
    try:
        if wheel := _find_vllm():
            vllm_wheel.load_libraries(wheel)
        p = ExpertProblem(ExpertCase([-1], 8, 2, 128, 128), torch.float16, str(device))
        experts(p.x[:, 0], p.ids, p.weights, p.up, p.down)
    except Exception as error:
        return first_line(error)
    return ""


@cache
def _find_vllm() -> Path | None:
    """Makes vLLM's kernels importable. Returns their wheel, or None if vLLM is installed."""
    if named := os.environ.get("CTX2LORA_VLLM_WHEEL"):
        vllm_wheel.mount(Path(named))
        return Path(named)
    if find_spec("vllm") is None:
        raise ModuleNotFoundError("vLLM is not installed, and no wheel of it is given")
    return None


def lora(p: LoraProblem, copies: int, outs: list[Tensor]) -> list[Callable[[], object]]:
    """Adds the deltas to `outs[0]`, which holds all projections side by side."""
    from vllm.lora.ops.triton_ops import utils
    from vllm.lora.ops.triton_ops.lora_expand_op import lora_expand
    from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
    from vllm.lora.ops.triton_ops.lora_shrink_op import lora_shrink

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
        lora_shrink(x, a, shrunk, *rows, 1.0)  # this clears its output first
        lora_expand(shrunk, b, outs[0], *rows, offset_start=0, add_inputs=True)

    a = [torch.stack([w.a for w in site]) for site in sites]
    b = [torch.stack([w.b * w.scale for w in site]) for site in sites]
    return [partial(call, [t.clone() for t in a], [t.clone() for t in b]) for _ in range(copies)]


def experts(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

    out: Tensor = fused_experts_impl(x, up, down, weights.float(), ids.int())
    return out
