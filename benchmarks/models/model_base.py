"""What the benchmarks of dense and MoE models share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ctx2lora.bench.harness.profiling import Stepper
from ctx2lora.bench.harness.random_adapters import random_adapter
from ctx2lora.bench.harness.report import Result
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import generate_steps, generating, path_of
from ctx2lora.bench.models.memory import resident_bytes
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.checkpoints.origin import gguf_path
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
from ctx2lora.model.sites import Site
from ctx2lora.wrapper import MultiLoraModel

DECODE_STEPS = 5


@dataclass(frozen=True)
class Workload:
    model: str
    adapters: int
    rank: int
    batches: Sequence[tuple[int, int]]  # rows, and tokens in each prompt
    dtype: torch.dtype = torch.bfloat16
    quantize: str | None = None
    activations: str | None = None


class ModelBench(ABC):
    DEFAULT: ClassVar[Workload]
    # (result, peer): the peer's time over ours on the default workload, and if that is a ceiling
    GOALS: ClassVar[Mapping[tuple[str, str], tuple[float, bool]]]
    TIMES_ADAPTERS: ClassVar = True

    @classmethod
    def usual_workload(cls, model: str) -> Workload:
        return cls.DEFAULT

    def __init__(self, ours: MultiLoraModel, workload: Workload, scratch: Path) -> None:
        self.ours, self.workload, self.device = ours, workload, ours.device
        self.head = ours.model.get_output_embeddings()
        self.body = [site for site in ours.runtime.sites if site.module is not self.head]
        self.adapted = [site for site in self.body if self.adapts(site)]
        self.folders = {f"adapter{i}": scratch / str(i) for i in range(workload.adapters)}
        for seed, (adapter, folder) in enumerate(self.folders.items()):
            random_adapter(self.adapted, workload.rank, seed).save(folder)
            ours.load_adapter(folder, adapter)

    @cached_property
    def stock(self) -> dict[torch.dtype, Any]:
        dtypes = dict.fromkeys([torch.float32, self.workload.dtype])
        return {
            each: load_model(self.workload.model, dtype=each).to(self.device) for each in dtypes
        }

    @property
    def path(self) -> str:
        return path_of(self.ours)

    def close(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def adapts(self, site: Site) -> bool: ...

    @abstractmethod
    def prompts(self, rows: int, length: int) -> Tensor: ...

    @abstractmethod
    def measure(self, rows: int, length: int, rounds: int) -> list[Result]: ...

    def stepper(self, rows: int, length: int) -> Stepper:
        """Of what is timed as ours."""
        inputs = self.inputs(rows, length)[self.TIMES_ADAPTERS]
        return lambda steps, mark: generate_steps(self.ours, inputs, 1 + steps, lambda _: mark())

    def inputs(self, rows: int, length: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Without adapters, and with adapter i on row i, around again if they run out."""
        ids = self.prompts(rows, length).to(self.device)
        bare = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return bare, bare | {
            "adapter_names": [f"adapter{i % len(self.folders)}" for i in range(rows)]
        }

    def targets(self, results: list[Result]) -> list[Target]:
        w, usual = self.workload, self.DEFAULT
        is_usual = (w.model, w.adapters, w.rank, w.dtype) == (
            usual.model,
            usual.adapters,
            usual.rank,
            usual.dtype,
        )
        targets = [
            result.timings[peer].over_ours(f"{name}: {peer} over ours", *goal)
            for result in results
            for (name, peer), goal in self.GOALS.items()
            if is_usual and name == result.workload
        ]
        if self.device.type == "cpu":
            memory = self.memory_over_need(on_engine=False)
            targets.append(Target("resident memory over weights and factors", memory, 1.25, True))
        return targets

    def memory_over_need(self, on_engine: bool) -> float:
        w, model = self.workload, self.ours.model
        _, inputs = self.inputs(*max(w.batches))
        options = {"dtype": w.dtype, "quantize": w.quantize, "activations": w.activations}
        resident, blocks = resident_bytes(
            w.model, type(model).__name__, options, self.folders, inputs, on_engine
        )
        factors = sum(
            torch.Size(site.shape[:-2]).numel() * self._factors(site) for site in self.adapted
        )
        file = None if w.quantize else gguf_path(model)
        weights = file.stat().st_size if file else sum(p.nbytes for p in model.parameters())
        return resident / (weights + factors * w.adapters * w.dtype.itemsize + blocks)

    def work(self, inputs: dict[str, Any], has_adapters: bool) -> dict[str, tuple[float, float]]:
        """Bytes and FLOPs by phase, of the linear layers and of the experts that this text uses.

        The head sees one token a row. Attention is left out, so the floor is too low for long rows.
        """
        experts: dict[Any, list[Tensor]] = {s.module: [] for s in self.body if len(s.shape) == 3}
        hooks = [
            m.register_forward_pre_hook(lambda m, args: experts[m].append(args[1])) for m in experts
        ]
        if hooks:
            generating(self.ours, inputs | {"disable_compile": True}, 1)()
        for hook in hooks:
            hook.remove()
        (rows, length), work = inputs["input_ids"].shape, {}
        for step, (phase, tokens) in enumerate([("prefill", rows * length), ("decode", rows)]):
            read, products = self.head.weight.nbytes, rows * self.head.weight.numel()
            for site in self.body:
                size = site.shape[-2] * site.shape[-1]
                factors = self._factors(site) if has_adapters and self.adapts(site) else 0
                ids = experts[site.module][step] if site.module in experts else torch.zeros(tokens)
                by_adapter = ids.view(rows, -1)[: self.workload.adapters]
                weight = getattr(site.module, site.parameter)
                read += size * len(ids.unique()) * weight.nbytes / weight.numel()
                used = sum(len(row.unique()) for row in by_adapter)
                read += factors * used * self.workload.dtype.itemsize
                products += (size + factors) * ids.numel()
            work[phase] = (read, 2.0 * products)
        return work

    def _factors(self, site: Site) -> int:
        """Of one adapter, on a layer or on one of its experts."""
        return self.workload.rank * sum(site.shape[-2:])


def real_text(model: str, rows: int, length: int) -> Tensor:
    """Row i starts at passage i, and runs on into the next if it has to."""
    text = (files("ctx2lora.bench") / "data" / "passages.json").read_text(encoding="utf-8")
    passages = load_tokenizer(model)(json.loads(text)).input_ids
    streams = (chain.from_iterable(islice(cycle(passages), row, None)) for row in range(rows))
    return torch.tensor([list(islice(stream, length)) for stream in streams])
