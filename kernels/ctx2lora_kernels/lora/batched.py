"""Batched LoRA: a linear layer in which each row has its own adapter."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.core.autocast import autocast_operand, is_autocast, without_autocast
from ctx2lora_kernels.core.backends import (
    HAS_TRITON,
    KERNEL_DTYPES,
    Backend,
    choose_backend,
    needs_grad,
)
from ctx2lora_kernels.core.checks import as_list, as_tensors, check_linear, check_rows, describe
from ctx2lora_kernels.core.dispatch import CudaKernel, RegisteredOp, on_triton
from ctx2lora_kernels.core.native import cuda_problem
from ctx2lora_kernels.core.overlap import overlaps, overlaps_in_trace
from ctx2lora_kernels.core.tuning import FUSED_MAX_RANK, LoraKernel, lora_kernel
from ctx2lora_kernels.lora.backward import FROZEN, Differentiable
from ctx2lora_kernels.lora.entries import Entry, read_entry
from ctx2lora_kernels.lora.pool import LoraPool
from ctx2lora_kernels.lora.row_table import LoraArgs, RowTable, checked_lora_args
from ctx2lora_kernels.lora.trainable import Trainable
from ctx2lora_kernels.quant.packed_tensor import PackedTensor, as_weight, packed_linear

CUDA_MAX_PROJECTIONS = 4  # kMaxProjections in csrc/cuda/lora.cuh


@overload
def batched_lora(
    x: Tensor,
    weight: Tensor,
    pool: LoraPool,
    rows: RowTable,
    *,
    bias: Tensor | None = None,
    site: int = 0,
    backend: Backend | None = None,
) -> Tensor: ...


@overload
def batched_lora(
    x: Tensor,
    weight: Sequence[Tensor],
    pool: LoraPool,
    rows: RowTable,
    *,
    bias: Sequence[Tensor | None] | None = None,
    site: int = 0,
    backend: Backend | None = None,
) -> list[Tensor]: ...


def batched_lora(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    pool: LoraPool,
    rows: RowTable,
    *,
    bias: Any = None,
    site: int = 0,
    backend: Backend | None = None,
) -> Tensor | list[Tensor]:
    """`F.linear(x, weight, bias)`, with each row adapted by its slot's `LoraWeights` at `site`.

    `x` is [rows, ..., in] and `weight` is [out, in]; pass `weight.T` for one stored the other way.
    A list of weights that share `x` takes one call and consecutive sites, and returns a list.
    Gradients reach `x`, the weights and biases, and the tensors that the pool was packed from.
    Autocast casts `x`, the weights and the biases, and leaves the pool as it is.
    """
    if isinstance(weight, Tensor):
        return batched_lora(x, [weight], pool, rows, bias=[bias], site=site, backend=backend)[0]
    check_rows(x)
    weights = as_tensors("weight", weight)
    biases = (
        [None] * len(weights) if bias is None else as_list("bias", bias, "a list, as weight is")
    )
    if not weights or len(biases) != len(weights):
        raise ValueError(f"got {len(weights)} weights and {len(biases)} biases")
    if is_autocast(x):
        x = autocast_operand(x)
        weights, biases = [*map(autocast_operand, weights)], [*map(autocast_operand, biases)]
    for w, b in zip(weights, biases, strict=True):
        check_linear(x, w, b)
    lora = checked_lora_args(x, [w.shape for w in weights], pool, rows, site)
    chosen, trainable = choose_backend(x, backend), pool.trainable_at(lora.site, len(weights))
    if any(trainable) or needs_grad([x, *weights, *biases]):
        return project_with_gradients(x, weights, biases, lora, trainable, chosen)
    return project(x, weights, biases, lora, chosen)


def batched_lora_(
    out: Tensor | Sequence[Tensor],
    x: Tensor,
    pool: LoraPool,
    rows: RowTable,
    *,
    site: int = 0,
    backend: Backend | None = None,
) -> None:
    """Adapt `out`, the result of a base layer on `x`, in place. Otherwise as `batched_lora`.

    `out` may be a slice of a wider output, such as the q of a fused q, k and v.
    """
    check_rows(x)
    outs = as_tensors("out", out)
    if not outs:
        raise ValueError("got no outputs")
    # Under autocast, the base layer has cast its input to the dtype of its output.
    dtype = outs[0].dtype if is_autocast(x) else x.dtype
    for each in outs:
        if (each.shape[:-1], each.dtype, each.device) != (x.shape[:-1], dtype, x.device):
            raise ValueError(f"out ({describe(each)}) does not match x ({describe(x)})")
        if not has_separate_rows(each):
            raise ValueError("out must be contiguous, or a slice of the last axis of what is")
    if not torch.compiler.is_compiling():
        _check_apart(outs, x, overlaps)
    lora = checked_lora_args(x, [(o.shape[-1], x.shape[-1]) for o in outs], pool, rows, site)
    if needs_grad([x, *outs]) or any(pool.trainable_at(lora.site, len(outs))):
        raise ValueError("the in-place form has no gradient: use batched_lora or torch.no_grad()")
    x = x if x.dtype == dtype else x.to(dtype)
    matrices = [each if each.is_contiguous() else each.view(-1, each.shape[-1]) for each in outs]
    add_op(choose_backend(x, backend), matrices, x, lora)


def lora_reference(base: Tensor, x: Tensor, lora: LoraArgs, projection: int) -> Tensor:
    """The definition: the base product `base` with each row's adapter applied, in fp32 or wider."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    out = base.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return out
    out_by_row = out.view(len(lora.rows.ids), -1, out.shape[-1])
    x_by_row = x.to(dtype).reshape(len(lora.rows.ids), -1, x.shape[-1])
    for slot, fields in enumerate(lora.table[:, lora.site + projection].tolist()):
        has_slot = lora.rows.ids == slot
        w = read_entry(lora.factors, Entry(*fields), (out.shape[-1], x.shape[-1]))
        with without_autocast(x):
            delta = F.linear(F.linear(x_by_row[has_slot], w.a.to(dtype)), w.b.to(dtype))
        y = out_by_row[has_slot] + w.scale * delta
        y = y if w.gain is None else y * w.gain
        out_by_row[has_slot] = y if w.bias is None else y + w.bias
    return out


