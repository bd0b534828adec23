"""`bench model` on a text encoder, whose only phase is one forward pass."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.report import Result, dtype_name
from ctx2lora.bench.harness.samplers import timed
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import Prompts
from ctx2lora.bench.models.lineups import PEFT, STOCK, Lineup
from ctx2lora.bench.models.peers import Check, Peer, Samplers, peft_variants, stock_variants
from ctx2lora.bench.models.workload import Spec, Workload
from ctx2lora.errors import Ctx2LoraError

ENCODER = Spec(16, 16, [(16, 12), (16, 128)], lambda _: True, has_real_text=False)
PHASE, OURS_BARE = "forward", "ours with no adapter"
# Our time with adapters over our time with none, on this model with the default adapters.
GOAL_MODEL, GOAL = "sentence-transformers/all-MiniLM-L6-v2", 1.15
CALLS = 3  # in one sample


class EncoderWorkload(Workload):
    def work(self, batch: Prompts, with_adapters: bool) -> dict[str, tuple[float, float]]:
        """Bytes and FLOPs of the linear layers. Hooks count their tokens, as a pooler has few."""
        rows, length = batch.ids.shape
        if length > getattr(self.model.config, "max_position_embeddings", length):
            limit = self.model.config.max_position_embeddings
            raise Ctx2LoraError(f"{self.name} takes up to {limit} tokens in a row, not {length}")
        tokens, sites = Counter[Any](), self.model.runtime.sites

        def count(module: Any, args: Any) -> None:
            tokens[module] += args[0].shape[:-1].numel()

        hooks = [site.module.register_forward_pre_hook(count) for site in sites]
        try:
            self.model(**batch.inputs(with_adapters=False))
        finally:
            for hook in hooks:
                hook.remove()
        values = products = 0
        for site in (site for site in sites if tokens[site.module]):
            size = site.shape[-2] * site.shape[-1]
            factors = self.factors(site) if site in self.adapted else 0
            values += size + factors * min(rows, self.spec.adapters)
            products += (size + factors) * tokens[site.module]
        return {PHASE: (values * self.dtype.itemsize, 2.0 * products)}


def against_peft(w: Workload) -> Lineup:
    """An adapter on every row, against ourselves with none, PEFT, and transformers with none."""
    dtype, stock = dtype_name(w.dtype), stock_variants(w)
    models = peft_variants(w.name, w.folders, w.dtype, w.model.device)
    exact, bare = (
        partial(_output, models["float32"], True),
        partial(_output, stock["float32"], False),
    )

    def check(model: Any, with_adapters: bool) -> Check:
        # Our error may be three times that of the peer which does the same.
        reference, peer = (exact, PEFT) if with_adapters else (bare, STOCK)
        output = partial(_output, model, with_adapters)
        return Check(output, reference, lambda errors: 1e-3 + 3 * errors[peer])

    def targets(results: list[Result]) -> Iterator[Target]:
        is_default = (w.name, *w.spec[:2]) == (GOAL_MODEL, *ENCODER[:2])
        for result in results:
            sizes = result.parameters["rows"], result.parameters["tokens"]
            goal = GOAL if is_default and sizes in ENCODER.batches else None
            name = f"{result.workload}: ours over {OURS_BARE}"
            yield result.timings[OURS_BARE].ours_over_this(name, goal, is_upper_limit=True)

    peers = [
        Peer(OURS, _through_forward({dtype: w.model}, True), check(w.model, True)),
        Peer(OURS_BARE, _through_forward({dtype: w.model}, False), check(w.model, False)),
        Peer(PEFT, _through_forward(models, True), check(models[dtype], True)),
        Peer(STOCK, _through_forward(stock, False), check(stock[dtype], False)),
    ]
    return Lineup(peers, targets)


def _output(model: Any, with_adapters: bool, batch: Prompts) -> Tensor:
    """The hidden states, or the logits if the model has a head."""
    output: Tensor = model(**batch.inputs(with_adapters))[0]
    return output


def _through_forward(models: Mapping[str, Any], with_adapters: bool) -> Samplers:
    def sample(model: Any, batch: Prompts) -> dict[str, float]:
        call = partial(_output, model, with_adapters, batch)
        return {PHASE: statistics.median(timed(call, batch.ids.device) for _ in range(CALLS))}

    return lambda batch: {name: partial(sample, model, batch) for name, model in models.items()}
