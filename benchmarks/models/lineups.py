"""Whom `bench model` compares us with on each kind of model, and the goals of that comparison."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor

from ctx2lora.bench import OURS, SMALL_MODEL
from ctx2lora.bench.harness.report import Result, dtype_name
from ctx2lora.bench.harness.samplers import Sampler
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import (
    Prompts,
    bare_inputs,
    first_logits,
    generate_sampler,
    second_logits,
)
from ctx2lora.bench.models.peers import (
    GENERATE_STEPS,
    BatchGoals,
    Check,
    Logits,
    Peer,
    peft_variants,
    stock_variants,
    through_engine,
    through_generate,
)
from ctx2lora.bench.models.workload import Spec, Workload, is_experts, packed_bits
from ctx2lora.engine.engine import Engine
from ctx2lora.wrapper import MultiLoraModel

MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE = Spec(32, 16, [(1, 16), (8, 16), (32, 16)], lambda _: True, has_real_text=False)
MOE = Spec(8, 8, [(1, 128), (8, 16)], is_experts)
ENGINE = Spec(8, 16, [(1, 128), (8, 16)], lambda site: not site.path.endswith("router"))
# These options load a quantised model's weights as floats.
UNPACKED: dict[str, Any] = {"activations": None, "quantization_config": {"dequantize": True}}

PEFT, BARE, STOCK = "PEFT", "no adapter", "transformers"
ADAPTED, FLOATS = "ours with adapters", "ours in floats"
# These hold in bf16, for the default model and adapters of each lineup.
GOALS = {
    PEFT: {"decode 1x16": 8.0, "decode 8x16": 7.0, "decode 32x16": 12.0, "prefill 32x16": 1.8},
    BARE: {"decode 32x16": 1.0},
    STOCK: {"decode 1x128": 2.0, "decode 8x16": 3.0, "prefill 1x128": 1.5},
    ADAPTED: {"decode 8x16": 1.25},
}
# These hold on a CPU, for a large model in bf16 with exact 4-bit products.
FLOAT_GOALS = {"decode 1x128": 2.0, "prefill 1x128": 0.9, "prefill 8x16": 0.9}
# On single rows, the ratio of two rounding errors scatters from 0.2 to 3.3.
ROWS_FOR_ACCURACY = 8
# transformers' implementations of the experts, for prefill and for decode. batched_mm copies an
# expert for every pair, so it serves decode only, as it does when transformers chooses.
IMPLEMENTATIONS = (("eager", "eager"), ("grouped_mm", "grouped_mm"), ("grouped_mm", "batched_mm"))


class Lineup(NamedTuple):
    peers: Sequence[Peer]  # ours comes first
    targets: Callable[[list[Result]], Iterator[Target]]  # besides the peers' goals
    engine: Engine | None = None  # if ours is timed on it, and not through `generate`
    with_adapters: bool = True  # whether ours is timed with an adapter on every row
    versions: Sequence[str] = ()  # of other engines, for the report


def against_peft(w: Workload) -> Lineup:
    """A dense model with an adapter on every row, against PEFT and against having no adapter."""
    dtype, goals = dtype_name(w.dtype), _goals(w, SMALL_MODEL, DENSE)
    models, stock = peft_variants(w.name, w.folders, w.dtype, w.model.device), stock_variants(w)
    exact = _second_logits(models["float32"])

    def check(model: Any) -> Check:
        return Check(_second_logits(model), exact, lambda errors: 1e-3 + 3 * errors[PEFT])

    def targets(results: list[Result]) -> Iterator[Target]:
        yield from _memory_targets(w)
        if w.dtype != torch.float32 and max(w.spec.batches)[0] >= ROWS_FOR_ACCURACY:
            errors = max(results, key=lambda result: result.flops).errors
            yield Target("error of the logits over PEFT's", errors[OURS] / errors[PEFT], 1.5, True)

    # The bare model's error shows that the check would notice a dropped adapter.
    bare_check = Check(_second_logits(stock["float32"], with_adapters=False), exact)
    peers = [
        Peer(OURS, through_generate({dtype: w.model}), check(w.model)),
        Peer(PEFT, through_generate(models), check(models[dtype]), goals[PEFT]),
        Peer(BARE, through_generate(stock, with_adapters=False), bare_check, goals[BARE]),
    ]
    return Lineup(peers, targets)


def against_transformers(w: Workload) -> Lineup:
    """A MoE model with no adapter, against plain transformers and against adapters on experts."""
    dtype, goals, stock = dtype_name(w.dtype), _goals(w, MOE_MODEL, MOE), stock_variants(w)

    def eager_logits(variant: str, batch: Prompts) -> Tensor:
        stock[variant].set_experts_implementation("eager")
        return second_logits(stock[variant], bare_inputs(batch.ids))

    def first_row_in_peft(batch: Prompts) -> Tensor:
        """PEFT takes no mixed batch on experts, so it gets the first row and its adapter alone."""
        stock["float32"].set_experts_implementation("eager")
        with warnings.catch_warnings(action="ignore"):
            alone = peft.PeftModel.from_pretrained(stock["float32"], w.folders["adapter0"])
        logits = second_logits(alone, bare_inputs(batch.ids[:1]))
        alone.unload()
        return logits

    def stock_samplers(batch: Prompts) -> dict[str, Sampler]:
        return {
            f"{variant} {decode}": partial(_sample_with, model, batch, prefill, decode)
            for variant, model in stock.items()
            for prefill, decode in IMPLEMENTATIONS
        }

    exact = partial(eager_logits, "float32")

    def check(logits: Logits, reference: Logits = exact) -> Check:
        # A near-tie that rounds the other way swaps an expert, so the limit is looser than above.
        return Check(logits, reference, lambda errors: 1e-3 + 4 * errors[STOCK])

    ours, adapted = {dtype: w.model}, _second_logits(w.model)
    bare_check = check(_second_logits(w.model, with_adapters=False))
    adapted_check = check(lambda batch: adapted(batch)[:1], first_row_in_peft)
    peers = [
        Peer(OURS, through_generate(ours, with_adapters=False), bare_check),
        Peer(STOCK, stock_samplers, check(partial(eager_logits, dtype)), goals[STOCK]),
        Peer(ADAPTED, through_generate(ours), adapted_check, goals[ADAPTED], True),
    ]
    return Lineup(peers, lambda _: _memory_targets(w), with_adapters=False)


def on_the_engine(w: Workload) -> Lineup:
    """The engine with an adapter on every row. A quantised model runs against the same in floats.

    The checks only show that all peers run one model. The other lineups check our adapters.
    """
    bits, rows = packed_bits(w.model), max(w.spec.batches)[0]
    is_on_cpu = w.model.device.type == "cpu"
    floats = _in_floats(w) if bits else None  # before an engine's cache takes the free memory
    engine = Engine(w.model, batch_size=rows)
    peers = [Peer(OURS, through_engine(engine, w.dtype))]
    if floats is not None:
        check = Check(lambda b: first_logits(floats, b.ids), w.first_logits, lambda _: 0.1)
        is_exact_bf16 = w.dtype == torch.bfloat16 and not w.load_options["activations"]
        goals = FLOAT_GOALS if is_on_cpu and w.is_large and bits == 4 and is_exact_bf16 else {}
        samplers = through_engine(Engine(floats, batch_size=rows), w.dtype)
        peers.append(Peer(FLOATS, samplers, check, goals))

    def targets(_: list[Result]) -> Iterator[Target]:
        if is_on_cpu:
            name = "resident memory over weights, factors and blocks"
            yield Target(name, w.memory_over_need(on_engine=True), 1.2 if bits else 1.15, True)

    return Lineup(peers, targets, engine)


def engine_spec(goals: BatchGoals) -> Spec:
    """The batches that have goals against another engine, with an adapter for every row."""
    batches = list(goals or ENGINE.batches)
    return ENGINE._replace(adapters=max(batches)[0], batches=batches)


def _in_floats(w: Workload) -> MultiLoraModel:
    model = MultiLoraModel.from_pretrained(w.name, **w.load_options | UNPACKED).to(w.model.device)
    for adapter, folder in w.folders.items():
        model.load_adapter(folder, adapter)
    return model


def _goals(w: Workload, model: str, default: Spec) -> Mapping[str, Mapping[str, float]]:
    sizes = w.name, w.spec.adapters, w.spec.rank, w.dtype
    is_default = sizes == (model, default.adapters, default.rank, torch.bfloat16)
    return GOALS if is_default else {peer: {} for peer in GOALS}


def _second_logits(model: Any, with_adapters: bool = True) -> Logits:
    return lambda batch: second_logits(model, batch.inputs(with_adapters))


def _sample_with(model: Any, batch: Prompts, prefill: str, decode: str) -> Mapping[str, float]:
    model.set_experts_implementation(prefill)
    to_decode = partial(model.set_experts_implementation, decode)
    return generate_sampler(model, bare_inputs(batch.ids), GENERATE_STEPS, to_decode)()


def _memory_targets(w: Workload) -> Iterator[Target]:
    if w.model.device.type == "cpu":
        memory = w.memory_over_need(on_engine=False)
        yield Target("resident memory over weights and factors", memory, 1.25, True)
