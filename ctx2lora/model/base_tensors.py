"""What fitting an adapter needs to know about the base model's own tensors."""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.pool import LoraWeights

ROWS_AT_ONCE = 1024
_NOT_IN_A_FORWARD = re.compile(r"init|tie|resize|[gs]et_|reset")


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = module._parameters | module._buffers
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def is_plain(tensor: Tensor | None) -> bool:
    """Not quantised, sharded or offloaded."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.itemsize > 1


def is_same(saved: Tensor, base: Tensor) -> bool:
    """Either may be the other, rounded."""
    if base.is_meta or saved.shape != base.shape:
        return False
    base = base.detach().cpu()
    return torch.equal(saved.to(base.dtype), base) or torch.equal(base.to(saved.dtype), saved)


def check_finite(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if not tensor.numel() or not dtype.is_floating_point:
        return
    lowest, highest = map(float, (tensor.float() if tensor.itemsize == 1 else tensor).aminmax())
    if not -torch.inf < lowest <= highest < torch.inf:
        raise Ctx2LoraError(f"{name} holds NaN or infinity; use an earlier checkpoint")
    if max(-lowest, highest) > torch.finfo(dtype).max:
        raise Ctx2LoraError(f"{name} overflows {dtype}; pass adapter_dtype=torch.float32")


def affine_form(module: nn.Module, inputs: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weight as [out, in], and the bias. `dtype` is what the layer computes in."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if weight is not None and is_plain(weight):
        return (weight.T if isinstance(module, Conv1D) else weight.flatten(1)), bias
    if isinstance(module, nn.modules.conv._ConvNd | nn.Embedding):
        raise Ctx2LoraError("DoRA and biases need its weight, which is offloaded or quantised")
    # However a layer stores its weight, its answers to zero and to the unit vectors give it away.
    device = next(iter([*module.parameters(), *module.buffers()])).device
    units = torch.eye(
        inputs + 1, inputs, dtype=dtype, device="cpu" if device.type == "meta" else device
    )
    answers = torch.cat([module(part).float() for part in units.split(ROWS_AT_ONCE)])
    return (answers[:-1] - answers[-1]).T, answers[-1]


def dora_gain(weight: Tensor, lora: LoraWeights, magnitude: Tensor) -> Tensor:
    """Each output's magnitude over the norm of its row of the merged weight."""
    a, b = lora.a.to(weight.device, torch.float32), lora.b.to(weight.device, torch.float32)
    norms = [
        torch.addmm(rows.float(), b_rows, a, alpha=lora.scale).norm(dim=1)
        for rows, b_rows in zip(weight.split(ROWS_AT_ONCE), b.split(ROWS_AT_ONCE), strict=True)
    ]
    return magnitude.float().flatten() / torch.cat(norms).cpu()


def direct_reader(modules: Mapping[str, nn.Module], path: str, name: str) -> str | None:
    """The class, if any, that computes with a module's tensor without calling the module.

    Replacing the tensor would not reach it, and a call would give no sign of that.
    """
    names = path.split(".")
    for depth in range(len(names)):
        parent: Any = type(modules[".".join(names[:depth])])
        attribute = re.escape(".".join(["self", *names[depth:], name]))
        harmless = r"\s*=[^=]|\.(dtype|device|shape|size|is_)|, torch\.Tensor| is "
        if re.search(rf"{attribute}\b(?!{harmless})", _forward_source(parent)):
            return parent.__name__
    return None


@cache
def _forward_source(kind: type) -> str:
    sources = []
    for name, member in (item for base in kind.__mro__[:-2] for item in vars(base).items()):
        is_inherited_utility = getattr(member, "__module__", "").endswith(
            ("modeling_utils", ".utils")
        )
        if (
            inspect.isfunction(member)
            and not is_inherited_utility
            and not _NOT_IN_A_FORWARD.search(name)
        ):
            try:
                sources.append(inspect.getsource(member))
            except (OSError, TypeError):
                continue
    return "\n".join(sources)
