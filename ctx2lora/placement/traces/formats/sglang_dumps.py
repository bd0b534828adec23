"""The .pt files of SGLang's recorder: `stat`, and a file of each rank for the other modes.

A dump is read through its last map of slots, so it is wrong if SGLang rebalanced while recording.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, first_line, reported_as, require_whole
from ctx2lora.placement.layouts import Ints, count_in_rows
from ctx2lora.placement.models import MAX_EXPERTS, MAX_LAYERS
from ctx2lora.placement.traces.reading import Reading, TraceEntry, attempted
from ctx2lora.placement.traces.records import (
    PHASES,
    Choices,
    Counts,
    RequestRouting,
    checked_ids,
    parse_counts,
    parse_record,
)

MAP_KEY = "last_physical_to_logical_map"
PREFILL, DECODE, MIXED, IDLE, VERIFY = 1, 2, 3, 4, 5


@dataclass(eq=False)
class _Sequence:
    number: int
    last_pass: int = 0
    runs: dict[str, list[Ints]] = field(default_factory=lambda: defaultdict(list))


class Dumps:
    """Reads one trace's dumps. Counts are summed over files, so call `steps` after the last."""

    def __init__(self, reading: Reading) -> None:
        self._left_out = reading.left_out
        self._rank_by_tokens: dict[bytes, int] = {}
        self._files_of_rank: Counter[int] = Counter()
        self._passes: dict[tuple[int, int], tuple[str, Ints]] = {}

    def read(self, path: Path) -> list[TraceEntry]:
        return attempted(str(path), self._parse, path)

    def steps(self) -> Iterator[TraceEntry]:
        """A `per_pass` step is the sum over the ranks' files."""
        while self._passes:
            name, counts = self._passes.pop(next(iter(self._passes)))
            yield TraceEntry(name, Counts(counts[None]))

    def _parse(self, path: Path) -> Sequence[RequestRouting | Counts]:
        import torch

        # A damaged pickle fails in many ways.
        with reported_as("not a file of plain tensors", Exception):
            dump = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(dump, dict) and isinstance(counts := dump.get("logical_count"), torch.Tensor):
            counts = counts.detach().double() if counts.is_floating_point() else counts
            return [parse_counts(counts.numpy())]
        if not isinstance(dump, dict) or MAP_KEY not in dump:
            return [parse_record(dump, "")]
        try:
            return self._parse_passes(str(path), dump["records"], _whole(dump[MAP_KEY], 2))
        except KeyError as error:
            raise Ctx2LoraError(f"the key {error} is missing") from error
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise Ctx2LoraError(f"not a dump of SGLang's: {first_line(error)}") from error

    def _parse_passes(
        self, name: str, passes: Sequence[Mapping[str, Any]], logical: Ints
    ) -> list[RequestRouting]:
        if not 0 <= logical.min() <= logical.max() < MAX_EXPERTS or len(logical) > MAX_LAYERS:
            raise Ctx2LoraError(f"the limits are {MAX_LAYERS} layers and {MAX_EXPERTS} experts")
        if not passes:
            return []
        rank = require_whole("rank", passes[0].get("rank", 0), 0)
        if "topk_ids_of_layer" not in passes[0]:
            self._add_counts(name, rank, passes, logical)
            return []
        requests, incomplete = _requests(passes, logical)
        digest = hashlib.blake2b()
        for ids in (ids for request in requests for ids in request.phases.values()):
            digest.update(ids.data)
        if requests and self._rank_by_tokens.setdefault(digest.digest(), rank) != rank:
            self._left_out["files of ranks that routed the same tokens as another"] += 1
            return []
        self._left_out["tokens that lack a layer"] += incomplete
        return requests

    def _add_counts(
        self, name: str, rank: int, passes: Sequence[Mapping[str, Any]], logical: Ints
    ) -> None:
        experts, steps = int(logical.max()) + 1, []
        for each in passes:
            physical = _whole(each["global_physical_count"], 2)
            if physical.shape != logical.shape or physical.min() < 0:
                raise Ctx2LoraError("its counts are negative, or do not fit its map of slots")
            # Two runs of a server number their passes alike, so the key has the file's number.
            key = self._files_of_rank[rank], int(each["forward_pass_id"])
            counts = count_in_rows(logical, experts, physical).astype(np.uint32)
            if key in self._passes and self._passes[key][1].shape != counts.shape:
                raise Ctx2LoraError(f"its layers or experts differ from {self._passes[key][0]}'s")
            steps.append((key, counts))
        self._files_of_rank[rank] += 1
        for key, counts in steps:
            first, before = self._passes.get(key, (name, 0))
            self._passes[key] = first, before + counts


