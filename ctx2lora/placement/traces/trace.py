"""What is known about a model's routing."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Protocol

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, require_choice, require_whole
from ctx2lora.io.files import user_path
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.models import MAX_EXPERTS, MAX_LAYERS, ExpertSize, MoeModel, read_model
from ctx2lora.placement.traces.reading import MOST_NAMED, Reading, TraceEntry
from ctx2lora.placement.traces.records import PHASES, parse_counts
from ctx2lora.placement.traces.sources import entries
from ctx2lora.placement.traces.tally import Piece, Tally, count_choices, widened

Source = str | os.PathLike[str]


class PlanRows(Protocol):
    """What reading needs of a `Plan`."""

    layout: Ints
    layers: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Exact counts of every choice, and a uniform sample of the tokens. Make one with `load`."""

    layers: tuple[int, ...]
    model_layers: int
    experts: int
    top_k: int | None
    notes: tuple[str, ...]
    # The fields from here on are not public.
    label_requests: dict[str, int]  # the number of requests, by label
    label_counts: dict[tuple[str, str], Floats]  # by label and phase
    sample: dict[str, list[Piece]]  # by phase
    request_hashes: list[int]  # the lowest hashes of its requests
    top_k_of_counts: int | None = None
    expert_size: ExpertSize = field(default_factory=ExpertSize)  # the model's, or the recording's
    model: MoeModel | None = None

    @classmethod
    def load(
        cls,
        *sources: Source,
        experts: int | None = None,
        first_layer: int | None = None,
        model_layers: int | None = None,
        top_k: int | None = None,
        model: Source | None = None,
        recorded_under: PlanRows | None = None,
        skip_damaged: bool = False,
        progress: Callable[[str], object] | None = None,
    ) -> "Trace":
        """Read files, folders and archives in one pass. `progress` gets each record's name.

        `model`, a hub id or a folder, gives the sizes that the files do not state.
        """
        config = None if model is None else read_model(model)
        reading = _reading(experts, model_layers, top_k, config, recorded_under)
        tally, notes, skipped = Tally(reading.experts), [], 0
        for name, record, ends_file in _all_entries(sources, reading):
            if progress is not None:
                progress(name)
            try:
                if isinstance(record, Ctx2LoraError):
                    raise record
                with prefixed(name):
                    tally.add(record)
            except Ctx2LoraError as error:
                if not skip_damaged:
                    raise
                skipped += 1
                if skipped <= MOST_NAMED:
                    rest = ". The rest of that file is left out too." if ends_file else ""
                    notes.append(f"Skipped {error}{rest}")
        if skipped > MOST_NAMED:
            notes.append(f"Skipped {skipped - MOST_NAMED} more damaged records.")
        notes += reading.notes()
        if not tally.counts:
            where = ", ".join(map(str, sources)) or "no files"
            raise Ctx2LoraError(". ".join([f"found no routing in {where}", *notes[:1]]))
        if top_k is not None and (found := tally.top_k or tally.top_k_of_counts or top_k) != top_k:
            raise Ctx2LoraError(f"the trace has {found} experts a token, not {top_k}")
        tally.top_k_of_counts = tally.top_k_of_counts or reading.top_k
        trace = _from_tally(tally, notes)
        if config is None:
            return _renumbered(trace, first_layer, model_layers)
        sizes = config.layers, len(config.moe_layers), config.layers + config.draft_layers
        if tally.pads_with_zeros and first_layer is None and tally.model_layers not in sizes:
            raise Ctx2LoraError(
                f"the trace is of a model with {tally.model_layers} layers, not {config.layers}; "
                "if it is a part of this one, give its first layer"
            )
        return _fitted(_renumbered(trace, first_layer, None), config)

    @classmethod
    def from_counts(cls, counts: Any) -> "Trace":
        """Takes [layers, experts] or [steps, layers, experts]. A layer of zeros is a dense one."""
        tally = Tally(None)
        tally.add(parse_counts(counts))
        if not tally.counts:
            raise Ctx2LoraError("all counts are zero")
        return _from_tally(tally, [])

    @property
    def requests(self) -> int:
        """The number of requests, or for a trace of counts the number of steps."""
        return sum(self.label_requests.values())

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(sorted(self.label_requests))

    @property
    def phases(self) -> tuple[str, ...]:
        return tuple(phase for phase in PHASES if any(phase == p for _, p in self.label_counts))

    def counts(self, phase: str | None = None, label: str | None = None) -> Floats:
        """[layers, experts]. The phase defaults to decode, if the trace has any."""
        phase = checked_phase(self, phase)
        if label is not None:
            require_choice("label", label, self.labels)
        total = np.zeros((len(self.layers), self.experts))
        for (its_label, its_phase), counts in sorted(self.label_counts.items(), key=lambda e: e[0]):
            if its_phase == phase and label in (None, its_label):
                total += counts
        return total

    def __repr__(self) -> str:
        return f"Trace({self.requests} requests, {len(self.layers)} layers, {self.experts} experts)"


