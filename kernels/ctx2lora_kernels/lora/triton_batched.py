"""Projections of one input with adapters from the pool, for `batched_lora` and for the step."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_common import as_matrix, on_device_of
from ctx2lora_kernels.lora import triton_launch
from ctx2lora_kernels.lora.batched import kernel_for
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.lora.triton_launch import Adapters
from ctx2lora_kernels.lora.triton_planes import Planes, finish
from ctx2lora_kernels.lora.triton_pool import lora_pointers
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.weight import Form, Weight


class Projections(NamedTuple):
    """Linear layers on one input, `x`, which is a matrix with at least one row."""

    x: Tensor
    weights: Sequence[Weight]
    biases: Sequence[Tensor | None]
    lora: LoraArgs | None
    pool_location: Tensor | None = None  # see `LoraPointers`
    is_chained: bool = False

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(weight.shape[0] for weight in self.weights)

    def choose_tile(self, leaves_planes: bool) -> tuning.ProjectionTile:
        shapes = [(each.shape, each.scheme) for each in self.weights]
        dtypes = self.x.dtype, self.lora and self.lora.factors.dtype
        return tuning.projection_tile(len(self.x), shapes, *dtypes, leaves_planes)


def add_deltas(outs: list[Tensor], x: Tensor, lora: LoraArgs) -> None:
    if x.numel() == 0 or not any(out.numel() for out in outs):
        return
    x, widths = as_matrix(x), tuple(out.shape[-1] for out in outs)
    matrices = [out if out.dim() == 2 else out.view(len(x), out.shape[-1]) for out in outs]
    with on_device_of(x):
        kernel = kernel_for(matrices, x, lora)
        triton_launch.adapt_in_place(_pool_adapters(x, widths, lora), x, matrices, kernel)


def try_one_launch(
    x: Tensor, weights: list[Weight], biases: list[Tensor | None], lora: LoraArgs
) -> list[Tensor] | None:
    """`batched_lora` through `project_kernel`, or None where that has not been chosen."""
    if x.numel() == 0:
        return None
    group = Projections(as_matrix(x), weights, biases, lora)
    with on_device_of(x):
        if (tile := group.choose_tile(leaves_planes=False)) == tuning.SEPARATE_PRODUCTS:
            return None
        dtypes, sizes = (x.dtype, lora.factors.dtype), (x.shape[-1], *group.widths)
        schemes = (each.scheme for each in weights)
        is_chained = tuning.is_chained("projections", len(group.x), *dtypes, *sizes, *schemes)
        outs = finish(_in_one_launch(group._replace(is_chained=is_chained), tile), x, is_chained)
    return [out.view(*x.shape[:-1], out.shape[1]) for out in outs]


def project(
    group: Projections, leaves_planes: bool, side_stream: torch.cuda.Stream | None
) -> list[Planes]:
    """A step's projections. Unless their readers take planes, the outputs are finished.

    On the plain path, the adapters run on `side_stream` if there is one, beside the base products.
    """
    group = group._replace(x=as_matrix(group.x))
    x, lora, is_chained = group.x, group.lora, group.is_chained
    if (tile := group.choose_tile(leaves_planes)) != tuning.SEPARATE_PRODUCTS:
        planes = _in_one_launch(group, tile)
        return planes if leaves_planes else _as_planes(finish(planes, x, is_chained))
    if lora is None:
        return _base_products(group, leaves_planes)

    adapters = _pool_adapters(x, group.widths, lora, group.pool_location)
    block_m = tuning.step_lora_rows(len(x), x.dtype, adapters.dtype)
    blocks = tuning.adapter_blocks(block_m, lora.rank_hint, x.dtype, adapters.dtype)
    shrunk = adapters.new_shrunk(x, adapters.count_splits(blocks))
    deltas = _new_deltas(group) if leaves_planes else []
    with _forked(side_stream):
        with _on(side_stream):
            triton_launch.shrink(adapters, x, shrunk, blocks, is_chained)
            if leaves_planes:
                triton_launch.expand(adapters, shrunk, deltas, blocks, is_chained, False)
        planes = _base_products(group, leaves_planes)
    if leaves_planes:
        return _with_deltas(planes, deltas, group)
    triton_launch.expand(adapters, shrunk, finish(planes, x), blocks, is_chained)
    return planes


@contextmanager
def _forked(side_stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Joins even after an error, or the allocator would reuse what the side stream still writes."""
    if side_stream is None:
        yield
        return
    side_stream.wait_stream(torch.cuda.current_stream())
    try:
        yield
    finally:
        torch.cuda.current_stream().wait_stream(side_stream)


def _on(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def _base_products(group: Projections, leaves_planes: bool) -> list[Planes]:
    """A launch for each weight: cuBLAS's for a float one, and ours for a packed one."""
    x = group.x

    def sums(weight: Weight, bias: Tensor | None) -> Tensor:
        if weight.form != Form.FLOAT:
            return triton_linear.partial_sums(x, weight, bias, group.is_chained)
        # A router may multiply in fp32, whatever its weight's dtype.
        bias = None if bias is None else bias.to(x.dtype)
        return F.linear(x, weight.values.to(x.dtype), bias)[:, None]

    planes = [Planes(sums(*each)) for each in zip(group.weights, group.biases, strict=True)]
    return planes if leaves_planes else _as_planes(finish(planes, x, group.is_chained))


def _in_one_launch(group: Projections, tile: tuning.ProjectionTile) -> list[Planes]:
    x, widths = group.x, group.widths
    splits = tuning.product_splits(len(x), widths, x.shape[1], tile)
    products = tuple(
        triton_linear.product_args(x, weight, bias, splits, tile.in_registers, group.is_chained)
        for weight, bias in zip(group.weights, group.biases, strict=True)
    )
    planes = [Planes(each.sums_ptr) for each in products]
    if group.lora is None:
        triton_launch.in_one_launch(x, products, tile, None, (), group.is_chained)
        return planes
    adapters = _pool_adapters(x, widths, group.lora, group.pool_location)
    deltas = _new_deltas(group)
    triton_launch.in_one_launch(x, products, tile, adapters, deltas, group.is_chained)
    return _with_deltas(planes, deltas, group)


def _pool_adapters(
    x: Tensor, widths: tuple[int, ...], lora: LoraArgs, location: Tensor | None = None
) -> Adapters:
    (tokens, inputs), rows = x.shape, lora.rows.ids.shape[0]
    return Adapters(
        lora_pointers(lora, location), lora.rows, num_groups=lora.table.shape[0], num_rows=rows,
        tokens_per_row=tokens // rows, num_tokens=tokens, num_inputs=inputs, widths=widths,
        rank_hint=lora.rank_hint, dtype=lora.factors.dtype,
    )  # fmt: skip


def _new_deltas(group: Projections) -> list[Tensor]:
    return [group.x.new_empty(len(group.x), width) for width in group.widths]


def _with_deltas(planes: list[Planes], deltas: list[Tensor], group: Projections) -> list[Planes]:
    (tokens, inputs), lora = group.x.shape, group.lora
    assert lora is not None
    return [
        each._replace(
            deltas=delta, lora=lora_pointers(lora, group.pool_location, projection),
            num_slots=len(lora.table), tokens_per_row=tokens // len(lora.rows.ids),
            num_inputs=inputs,
        )
        for projection, (each, delta) in enumerate(zip(planes, deltas, strict=True))
    ]  # fmt: skip


def _as_planes(outs: list[Tensor]) -> list[Planes]:
    return [Planes(out[:, None]) for out in outs]
