"""What is installed, and whether every back end that is available agrees with the reference."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.bench.harness.machine import versions
from ctx2lora.errors import first_line
from ctx2lora_kernels import batched_lora, route, sort_by_expert
from ctx2lora_kernels.attention import decode_op
from ctx2lora_kernels.core import (
    CPU_ISA,
    HAS_TRITON,
    KERNEL_DTYPES,
    Backend,
    Key,
    choose_backend,
    choose_kernel,
    cuda_problem,
    current_card,
    device_name,
    table_for,
    toolchain_problem,
    trying,
)
from ctx2lora_kernels.layers import (
    LogitRules,
    RuledRow,
    RuleTable,
    Sampling,
    apply_masks,
    apply_rules,
    rms_norm_op,
    sample,
    swiglu_op,
)
from ctx2lora_kernels.quant import as_weight, packed_linear_op
from ctx2lora_kernels.step import CpuProgram, reference_step
from ctx2lora_kernels.testing import (
    EXPERT_TOLERANCE,
    STEP_TOLERANCE,
    ExpertCase,
    ExpertProblem,
    GradientProblem,
    LoraCase,
    LoraProblem,
    Spans,
    StepCase,
    StepProblem,
    random_packed,
    relative_error,
)


@dataclass(frozen=True)
class OpCheck:
    op: str
    backend: str
    is_default: bool
    error: float | None  # the largest over the dtypes
    failure: str | None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    device: str
    cpu_instructions: str
    unavailable: dict[str, str]
    checks: list[OpCheck]
    tuning: str  # of the GPU kernels
    toolchain_problem: str  # why Triton cannot build its launcher, or ""


def _lora(case: LoraCase, dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    p = LoraProblem(case, dtype, device)
    return batched_lora(p.x, p.weights, p.pool, p.rows, bias=p.biases, backend=backend)


def _gradients(
    case: LoraCase | ExpertCase, dtype: torch.dtype, device: str, backend: Backend
) -> list[Tensor]:
    kind: Any = LoraProblem if isinstance(case, LoraCase) else ExpertProblem
    return GradientProblem(kind(case, dtype, device)).run(backend)


def _logits(dtype: torch.dtype, device: str) -> Tensor:
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def _route(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    logits = _logits(dtype, device)
    return [*route(logits, 6, groups=8, top_groups=3, renormalize=True, backend=backend)]


def _sort(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    return [*sort_by_expert(_logits(dtype, device).topk(6).indices - 1, 60, backend=backend)]


def _experts(case: ExpertCase, dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    return [ExpertProblem(case, dtype, device).run(backend)]


def _packed(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    """Runs each packed form, at sizes that reach each of the GPU's tiles."""
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    sizes = {"Q4_K": 3, "NF4": 20, "block FP8": 1, "Q6_K": 16, "GPTQ": 256}
    return [
        packed_linear_op(
            backend, x[:tokens], as_weight(random_packed(name, (40, 512), dtype, device)), None
        )
        for name, tokens in sizes.items()
    ]


