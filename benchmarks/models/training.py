"""A training step of many adapters in one batch, against PEFT on one adapter after another."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.comparison import Settings, require_accuracy
from ctx2lora.bench.harness.processes import in_new_process
from ctx2lora.bench.harness.report import Report
from ctx2lora.bench.harness.samplers import Sampler, timed
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models.workload import real_text
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import describe_backend

CONFIG = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
ONE_ADAPTER = "one adapter"
STATE_BYTES = 16  # for each parameter: its value, its gradient and AdamW's two moments, in fp32


class Workload(NamedTuple):
    adapters: int
    rows: int  # of each adapter
    tokens: int  # in each row
    goal: float | None = None  # for PEFT's time over ours


WORKLOADS = (Workload(8, 2, 128, goal=1.5), Workload(32, 1, 32, goal=2.0))


def run(name: str, settings: Settings, show: Callable[[str], object]) -> Report:
    def figures() -> Iterator[Target]:
        for workload in WORKLOADS:
            label = f"{workload.adapters} adapters, {workload.rows}x{workload.tokens} each"
            show(label)
            yield from _speeds(name, label, workload, settings)
        show("Memory")
        yield _memory(name, WORKLOADS[0], settings)

    path = describe_backend(torch.empty(0, device=settings.device))
    return settings.report(
        f"Training adapters on {name}", f"the patched layers on {path}", figures()
    )


@torch.enable_grad()
def _timings(name: str, workload: Workload, settings: Settings) -> Any:
    ids = real_text(name, workload.adapters * workload.rows, workload.tokens).to(settings.device)
    model = MultiLoraModel(load_model(name, dtype=settings.dtype).to(settings.device))
    peft_step = _fastest_peft(name, ids.split(workload.rows), settings)
    steps = {
        OURS: _our_step(model, ids, workload.adapters),
        ONE_ADAPTER: _our_step(model, ids, 1),
        "PEFT": peft_step,
    }

    def sampler(step: Callable[[], float]) -> Sampler:
        return lambda: {"step": timed(step, settings.device)}

    # New adapters change nothing yet, so each peer's first loss must be the model's own.
    first = {peer: step() for peer, step in steps.items()}
    require_accuracy("the first loss", {OURS: abs(first[OURS] / first["PEFT"] - 1)}, 0.03)
    peers = {peer: {"": sampler(step)} for peer, step in steps.items()}
    return compare(peers, settings.rounds, screen=False)["step"]


def _fastest_peft(
    name: str, batches: tuple[Tensor, ...], settings: Settings
) -> Callable[[], float]:
    """Whole steps take long, so the dtypes are compared on one adapter's batch."""
    seconds = {}
    for dtype in settings.peer_dtypes:
        for adapter_dtype in {dtype, torch.float32}:
            step = _peft_step(name, dtype, adapter_dtype != dtype, batches[:1])
            seconds[dtype, adapter_dtype] = min(timed(step, settings.device) for _ in range(3))
    dtype, adapter_dtype = min(seconds, key=seconds.__getitem__)
    return _peft_step(name, dtype, adapter_dtype != dtype, batches)


def _speeds(name: str, label: str, workload: Workload, settings: Settings) -> Iterator[Target]:
    timings = _timings(name, workload, settings)
    yield timings[OURS].time(f"{label}: ms a step")
    yield timings["PEFT"].over_ours(f"{label}: PEFT over ours", workload.goal)
    limit = 1.15 if workload is WORKLOADS[0] else None
    yield timings[ONE_ADAPTER].ours_over_this(f"{label}: over one adapter", limit, True)


def _our_step(model: MultiLoraModel, ids: Tensor, count: int) -> Callable[[], float]:
    names = [f"{number} of {count}" for number in range(count)]
    for seed, name in enumerate(names):
        model.add_adapter(name, CONFIG, seed)
    optimiser = _adamw([each for name in names for each in model.adapter_parameters(name)])
    by_row = [name for name in names for _ in range(len(ids) // count)]
    return partial(_step, partial(model, adapter_names=by_row), optimiser, [ids])


def _peft_step(
    name: str, dtype: torch.dtype, widens: bool, batches: tuple[Tensor, ...]
) -> Callable[[], float]:
    """One adapter takes every adapter's step, which spares PEFT the switching between them."""
    base = load_model(name, dtype=dtype).to(batches[0].device)
    config: Any = CONFIG
    model = peft.get_peft_model(base, peft.LoraConfig(**config), autocast_adapter_dtype=widens)
    optimiser = _adamw([each for each in model.parameters() if each.requires_grad])
    return partial(_step, model, optimiser, batches)


def _adamw(parameters: list[Any]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-6, fused=True)


def _step(model: Callable[..., Any], optimiser: torch.optim.Optimizer, batches: Any) -> float:
    """Returns the mean loss."""
    losses = []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return float(torch.stack(losses).mean())


def _memory(name: str, workload: Workload, settings: Settings) -> Target:
    arguments = name, workload, settings.dtype, settings.device
    one, _ = in_new_process(_peak_bytes, *arguments, 1)
    many, parameters = in_new_process(_peak_bytes, *arguments, workload.adapters)
    state = (workload.adapters - 1) * parameters * (STATE_BYTES + settings.dtype.itemsize)
    label = "peak memory over that of one adapter and the others' own state"
    return Target(label, many / (one + state), 1.0, is_upper_limit=True)


def _peak_bytes(
    name: str, workload: Workload, dtype: torch.dtype, device: torch.device, count: int
) -> tuple[int, int]:
    """The peak of two steps, and the number of one adapter's parameters."""
    transformers.logging.disable_progress_bar()
    model = MultiLoraModel(load_model(name, dtype=dtype).to(device))
    ids = real_text(name, workload.adapters * workload.rows, workload.tokens).to(device)
    step = _our_step(model, ids, count)
    for _ in range(2):
        step()
    parameters = sum(each.numel() for each in model.adapter_parameters(model.adapters[0]))
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device), parameters
    # A new process's `ru_maxrss` would start at its parent's peak.
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return 1024 * int(kibibytes), parameters
