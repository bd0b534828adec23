"""Batched LoRA: a linear layer in which each row has its own adapter."""

from collections.abc import Sequence
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora_kernels.backends import Backend, backend_for_call, choose_backend, needs_grad
from ctx2lora_kernels.checks import check_floats, check_linear, describe, may_overlap
from ctx2lora_kernels.gpu import FUSED_MAX_RANK, choose_kernel
from ctx2lora_kernels.lora_backward import Differentiable
from ctx2lora_kernels.native import CPU_ISA, ops
from ctx2lora_kernels.pool import Entry, LoraPool, read_entry
from ctx2lora_kernels.rows import LoraArgs, RowTable, checked_lora_args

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
    """
    if isinstance(weight, Tensor):
        return batched_lora(x, [weight], pool, rows, bias=[bias], site=site, backend=backend)[0]
    weights, biases = list(weight), [None] * len(weight) if bias is None else list(bias)
    if not weights or len(biases) != len(weights):
        raise ValueError(f"got {len(weights)} weights and {len(biases)} biases")
    check_floats(x)
    for w, b in zip(weights, biases, strict=True):
        check_linear(x, w, b)
    lora = checked_lora_args(x, [w.shape for w in weights], pool, rows, site)
    run = project_with_gradients if needs_grad([x, *weights, *biases, lora.factors]) else project
    return run(x, weights, biases, lora, choose_backend(x, backend))


def batched_lora_(
    out: Tensor | Sequence[Tensor],
    x: Tensor,
    pool: LoraPool,
    rows: RowTable,
    *,
    site: int = 0,
    backend: Backend | None = None,
) -> None:
    """Adapt `out`, the result of a base layer on `x`, in place. Otherwise as `batched_lora`."""
    outs = [out] if isinstance(out, Tensor) else list(out)
    if not outs:
        raise ValueError("got no outputs")
    for each in outs:
        if each.dim() < 2 or (each.shape[:-1], each.dtype, each.device) != (
            x.shape[:-1],
            x.dtype,
            x.device,
        ):
            raise ValueError(f"out ({describe(each)}) does not match x ({describe(x)})")
        if not has_separate_rows(each):
            raise ValueError("out must be contiguous, or a matrix with contiguous rows")
        if not torch.compiler.is_compiling() and may_overlap(each, x):
            raise ValueError("out must not share memory with x")
    lora = checked_lora_args(x, [(o.shape[-1], x.shape[-1]) for o in outs], pool, rows, site)
    if needs_grad([x, *outs, lora.factors]):
        raise ValueError("the in-place form has no gradient: use batched_lora or torch.no_grad()")
    add_deltas(outs, x, lora, backend_for_call(backend, x))


def reference(base: Tensor, x: Tensor, lora: LoraArgs, projection: int) -> Tensor:
    """The definition: `base` adapted, in fp32 or wider."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    out = base.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return out
    out_by_row = out.view(len(lora.ids), -1, out.shape[-1])
    x_by_row = x.to(dtype).reshape(len(lora.ids), -1, x.shape[-1])
    for slot, fields in enumerate(lora.table[:, lora.site + projection].tolist()):
        mine = lora.ids == slot
        w = read_entry(lora.factors, Entry(*fields), (out.shape[-1], x.shape[-1]))
        y = out_by_row[mine] + w.scale * F.linear(
            F.linear(x_by_row[mine], w.a.to(dtype)), w.b.to(dtype)
        )
        y = y if w.gain is None else y * w.gain
        out_by_row[mine] = y if w.bias is None else y + w.bias
    return out


def project(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora: LoraArgs | None,
    backend: Backend,
) -> list[Tensor]:
    """`batched_lora` for callers that have checked their arguments."""
    if backend == "cpp" and not torch_is_faster(x):
        op = _linear if lora is None else _lora_linear
        return list(op(x, weights, biases, *lora or ()))
    outs = _base_products(x, weights, biases)
    if lora is None:
        return outs
    if backend == "reference":
        return [reference(out, x, lora, p).to(out.dtype) for p, out in enumerate(outs)]
    add_deltas(outs, x, lora, backend)
    return outs


