"""A forward and a backward pass of one layer, with gradients to the input and to all factors."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Settings, require_accuracy
from ctx2lora.bench.harness.quantization import as_floats
from ctx2lora.bench.harness.report import Parameters, Result, dtype_name
from ctx2lora.bench.harness.samplers import call_sampler
from ctx2lora.bench.harness.timing import compare
from ctx2lora_kernels import LoraWeights
from ctx2lora_kernels.testing.cases import TOLERANCE, ExpertProblem, LoraProblem, relative_error
from ctx2lora_kernels.testing.gradient_cases import GradientProblem

PEER = "segment loop"


def measure(
    name: str,
    parameters: Parameters,
    problem: LoraProblem | ExpertProblem,
    forward_work: tuple[float, float, float],
    settings: Settings,
) -> Result:
    """`forward_work` is the forward pass's bytes, and the FLOPs of its base and of its adapters.

    The backward pass reads the same again, repeats the base's products and has twice the adapters'.
    Training runs outside CUDA graphs, so none is used here. The peer in fp32 is the check.
    """
    ours = GradientProblem(problem)
    loops = {each: _segment_loop(ours, each) for each in settings.peer_dtypes}
    pairs = zip(ours.run(), loops[torch.float32](), strict=True)
    errors = {f"{OURS} {dtype_name(settings.dtype)}": max(relative_error(*each) for each in pairs)}
    require_accuracy(name, errors, 8 * TOLERANCE[settings.dtype])
    calls: dict[str, dict[torch.dtype, Callable[[], object]]] = {
        OURS: {settings.dtype: ours.run},
        PEER: {**loops},
    }
    peers = {
        peer: {
            dtype_name(dtype): call_sampler([call], settings.device, as_graph=False)
            for dtype, call in variants.items()
        }
        for peer, variants in calls.items()
    }
    timings, (size, base, adapters) = compare(peers, settings.rounds)["call"], forward_work
    return Result(name, timings, 2 * size, 2 * base + 3 * adapters, errors, parameters)


def _segment_loop(problem: GradientProblem, dtype: torch.dtype) -> Callable[[], list[Tensor]]:
    """Autograd through a loop over the adapters, and over the experts if there are any."""
    p = problem.problem
    is_dense = isinstance(p, LoraProblem)
    stacks = [as_floats(each, dtype) for each in (p.weights if is_dense else (p.up, p.down))]
    slots = torch.tensor(p.case.ids if is_dense else p.case.slots, device=p.x.device)
    slots = slots.repeat_interleave(p.x.shape[1])

    @torch.enable_grad()
    def run() -> list[Tensor]:
        x = p.x.flatten(0, 1).to(dtype)
        # Unbinding gives a stack one gradient, where indexing would give one for each expert.
        up, *down = (
            [_by_expert(each, dtype) for each in site] for site in zip(*p.adapters, strict=True)
        )
        if is_dense:
            return problem.gradients(_adapted(x, stacks[0], up, slots, 0))
        out = torch.zeros_like(x)
        for expert in p.ids.unique().tolist():
            tokens, choices = torch.where(p.ids == expert)
            project = partial(_adapted, slots=slots[tokens], expert=expert)
            gate, hidden = project(x[tokens], stacks[0][expert], up).chunk(2, dim=1)
            y = project(F.silu(gate) * hidden, stacks[1][expert], down[0])
            out.index_add_(0, tokens, y * p.weights[tokens, choices, None].to(dtype))
        return problem.gradients(out)

    return run


_Factors = tuple[tuple[Tensor, ...], tuple[Tensor, ...], float]


def _by_expert(weights: LoraWeights, dtype: torch.dtype) -> _Factors:
    a, b = (each.to(dtype).view(-1, *each.shape[-2:]).unbind() for each in (weights.a, weights.b))
    return a, b, weights.scale


def _adapted(x: Tensor, weight: Tensor, site: list[_Factors], slots: Tensor, expert: int) -> Tensor:
    """Each run of rows that share a slot takes one pair of products."""
    used, counts = (each.tolist() for each in slots.unique_consecutive(return_counts=True))
    deltas = []
    for slot, rows in zip(used, x.split(counts), strict=True):
        a, b, scale = site[slot]
        deltas.append(F.linear(scale * F.linear(rows, a[expert]), b[expert]))
    return F.linear(x, weight) + torch.cat(deltas)
