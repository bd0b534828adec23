"""The three MoE ops on one layer, against transformers' implementations and the roofline."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from ctx2lora.bench import vllm_peers
from ctx2lora.bench.cases import EXPERT_TOLERANCE, ExpertCase, ExpertProblem, relative_error
from ctx2lora.bench.machine import UNCACHED_BYTES, measure_machine
from ctx2lora.bench.moe_routing import RECORDED_K as K
from ctx2lora.bench.moe_routing import real_routing, uniform_routing
from ctx2lora.bench.report import (
    Progress,
    Report,
    Result,
    chosen_shapes,
    dtype_name,
    require_accuracy,
)
from ctx2lora.bench.timing import OURS, Sampler, compare, rotating
from ctx2lora_kernels import experts, route, sort_by_expert

# name: (experts, hidden size, expert width)
SHAPES = {
    "granite": (32, 1024, 512),
    "qwen3-30b-a3b": (128, 2048, 768),
    "qwen3-235b-a22b": (128, 4096, 1536),
}
DEFAULT_SHAPES = ("granite", "qwen3-30b-a3b")  # the largest takes 25 GB with its fp32 copy
ROUTINGS = {"real": real_routing, "uniform": uniform_routing}
BATCHES = 24  # different routings to take turns among
MAX_COPIED_BYTES = 2**32  # batched_mm copies an expert for every pair; above this it is left out


@torch.no_grad()
def run(
    shapes: Sequence[str],
    tokens: Sequence[int],
    *,
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
    progress: Progress,
) -> Report:
    machine, results, layer = measure_machine(device, dtype), [], None
    for shape, count in progress(
        list(product(chosen_shapes(shapes or DEFAULT_SHAPES, SHAPES), tokens))
    ):
        if layer is None or layer.name != shape:
            layer = None  # frees its weights first
            layer = Layer(shape, *SHAPES[shape], dtype, device)
        results += layer.measure(count, rounds)
    return Report(
        f"A MoE layer, {dtype_name(dtype)}", measure_machine(device, dtype, machine), results, []
    )


def stock_route(logits: Tensor) -> tuple[Tensor, Tensor]:
    """As Qwen's, Mixtral's and OLMoE's routers do it."""
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(K)
    return weights / weights.sum(-1, keepdim=True), ids


