"""Checks of arguments that several ops make."""

import torch
from torch import Tensor


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)}, {tensor.dtype}, {tensor.device}"


def check_floats(x: Tensor) -> None:
    if not x.is_floating_point():
        raise ValueError(f"the input must hold floats, not {x.dtype}")


def check_linear(
    like: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stacked: bool = False,
    inputs: int | None = None,
) -> None:
    """The weight is [out, in], or a stack of those, and has the dtype and device of `like`."""
    inputs = like.shape[-1] if inputs is None else inputs
    kind = (like.dtype, like.device)
    if (
        weight.dim() != 2 + stacked
        or weight.shape[-1] != inputs
        or (weight.dtype, weight.device) != kind
    ):
        raise ValueError(f"weight ({describe(weight)}) does not match x ({describe(like)})")
    if bias is not None and (bias.shape != weight.shape[:-1] or (bias.dtype, bias.device) != kind):
        raise ValueError(f"bias ({describe(bias)}) does not match weight ({describe(weight)})")


def check_ids(ids: Tensor, dimensions: int) -> None:
    if ids.dim() != dimensions or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"ids must be int32 or int64 in {dimensions} dimensions, not {describe(ids)}"
        )
    if ids.numel() >= 2**31:
        raise ValueError(f"{ids.numel()} ids are too many to number in 32 bits")


def may_overlap(first: Tensor, second: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.data_ptr() + (1 + sum((n - 1) * s for n, s in steps)) * tensor.itemsize

    both_real = first.numel() > 0 and second.numel() > 0 and not first.is_meta
    return both_real and first.data_ptr() < end(second) and second.data_ptr() < end(first)