def project(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora: LoraArgs | None,
    backend: Backend,
) -> list[Tensor]:
    """`batched_lora` for callers that have checked their arguments."""
    is_packed = any(isinstance(each, PackedTensor) for each in weights)
    if lora is None:
        if backend == "cpp" and not is_packed:
            return list(linear_op(backend, x, weights, biases))
        return _base_products(x, weights, biases, backend)
    if backend == "reference" and not (torch.compiler.is_compiling() and x.dtype in KERNEL_DTYPES):
        outs = _base_products(x, weights, biases)
        return [lora_reference(out, x, lora, p).to(out.dtype) for p, out in enumerate(outs)]
    # In a compiled graph the whole is one op, so that it can choose its kernels when it runs.
    is_one_op = backend == "cpp" or torch.compiler.is_compiling()
    if is_one_op and not is_packed:
        return list(lora_linear_op(backend, x, weights, biases, lora))
    return _adapted_products(x, weights, biases, lora, backend)


def project_with_gradients(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora: LoraArgs | None,
    trainable: Sequence[Trainable | None],
    backend: Backend,
) -> list[Tensor]:
    outs = []
    for index, (weight, bias, own) in enumerate(zip(weights, biases, trainable, strict=True)):
        at_site = None if lora is None else lora._replace(site=lora.site + index)
        operands = x, weight, bias, *(FROZEN if own is None else own)
        outs.append(Differentiable.apply(*operands, at_site, backend, _project_one))
    return outs


def adapt_with_gradients(
    base: Tensor, x: Tensor, lora: LoraArgs, trainable: Trainable | None, backend: Backend
) -> Tensor:
    """The same for a base product that another layer has computed from `x`."""
    operands = x, None, base, *(FROZEN if trainable is None else trainable)
    out: Tensor = Differentiable.apply(*operands, lora, backend, _project_one)
    return out


def _project_one(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, lora: LoraArgs | None, backend: Backend
) -> Tensor:
    if weight is not None:
        return project(x, [weight], [bias], lora, backend)[0]
    assert bias is not None
    out = bias.clone(memory_format=torch.contiguous_format)
    add_op(backend, [out], x, lora)
    return out


