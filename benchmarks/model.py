"""Prefill and decode of a whole model."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from ctx2lora.bench.machine import measure_machine
from ctx2lora.bench.model_base import ModelBench, Workload
from ctx2lora.bench.model_dense import DenseBench
from ctx2lora.bench.model_engine import EngineBench, packed_bits
from ctx2lora.bench.model_moe import MoeBench
from ctx2lora.bench.report import Progress, Report, dtype_name
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.loading import load_model
from ctx2lora.model.wrapper import MultiLoraModel, runtime_of


@torch.no_grad()
def run(
    name: str | None,
    *,
    adapters: int | None,
    rank: int | None,
    batches: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    quantize: str | None,
    activations: str | None,
    device: torch.device,
    compiled: bool,
    llama_cpp: bool,
    rounds: int,
    progress: Progress,
) -> Report:
    """What is not given is as in the default workload for that kind of model."""
    peer_bench = _llama_cpp_bench(device, compiled) if llama_cpp else None
    name = name or DenseBench.DEFAULT.model
    ours = MultiLoraModel(
        load_model(name, dtype=dtype, quantize=quantize, activations=activations).to(device)
    )
    if not ours.model.can_generate() or ours.config.is_encoder_decoder:
        raise Ctx2LoraError(f"{name} is not a causal language model")
    kind: type[ModelBench] = (
        MoeBench if any(len(site.shape) == 3 for site in runtime_of(ours).sites) else DenseBench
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
    machine = measure_machine(device, dtype)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(kind(ours, workload, Path(scratch))) as bench,
    ):
        if compiled:
            ours.compile(mode="reduce-overhead" if device.type == "cuda" else None, dynamic=False)
        results = [
            r
            for rows, length in progress(workload.batches)
            for r in bench.measure(rows, length, rounds)
        ]
        targets = bench.targets(results)
    title = f"{name} in {quantize}" if quantize else name
    title += f", {dtype_name(dtype)}, {workload.adapters} adapters of rank {workload.rank}"
    title += "; ours compiled" if compiled else f"; {bench.path}"
    return Report(title, measure_machine(device, dtype, machine), results, targets)


def _llama_cpp_bench(device: torch.device, compiled: bool) -> type[ModelBench]:
    if device.type != "cpu" or compiled:
        raise Ctx2LoraError("the comparison with llama.cpp runs on the CPU, and without --compile")
    try:
        from ctx2lora.bench.model_llama_cpp import LlamaCppBench
    except ModuleNotFoundError as error:
        raise Ctx2LoraError(
            f"--llama-cpp needs {error.name}; install ctx2lora[llama-cpp]"
        ) from error
    return LlamaCppBench
