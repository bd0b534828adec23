"""What fitting an adapter needs to know about the base model's own tensors."""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.errors import Ctx2LoraError

_NOT_IN_A_FORWARD = re.compile(r"init|tie|resize|[gs]et_|reset")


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
            return str(parent.__name__)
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