def checked_phase(trace: Trace, phase: str | None) -> str:
    if not isinstance(trace, Trace):
        raise Ctx2LoraError(f"expected a Trace, not {type(trace).__name__}; see Trace.load")
    if phase is None:
        return trace.phases[0]
    require_choice("phase", phase, PHASES)
    if phase not in trace.phases:
        raise Ctx2LoraError(f"the trace has no {phase} tokens")
    return phase


def sampled_requests(trace: Trace, phase: str) -> dict[int, str]:
    """The label of each sampled request, by its hash."""
    return {piece.request: piece.label for piece in trace.sample[phase]}


def split(trace: Trace, phase: str, parts: int = 4) -> tuple[Trace, Trace] | None:
    """Holds out one in `parts` of each label's sampled requests.

    Returns the others and those held out, or None if there are too few.
    """
    labels = sampled_requests(trace, phase)
    if len(labels) < parts:
        return None
    held_out = set(sorted(labels, key=lambda key: (labels[key], key))[parts - 1 :: parts])
    everything = {piece.request for pieces in trace.sample.values() for piece in pieces}
    return subset(trace, everything - held_out), subset(trace, held_out)


def in_runs(trace: Trace, phase: str, size: int) -> Trace:
    """Makes a request of each run of `size` tokens, so that a few long requests can be split."""
    runs = [
        Piece(hash((request, number, start)), label, values[start : start + size])
        for number, (request, label, values) in enumerate(trace.sample[phase])
        for start in range(0, len(values), size)
    ]
    pieces = {each: runs if each == phase else [] for each in PHASES}
    return subset(replace(trace, sample=pieces), {run.request for run in runs})


def subset(trace: Trace, keys: Collection[int]) -> Trace:
    sample = {
        phase: [piece for piece in pieces if piece.request in keys]
        for phase, pieces in trace.sample.items()
    }
    counts: dict[tuple[str, str], Floats] = {}
    for phase, pieces in sample.items():
        for _, label, values in pieces:
            added = count_choices(values, trace.experts) if trace.top_k else values.astype(float)
            counts[label, phase] = counts.get((label, phase), 0) + added
    labels = {piece.request: piece.label for pieces in sample.values() for piece in pieces}
    requests = dict(Counter(labels.values()))
    return replace(
        trace,
        label_requests=requests,
        label_counts=counts,
        sample=sample,
        request_hashes=sorted(labels),
    )


def _all_entries(sources: Iterable[Source], reading: Reading) -> Iterator[TraceEntry]:
    paths = []
    for source in sources:  # checked first, since reading one may take minutes
        if not isinstance(source, str | os.PathLike):
            raise Ctx2LoraError(f"expected a path, not {type(source).__name__}")
        if not os.path.exists(path := user_path(source)):
            raise Ctx2LoraError(f"{source} does not exist")
        paths.append(path)
    return entries(paths, reading)


def _reading(
    experts: int | None,
    model_layers: int | None,
    top_k: int | None,
    model: MoeModel | None,
    recorded_under: PlanRows | None,
) -> Reading:
    for name, given, most, stated in (
        ("experts", experts, MAX_EXPERTS, model and model.experts),
        ("layers", model_layers, MAX_LAYERS, model and model.layers),
        ("experts a token", top_k, MAX_EXPERTS, None),  # an engine may run with fewer
    ):
        if given is not None and require_whole(f"the number of {name}", given) > most:
            raise Ctx2LoraError(f"{given} {name}; the limit is {most}")
        if given and stated and given != stated:
            raise Ctx2LoraError(f"the model has {stated} {name}, not {given}")
    reading = Reading(experts, model_layers, top_k)
    if model is not None:
        reading = Reading(model.experts, model.layers, top_k or model.top_k)
    if recorded_under is not None:
        if not hasattr(recorded_under, "layout"):
            raise Ctx2LoraError(f"expected a Plan, not {type(recorded_under).__name__}")
        reading.phy2log = dict(zip(recorded_under.layers, recorded_under.layout, strict=True))
    return reading


