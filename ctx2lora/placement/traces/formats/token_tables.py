"""From the rows of a table of tokens, in any order, to requests."""

import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.placement.layouts import Ints, copy_numbers
from ctx2lora.placement.models import MAX_EXPERTS, MAX_LAYERS, stated_size
from ctx2lora.placement.traces.formats.counts_or_tokens import TableCheck
from ctx2lora.placement.traces.formats.table_rows import Token, parse_row, required_columns
from ctx2lora.placement.traces.reading import Reading, TraceEntry, attempted
from ctx2lora.placement.traces.records import PHASES, Choices, RequestRouting, checked_ids

# Choices wait as rows until their token has all its layers, and then as tokens until their request
# has not been seen for long. A request that comes back after that counts as another.
WAITING_ROWS, WAITING_BYTES = 1 << 19, 1 << 27
_TOKEN_BYTES = 256  # the memory that Python takes for a token, beside its choices
_SORT = "a long table must be sorted by token"
_NO_RANK = MAX_EXPERTS


@dataclass
class _OpenRequest:
    line: int
    size: int = 0
    tokens: list[Token] = field(default_factory=list)
    ids: list[Ints] = field(default_factory=list)


class TokenTable:
    def __init__(self, name: str, reading: Reading) -> None:
        self.stated: dict[str, int] = {}
        self._name, self._reading = name, reading
        self._width: int | None = None  # the choices of a token in one row
        self._top_k, self._model_layers = 0, 0
        self._layers: set[int] = set()
        self._last_layer, self._knows_layers, self._are_layers_fixed = -1, False, False
        self._tokens: dict[Token, int] = {}
        self._rows = array.array("q")  # for each choice: token, layer, rank, expert and line
        self._carried = 0
        self._open: dict[tuple[str, str], _OpenRequest] = {}
        self._open_bytes = 0
        self._check: TableCheck | None = None
        self._empty_rows: Counter[int] = Counter()  # by layer

    def add(self, line: int, cells: Mapping[str, Any]) -> Iterator[TraceEntry]:
        if self._check is None:
            with prefixed(self._name):
                self._check = TableCheck(required_columns(cells), self._reading)
        try:
            self._add(line, cells, self._check)
        except Ctx2LoraError as error:
            yield self.damage(line, str(error))
        if self._knows_layers and len(self._rows) > 5 * (WAITING_ROWS + 2 * self._carried):
            yield from self._gather(is_last=False)
            while self._open_bytes > WAITING_BYTES:
                yield from self._close(next(iter(self._open)))

    def finish(self) -> Iterator[TraceEntry]:
        if self._rows:
            yield from self._gather(is_last=True)
        for key in list(self._open):
            yield from self._close(key)
        empty = sum(self._empty_rows[layer] for layer in self._layers)
        self._reading.left_out["rows with no experts, in layers that have them"] += empty

    def damage(self, line: int, cause: str) -> TraceEntry:
        name = f"{self._name}, line {line}"
        return TraceEntry(name, Ctx2LoraError(f"{name}: {cause}"))

    def _add(self, line: int, cells: Mapping[str, Any], check: TableCheck) -> None:
        token, layer, rank, choices = parse_row(cells)
        self._model_layers = max(self._model_layers, layer + 1)
        if not choices:
            self._empty_rows[layer] += 1
            return
        width = self._width or len(choices[0])
        if odd := [len(ids) for ids in choices if len(ids) != width]:
            raise Ctx2LoraError(f"{odd[0]} experts, where the rows before have {width}")
        check.see(cells, width * len(choices))
        if layer != self._last_layer:
            if self._are_layers_fixed and layer not in self._layers:
                raise Ctx2LoraError(f"the tokens before have no layer {layer}; {_SORT}")
            self._knows_layers |= layer in self._layers  # they have come round once
            self._layers.add(layer)
        self._width, self._last_layer = width, layer
        number = self._tokens.setdefault(token, len(self._tokens))
        for ids in choices:
            for index, expert in enumerate(ids):
                index = index if width > 1 else _NO_RANK if rank is None else rank
                self._rows.extend((number, layer, index, expert, line))

    def _gather(self, is_last: bool) -> Iterator[TraceEntry]:
        """Moves the tokens that have all their choices to their requests."""
        rows, tokens = np.array(self._rows).reshape(-1, 5), list(self._tokens)
        is_first = not self._are_layers_fixed
        layers, self._are_layers_fixed = sorted(self._layers), True
        layer = np.searchsorted(layers, rows[:, 1])
        cell = rows[:, 0] * len(layers) + layer
        rank = self._ranks(cell, rows[:, 2], tokens)
        repeat = copy_numbers(cell * MAX_EXPERTS + rank)
        _, first, owner, sizes = np.unique(
            rows[:, 0] * len(rows) + repeat, True, return_inverse=True, return_counts=True
        )
        is_whole = sizes == len(layers) * self._top_k
        is_whole[owner[rank >= self._top_k]] = False
        done = is_whole[owner]
        ids = np.empty((is_whole.sum(), len(layers), self._top_k), np.uint16)
        ids[(np.cumsum(is_whole) - 1)[owner[done]], layer[done], rank[done]] = rows[done, 3]
        if is_first:
            self._refuse_counts(cell, layer, rows[:, 3], ids, is_cut=not is_last)
        for index in np.argsort(starts := first[is_whole]):
            number, *_, line = rows[starts[index]].tolist()
            self._keep(tokens[number], line, ids[index].copy())

        # A token that got no row since the last call is taken to be incomplete for good.
        waits = ~is_whole & (np.bincount(owner[self._carried :], minlength=len(first)) > 0)
        waits &= not is_last
        last_lines = {
            tokens[number][:2]: line for number, *_, line in rows[np.sort(first)].tolist()
        }
        named = set()
        for lacking in np.flatnonzero(~is_whole & ~waits):
            number, *_, line = rows[first[lacking]].tolist()
            token = tokens[number]
            if token.phase == "prefill":  # the last layer often runs on the last of them alone
                self._reading.left_out["prompt tokens that lack a layer"] += 1
            elif is_last and line == last_lines[token[:2]] and token[:2] in self._open:
                self._reading.left_out["last tokens of requests, which were cut short"] += 1
            elif token[:2] not in named:
                named.add(token[:2])
                counts = np.bincount(layer[owner == lacking], minlength=len(layers))
                odd = int((counts != self._top_k).argmax())
                cause = f"{counts[odd]} choices in layer {layers[odd]}, and not {self._top_k}"
                cause += "; a row is missing or repeated, or far from the token's others"
                yield self.damage(line, f"its token has {cause}")
        rows = rows[waits[owner]]
        numbers, rows[:, 0] = np.unique(rows[:, 0], return_inverse=True)
        self._tokens = {tokens[number]: new for new, number in enumerate(numbers)}
        self._rows, self._carried = array.array("q", rows.tobytes()), len(rows)

    def _refuse_counts(
        self, cell: Ints, layer: Ints, expert: Ints, ids: Ints, is_cut: bool
    ) -> None:
        assert self._check is not None
        is_k_stated = self._top_k in (self.stated.get("n_expert_used"), self._reading.top_k)
        with prefixed(self._name):
            if self._width != 1:
                self._check.check_lists(ids)
            if self._width == 1 or not self._check.names_tokens:
                self._check.check_listed_experts(
                    cell, layer, expert, self._top_k, is_k_stated, is_cut
                )

    def _ranks(self, cell: Ints, given: Ints, tokens: list[Token]) -> Ints:
        """The rank of each choice among those of its token. The first call settles k."""
        if given.min() < _NO_RANK:
            ranks: Ints = given - given.min()  # some count from 1
            self._top_k = self._top_k or int(ranks[given < _NO_RANK].max()) + 1
            return np.minimum(ranks, MAX_EXPERTS - 1)
        self._top_k = self._top_k or self.stated.get("n_expert_used") or self._reading.top_k or 0
        if not self._top_k and not tokens[0].position:
            raise Ctx2LoraError(
                f"{self._name}: a row is one choice, and no column tells the tokens apart; "
                "give --top-k, or add a column 'token'"
            )
        usual = np.bincount(np.unique(cell, return_counts=True)[1]).argmax()
        if (top_k := self._top_k or int(usual)) > MAX_EXPERTS:
            raise Ctx2LoraError(f"{self._name}: a token would have {top_k} choices; give --top-k")
        self._top_k = top_k
        return copy_numbers(cell) % top_k

    def _keep(self, token: Token, line: int, ids: Ints) -> None:
        request = self._open.pop(token[:2], None) or _OpenRequest(line)
        self._open[token[:2]] = request  # the last to be closed
        request.tokens.append(token)
        request.ids.append(ids)
        request.size += ids.nbytes + _TOKEN_BYTES
        self._open_bytes += ids.nbytes + _TOKEN_BYTES

    def _close(self, key: tuple[str, str]) -> list[TraceEntry]:
        request = self._open.pop(key)
        self._open_bytes -= request.size
        return attempted(f"{self._name}, from line {request.line}", self._request, request)

    def _request(self, request: _OpenRequest) -> list[RequestRouting]:
        tokens, layers, phases = request.tokens, tuple(sorted(self._layers)), {}
        order = list(range(len(tokens)))
        # A value that repeats is not a position, but a step of many tokens or a word's id.
        if len(set(tokens)) == len(tokens) and all(
            isinstance(part, int) for token in tokens for part in token.position
        ):
            order.sort(key=lambda index: tokens[index].position)
        for phase in PHASES:
            if ids := [request.ids[n] for n in order if (tokens[n].phase or "decode") == phase]:
                phases[phase] = checked_ids(Choices(layers, np.stack(ids)))
        stated = {"n_layer": self._model_layers} | self.stated
        model_layers = stated_size(stated, "n_layer", self._model_layers, MAX_LAYERS)
        experts = stated_size(stated, "n_expert", 1, MAX_EXPERTS) if "n_expert" in stated else None
        if stated.get("n_expert_used", self._top_k) != self._top_k:
            raise Ctx2LoraError(f"a token has {self._top_k} choices, which n_expert_used denies")
        has_phases = tokens[0].phase is not None
        return [RequestRouting(tokens[0].label, layers, phases, model_layers, experts, has_phases)]