def _whole(tensor: Any, axes: int) -> Ints:
    values = np.asarray(tensor)
    if values.ndim != axes or values.dtype.kind not in "iu":
        raise ValueError(f"expected integers with {axes} axes, not {values.dtype} {values.shape}")
    return values


def _requests(
    passes: Sequence[Mapping[str, Any]], logical: Ints
) -> tuple[list[RequestRouting], int]:
    """Returns the requests, and the number of tokens that were left out."""
    is_used = np.zeros((len(logical), _whole(passes[0]["topk_ids_of_layer"], 3).shape[2]), bool)
    for each in passes:
        is_used |= (_whole(each["topk_ids_of_layer"], 3) >= 0).any(1)
    layers, columns = np.flatnonzero(is_used.any(1)), np.flatnonzero(is_used.any(0))
    requests, incomplete = [], 0
    for sequence in _sequences(passes) if len(layers) else ():
        phases = {}
        for phase in (phase for phase in PHASES if phase in sequence.runs):
            physical = np.concatenate(sequence.runs[phase])[:, layers][:, :, columns]
            if physical.max(initial=0) >= logical.shape[1]:
                raise Ctx2LoraError(f"the slot {physical.max()} is not in its map")
            is_whole = (physical >= 0).all((1, 2))
            incomplete += int(((physical >= 0).any((1, 2)) & ~is_whole).sum())  # the others pad
            if is_whole.any():
                ids = logical[layers[:, None], physical[is_whole]]
                phases[phase] = checked_ids(Choices(tuple(layers.tolist()), ids))
        if phases:
            shape = len(logical), int(logical.max()) + 1
            requests.append(RequestRouting("", tuple(layers.tolist()), phases, *shape))
    return requests, incomplete


def _sequences(passes: Sequence[Mapping[str, Any]]) -> list[_Sequence]:
    """Groups the tokens into requests, which a dump does not name.

    A decoded token continues a request that stopped just before its position. If there are several,
    it takes the oldest that is still running, which is the order in a batch. Two requests at one
    position may therefore swap their tails.
    """
    sequences: list[_Sequence] = []
    waiting: dict[int, list[_Sequence]] = defaultdict(list)
    last_decode = 0
    for number, each in enumerate(passes, 1):
        continued = []
        for phase, position, physical in _runs(each):
            before = waiting[position]
            if phase == "prefill":  # only the newest prompt can have been cut into chunks
                before = [s for s in sequences[-1:] if s in before and "decode" not in s.runs]
            if before:
                sequence = min(before, key=lambda s: (s.last_pass < last_decode, s.number))
                waiting[position].remove(sequence)
            else:
                sequences.append(sequence := _Sequence(len(sequences)))
            sequence.runs[phase].append(physical)
            continued.append((sequence, position + len(physical)))
        for sequence, position in continued:
            sequence.last_pass = number
            waiting[position].append(sequence)
        if each["forward_mode"] not in (PREFILL, IDLE):
            last_decode = number
    return sequences


def _runs(record: Mapping[str, Any]) -> Iterator[tuple[str, int, Ints]]:
    """Yields the phase, first position and physical experts of each request in a pass."""
    mode, physical = record["forward_mode"], np.asarray(record["topk_ids_of_layer"]).swapaxes(0, 1)
    if mode not in (PREFILL, DECODE, MIXED, IDLE, VERIFY):
        raise Ctx2LoraError(f"the forward mode {mode!r:.20} is not known")
    if mode == IDLE:
        return
    positions = np.asarray(record["positions"])[: len(physical)].tolist()
    extends = mode in (PREFILL, MIXED)
    lengths = np.asarray(record["extend_seq_lens"]).tolist() if extends else [1] * len(positions)
    if sum(lengths) > len(positions) or min(lengths, default=0) < 0:
        raise Ctx2LoraError("a pass has fewer tokens than its extend_seq_lens say")
    start = 0
    for length in filter(None, lengths):
        is_prefill = mode == PREFILL or (mode == MIXED and (length > 1 or positions[start] == 0))
        phase = "prefill" if is_prefill else "decode"
        yield phase, positions[start], physical[start : start + length]
        start += length