def project_with_gradients(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora: LoraArgs | None,
    backend: Backend,
) -> list[Tensor]:
    def run(x: Tensor, weight: Tensor, bias: Tensor | None, lora: LoraArgs | None) -> Tensor:
        return project(x, [weight], [bias], lora, backend)[0]

    outs = []
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        own = None if lora is None else lora._replace(site=lora.site + index)
        outs.append(Differentiable.apply(x, weight, bias, own and own.factors, own, run))
    return outs


def add_deltas(outs: list[Tensor], x: Tensor, lora: LoraArgs, backend: Backend) -> None:
    """`batched_lora_` for callers that have checked their arguments."""
    if backend == "cpp" or torch.compiler.is_compiling():
        _lora_add(outs, x, *lora)
    else:
        _add_in_python(backend, outs, x, lora)  # skips the dispatcher's round trip to Python


def has_separate_rows(out: Tensor) -> bool:
    return out.is_contiguous() or (
        out.dim() == 2 and out.stride(1) == 1 and out.stride(0) >= out.shape[1]
    )


def _min_shapes_for_torch() -> dict[torch.dtype, tuple[int, int]]:
    """The fewest tokens and inputs at which the CPU's base product goes to PyTorch, by dtype."""
    if CPU_ISA == "avx512_bf16":
        # oneDNN's large products are a tenth faster. In narrow layers the deltas' pass eats that.
        return {torch.bfloat16: (256, 2048)}
    shapes = {}
    # Matrix units multiply bf16 at several times the fp32 rate, which is all that we reach here.
    features = torch.cpu.get_capabilities()
    if CPU_ISA == "avx512" and (features.get("amx_bf16") or features.get("avx512_bf16")):
        shapes[torch.bfloat16] = (16 if features.get("amx_bf16") else 64, 0)
    # The other loops are not measured to keep up with Intel's BLAS on large products.
    if CPU_ISA != "avx2":
        shapes[torch.float32] = (64, 0)
    return shapes


_MIN_SHAPES_FOR_TORCH = _min_shapes_for_torch()


def torch_is_faster(x: Tensor) -> bool:
    if (shape := _MIN_SHAPES_FOR_TORCH.get(x.dtype)) is None:
        return False
    tokens, inputs = shape
    return x.shape[-1] >= inputs and x.numel() >= tokens * x.shape[-1]


def _base_products(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    return [F.linear(x, w, b).contiguous() for w, b in zip(weights, biases, strict=True)]


def _add_in_python(backend: Backend, outs: list[Tensor], x: Tensor, lora: LoraArgs) -> None:
    tokens = x.shape[:-1].numel()
    one_dtype = x.dtype == lora.factors.dtype == outs[0].dtype
    sizes = {"tokens": tokens, "length": tokens // max(len(lora.ids), 1)}
    backend = choose_kernel(
        backend, "lora", sizes if one_dtype and len(outs) <= CUDA_MAX_PROJECTIONS else None
    )
    if backend == "cuda":
        ops.cuda_lora_add_.default(outs, x, *lora, lora.rank_hint <= FUSED_MAX_RANK)
    elif backend == "triton":
        from ctx2lora_kernels.triton_kernels import lora as kernels

        kernels.add_deltas(outs, x, lora)
    else:
        for projection, out in enumerate(outs):
            out.copy_(reference(out, x, lora, projection))


def _add_on_any_device(outs: list[Tensor], x: Tensor, *lora: Any) -> None:
    _add_in_python(choose_backend(x), outs, x, LoraArgs(*lora))


def _project_on_any_device(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], *lora: Any
) -> list[Tensor]:
    outs = _base_products(x, weights, biases)
    if lora:
        _add_on_any_device(outs, x, *lora)
    return outs


def _fake_project(x: Tensor, weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], weight.shape[0]) for weight in weights]


_linear, _lora_linear, _lora_add = (
    ops.linear.default,
    ops.lora_linear.default,
    ops.lora_add_.default,
)
for _name in ("ctx2lora::linear", "ctx2lora::lora_linear"):
    torch.library.impl(_name, "CompositeExplicitAutograd", _project_on_any_device)
    torch.library.register_fake(_name, _fake_project)
torch.library.impl("ctx2lora::lora_add_", "CompositeExplicitAutograd", _add_on_any_device)
torch.library.register_fake("ctx2lora::lora_add_", lambda *_: None)
