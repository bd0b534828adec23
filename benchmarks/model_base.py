"""What the benchmarks of dense and MoE models share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ctx2lora.bench.adapters import random_adapter
from ctx2lora.bench.memory import resident_bytes
from ctx2lora.bench.report import Result
from ctx2lora.bench.targets import Target
from ctx2lora.model.loading import load_model
from ctx2lora.model.sites import Site
from ctx2lora.model.wrapper import MultiLoraModel, runtime_of

DECODE_STEPS = 5


@dataclass(frozen=True)
class Workload:
    model: str
    adapters: int
    rank: int
    batches: Sequence[tuple[int, int]]  # rows, and tokens in each prompt
    dtype: torch.dtype = torch.bfloat16


class ModelBench(ABC):
    DEFAULT: ClassVar[Workload]
    # (result, peer): the peer's time over ours on the default workload, and if that is a ceiling
    GOALS: ClassVar[Mapping[tuple[str, str], tuple[float, bool]]]

    def __init__(self, ours: MultiLoraModel, workload: Workload, scratch: Path) -> None:
        self.ours, self.workload, self.device = ours, workload, ours.device
        self.head = ours.model.get_output_embeddings()
        self.body = [site for site in runtime_of(ours).sites if site.module is not self.head]
        self.adapted = [site for site in self.body if self.adapts(site)]
        self.folders = {f"adapter{i}": scratch / str(i) for i in range(workload.adapters)}
        for seed, (adapter, folder) in enumerate(self.folders.items()):
            random_adapter(self.adapted, workload.rank, seed).save(folder)
            ours.load_adapter(folder, adapter)
        dtypes = dict.fromkeys([torch.float32, workload.dtype])
        self.stock = {
            each: load_model(workload.model, dtype=each).to(self.device) for each in dtypes
        }

    @abstractmethod
    def adapts(self, site: Site) -> bool: ...

    @abstractmethod
    def prompts(self, rows: int, length: int) -> Tensor: ...

    @abstractmethod
    def measure(self, rows: int, length: int, rounds: int) -> list[Result]: ...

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
            Target(f"{name}: {peer} over ours", result.timings[peer].times_ours, *goal)
            for result in results
            for (name, peer), goal in self.GOALS.items()
            if is_usual and name == result.workload
        ]
        if self.device.type == "cpu":
            targets.append(
                Target("resident memory over weights and factors", self._memory(), 1.25, True)
            )
        return targets

    def _memory(self) -> float:
        w, model = self.workload, self.ours.model
        _, inputs = self.inputs(*max(w.batches))
        resident = resident_bytes(w.model, type(model).__name__, w.dtype, self.folders, inputs)
        factors = sum(
            torch.Size(site.shape[:-2]).numel() * w.rank * sum(site.shape[-2:])
            for site in self.adapted
        )
        return resident / (
            sum(p.nbytes for p in model.parameters()) + factors * w.adapters * w.dtype.itemsize
        )