def _sample(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    """The logits after a mask and the rules, and draws from before and after.

    A row spans two of the GPU's splits, and the penalties count a token that is on the device.
    """
    logits = 3 * torch.randn(5, 5000, generator=torch.Generator().manual_seed(0))
    best = logits[2].topk(6).indices.tolist()
    settings = [Sampling(), Sampling(1.0), Sampling(0.7, top_p=0.8), Sampling(1.3, min_p=0.1)]
    settings += [Sampling(1.5, min_p=0.01, top_k=40, top_p=0.9)]
    logits, uniforms = logits.to(device, dtype), [0, 0.31, 0.62, 0.9, 0.45]
    greedy = sample(backend, logits[:1], settings[:1], [0])
    apply_masks(backend, logits, {1: bytes(range(256)) * 2})
    rules = LogitRules({best[0]: -2.0}, best[1:2], best[2:3], 5, 1.3, 0.4, 0.2)
    table, ruled = RuleTable(rules, best[3:5], best[4:], logits), logits.float()
    apply_rules(backend, ruled, [RuledRow(2, table, 3, -1)], torch.tensor(best[5:], device=device))
    return [greedy, ruled.softmax(1), sample(backend, ruled, settings, uniforms)]


def _step(
    case: StepCase, spans: Spans, dtype: torch.dtype, device: str, backend: Backend
) -> list[Tensor]:
    """The logits, and the cache."""
    problem = StepProblem(case, dtype, device)
    cache, step, lora = problem.arguments(spans)
    if backend == "triton":  # as the runner calls it
        from ctx2lora_kernels.step import gpu

        options = gpu.Options(is_decode=len(step.token_ids) == len(spans))
        logits = gpu.GpuProgram(problem.program).run(cache, step, lora, options)
    elif backend == "cpp":
        logits = CpuProgram(problem.program).run(cache, step, lora)
    else:
        logits = reference_step(problem.program, cache, step, lora)
    return [logits.float(), *(each.nan_to_num() for each in cache)]


def _patched_layers(dtype: torch.dtype, device: str, backend: Backend) -> list[Tensor]:
    x = _logits(dtype, device)
    heads = x.view(2, 2, 2, 64)
    return [
        rms_norm_op(backend, x, x[0], 1.0, 1e-5),
        swiglu_op(backend, x, x.flip(0)),
        decode_op(backend, heads[:, :, :1], heads, heads.flip(2), None, 0.1),
    ]


class _CheckedOp(NamedTuple):
    run: Callable[..., list[Tensor]]
    cuda_is_faster: bool | None = None  # None where there is no CUDA kernel
    is_on_gpu: bool = True
    is_step: bool = False


class _Choice(NamedTuple):
    """An entry of the tuning table, without its sizes."""

    kernel: str
    dtype: str
    choice: tuple[Any, ...]


def _step_op(spans: Spans, **changes: Any) -> _CheckedOp:
    case = StepCase(2, 1, hidden=64, width=48, expert_width=16, layers=1)
    return _CheckedOp(partial(_step, replace(case, **changes), spans), is_step=True)


_ROWS = [1, -1, 0]
_OPS = {
    "batched_lora, decode": _CheckedOp(
        partial(_lora, LoraCase(_ROWS, [4, 16], 256, [512, 64], gain_and_bias=True)), True
    ),
    "batched_lora, high rank": _CheckedOp(
        partial(_lora, LoraCase(_ROWS, [24, 96], 1024, [256])), True
    ),
    "batched_lora, prefill": _CheckedOp(
        partial(_lora, LoraCase(_ROWS, [4, 32], 256, [256], length=48)), False
    ),
    "route": _CheckedOp(_route, True),
    "sort_by_expert": _CheckedOp(_sort, True),
    "experts": _CheckedOp(
        partial(
            _experts, ExpertCase([0, -1, 1], 8, 2, 128, 64, length=5, ranks=[4, 16], biased=True)
        )
    ),
    "experts in block FP8": _CheckedOp(
        partial(_experts, ExpertCase([0, -1], 2, 2, 160, 32, ranks=[4], scheme="block FP8"))
    ),
    "batched_lora, backward": _CheckedOp(
        partial(_gradients, LoraCase(_ROWS, [4, 32], 256, [192], length=40))
    ),
    "experts, backward": _CheckedOp(
        partial(_gradients, ExpertCase([0, -1, 1], 4, 2, 64, 32, length=5, ranks=[4, 16]))
    ),
    "packed products": _CheckedOp(_packed),
    "sample": _CheckedOp(_sample),
    "step in decode: attention, norms, rotary, gate": _step_op([(9, 1), (0, 1), (16, 1)]),
    "step in decode: attention split over a long context": _step_op([(600, 1)], is_plain=True),
    "step in prefill: attention, norms, rotary, gate": _step_op([(0, 14), (20, 4)]),
    "step in prefill: a window and a soft cap": _step_op([(9, 16)], window=7, softcap=3.0),
    "step with experts": _step_op([(4, 1), (0, 1)], experts=2),
    "step with sinks and a clamped gate": _step_op([(4, 2)], experts=2, is_gpt_oss=True),
    "step with a convolution and a delta rule": _step_op(
        [(9, 1), (3, 20)], layers=2, delta=(1, 2, 16, 16)
    ),
    "step with packed weights": _step_op([(4, 1)], is_plain=True, schemes=["Q4_0", "Q8_0"]),
    "patched layers: norm, gate, attention": _CheckedOp(_patched_layers, is_on_gpu=False),
}


def diagnose(device: torch.device) -> Diagnosis:
    unavailable = _unavailable(device)
    if device.type == "cuda":
        torch.cuda.set_device(torch.empty(0, device=device).device)
    problem = toolchain_problem() if device.type == "cuda" and HAS_TRITON else ""
    if problem:
        unavailable["triton"] = problem
    found, table = list(checks(device, left_out=unavailable)), table_for(current_card().name)
    chosen, tuning = {_choice_of(*each) for each in table.entries.items() if each[1]}, table.origin
    if chosen and "triton" not in unavailable:
        reached: set[_Choice] = set()
        found += filter(None, (_as_tuned(name, device, chosen, reached) for name in _OPS))
        tuning += (
            f"; of the {len(chosen)} candidates among them, {len(reached)} fit the small shapes "
            'below and are checked "as tuned"'
        )
    return Diagnosis(versions(), device_name(device), CPU_ISA, unavailable, found, tuning, problem)


def checks(
    device: torch.device,
    dtypes: Sequence[torch.dtype] = KERNEL_DTYPES,
    part: slice = slice(None),
    on_cpu: bool = True,
    left_out: Collection[str] = (),
) -> Iterator[OpCheck]:
    chosen = choose_backend(torch.empty(0, device=device))
    on_gpu = [name for name in ("triton", "cuda") if name not in {*_unavailable(device), *left_out}]
    backends: list[Any] = ["cpp"] * on_cpu + on_gpu
    for (name, op), backend in product(list(_OPS.items())[part], backends):
        has_kernel = op.is_on_gpu and (backend == "triton" or op.cuda_is_faster is not None)
        if backend == "cpp" or has_kernel:
            is_default = backend == choose_kernel(chosen, name, op.cuda_is_faster)
            where = "cpu" if backend == "cpp" else str(device)
            yield OpCheck(name, backend, is_default, *_compare(op, where, backend, dtypes))


def _as_tuned(
    name: str, device: torch.device, chosen: set[_Choice], reached: set[_Choice]
) -> OpCheck | None:
    """The op with each candidate that it is offered and that the table holds for any shape.

    The table's own keys are for a model's shapes, which these ops never ask for.
    """
    op, forced, tried = _OPS[name], dict[Key, tuple[Any, ...]](), set[_Choice]()
    check: OpCheck | None = None
    dtypes = [each for each in KERNEL_DTYPES if any(str(each) == one.dtype for one in chosen)]
    while op.is_on_gpu and not (check and check.failure):
        with trying(forced) as trial:
            result = _compare(op, str(device), "triton", dtypes)
        if forced:
            check = OpCheck(f"{name}, as tuned", "triton", False, *result)
            reached |= {_choice_of(key, forced[key]) for key in forced.keys() & trial.asked}
        # A choice may bring further keys into play, so this goes on until nothing is new.
        fresh = {
            key: each
            for key, candidates in trial.asked.items()
            for each in candidates[1:]
            if _choice_of(key, each) in chosen - tried
        }
        if not fresh:
            break
        tried |= {_choice_of(*each) for each in fresh.items()}
        forced = forced | fresh
    return check


def _choice_of(key: Key, choice: tuple[Any, ...]) -> _Choice:
    return _Choice(key.kernel, f"torch.{key.shape.rpartition(' ')[2]}", choice)


def _unavailable(device: torch.device) -> dict[str, str]:
    problems = dict.fromkeys(("triton", "cuda"), "the device is not a GPU")
    if device.type == "cuda":
        problems = {
            "triton": "" if HAS_TRITON else "triton is not installed",
            "cuda": cuda_problem(),
        }
    elif choose_backend(torch.empty(0)) == "triton":  # in its interpreter
        del problems["triton"]
    return {name: problem for name, problem in problems.items() if problem}


@torch.no_grad()
def _compare(
    op: _CheckedOp, where: str, backend: Backend, dtypes: Sequence[torch.dtype]
) -> tuple[float | None, str | None]:
    worst = 0.0
    for dtype in dtypes:
        if (where, backend, dtype) == ("cpu", "triton", torch.bfloat16):
            continue  # the interpreter multiplies the bits of bf16 as integers
        try:
            pairs = list(
                zip(op.run(dtype, where, backend), op.run(dtype, where, "reference"), strict=True)
            )
        except Exception as error:  # a kernel that does not compile or launch is a finding too
            return None, f"{dtype}: {first_line(error)}"
        for ours, expected in pairs:
            difference = relative_error(ours, expected)
            # Both sides round, so all ops get the experts' looser limit. Integers must be equal.
            limit = STEP_TOLERANCE[dtype] if op.is_step else EXPERT_TOLERANCE.get(expected.dtype, 0)
            if not difference <= limit:
                return None, f"{dtype}: differs from the reference by {difference:.2g}"
            worst = max(worst, difference)
    return worst, None
