"""A packed `Weight` that can stand in a model where the float tensor would."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ctx2lora_kernels.core.backends import KERNEL_DTYPES, choose_backend
from ctx2lora_kernels.quant.linear import packed_linear_op, packed_rows_op
from ctx2lora_kernels.quant.read_only import (
    mode_for,
    read_only_if_view,
    refuse_change,
    refuse_writes_to,
)
from ctx2lora_kernels.quant.weight import PARTS, Weight, join_rows, stack

aten = torch.ops.aten


class PackedTensor(Tensor):
    """A read-only tensor that holds packed codes, and has the dequantised weight's shape and dtype.

    It lets a model keep transformers' own modules. Products and embedding lookups run on the codes.
    Moving, casting, transposing, stacking and slicing by rows keep it packed. Any other op runs on
    a dequantised copy, and a view of that copy is read-only too.

    transformers' `get_memory_footprint` counts the floats, and so overstates it.
    """

    weight: Weight
    is_transposed: bool  # the tensor's last two axes are the weight's, swapped

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, weight: Weight, dtype: torch.dtype, is_transposed: bool = False) -> Self:
        *experts, rows, inputs = weight.shape
        shape = (*experts, inputs, rows) if is_transposed else weight.shape
        return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=weight.values.device)

    def __init__(self, weight: Weight, dtype: torch.dtype, is_transposed: bool = False) -> None:
        self.weight, self.is_transposed = weight, is_transposed
        vars(self).update(self._parts())  # where torch.compile looks for them

    def floats(self) -> Tensor:
        w = self.weight
        ids = torch.arange(w.rows, device=self.device)
        matrices = [w] if self.dim() == 2 else map(w.expert, range(len(self)))
        parts = [_rows(each, ids, self.dtype) for each in matrices]
        whole = parts[0] if self.dim() == 2 else torch.stack(parts)
        return whole.mT.contiguous() if self.is_transposed else whole

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self._parts().values())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """PyTorch's own setter would take the shape and dtype, and leave the codes as they were."""
        if not isinstance(value, PackedTensor):
            refuse_change()
        vars(torch._C.TensorBase)["data"].__set__(self, value)
        for name in self._parts():
            delattr(self, name)
        PackedTensor.__init__(self, value.weight, value.dtype, value.is_transposed)

    def share_memory_(self) -> Self:
        for part in self._parts().values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts().values())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, {self.dtype}, {self.nbytes:,} bytes)"

    def __setitem__(self, *_: Any) -> NoReturn:
        refuse_change()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._parts()), (self.weight[len(PARTS) :], self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: Any, *_: Any) -> "PackedTensor":
        fields: list[Any] = [parts.get(f"packed_{name}") for name in PARTS]
        return PackedTensor(Weight(*fields, *rest[0]), *rest[1:])

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if handler := _HANDLERS.get(op.overloadpacket):
            with mode_for(op, args):
                if (result := handler(*args, **kwargs)) is not None:
                    return result
        refuse_writes_to(cls, op, args, kwargs)
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        with mode_for(op, args):
            args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs))
            return read_only_if_view(op, op(*args, **kwargs))

    def _parts(self) -> dict[str, Tensor]:
        named = zip(PARTS, self.weight[: len(PARTS)], strict=True)
        return {f"packed_{name}": part for name, part in named if isinstance(part, Tensor)}

    def _with(self, weight: Weight) -> "PackedTensor":
        return PackedTensor(weight, self.dtype, self.is_transposed)

    def _is_row_axis(self, axis: int) -> bool:
        return axis % self.dim() == self.dim() - 2 + self.is_transposed


def as_weight(tensor: Tensor) -> Weight:
    """The kernels' record for a weight. A transposed packed tensor has to be dequantised."""
    if not isinstance(tensor, PackedTensor):
        return Weight(tensor)
    return Weight(tensor.floats()) if tensor.is_transposed else tensor.weight


def packed_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out: Tensor = packed_linear_op(choose_backend(x), x, weight, bias)
    return out


