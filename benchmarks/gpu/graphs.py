"""Times the ops under CUDA graph replay, which leaves out the host's cost of launching them."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Comparison, Settings
from ctx2lora.bench.harness.machine import Machine
from ctx2lora.bench.harness.report import Result
from ctx2lora.bench.harness.samplers import GRAPH_CALLS, Call, copies_for
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.ops import vllm_peers
from ctx2lora_kernels import LoraPool, batched_lora, batched_lora_, experts
from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.core.native import cuda_problem
from ctx2lora_kernels.testing.cases import (
    EXPERT_TOLERANCE,
    TOLERANCE,
    ExpertCase,
    ExpertProblem,
    LoraCase,
    LoraProblem,
)

# A layer of Llama-8B, as groups of projections that share an input.
LAYER = {
    "qkv": (4096, [4096, 1024, 1024]),
    "o": (4096, [4096]),
    "gate-up": (4096, [14336, 14336]),
    "down": (14336, [4096]),
}
# Rows, adapters and rank. The first is the one that the goal is for.
BATCHES = ((32, 32, 16), (32, 1, 16), (128, 4, 16), (1, 1, 16), (32, 32, 64))
EXPERTS, EXPERT_TOKENS = (128, 8, 2048, 768), (32, 1, 2048)  # Qwen3-30B-A3B
ROUNDS = 5

LoraTimer = Callable[[str, LoraProblem], Result]


def lora_copies(p: LoraProblem) -> list[LoraPool]:
    copies = copies_for(p.pool.factors.nbytes, p.x.device) if p.x.is_cuda else 1
    return [copy.deepcopy(p.pool) for _ in range(copies)]


@torch.no_grad()
def run(
    device: torch.device, dtype: torch.dtype, machine: Machine, is_tiny: bool
) -> Iterator[Result | Target]:
    """The workloads that have a goal come first."""
    layer = {"qkv": (32, [32, 16, 16])} if is_tiny else LAYER

    def lora(op: LoraTimer, rows: int, adapters: int, rank: int) -> Iterator[Result]:
        ids = [row % adapters for row in range(rows)]
        for name, sizes in layer.items():
            problem = LoraProblem(LoraCase(ids, [rank] * adapters, *sizes), dtype, str(device))
            yield op(f"{name}, {rows} rows on {adapters} adapters of rank {rank}", problem)

    def moe(tokens: int) -> Iterator[Result]:
        case = ExpertCase([-1] * tokens, *((2, 2, 32, 16) if is_tiny else EXPERTS))
        yield _experts(f"experts, {tokens} tokens", ExpertProblem(case, dtype, str(device)))

    batches, tokens = ([(2, 2, 16)], [2]) if is_tiny else (BATCHES, EXPERT_TOKENS)
    workloads = [("batched_lora", lora(_with_product, *batches[0])), ("experts", moe(tokens[0]))]
    workloads += [("", lora(_in_place, *each)) for each in batches]
    workloads += [("", moe(each)) for each in tokens[1:]]
    for op_with_a_goal, workload in workloads:
        ours = vllm = 0.0
        for result in workload:
            yield result
            timings, milliseconds = result.timings, result.timings[OURS].milliseconds
            floor = machine.floor_milliseconds(result.bytes_moved, result.flops)
            yield Target(f"{result.workload}: share of the roofline", floor / milliseconds)
            ours += milliseconds
            vllm += timings["vLLM"].milliseconds if "vLLM" in timings else torch.nan
        if op_with_a_goal and vllm > 0:
            yield Target(f"{op_with_a_goal}: vLLM's time over ours", vllm / ours)


def _with_product(name: str, p: LoraProblem) -> Result:
    """As in vLLM's layers, its base product is one call of cuBLAS on the joined weights."""
    x, joined, limit = p.x[:, 0], torch.cat(p.weights), 2 * TOLERANCE[p.x.dtype]
    size, expected = joined.nbytes + p.pool.factors.nbytes, torch.cat(p.expected(), -1)[:, 0]
    copies = [joined.clone() for _ in range(copies_for(size, x.device) if x.is_cuda else 1)]
    comparison = Comparison(f"batched_lora, {name}", expected, _settings(p.x))

    def ours() -> list[Call]:
        return [
            partial(batched_lora, x, list(weight.split(list(p.case.widths))), pool, p.rows)
            for weight, pool in zip(copies, lora_copies(p), strict=False)
        ]

    def theirs() -> list[Call]:
        out = x.new_empty(expected.shape)

        def call(weight: Tensor, add_adapters: Call) -> Tensor:
            torch.mm(x, weight.T, out=out)
            add_adapters()
            return out

        adapters = vllm_peers.lora(p, len(copies), [out])
        return [partial(call, *each) for each in zip(copies, adapters, strict=True)]

    comparison.add_peer(OURS, "graph", ours, limit, partial(torch.cat, dim=1))
    if not vllm_peers.why_no_lora(x.device):
        comparison.add_peer("vLLM", "graph", theirs, limit)
    return comparison.result({}, size, 2 * len(x) * joined.numel())


