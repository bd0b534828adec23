"""`bench model`: the prefill and decode of a whole model, or an encoder's pass, beside its peers.

A `Workload` is the model with its adapters and prompts. A `Lineup` lists the `Peer`s for that kind
of model. For each batch, every peer's logits are checked, and then all are timed in turns.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from ctx2lora.bench import SMALL_MODEL
from ctx2lora.bench.harness.comparison import Settings, require_accuracy
from ctx2lora.bench.harness.profiling import Stepper
from ctx2lora.bench.harness.quantization import Quantization
from ctx2lora.bench.harness.report import Parameters, Report, Result
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models import encoders, lineups
from ctx2lora.bench.models.generation import Prompts, engine_steps, generate_path, generate_steps
from ctx2lora.bench.models.lineups import Lineup
from ctx2lora.bench.models.peers import Peer
from ctx2lora.bench.models.workload import Spec, Workload, is_decoder, is_experts, packed_bits
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.checkpoints.modules import token_tables
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.testing.cases import relative_error

Choice = tuple[Spec, Callable[[Workload], Lineup]]  # the default sizes, and what builds the peers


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
    other_engine: str | None,
) -> Report:
    """Sizes that are not given are the defaults for that kind of model."""
    name, device = name or SMALL_MODEL, settings.device
    chosen = None
    if other_engine:
        if device.type != "cpu" or compiled:
            raise Ctx2LoraError(f"--{other_engine} runs on the CPU, and without --compile")
        chosen = _with_engine(other_engine, name, bool(quantize))
    options: dict[str, Any] = {"quantize": quantize, "activations": activations}
    options["dtype"] = settings.dtype
    model = MultiLoraModel(load_model(name, **options).to(device))
    if (
        model.config.is_encoder_decoder
        or model.model.main_input_name != "input_ids"
        or not token_tables(model.model)
    ):
        raise Ctx2LoraError(f"{name} is not a causal language model or a text encoder")
    if not is_decoder(model) and (other_engine or packed_bits(model)):
        raise Ctx2LoraError(f"{name} is an encoder, which is timed in floats and against PEFT")
    if packed_bits(model) and compiled:
        raise Ctx2LoraError("a quantised model is timed on the engine, so without --compile")
    spec, make_lineup = chosen or _by_kind(model)
    spec = spec._replace(
        adapters=adapters or spec.adapters, rank=rank or spec.rank, batches=batches or spec.batches
    )
    with ExitStack() as resources:
        kind = Workload if is_decoder(model) else encoders.EncoderWorkload
        lineup = make_lineup(workload := kind(name, model, options, spec, resources))
        if compiled:
            model.compile(mode="reduce-overhead" if device.type == "cuda" else None, dynamic=False)
            path = "patched layers, compiled"
        elif not is_decoder(model):
            path = "patched layers"
        else:
            path = lineup.engine.path if lineup.engine else generate_path(model)
        path = "; ".join([path, *lineup.versions])
        title = f"{name}{Quantization(quantize, bool(activations))}"
        report = settings.report(title, path, _figures(workload, lineup, settings))
    return replace(report, title=f"{report.title}, {spec.adapters} adapters of rank {spec.rank}")


def _by_kind(model: MultiLoraModel) -> Choice:
    if not is_decoder(model):
        return encoders.ENCODER, encoders.against_peft
    if packed_bits(model):
        return lineups.ENGINE, lineups.on_the_engine
    if any(map(is_experts, model.runtime.sites)):
        return lineups.MOE, lineups.against_transformers
    return lineups.DENSE, lineups.against_peft


def _with_engine(extra: str, name: str, is_quantized: bool) -> Choice:
    """`extra` installs the other engine, and is also the name of its flag."""
    try:
        if extra == "llama-cpp":
            from ctx2lora.bench.models import llama_cpp_peer

            return llama_cpp_peer.default_spec(name), llama_cpp_peer.against_llama_cpp
        from ctx2lora.bench.models import openvino_peer

        return openvino_peer.default_spec(name, is_quantized), openvino_peer.against_openvino
    except ModuleNotFoundError as error:
        raise Ctx2LoraError(f"--{extra} needs {error.name}; install ctx2lora[{extra}]") from error


def _figures(workload: Workload, lineup: Lineup, settings: Settings) -> Iterator[Result | Target]:
    results = []
    for rows, length in settings.progress(workload.spec.batches):
        batch, label = workload.batch(rows, length), f"{rows}x{length}"
        # This comes first, since its hooks make the next call build the runner again.
        work = workload.work(batch, lineup.with_adapters)
        errors = _checked(lineup.peers, batch, label)
        samplers = {peer.name: peer.samplers(batch) for peer in lineup.peers}
        # The check has warmed a large model up, and each further pass would take seconds.
        is_warm = workload.is_large and lineup.engine is not None
        timings, ops = compare(samplers, settings.rounds, screen=not is_warm), {}
        if settings.profile and not is_decoder(workload.model):
            forward = partial(workload.model, **batch.inputs())
            ops = {encoders.PHASE: settings.profile.add_forward(label, forward)}
        elif settings.profile:
            ops = settings.profile.add_steps(label, _stepper(workload, lineup, batch))
        for phase, by_peer in timings.items():
            sizes: Parameters = {"phase": phase, "rows": rows, "tokens": length}
            result = Result(f"{phase} {label}", by_peer, *work[phase], errors, sizes)
            results.append(replace(result, breakdown=ops.get(phase, {})))
    yield from results
    for result, peer in product(results, lineup.peers):
        if goal := peer.goals.get(result.workload):
            name = f"{result.workload}: {peer.name} over ours"
            yield result.timings[peer.name].over_ours(name, goal, peer.goals_are_upper_limits)
    yield from lineup.targets(results)


def _checked(peers: Sequence[Peer], batch: Prompts, label: str) -> dict[str, float]:
    """Returns each peer's relative error, or raises if one is over its limit."""
    checks = {peer.name: peer.check for peer in peers if peer.check}
    expected = {each: each(batch) for each in dict.fromkeys(c.reference for c in checks.values())}
    errors = {
        name: relative_error(c.logits(batch), expected[c.reference]) for name, c in checks.items()
    }
    for name, check in checks.items():
        if check.limit:
            require_accuracy(label, {name: errors[name]}, check.limit(errors))
    return errors


def _stepper(workload: Workload, lineup: Lineup, batch: Prompts) -> Stepper:
    """Runs what was timed as ours, for the profiler."""
    if lineup.engine:
        lineup.engine.core.clear()
        return partial(engine_steps, lineup.engine, batch.ids.tolist(), batch.adapter_names)
    inputs = batch.inputs(lineup.with_adapters)
    return lambda steps, mark: generate_steps(workload.model, inputs, 1 + steps, lambda _: mark())
