"""Checks of arguments that several ops make."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ctx2lora_kernels.core.autocast import needs_no_cast

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)}, {tensor.dtype}, {tensor.device}"


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a Tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested or value.dtype.is_complex:
        raise ValueError(f"{name} must be a dense tensor of real numbers")


def check_floats(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must hold floats of 16 bits or more, not {value.dtype}")


def whole_number(name: str, value: Any, bits: int = 32) -> int:
    """The value as an int. NumPy's integers pass, and a float does not, even if it is 2.0."""
    try:
        number = value if type(value) is int else operator.index(value)
    except (TypeError, RuntimeError):
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}") from None
    if not -(2 ** (bits - 1)) <= number < 2 ** (bits - 1):
        raise ValueError(f"{name} is {number}, which does not fit {bits} bits")
    return number


def real_number(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
    raise ValueError(f"{name} must be a number, not {value!r:.40}")


def check_scale(scale: float) -> None:
    if not abs(scale) <= _LARGEST_FLOAT32:
        raise ValueError(f"scale must be finite in float32, not {scale}")


def as_list(name: str, values: Any, contents: str) -> list[Any]:
    """An iterable as a list. A mapping or a set is refused, since its order cannot be relied on."""
    if isinstance(values, (list, tuple)):
        return list(values)
    is_unordered = isinstance(values, (Mapping, set, frozenset))
    if is_unordered or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise ValueError(f"{name} must be {contents}, not {type(values).__name__}")
    return list(values)


def as_tensors(name: str, values: Any) -> list[Tensor]:
    """One tensor of floats or several, as a list."""
    if isinstance(values, Tensor):
        check_floats(name, values)
        return [values]
    tensors = as_list(name, values, "a Tensor or a list of them")
    for each in tensors:
        check_floats(name, each)
    return tensors


def check_device(device: Any) -> None:
    try:
        torch.empty(0, device=device)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r:.40} cannot be used: {error}") from error


def check_linear(
    like: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stacked: bool = False,
    inputs: int | None = None,
) -> None:
    """Checks that the weight is [out, in] or a stack, with the dtype and device of `like`."""
    if bias is not None:
        check_tensor("bias", bias)
    inputs = like.shape[-1] if inputs is None else inputs
    kind = (like.dtype, like.device)
    if (
        weight.dim() != 2 + stacked
        or weight.shape[-1] != inputs
        or weight.device != like.device
        or (weight.dtype != like.dtype and not needs_no_cast(weight))
    ):
        raise ValueError(f"weight ({describe(weight)}) does not match x ({describe(like)})")
    if bias is not None and (bias.shape != weight.shape[:-1] or (bias.dtype, bias.device) != kind):
        raise ValueError(f"bias ({describe(bias)}) does not match weight ({describe(weight)})")


def check_rows(x: Tensor) -> None:
    check_floats("x", x)
    if x.dim() < 2 or x.shape[-1] == 0:
        raise ValueError(f"x must be [rows, ..., features] and have features, not {list(x.shape)}")


def as_pairs(ids: Tensor) -> Tensor:
    """Experts' ids of [..., k], checked, as [tokens, k]."""
    check_tensor("ids", ids)
    check_ids(pairs := ids.flatten(0, -2) if ids.dim() > 2 else ids, 2)
    return pairs


def check_ids(ids: Tensor, dimensions: int, name: str = "ids") -> None:
    check_tensor(name, ids)
    if ids.dim() != dimensions or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be int32 or int64 in {dimensions} dimensions, not {describe(ids)}"
        )
    if ids.numel() >= 2**31:
        raise ValueError(f"{ids.numel()} ids are too many to number in 32 bits")


def checked_slots(name: str, slots: Tensor | Sequence[int], num_slots: int) -> Tensor:
    """Each row's adapter slot as a tensor, checked to be below `num_slots`.

    Slots on a GPU or in a trace are checked there, so that the host need not wait and a graph can
    hold the check. PyTorch's assertion is compiled into every build, which Triton's is not.
    """
    if not isinstance(slots, Tensor):
        try:
            slots = torch.tensor(slots, dtype=None if len(slots) else torch.int64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} must be whole numbers, with -1 for no adapter: {error}"
            ) from error
    check_ids(slots, 1, name)
    is_in_range = (slots < num_slots).all()
    if not slots.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(is_in_range, f"ctx2lora: one of the {name} is past the last slot")
    elif not is_in_range:
        raise ValueError(f"slot {int(slots.max())} is out of range: there are {num_slots} slots")
    return slots