def _in_place(name: str, p: LoraProblem) -> Result:
    device, size, pools = p.x.device, p.pool.factors.nbytes, lora_copies(p)
    expected, backends_of_ours = torch.cat(p.expected(), -1), (OURS, "triton", "cuda")
    comparison = Comparison(f"batched_lora_, {name}", expected, _settings(p.x), backends_of_ours)

    def ours(backend: Backend | None, outs: list[Tensor]) -> list[Call]:
        return [partial(batched_lora_, outs, p.x, pool, p.rows, backend=backend) for pool in pools]

    def add(peer: str, make: Callable[[list[Tensor]], list[Call]], outs: list[Tensor]) -> None:
        def read(_: None) -> Tensor:
            return torch.cat(outs, -1).view(expected.shape)

        comparison.add_peer(peer, "graph", partial(make, outs), 2 * TOLERANCE[p.x.dtype], read)

    backends: dict[str, Backend | None] = {OURS: None}
    if device.type == "cuda" and not cuda_problem():
        backends |= {"triton": "triton", "cuda": "cuda"}
    for peer, backend in backends.items():
        add(peer, partial(ours, backend), [F.linear(p.x, weight) for weight in p.weights])
    if not vllm_peers.why_no_lora(device):
        # vLLM needs one buffer, whose column ranges are the projections' outputs.
        joined = torch.cat([F.linear(p.x[:, 0], weight) for weight in p.weights], -1)
        add("vLLM", partial(vllm_peers.lora, p, len(pools)), [joined])
    empty = p.x.new_zeros(1).zero_
    comparison.add_peer("empty launch", "graph", lambda: [empty] * GRAPH_CALLS, None)
    return comparison.result({}, size, 2 * len(p.x) * size / len(p.adapters) / p.x.itemsize)


def _experts(name: str, p: ExpertProblem) -> Result:
    """Each call of a graph has other experts, so that it finds none in the cache."""
    device, count = p.x.device, len(p.up)
    comparison = Comparison(name, p.expected()[:, 0], _settings(p.x))
    routings = [(p.ids + number * count // 8) % count for number in range(8 if p.x.is_cuda else 1)]

    def calls(function: Callable[..., Tensor], kind: torch.dtype) -> list[Call]:
        return [partial(function, p.x[:, 0], i.to(kind), p.weights, p.up, p.down) for i in routings]

    limit = 2 * EXPERT_TOLERANCE[p.x.dtype]
    comparison.add_peer(OURS, "graph", partial(calls, experts, torch.int64), limit)
    if not vllm_peers.why_no_experts(device):
        comparison.add_peer("vLLM", "graph", partial(calls, vllm_peers.experts, torch.int32), limit)
    size = p.up[0].numel() + p.down[0].numel()
    read = len(p.ids.unique()) * size * p.x.itemsize
    return comparison.result({}, read, 2 * p.ids.numel() * size)


def _settings(x: Tensor) -> Settings:
    return Settings(x.dtype, x.device, ROUNDS if x.is_cuda else 1)
