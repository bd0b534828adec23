"""Prefill and decode of a whole model."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from ctx2lora.bench.harness.comparison import Settings
from ctx2lora.bench.harness.report import Parameters, Report, Result
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.model_base import ModelBench, Workload
from ctx2lora.bench.models.model_dense import DenseBench
from ctx2lora.bench.models.model_engine import EngineBench, packed_bits
from ctx2lora.bench.models.model_moe import MoeBench
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.testing.packed_cases import Packing


@torch.no_grad()
def run(
    name: str | None,
    settings: Settings,
    *,
    adapters: int | None,
    rank: int | None,
    batches: Sequence[tuple[int, int]],
    quantize: str | None,
    activations: str | None,
    compiled: bool,
    llama_cpp: bool,
) -> Report:
    """What is not given is as in the default workload for that kind of model."""
    dtype, device = settings.dtype, settings.device
    peer_bench = _llama_cpp_bench(device, compiled) if llama_cpp else None
    name = name or DenseBench.DEFAULT.model
    ours = MultiLoraModel(
        load_model(name, dtype=dtype, quantize=quantize, activations=activations).to(device)
    )
    if not ours.model.can_generate() or ours.config.is_encoder_decoder:
        raise Ctx2LoraError(f"{name} is not a causal language model")
    kind: type[ModelBench] = (
        MoeBench if any(len(site.shape) == 3 for site in ours.runtime.sites) else DenseBench
    )
    if packed_bits(ours) and compiled:
        raise Ctx2LoraError("a quantised model is timed on the engine, so without --compile")
    kind = peer_bench or (EngineBench if packed_bits(ours) else kind)
    usual = kind.usual_workload(name)
    workload = Workload(
        name,
        adapters or usual.adapters,
        rank or usual.rank,
        batches or usual.batches,
        dtype,
        quantize,
        activations,
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(kind(ours, workload, Path(scratch))) as bench,
    ):
        if compiled:
            ours.compile(mode="reduce-overhead" if device.type == "cuda" else None, dynamic=False)
        path = "patched layers, compiled" if compiled else bench.path
        report = settings.report(
            f"{name}{Packing(quantize, bool(activations))}", path, _figures(bench, settings)
        )
    return replace(
        report, title=f"{report.title}, {workload.adapters} adapters of rank {workload.rank}"
    )


def _figures(bench: ModelBench, settings: Settings) -> Iterator[Result | Target]:
    results = []
    for rows, length in settings.progress(bench.workload.batches):
        measured, breakdowns = bench.measure(rows, length, settings.rounds), {}
        if settings.profile:
            breakdowns = settings.profile.add_steps(f"{rows}x{length}", bench.stepper(rows, length))
        for result in measured:
            phase = result.workload.split()[0]
            sizes: Parameters = {"phase": phase, "rows": rows, "tokens": length}
            results.append(replace(result, parameters=sizes, breakdown=breakdowns.get(phase, {})))
    yield from results
    yield from bench.targets(results)


def _llama_cpp_bench(device: torch.device, compiled: bool) -> type[ModelBench]:
    if device.type != "cpu" or compiled:
        raise Ctx2LoraError("the comparison with llama.cpp runs on the CPU, and without --compile")
    try:
        from ctx2lora.bench.models.model_llama_cpp import LlamaCppBench
    except ModuleNotFoundError as error:
        raise Ctx2LoraError(
            f"--llama-cpp needs {error.name}; install ctx2lora[llama-cpp]"
        ) from error
    return LlamaCppBench
