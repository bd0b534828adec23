"""Ways to run one adapted layer. Each takes a problem and returns calls on copies of its weights.

Grouping the rows is left out of every peer's time where it can be done once for all layers.
"""

import copy
import warnings
from collections.abc import Callable
from functools import partial

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ctx2lora.bench.harness.quantization import Quantization, as_floats
from ctx2lora.bench.harness.user_checks import Arguments, NextStep, OtherBatch, UserChecks
from ctx2lora_kernels import LoraPool, batched_lora, batched_lora_
from ctx2lora_kernels.testing.cases import LoraProblem

Call = Callable[[], Tensor]


def _bases(p: LoraProblem, x: Tensor, delta_only: bool, copies: int) -> list[Call]:
    """The copies differ in their weights alone, as a model's layers do."""
    if delta_only:
        out = x.new_zeros(*x.shape[:-1], len(p.weights[0]))
        return [lambda: out] * copies
    weight = as_floats(p.weights[0], x.dtype)
    return [partial(F.linear, x, weight.clone()) for _ in range(copies)]


def ours(p: LoraProblem, quantization: Quantization, delta_only: bool, copies: int) -> list[Call]:
    pools = [LoraPool.pack(p.adapters, dtype=p.x.dtype) for _ in range(copies)]
    if not delta_only:
        return [
            partial(batched_lora, p.x, quantization.copy(p.weights[0]), pool, p.rows)
            for pool in pools
        ]

    out = p.x.new_zeros(*p.x.shape[:-1], len(p.weights[0]))

    def call(pool: LoraPool) -> Tensor:
        batched_lora_(out, p.x, pool, p.rows)
        return out

    return [partial(call, pool) for pool in pools]


def _stacked(p: LoraProblem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A and B of all slots, padded to one rank, with the scale folded into B."""
    a = pad_sequence([sites[0].a for sites in p.adapters], batch_first=True)
    b = pad_sequence(
        [sites[0].b.T.float() * sites[0].scale for sites in p.adapters], batch_first=True
    )
    return a.to(dtype), b.mT.contiguous().to(dtype)


def user_arguments(p: LoraProblem, delta_only: bool, copies: int) -> list[Arguments]:
    """The last copy has a base of zero, which hides no error in the delta."""
    x, ids = p.x.clone(), torch.tensor(p.case.ids, device=p.x.device)
    weight, (a, b) = as_floats(p.weights[0], x.dtype), _stacked(p, x.dtype)
    factors = [1] * max(copies - 1, 1) + [0]
    return [[(x, None if delta_only else weight * f, a.clone(), b.clone(), ids)] for f in factors]


def user_checks(p: LoraProblem, delta_only: bool, expected: Tensor) -> UserChecks:
    """Checks the calls of `user_arguments`. The op is linear in x, so -x needs no new answer."""
    ids, (a, b) = torch.tensor(p.case.ids, device=p.x.device), _stacked(p, p.x.dtype)
    delta = _delta(p.x, a, b, ids)
    steps = [NextStep("x", {0: -p.x}, -expected), NextStep("x", {0: -p.x}, -delta, call=-1)]
    # The workload's ids can be guessed: all zeros, or the rows' numbers. These are neither, even
    # for one row, since the pool gains an adapter at each end. They still ascend.
    a, b = torch.cat([-a[:1], a, a[-1:]]), torch.cat([b[:1], b, -b[-1:]])
    ids = ids + 1
    if len(ids) > 1:
        ids[1], ids[-1] = ids[0], len(a) - 1
    weight = None if delta_only else p.x.new_zeros(p.weights[0].shape)
    other = OtherBatch("ids", (p.x, weight, a, b, ids), _delta(p.x, a, b, ids))
    return UserChecks(delta, steps, other)


def _delta(x: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    rows = zip(x.double(), ids.tolist(), strict=True)
    return torch.stack([row @ a[slot].double().T @ b[slot].double().T for row, slot in rows])


def gather_bmm(p: LoraProblem, dtype: torch.dtype, delta_only: bool, copies: int) -> list[Call]:
    x, ids = p.x.to(dtype), torch.tensor(p.case.ids, device=p.x.device)

    def call(base: Call, a: Tensor, b: Tensor) -> Tensor:
        return base().baddbmm_(torch.bmm(x, a.index_select(0, ids).mT), b.index_select(0, ids).mT)

    return [partial(call, base, *_stacked(p, dtype)) for base in _bases(p, x, delta_only, copies)]


def segment_loop(p: LoraProblem, dtype: torch.dtype, delta_only: bool, copies: int) -> list[Call]:
    """This needs the rows sorted by slot, which is why every workload is sorted."""
    x, counts = p.x.to(dtype), torch.tensor(p.case.ids).bincount().mul(p.case.length).tolist()

    def segments(a: Tensor, b: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(x.flatten(0, 1).split(counts), a.mT, b.mT, strict=True))

    def call(base: Call, parts: list[tuple[Tensor, ...]]) -> Tensor:
        out = base()
        for part, (tokens, down, up) in zip(out.flatten(0, 1).split(counts), parts, strict=True):
            part.addmm_(tokens @ down, up)
        return out

    bases = _bases(p, x, delta_only, copies)
    return [partial(call, base, segments(*_stacked(p, dtype))) for base in bases]


def peft_layer(p: LoraProblem, dtype: torch.dtype, copies: int) -> list[Call]:
    """Adding adapters to PEFT is slow, so this makes all the copies at once."""
    width, inputs = p.weights[0].shape
    holder = nn.ModuleDict({"layer": nn.Linear(inputs, width, bias=False, device="meta")})
    holder["layer"].weight = nn.Parameter(as_floats(p.weights[0], dtype).clone())
    for slot, (lora,) in enumerate(p.adapters):
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.scale * lora.rank, target_modules=["layer"]
        )
        with warnings.catch_warnings(action="ignore"):  # about adding a second adapter
            peft.inject_adapter_in_model(config, holder, str(slot))
        holder.get_parameter(f"layer.lora_A.{slot}.weight").copy_(lora.a)
        holder.get_parameter(f"layer.lora_B.{slot}.weight").copy_(lora.b)
    x, names = p.x.to(dtype), [str(slot) for slot in p.case.ids]
    # With one adapter PEFT has a quicker path, for the active adapter.
    options = {"adapter_names": names} if len(p.adapters) > 1 else {}
    layer = holder["layer"].to(dtype).eval()
    return [partial(copy.deepcopy(layer), x, **options) for _ in range(copies)]
