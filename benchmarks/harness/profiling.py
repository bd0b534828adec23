"""A Chrome trace of a benchmark's calls, and where a model's step spends its time."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ctx2lora.bench.harness.samplers import Call, clock
from ctx2lora.io.writing import write_text

DECODE_STEPS = 4
OUTSIDE = "outside any op"
_MARK = "a step ends"

# Runs a prefill and that many decode steps, and makes the call after each.
Stepper = Callable[[int, Call], object]


class Profile:
    """The profiler records separate runs, so it disturbs no timing."""

    def __init__(self, device: torch.device) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop
        self._device, self._events = device, list[Any]()

    def add_calls(self, workload: str, calls: Mapping[str, Call]) -> None:
        with self._recording():
            for peer, call in calls.items():
                with record_function(f"{workload}: {peer}"):
                    call()
                    clock(self._device)

    def add_steps(self, workload: str, generate: Stepper) -> dict[str, dict[str, float]]:
        """Profiles a prefill and some decode steps. Returns each op's milliseconds, by phase."""
        ops, (start, prefilled, *ends) = self._marked(workload, partial(generate, DECODE_STEPS))
        return {
            "prefill": self._by_op(ops, start, prefilled, 1),
            "decode": self._by_op(ops, prefilled, ends[DECODE_STEPS - 1], DECODE_STEPS),
        }

    def add_forward(self, workload: str, forward: Call) -> dict[str, float]:
        """Profiles one pass of an encoder. Returns each op's milliseconds."""
        ops, (start, end) = self._marked(workload, lambda mark: (forward(), mark()))
        return self._by_op(ops, start, end, 1)

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}))

    def _marked(
        self, workload: str, run: Callable[[Call], object]
    ) -> tuple[list[Any], list[float]]:
        """Returns the events of a run, and the times of its start and of each call of its mark."""

        def mark() -> None:
            clock(self._device)
            with record_function(_MARK):
                pass

        with self._recording() as profiler, record_function(workload):
            mark()
            run(mark)
        events = [each for each in profiler.events() if each.name != workload]
        marks = (
            each for each in events if (each.name, each.device_type) == (_MARK, DeviceType.CPU)
        )
        times = sorted(each.time_range.start for each in marks)
        return [each for each in events if each.name != _MARK], times

    @contextmanager
    def _recording(self) -> Iterator[profile]:
        on_gpu = [ProfilerActivity.CUDA] * (self._device.type == "cuda")
        with profile(activities=[ProfilerActivity.CPU, *on_gpu], acc_events=True) as profiler:
            yield profiler
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            self._events += json.loads(path.read_bytes())["traceEvents"]

    def _by_op(
        self, events: Sequence[Any], start: float, end: float, steps: int
    ) -> dict[str, float]:
        """Sums the time by op, or on a GPU by kernel. The profiler counts in microseconds."""
        times = defaultdict[str, float](float)
        for event in (each for each in events if start <= each.time_range.start < end):
            if self._device.type != "cuda":
                times[_owner(event)] += event.self_cpu_time_total
            elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                times[event.name] += event.time_range.elapsed_us()
        times[OUTSIDE] = max(end - start - sum(times.values()), 0)
        return {op: times[op] / 1e3 / steps for op in sorted(times, key=lambda op: -times[op])}


def _owner(event: Any) -> str:
    """The name of the nearest op of ours around the event, or else of the outermost op."""
    while not event.name.startswith("ctx2lora::") and getattr(event.cpu_parent, "cpu_parent", None):
        event = event.cpu_parent
    return str(event.name)
