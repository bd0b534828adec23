"""The experts' time under a layout for many GPUs, measured on one device.

The device runs each GPU's share of a batch in turn, and the slowest share is the layer's time.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.engine.memory import free_bytes
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.cost.dispatch import dispatch_choices
from ctx2lora.placement.cost.time_model import Costs
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.plans.plan import Plan, layout_for
from ctx2lora.placement.plans.random_experts import random_stacks
from ctx2lora.placement.traces.trace import Trace
from ctx2lora_kernels import experts
from ctx2lora_kernels.core import describe_backend, device_name

BUDGET_SECONDS = 55.0
MOST_BATCHES = 8  # of each size, in each layer
# A small batch reads few of these weights, and even those must outgrow the last-level cache.
UNCACHED_BYTES = 1 << 30
INPUT_ROWS = 64  # distinct tokens, which repeat in a larger share
LAUNCH_CYCLES = 2_000_000  # about a millisecond, in which the host launches a share's kernels


class ShareTimer:
    """Holds one GPU's experts, of just enough layers that none stays in a cache."""

    def __init__(self, size: ExpertSize, width: int, layers: int, device: torch.device) -> None:
        layer_bytes = width * size.nbytes
        if layer_bytes > (free := free_bytes(device)):
            raise Ctx2LoraError(
                f"one GPU's {width} experts take {layer_bytes / 1e9:,.1f} GB, and "
                f"{device} has {free / 1e9:,.1f} GB free; leave --measure out"
            )
        layers = min(layers, math.ceil(min(UNCACHED_BYTES, free / 2) / layer_bytes))
        stacks = [random_stacks(width, size, device) for _ in range(layers)]
        self._stacks, self._device = cycle(stacks), device
        self._inputs = torch.randn(INPUT_ROWS, size.hidden).to(device, stacks[0].up.dtype)
        self._activation: Any = "swiglu" if size.matrices == 3 else _squared_relu
        self.description = f"{device_name(device)}, back end {describe_backend(self._inputs)}"

    @torch.no_grad()
    def seconds(self, ids: Ints) -> float:
        """`ids` is [tokens, k]. The choices of other GPUs' experts are out of range."""
        chosen = torch.tensor(ids, device=self._device)
        x = self._inputs[torch.arange(len(ids), device=self._device) % INPUT_ROWS]
        weights = torch.ones(ids.shape, device=self._device)
        run = partial(experts, x, chosen, weights, *next(self._stacks), activation=self._activation)
        if self._device.type != "cuda":
            began = time.perf_counter()
            run()
            return time.perf_counter() - began
        # An engine replays a graph, so the GPU must not be seen to wait for Python.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(self._device):
            torch.cuda._sleep(LAUNCH_CYCLES)
            start.record()
            run()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def slowest_share(self, physical: Ints, gpus: int, width: int) -> float:
        """`physical` is one batch's physical experts, [size, k].

        A disturbance only ever adds time, so the slowest share must prove to be so twice.
        """

        def share(gpu: int) -> float:
            ids = physical[(physical // width == gpu).any(1)] - gpu * width
            return self.seconds(np.where(ids < width, ids, -1)) if len(ids) else 0

        seconds, repeated = [share(gpu) for gpu in range(gpus)], set()
        while (slowest := int(np.argmax(seconds))) not in repeated:
            seconds[slowest] = min(seconds[slowest], share(slowest))
            repeated.add(slowest)
        return seconds[slowest]


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


@dataclass
class _Sample:
    """The layers of the batches of one size that have been measured so far."""

    batches: Ints
    estimates: Mapping[str, Floats]  # by plan, as `estimated_parts` gives them
    pending: list[tuple[int, int]]  # as (layer, batch), with the next one last
    done: list[tuple[int, int]] = field(default_factory=list)
    seconds: list[list[float]] = field(default_factory=list)  # [done, plans]
    spent: float = 0

    def result(self) -> dict[str, Any] | None:
        """The layers that were not reached count in proportion to their estimates."""
        if not self.done:
            return None
        layers, batches = zip(*self.done, strict=True)
        expert_ms, time_ms = {}, {}
        for (name, parts), total in zip(
            self.estimates.items(), np.sum(self.seconds, 0), strict=True
        ):
            estimated, exchanges = 1e3 * parts.mean(2).sum(1)
            expert_ms[name] = float(total * estimated / parts[0, layers, batches].sum())
            time_ms[name] = expert_ms[name] + float(exchanges)
        return {"layers": len(set(layers)), "expert_ms": expert_ms, "time_ms": time_ms}


class Meter:
    def __init__(
        self,
        plans: Mapping[str, Plan],
        trace: Trace,
        dispatch: str,
        costs: Costs,
        device: str | torch.device | None,
        progress: Callable[[str], object],
    ) -> None:
        self._layouts = {name: (layout_for(p, trace), p.nodes) for name, p in plans.items()}
        self._dispatch, self._progress = dispatch, progress
        width = max(plan.slots // plan.gpus for plan in plans.values())
        target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._timer = ShareTimer(costs.expert, width, len(trace.layers), target)
        self.description = self._timer.description
        self.note = (
            "For a measured time, the experts ran on our kernels on this device: "
            f"{self.description}. It holds for a cluster of such devices, and only its exchanges "
            "are estimated."
        )

    def run(
        self, sizes: Sequence[tuple[Ints, Mapping[str, Floats]]]
    ) -> list[dict[str, Any] | None]:
        """Takes batches of ascending sizes with their estimates, and shares the time among them.

        A size gets None if even one layer of it would take too long.
        """
        samples = [_Sample(batches, parts, _shuffled_layers(batches)) for batches, parts in sizes]
        left, per_token = BUDGET_SECONDS, 0.0
        for sample in samples:
            if per_token * sample.batches.shape[1] > left:
                break
            left -= self._measure_a_layer(sample, left)
            per_token = sample.spent / sample.batches.shape[1]
        while affordable := [s for s in samples if s.pending and 0 < s.spent < left * len(s.done)]:
            left -= self._measure_a_layer(min(affordable, key=lambda each: each.spent), left)
        return [sample.result() for sample in samples]

    def _measure_a_layer(self, sample: _Sample, left: float) -> float:
        """The plans take turns, so that a change of the machine's speed hits them alike."""
        size, began = sample.batches.shape[1], time.monotonic()
        self._progress(f"Measuring batches of {size:,} tokens; at most {max(left, 1):.0f} s to go")
        sample.done.append(sample.pending.pop())
        (layer, batch), seconds = sample.done[-1], []
        for name in sample.estimates:
            layout, nodes = self._layouts[name]
            ids = sample.batches[:, :, layer]
            physical = dispatch_choices(ids, layout[layer], self._dispatch, nodes)[batch]
            seconds.append(self._timer.slowest_share(physical, *layout.shape[1:]))
        sample.seconds.append(seconds)
        sample.spent += (spent := time.monotonic() - began)
        return spent


def _shuffled_layers(batches: Ints) -> list[tuple[int, int]]:
    """Every layer comes once before any comes again, with another batch."""
    count, order = len(batches), np.random.default_rng(0).permutation(batches.shape[2]).tolist()
    turns = range(min(count, MOST_BATCHES))
    return [(layer, (turn + 7 * layer) % count) for turn in turns for layer in order]