def _rows(weight: Weight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    unpacked = dtype if dtype in KERNEL_DTYPES else torch.float32
    rows: Tensor = packed_rows_op(choose_backend(ids), ids, weight, unpacked)
    return rows.to(dtype)


# The ops that run on the codes. A handler returns None for arguments that it cannot take, and the
# op then runs on floats.


def _product(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(w, PackedTensor) or isinstance(x, PackedTensor) or not w.is_transposed:
        return None
    fits = x.dim() == w.dim() == 2 and x.shape[1] == w.shape[0]
    fits &= bias is None or (bias.shape, bias.dtype) == (w.shape[1:], w.dtype)
    return (
        packed_linear(x, w.weight, bias) if fits and x.dtype == w.dtype in KERNEL_DTYPES else None
    )


def _lookup(table: Tensor, ids: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(table, PackedTensor) or table.is_transposed or table.dim() != 2:
        return None
    if ids.dtype not in (torch.int32, torch.int64):
        return None
    rows = _rows(table.weight, ids.flatten().long().contiguous(), table.dtype)
    return rows.view(*ids.shape, table.shape[1])


def _index(table: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    ids = indices[0]
    if len(indices) > 1 or ids is None or ids.dtype not in (torch.int32, torch.int64):
        return None
    return _lookup(table, torch.where(ids < 0, ids + len(table), ids).to(table.device))


def _copy(
    w: PackedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **_: Any,
) -> Tensor | None:
    dtype = dtype or w.dtype
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return None
    # Nothing changes the parts, so copies may share them.
    moved = w.weight.map(lambda part: part.to(device, non_blocking=non_blocking), PARTS)
    return PackedTensor(moved, dtype, w.is_transposed)


def _transpose(w: PackedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    is_last_two = {first % w.dim(), second % w.dim()} == {w.dim() - 2, w.dim() - 1}
    return PackedTensor(w.weight, w.dtype, not w.is_transposed) if is_last_two else None


def _permute(w: PackedTensor, axes: Sequence[int]) -> Tensor | None:
    moved = [index for index, axis in enumerate(axes) if axis % w.dim() != index]
    return _transpose(w, *moved) if len(moved) == 2 else None


def _select(w: PackedTensor, axis: int, index: int) -> Tensor | None:
    return w._with(w.weight.expert(index)) if w.dim() == 3 and axis % 3 == 0 else None


def _slice(w: PackedTensor, axis: int = 0, *bounds: int | None) -> Tensor | None:
    index = slice(*(*bounds, None, None)[: max(len(bounds), 2)])
    count = len(range(w.shape[axis])[index])
    if count == w.shape[axis]:
        return w._with(w.weight)
    return w._with(w.weight.take_rows(index)) if count and w._is_row_axis(axis) else None


def _stack(tensors: Sequence[Any], axis: int = 0) -> Tensor | None:
    joined = axis == 0 and _are_alike(tensors) and stack([each.weight for each in tensors])
    return tensors[0]._with(joined) if joined else None


def _concatenate(tensors: Sequence[Any], axis: int = 0) -> Tensor | None:
    is_by_rows = _are_alike(tensors) and tensors[0]._is_row_axis(axis)
    joined = is_by_rows and join_rows([each.weight for each in tensors])
    return tensors[0]._with(joined) if joined else None


def _are_alike(tensors: Sequence[Any]) -> bool:
    is_packed = all(isinstance(each, PackedTensor) for each in tensors)
    return is_packed and len({(each.dtype, each.is_transposed) for each in tensors}) == 1


def _without_values(op: Any) -> Callable[..., Any]:
    """A handler for an op that reads only the shape, dtype and device, such as `new_empty`."""
    return lambda w, *args, **kwargs: op(
        w.weight.values.new_empty((), dtype=w.dtype).expand(w.shape), *args, **kwargs
    )


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.mm: lambda x, w, *rest, **others: None if rest or others else _product(x, w),
    aten.addmm: lambda b, x, w, *rest, **others: None if rest or others else _product(x, w, b),
    aten.embedding: _lookup,
    aten.index: _index,
    **dict.fromkeys([aten._to_copy, aten.clone, aten.detach, aten.alias], _copy),
    aten.t: _transpose,
    aten.transpose: _transpose,
    aten.permute: _permute,
    aten.select: _select,
    aten.slice: _slice,
    aten.stack: _stack,
    aten.cat: _concatenate,
    **{
        op: _without_values(op)
        for op in (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.empty_like)
    },
}
