"""One pass over a trace in bounded memory: exact counts, and a sample of the tokens."""

import hashlib
import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.traces.records import PHASES, Counts, RequestRouting

# The sample of each phase. A covariance from this many tokens is off by 0.5% of a variance.
SAMPLE_TOKENS = 32_768
# A long request is sampled in pieces, so that a few of them cannot fill the sample.
PIECE_TOKENS = 128
SAMPLE_STEPS = 1024
KEPT_KEYS = 1024
MAX_LABELS = 128
OTHER_LABELS = "(other labels)"


class Piece(NamedTuple):
    """Consecutive tokens of a request, [tokens, layers, k], or the counts of a step."""

    request: int  # a hash of its content, the same in any file format
    label: str
    values: Ints


class Sample:
    """Keeps the pieces with the lowest hashes, which does not depend on their order."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._heap: list[tuple[int, str, int, int, Piece]] = []
        self._added, self._cut = 0, 2**64

    def add(self, priority: int, piece: Piece, size: int) -> None:
        if priority >= self._cut:
            return
        self._added += 1
        copied = piece._replace(values=piece.values.copy())  # a view would keep its whole request
        heapq.heappush(self._heap, (-priority, piece.label, self._added, size, copied))
        self._room -= size
        while self._room < 0:
            negated, _, _, freed, _ = heapq.heappop(self._heap)
            self._room, self._cut = self._room + freed, -negated

    def pieces(self) -> list[Piece]:
        return [entry[-1] for entry in sorted(self._heap, reverse=True)]


class Tally:
    def __init__(self, experts: int | None) -> None:
        self.experts, self.model_layers = experts, 0
        self.layers: tuple[int, ...] = ()
        self.top_k: int | None = None
        self.top_k_of_counts: int | None = None
        self.has_phases, self.pads_with_zeros = True, False
        self.expert_sizes: set[ExpertSize] = set()  # up to two, which show that records differ
        self.requests: Counter[str] = Counter()
        self.counts: dict[tuple[str, str], Floats] = {}  # by label and phase
        self.samples = {phase: Sample(SAMPLE_TOKENS) for phase in PHASES}
        self._is_given = experts is not None
        self._keys: set[int] = set()

    @property
    def keys(self) -> list[int]:
        return sorted(self._keys)[:KEPT_KEYS]

    def add(self, record: RequestRouting | Counts) -> None:
        """If it raises, the tally is as it was, so that reading can skip the record."""
        if self.layers and isinstance(record, Counts) != (self.top_k is None):
            raise Ctx2LoraError("counts and per-request records cannot be mixed")
        if isinstance(record, Counts):
            self._add_counts(record.steps)
            self.top_k_of_counts = self.top_k_of_counts or record.top_k
        else:
            self._add_request(record)

    def _add_counts(self, steps: Floats) -> None:
        _, layers, experts = steps.shape
        if experts != (self.experts or experts) or layers != (self.model_layers or layers):
            raise Ctx2LoraError(
                f"{layers} layers of {experts} experts, "
                f"where {self.model_layers or layers} of {self.experts} are expected"
            )
        if not self.layers:
            self.samples["decode"] = Sample(SAMPLE_STEPS)
        self.layers, self.model_layers, self.experts = tuple(range(layers)), layers, experts
        for step in steps:
            if step.any():  # SGLang's ring buffer has unused rows
                step = step.astype(np.float64)
                key = self._note(step)
                self.requests[""] += 1
                self.counts["", "decode"] = self.counts.get(("", "decode"), 0) + step
                narrow = step.clip(max=np.finfo(np.float32).max).astype(np.float32)
                piece = Piece(key, "", narrow if (narrow == step).all() else step)
                # Some formats leave dense layers out, which must not change the sample.
                self.samples["decode"].add(_hash(step[step.any(1)]), piece, 1)

    def _add_request(self, request: RequestRouting) -> None:
        top_k = next(iter(request.phases.values())).shape[2]
        width = max(int(ids.max()) for ids in request.phases.values()) + 1
        self._check(request, top_k, width)
        self.layers, self.top_k = request.layers, top_k
        self.experts = self.experts or request.experts
        self.model_layers = max(self.model_layers, request.model_layers or 0)
        self.has_phases &= request.has_phases
        self.pads_with_zeros |= request.pads_with_zeros
        if request.expert_size is not None and len(self.expert_sizes) < 2:
            self.expert_sizes.add(request.expert_size)
        is_listed = request.label in self.requests or len(self.requests) < MAX_LABELS
        label = request.label if is_listed else OTHER_LABELS
        self.requests[label] += 1
        key = self._note(*request.phases.values())
        for phase, ids in request.phases.items():
            counts = self.counts.get((label, phase), np.zeros((len(self.layers), 0), np.int64))
            counts = self.counts[label, phase] = widened(counts, width)
            for start in range(0, len(ids), PIECE_TOKENS):
                part = ids[start : start + PIECE_TOKENS]
                counts += count_choices(part, counts.shape[1])
                # The first pieces of both phases share a priority, so they are kept together.
                priority = _hash(np.array([key, start], np.uint64)) if start else key
                self.samples[phase].add(priority, Piece(key, label, part), len(part))

    def _check(self, request: RequestRouting, top_k: int, width: int) -> None:
        if self.layers and (request.layers, top_k) != (self.layers, self.top_k):
            raise Ctx2LoraError(
                f"{_describe(request.layers, top_k)}, "
                f"but earlier records have {_describe(self.layers, self.top_k)}"
            )
        experts = self.experts or request.experts
        if request.experts not in (None, experts):
            source = "was asked for" if self._is_given else "is in earlier records"
            raise Ctx2LoraError(f"it states {request.experts} experts, but {experts} {source}")
        if not self.experts and experts:
            width = max([width, *(counts.shape[1] for counts in self.counts.values())])
        if experts is not None and width > experts:
            raise Ctx2LoraError(f"the expert id {width - 1} is too high for {experts} experts")

    def _note(self, *arrays: Ints) -> int:
        key = _hash(*arrays)
        self._keys.add(key)
        if len(self._keys) > 2 * KEPT_KEYS:
            self._keys = set(self.keys)
        return key


def count_choices(ids: Ints, experts: int) -> Ints:
    """Counts the ids, [tokens, layers, k], into [layers, experts]."""
    layers, k = ids.shape[1:]
    bins = ids.reshape(len(ids), -1) + np.repeat(experts * np.arange(layers), k)
    return np.bincount(bins.ravel(), minlength=layers * experts).reshape(layers, experts)


def widened(counts: Ints, experts: int) -> Ints:
    missing = experts - counts.shape[1]
    return np.pad(counts, ((0, 0), (0, missing))) if missing > 0 else counts


def _hash(*arrays: Ints) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for values in arrays:
        digest.update(np.ascontiguousarray(values).data)
    return int.from_bytes(digest.digest())


def _describe(layers: tuple[int, ...], top_k: int | None) -> str:
    return f"{len(layers)} MoE layers from {layers[0]} to {layers[-1]} and {top_k} experts a token"
