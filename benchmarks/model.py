"""Prefill and decode of a whole model, against PEFT and against the model with no adapter."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ctx2lora.adapters.adapter import KEY_PREFIX, A, Adapter, B
from ctx2lora.adapters.config import LoraConfig
from ctx2lora.bench.cases import relative_error
from ctx2lora.bench.generation import generating, peft_variants, second_logits
from ctx2lora.bench.machine import measure_machine
from ctx2lora.bench.memory import resident_bytes
from ctx2lora.bench.report import Report, Result, Target, dtype_name, require_accuracy
from ctx2lora.bench.timing import OURS, compare
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.loading import load_model
from ctx2lora.model.sites import Site
from ctx2lora.model.wrapper import MultiLoraModel

PEFT, BARE = "PEFT", "no adapter"
DECODE_STEPS = 5


@dataclass(frozen=True)
class Workload:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    adapters: int = 32
    rank: int = 16
    prompt_tokens: int = 16
    dtype: torch.dtype = torch.bfloat16


# (result, peer): how many times our time the peer should take, on the default workload.
SPEED_GOALS = {
    ("decode, batch 1", PEFT): 4.0,
    ("decode, batch 8", PEFT): 7.0,
    ("decode, batch 32", PEFT): 8.0,
    ("decode, batch 32", BARE): 1.0,
    ("prefill, batch 32", PEFT): 1.8,
}


@torch.no_grad()
def run(
    workload: Workload,
    batch_sizes: Sequence[int],
    *,
    device: torch.device,
    rounds: int,
    compiled: bool = False,
    progress: Callable[[list[int]], Iterable[int]] = iter,
) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        bench = _Bench(workload, device, Path(scratch))
        if compiled:
            bench.ours.compile(
                mode="reduce-overhead" if device.type == "cuda" else None, dynamic=False
            )
        results = [r for rows in progress(list(batch_sizes)) for r in bench.measure(rows, rounds)]
        targets = [
            Target(f"{result.workload}: speed over {peer}", result.timings[peer].times_ours, goal)
            for result in results
            for (name, peer), goal in SPEED_GOALS.items()
            if name == result.workload and workload == Workload()
        ]
        if workload.dtype != torch.float32:
            errors, dtype = results[-1].errors, dtype_name(workload.dtype)
            ratio = errors[f"{OURS} {dtype}"] / errors[f"{PEFT} {dtype}"]
            targets.append(
                Target(f"{dtype} error of the logits over PEFT's", ratio, 1.5, is_upper_limit=True)
            )
        if device.type == "cpu":
            ratio = bench.memory_ratio(max(batch_sizes))
            targets.append(
                Target("resident memory over weights and factors", ratio, 1.25, is_upper_limit=True)
            )
    title = (
        f"{workload.model}, {dtype_name(workload.dtype)}, {workload.adapters} adapters of rank "
        f"{workload.rank}, prompts of {workload.prompt_tokens} tokens"
    ) + ("; ours compiled" if compiled else "")
    return Report(title, bench.machine, results, targets)


def random_adapter(sites: Sequence[Site], rank: int, seed: int) -> Adapter:
    """Strong enough that a dropped adapter fails the check of the logits."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for site in sites:
        outputs, inputs = site.shape
        tensors[f"{KEY_PREFIX}{site.path}.{A}"] = (
            torch.randn(rank, inputs, generator=generator) * inputs**-0.5
        )
        tensors[f"{KEY_PREFIX}{site.path}.{B}"] = (
            torch.randn(outputs, rank, generator=generator) * 0.2 * rank**-0.5
        )
    targets = [site.path for site in sites]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": targets,
    }
    return Adapter._from_peft(LoraConfig(config), tensors)


class _Bench:
    def __init__(self, workload: Workload, device: torch.device, scratch: Path) -> None:
        self.workload, self.device = workload, device
        name, dtype = workload.model, workload.dtype
        self.ours = MultiLoraModel(load_model(name, dtype=dtype).to(device))
        if not self.ours.model.can_generate() or self.ours.config.is_encoder_decoder:
            raise Ctx2LoraError(f"{name} is not a causal language model")
        self.machine = measure_machine(device, dtype)
        self.head = self.ours.model.get_output_embeddings()
        self.sites = [site for site in self.ours._patch.sites if site.module is not self.head]
        self.factors = sum(workload.rank * sum(site.shape) for site in self.sites)
        self.folders = {f"adapter{i}": scratch / str(i) for i in range(workload.adapters)}
        for seed, (adapter, folder) in enumerate(self.folders.items()):
            random_adapter(self.sites, workload.rank, seed).save(folder)
            self.ours.load_adapter(folder, adapter)
        self.peft = peft_variants(name, self.folders, dtype, device)
        self.bare = {
            dtype_name(each): load_model(name, dtype=each).to(device)
            for each in {torch.float32, dtype}
        }

    def inputs(self, rows: int) -> dict[str, Any]:
        """Row i uses adapter i, around again if there are more rows than adapters."""
        size = (rows, self.workload.prompt_tokens)
        ids = torch.randint(
            self.head.weight.shape[0], size, generator=torch.Generator().manual_seed(0)
        ).to(self.device)
        names = [f"adapter{row % self.workload.adapters}" for row in range(rows)]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "adapter_names": names}

    def measure(self, rows: int, rounds: int) -> list[Result]:
        inputs, dtype = self.inputs(rows), dtype_name(self.workload.dtype)
        bare_inputs = {key: value for key, value in inputs.items() if key != "adapter_names"}
        expected = second_logits(self.peft["float32"], inputs)
        errors = {
            f"{OURS} {dtype}": relative_error(second_logits(self.ours, inputs), expected),
            f"{PEFT} {dtype}": relative_error(second_logits(self.peft[dtype], inputs), expected),
        }
        require_accuracy(f"batch {rows}", errors, 1e-3 + 3 * errors[f"{PEFT} {dtype}"])
        errors[BARE] = relative_error(second_logits(self.bare["float32"], bare_inputs), expected)
        peers = {
            OURS: {dtype: generating(self.ours, inputs, DECODE_STEPS)},
            PEFT: {v: generating(model, inputs, DECODE_STEPS) for v, model in self.peft.items()},
            BARE: {
                v: generating(model, bare_inputs, DECODE_STEPS) for v, model in self.bare.items()
            },
        }
        return [
            Result(f"{phase}, batch {rows}", timings, self._floor(rows, phase), errors)
            for phase, timings in compare(peers, rounds).items()
        ]

    def memory_ratio(self, rows: int) -> float:
        w, model = self.workload, self.ours.model
        resident = resident_bytes(
            w.model, type(model).__name__, w.dtype, self.folders, self.inputs(rows)
        )
        return resident / (
            sum(p.nbytes for p in self.ours.parameters())
            + self.factors * w.adapters * w.dtype.itemsize
        )

    def _floor(self, rows: int, phase: str) -> float:
        """Of the linear layers alone. The head sees one token a row."""
        tokens = rows * (self.workload.prompt_tokens if phase == "prefill" else 1)
        body, head = (
            sum(site.shape[0] * site.shape[1] for site in self.sites),
            self.head.weight.numel(),
        )
        read = body + head + self.factors * min(rows, self.workload.adapters)
        flops = 2 * (tokens * (body + self.factors) + rows * head)
        return self.machine.floor_milliseconds(read * self.workload.dtype.itemsize, flops)