def stock_sort(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `grouped_mm` does it."""
    keys, order = ids.flatten().sort()
    counts = torch.histc(keys.float() if keys.is_cpu else keys.int(), count, 0, count - 1)
    return order, counts, counts.cumsum(0, dtype=torch.int32)


class Layer:
    def __init__(
        self,
        name: str,
        count: int,
        hidden: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.name, self._count, self._dtype, self._device = name, count, dtype, device
        self._problem = ExpertProblem(ExpertCase([-1], count, K, hidden, width), dtype, str(device))
        self._expert_size = 3 * hidden * width
        self._config = Qwen3MoeConfig(
            num_experts=count, hidden_size=hidden, moe_intermediate_size=width
        )
        self._copies = {
            each: self._copy_weights(each) for each in dict.fromkeys([torch.float32, dtype])
        }

    def measure(self, tokens: int, rounds: int) -> list[Result]:
        results = [self._route(tokens, rounds)]
        for routing, draw in ROUTINGS.items():
            batches = [
                draw(tokens, self._count, batch).to(self._device) for batch in range(BATCHES)
            ]
            label = f"{self.name} {tokens} {routing}"
            results += [self._sort(label, batches, rounds), self._experts(label, batches, rounds)]
        return results

    def _copy_weights(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        p, size = self._problem, self._count * self._expert_size * dtype.itemsize
        return [
            (p.up.to(dtype, copy=i > 0), p.down.to(dtype, copy=i > 0))
            for i in range(-(-UNCACHED_BYTES // size))
        ]

    def _route(self, tokens: int, rounds: int) -> Result:
        name = f"route {self.name} {tokens}"
        logits = torch.randn(tokens, self._count, device=self._device).to(self._dtype)
        calls = {
            OURS: partial(route, logits, K, renormalize=True),
            "eager": partial(stock_route, logits),
        }
        errors = {OURS: relative_error(calls[OURS]()[0], calls["eager"]()[0])}
        require_accuracy(name, errors, 1e-5)
        return Result(name, self._time(calls, rounds), logits.nbytes + 12 * K * tokens, 0, errors)

    def _sort(self, label: str, batches: list[Tensor], rounds: int) -> Result:
        name, ids = f"sort {label}", batches[0]
        calls = {
            OURS: partial(sort_by_expert, ids, self._count),
            "grouped_mm": partial(stock_sort, ids, self._count),
        }
        errors = {OURS: relative_error(calls[OURS]()[0], ids.flatten().argsort(stable=True))}
        require_accuracy(name, errors, 0)
        return Result(name, self._time(calls, rounds), 12 * ids.numel(), 0, errors)

    def _time(self, calls: dict[str, Any], rounds: int) -> Any:
        """Cached inputs are the real case for these: the step before has just written them."""
        peers = {
            peer: {dtype_name(self._dtype): rotating([call], self._device)}
            for peer, call in calls.items()
        }
        return compare(peers, rounds)["call"]

    def _experts(self, label: str, batches: list[Tensor], rounds: int) -> Result:
        name, p, pairs = f"experts {label}", self._problem, batches[0].numel()
        p.case = ExpertCase([-1] * len(batches[0]), self._count, K, p.case.hidden, p.case.width)
        p.x = torch.randn(len(batches[0]), 1, p.case.hidden, device=self._device).to(self._dtype)
        p.ids, p.weights = (
            batches[0],
            torch.randn(batches[0].shape, device=self._device).softmax(-1),
        )
        expected, errors = p.expected()[:, 0], {}
        peers: dict[str, dict[str, Sampler]] = {}

        def enter(peer: str, dtype: torch.dtype, layers: list[Callable[..., Tensor]]) -> None:
            x, weights = p.x[:, 0].to(dtype), p.weights.to(dtype)
            calls = [partial(layer, x, ids, weights) for ids, layer in zip(batches, cycle(layers))]
            errors[f"{peer} {dtype_name(dtype)}"] = relative_error(calls[0](), expected)
            require_accuracy(
                name, errors, EXPERT_TOLERANCE[self._dtype] * (1 if peer == OURS else 2)
            )
            peers.setdefault(peer, {})[dtype_name(dtype)] = rotating(calls, self._device)

        enter(
            OURS,
            self._dtype,
            [partial(experts, up=up, down=down) for up, down in self._copies[self._dtype]],
        )
        for peer, (dtype, copies) in product(
            ("eager", "grouped_mm", "batched_mm"), self._copies.items()
        ):
            if (
                peer != "batched_mm"
                or pairs * self._expert_size * dtype.itemsize <= MAX_COPIED_BYTES
            ):
                enter(peer, dtype, [self._stock_module(peer, *weights) for weights in copies])
        if self._device.type == "cuda" and not vllm_peers.experts_problem(self._device):
            enter(
                "vLLM",
                self._dtype,
                [
                    partial(vllm_peers.experts, up=up, down=down)
                    for up, down in self._copies[self._dtype]
                ],
            )
        used = sum(len(ids.unique()) for ids in batches) / len(batches)
        work = (used * self._expert_size * self._dtype.itemsize, 2 * pairs * self._expert_size)
        return Result(name, compare(peers, rounds)["call"], *work, errors)

    def _stock_module(self, implementation: str, up: Tensor, down: Tensor) -> Any:
        config = copy.copy(self._config)
        config._experts_implementation = implementation
        with torch.device("meta"):
            module = Qwen3MoeExperts(config)
        module.gate_up_proj, module.down_proj = nn.Parameter(up), nn.Parameter(down)
        return module
