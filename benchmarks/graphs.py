"""Decode under CUDA graph replay, where launches cost what the GPU makes them cost and no more."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from ctx2lora.bench import vllm_peers
from ctx2lora.bench.cases import TOLERANCE, LoraCase, LoraProblem, relative_error
from ctx2lora.bench.machine import UNCACHED_BYTES, measure_machine
from ctx2lora.bench.report import Report, Result, require_accuracy
from ctx2lora.bench.targets import Target
from ctx2lora.bench.timing import OURS, Sampler, compare, rotating
from ctx2lora_kernels import batched_lora_
from ctx2lora_kernels.backends import HAS_TRITON, Backend
from ctx2lora_kernels.native import cuda_problem
from ctx2lora_kernels.pool import cloned, storage_of

# A layer of Mistral-7B, as groups of projections that share an input.
LAYER = {
    "qkv": (4096, [4096, 1024, 1024]),
    "o": (4096, [4096]),
    "gate-up": (4096, [14336, 14336]),
    "down": (14336, [4096]),
}
WORKLOADS = ((1, 16), (32, 16), (1, 64), (32, 64))  # rows, each with its own adapter, and rank
LARGE_LAUNCH_BYTES = 32e6
MAX_CALLS = 512  # in one graph
BASE = "no adapter"

Call = Callable[[], object]


def replaying(calls: Sequence[Call], device: torch.device) -> Sampler:
    """The time of one call, from replays of a graph of them all. A CPU just makes the calls."""

    def run_all() -> None:
        for call in calls:
            call()

    run_all()  # compiles, which a capture must not
    replay = run_all
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        replay = partial(_replay, graph, calls)
    sample = rotating([replay], device)
    return lambda: {"call": sample()["call"] / len(calls)}


def _replay(graph: torch.cuda.CUDAGraph, _keeps_memory_alive: Sequence[Call]) -> None:
    graph.replay()


@torch.no_grad()
def run(device: torch.device, rounds: int, dtype: torch.dtype = torch.bfloat16) -> Report:
    machine, results, steps = measure_machine(device, dtype), [], []
    for rows, rank in WORKLOADS:
        problems = {
            name: LoraProblem(
                LoraCase(range(rows), [rank] * rows, inputs, widths), dtype, str(device)
            )
            for name, (inputs, widths) in LAYER.items()
        }
        results += [
            _launch(f"{name}, {rows} rows, rank {rank}", p, rounds) for name, p in problems.items()
        ]
        steps.append(_step(f"layer, {rows} rows, rank {rank}", list(problems.values()), rounds))
    title = "Decode at Mistral-7B's shapes under graph replay"
    report = Report(
        title, measure_machine(device, dtype, machine), results + [r for r, _ in steps], []
    )
    large = [result for result in results if result.bytes_moved >= LARGE_LAUNCH_BYTES]
    targets = [
        Target(f"{r.workload}: share of the bandwidth", report.share_of_roofline(r), 0.7)
        for r in large
    ]
    return replace(report, targets=targets + [target for _, target in steps])


def _launch(name: str, p: LoraProblem, rounds: int) -> Result:
    device, size = p.x.device, storage_of(p.pool).factors.nbytes
    copies = min(MAX_CALLS, -(-UNCACHED_BYTES // 2 // size))
    pools = [cloned(p.pool) for _ in range(copies)]
    expected, errors, peers = torch.cat(p.expected(), -1), {}, {}

    def ours(backend: Backend | None, outs: list[torch.Tensor]) -> list[Call]:
        return [partial(batched_lora_, outs, p.x, pool, p.rows, backend=backend) for pool in pools]

    makers: dict[str, Callable[[list[torch.Tensor]], list[Call]]] = {OURS: partial(ours, None)}
    if device.type == "cuda":
        makers |= {"triton": partial(ours, "triton")} if HAS_TRITON else {}
        makers |= {} if cuda_problem() else {"cuda": partial(ours, "cuda")}
        makers |= {"vLLM": partial(vllm_peers.lora, p, copies)} if vllm_peers.is_usable() else {}
    for peer, make in makers.items():
        # One buffer, as vLLM needs; its column ranges are the projections' outputs.
        joined = torch.cat([F.linear(p.x[:, 0], weight) for weight in p.weights], -1)
        outs = [joined] if peer == "vLLM" else [F.linear(p.x, weight) for weight in p.weights]
        calls = make(outs)
        calls[0]()
        errors[peer] = relative_error(torch.cat(outs, -1).view(expected.shape), expected)
        require_accuracy(name, errors, 2 * TOLERANCE[p.x.dtype])
        peers[peer] = {"graph": replaying(calls, device)}
    peers["empty launch"] = {"graph": replaying([p.x.new_zeros(1).zero_] * MAX_CALLS, device)}
    return Result(name, compare(peers, rounds)["call"], size, 2 * size / p.x.itemsize, errors)


def _step(name: str, problems: list[LoraProblem], rounds: int) -> tuple[Result, Target]:
    """A layer's weights are several times the cache, so they push the factors out of it too."""

    def layer(adapted: bool) -> None:
        for p in problems:
            outs = [F.linear(p.x, weight) for weight in p.weights]
            if adapted:
                batched_lora_(outs, p.x, p.pool, p.rows)

    device = problems[0].x.device
    peers = {
        peer: {"graph": replaying([partial(layer, peer == OURS)] * 8, device)}
        for peer in (OURS, BASE)
    }
    timings = compare(peers, rounds)["call"]
    base = sum(weight.nbytes for p in problems for weight in p.weights)
    factors = sum(storage_of(p.pool).factors.nbytes for p in problems)
    overhead = (1 / timings[BASE].times_ours - 1) / (factors / base)
    return Result(name, timings, base + factors, 0, {}), Target(
        f"{name}: overhead over the adapters' share of the bytes", overhead, 1.5, True
    )