def _from_tally(tally: Tally, notes: list[str]) -> Trace:
    experts = tally.experts or max(counts.shape[1] for counts in tally.counts.values())
    if tally.experts is None:
        notes.append(f"No record states the number of experts; the highest id gives {experts}.")
    if not tally.has_phases:
        notes.append("Where a file does not mark the prompt, all its tokens count as decode.")
    if len(tally.expert_sizes) > 1:
        notes.append("The records differ in the size or dtype of an expert, so theirs is not used.")
    counts = {key: widened(each, experts) for key, each in tally.counts.items()}
    is_routed: Any = np.ones(len(tally.layers), bool)
    if tally.top_k is None:
        is_routed = counts["", "decode"].any(1)
    elif tally.top_k == 1 and tally.pads_with_zeros:
        # In one array, zeros can be real choices. Throughout a trace, they are a dense layer.
        is_used = np.any([each[:, 1:].any(1) for each in counts.values()], axis=0)
        if is_used.any() and not is_used.all():
            is_routed = is_used
            notes.append(f"{np.sum(~is_routed)} layers hold only zeros, so they count as dense.")
    trace = Trace(
        tally.layers,
        tally.model_layers,
        experts,
        tally.top_k,
        tuple(notes),
        dict(tally.requests),
        counts,
        {phase: each.pieces() for phase, each in tally.samples.items()},
        tally.keys,
        tally.top_k_of_counts,
        tally.expert_sizes.pop() if len(tally.expert_sizes) == 1 else ExpertSize(),
    )
    return _with_layers(trace, is_routed)


def _with_layers(trace: Trace, is_kept: Ints) -> Trace:
    if is_kept.all():
        return trace
    axis = 0 if trace.top_k is None else 1
    sample = {
        phase: [piece._replace(values=piece.values.compress(is_kept, axis)) for piece in pieces]
        for phase, pieces in trace.sample.items()
    }
    counts = {key: each[is_kept] for key, each in trace.label_counts.items()}
    layers = tuple(compress(trace.layers, is_kept))
    return replace(trace, layers=layers, label_counts=counts, sample=sample)


def _fitted(trace: Trace, model: MoeModel) -> Trace:
    """Gives the trace's layers the numbers that they have in the model."""
    routed, notes = model.moe_layers, []
    drafts = tuple(range(model.layers, model.layers + model.draft_layers))
    if trace.layers == tuple(range(len(routed))):  # it numbers the MoE layers alone
        trace = replace(trace, layers=routed)
    if odd := sorted(set(trace.layers) - {*routed, *drafts}):
        raise Ctx2LoraError(
            f"the trace has experts in layer {odd[0]}, and the model has none there; if the trace "
            "is of this model, give its first layer"
        )
    if (is_draft := np.isin(trace.layers, drafts)).all():
        raise Ctx2LoraError("the trace has only the model's MTP layers")
    if is_draft.any():
        notes.append("Left out the MTP layers, which are not planned.")
    trace = _with_layers(trace, ~is_draft)
    if len(trace.layers) < len(routed):
        notes.append(
            f"The trace has {len(trace.layers)} of the model's {len(routed)} MoE layers, from "
            f"{trace.layers[0]} to {trace.layers[-1]}. The others are not planned."
        )
    trace = replace(trace, expert_size=model.expert_size)
    return replace(trace, model_layers=model.layers, notes=(*trace.notes, *notes), model=model)


def _renumbered(trace: Trace, first_layer: int | None, model_layers: int | None) -> Trace:
    shift = 0
    if first_layer is not None:
        shift = require_whole("first_layer", first_layer, 0) - trace.layers[0]
    layers = tuple(layer + shift for layer in trace.layers)
    if model_layers is None:
        model_layers = trace.model_layers + shift
    if require_whole("model_layers", model_layers, layers[-1] + 1) > MAX_LAYERS:
        raise Ctx2LoraError(f"{model_layers} layers; the limit is {MAX_LAYERS}")
    return replace(trace, layers=layers, model_layers=model_layers)