def has_separate_rows(out: Tensor) -> bool:
    """Whether the rows are contiguous, evenly spaced and apart, as writing in place needs."""
    if out.is_contiguous():
        return True
    axes = [each for each in zip(out.shape[:-1], out.stride()[:-1], strict=True) if each[0] != 1]
    is_even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
    is_apart = not axes or axes[-1][1] >= out.shape[-1]
    return is_even and is_apart and (out.stride(-1) == 1 or out.shape[-1] == 1)


def _check_apart(
    outs: list[Tensor], x: Tensor, overlap: Callable[[Tensor, list[Tensor]], bool]
) -> None:
    for index, out in enumerate(outs):
        if overlap(out, [x, *outs[:index]]):
            raise ValueError("out must not share memory with x, nor with another out")


def _base_products(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], backend: Backend = "reference"
) -> list[Tensor]:
    """`F.linear` without gradients."""

    def product(weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weight, PackedTensor):
            if not weight.is_transposed:  # calling the op directly skips PyTorch's dispatcher
                return packed_linear(x, weight.weight, bias)
            weight = weight.floats().to(x.dtype)
        if backend == "cpp":  # the bits of PyTorch's product change with the number of threads
            out: Tensor = linear_op(backend, x, [weight], [bias])[0]
            return out
        return F.linear(x, weight, bias)

    return [product(w, b).contiguous() for w, b in zip(weights, biases, strict=True)]


def _adapted_products(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], lora: LoraArgs, backend: Backend
) -> list[Tensor]:
    is_on_triton = backend in ("gpu", "triton") and HAS_TRITON and not torch.compiler.is_compiling()
    is_transposed = any(isinstance(each, PackedTensor) and each.is_transposed for each in weights)
    if is_on_triton and not is_transposed:
        try_one_launch = on_triton("lora.triton_batched.try_one_launch")
        if outs := try_one_launch(x, list(map(as_weight, weights)), biases, lora):
            return list(outs)
    outs = _base_products(x, weights, biases, backend)
    add_op(backend, outs, x, lora)
    return outs


def _reference_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None]
) -> list[Tensor]:
    return _base_products(x, weights, biases)


def _reference_add(outs: list[Tensor], x: Tensor, lora: LoraArgs) -> None:
    for projection, out in enumerate(outs):
        out.copy_(lora_reference(out, x, lora, projection))


def _reference_lora_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], lora: LoraArgs
) -> list[Tensor]:
    return _adapted_products(x, weights, biases, lora, choose_backend(x))


def _fake_linear(x: Tensor, weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], weight.shape[0]) for weight in weights]


def kernel_for(outs: Sequence[Tensor], x: Tensor, lora: LoraArgs) -> LoraKernel:
    tokens, outputs = x.shape[:-1].numel(), sum(out.shape[-1] for out in outs)
    adapters = max(min(len(lora.table), len(lora.rows.ids)), 1)  # an upper bound
    sizes = tokens, adapters, x.shape[-1], outputs, lora.rank_hint
    dtypes = x.dtype, lora.factors.dtype
    return lora_kernel(*sizes, *dtypes, "pool with cuda" if _has_cuda(outs, x, lora) else "pool")


def _has_cuda(outs: Sequence[Tensor], x: Tensor, lora: LoraArgs) -> bool:
    fits = len(outs) <= CUDA_MAX_PROJECTIONS and x.dtype == lora.factors.dtype == outs[0].dtype
    return fits and x.is_cuda and not cuda_problem()


def _cuda_is_faster(outs: list[Tensor], x: Tensor, lora: LoraArgs) -> bool | None:
    return kernel_for(outs, x, lora).path == "cuda" if _has_cuda(outs, x, lora) else None


linear_op = RegisteredOp("linear", _reference_linear, _fake_linear)
lora_linear_op = RegisteredOp("lora_linear", _reference_lora_linear, _fake_linear)
# `batched_lora_` for callers that have checked their arguments.
add_op = RegisteredOp(
    "lora_add_",
    _reference_add,
    lambda outs, x, _: _check_apart(outs, x, overlaps_in_trace),
    "lora.triton_batched.add_deltas",
    CudaKernel(_cuda_is_faster, lambda outs, x, lora: (lora.rank_hint <= FUSED_MAX_RANK,)),
)
