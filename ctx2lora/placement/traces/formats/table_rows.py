"""One row of a table of tokens, as loggers name its columns and write its cells."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.delimited import column_name
from ctx2lora.placement.models import MAX_EXPERTS, MAX_LAYERS

LAYER = ("layer", "layer_id", "layer_idx", "layer_index")
_EXPERTS = (
    *("experts", "expert_ids", "topk_ids", "topk_indices", "topk_experts", "selected_experts"),
    *("expert_indices", "routed_experts", "expert", "expert_id", "expert_idx"),
)
_NUMBERED_EXPERT = re.compile(r"(?:expert|expert_id|e|top)_?([0-9]{1,4})")
_REQUEST = ("request", "request_id", "req_id", "rid", "turn", "seq_id", "sequence", "prompt_id")
# A step may be one token or a whole batch of them.
_STEP = ("step", "iteration", "batch")
_TOKEN = (
    *("position", "pos", "token_pos", "token_position"),
    *("token_idx", "token_index", "token", "token_id"),
)
# Together they name a token. In this order they sort a request's tokens.
_POSITION = (*_STEP, *_TOKEN)
_LABEL = ("label", "dataset")
_COUNT = ("count", "counts", "hits")
_KNOWN = {*LAYER, *_EXPERTS, *_REQUEST, *_POSITION, *_LABEL, *_COUNT, "phase", "slot"}
SAVE_COUNTS = 'save counts as {"logical_count": [layers][experts]}'
_PHASES = {"0": "prefill", "prefill": "prefill", "prompt": "prefill"}
_PHASES |= {"1": "decode", "decode": "decode", "generation": "decode"}
_WHOLE = re.compile(r"-?[0-9]{1,18}(\.0*)?")
_NAMED_LAYER = re.compile(r"[A-Za-z_. ]+([0-9]{1,9})[A-Za-z_.]*")  # such as model.layers.3.mlp
_BETWEEN_IDS = re.compile(r"[\s,;|\[\](){}]+")


class Token(NamedTuple):
    """Identifies a token. If a layer repeats under one key, the next token has begun."""

    label: str
    request: str
    phase: str | None
    position: tuple[int | str, ...]


class Row(NamedTuple):
    token: Token
    layer: int
    rank: int | None  # the router's rank of a single choice
    choices: list[list[int]]  # for each token; none in a dense layer


class Columns(NamedTuple):
    """The keys of a row, by what they hold."""

    layer: str
    experts: list[str]
    position: list[str]
    request: str | None
    label: str | None
    phase: str | None
    rank: str | None
    unread: list[tuple[str, str]]  # the name and the key of each other column
    names_tokens: bool  # by a column that cannot stand for a batch
    may_be_by_expert: bool  # the names of `experts` would also suit a count for each expert


def is_known(name: str) -> bool:
    return name in _KNOWN or _NUMBERED_EXPERT.fullmatch(name) is not None


def is_row(value: Mapping[str, Any]) -> bool:
    return find_columns(tuple(value)) is not None


def required_columns(row: Mapping[str, Any]) -> Columns:
    if (columns := find_columns(tuple(row))) is None:
        raise Ctx2LoraError("expected a column 'layer', and 'experts' or 'expert'")
    return columns


def parse_row(row: Mapping[str, Any]) -> Row:
    columns = required_columns(row)
    phase = None
    if columns.phase and not (phase := _PHASES.get(str(_key(row[columns.phase])).lower())):
        raise Ctx2LoraError(
            f"the phase {row[columns.phase]!r:.40} is not prefill (0) or decode (1)"
        )
    token = Token(
        str(row[columns.label] or "") if columns.label else "",
        str(_key(row[columns.request])) if columns.request else "",
        phase,
        tuple(_key(row[name]) for name in columns.position),
    )
    layer = row[columns.layer]
    if isinstance(layer, str) and (match := _NAMED_LAYER.fullmatch(layer)):
        layer = match[1]
    cells = [row[name] for name in columns.experts]
    return Row(
        token,
        _number("layer", layer, MAX_LAYERS),
        _number("slot", row[columns.rank], MAX_EXPERTS) if columns.rank else None,
        _choices(cells if len(cells) > 1 else cells[0]),
    )


@lru_cache(16)
def find_columns(keys: tuple[str, ...]) -> Columns | None:
    """Returns None if the keys are not those of a table of routing."""
    named = {column_name(key): key for key in keys}

    def first(*names: str) -> str | None:
        return next((named[name] for name in names if name in named), None)

    numbers = {
        key: int(match[1])
        for name, key in named.items()
        if (match := _NUMBERED_EXPERT.fullmatch(name))
    }
    experts = sorted(numbers, key=numbers.__getitem__) or list(filter(None, [first(*_EXPERTS)]))
    if (layer := first(*LAYER)) is None or not experts:
        return None
    if count := first(*_COUNT):
        raise Ctx2LoraError(
            f"the column {count!r} makes it a table of counts, and not of tokens; {SAVE_COUNTS}"
        )
    name = column_name(experts[0])
    return Columns(
        layer=layer,
        experts=experts,
        position=[named[name] for name in _POSITION if name in named],
        request=first(*_REQUEST),
        label=first(*_LABEL),
        phase=first("phase"),
        rank=first("slot"),
        unread=[(name, key) for name, key in named.items() if not is_known(name)],
        names_tokens=first(*_TOKEN) is not None,
        may_be_by_expert=not name.startswith("top") if numbers else name == "experts",
    )


def cell_values(cell: Any) -> list[Any]:
    """A cell's values. As text they may have any brackets, and the list may hold empty texts."""
    if isinstance(cell, str):
        return _BETWEEN_IDS.split(cell)
    return cell if isinstance(cell, list) else [cell]


def _key(cell: object) -> int | str:
    """A number is the same however it is written."""
    if type(cell) is int:
        return cell
    text = str(cell).strip()
    return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else text


def _number(what: str, cell: object, limit: int) -> int:
    if not isinstance(number := _key(cell), int) or not 0 <= number < limit:
        raise Ctx2LoraError(f"the {what} {cell!r:.40} is not a whole number from 0 to {limit - 1}")
    return number


def _choices(cell: Any) -> list[list[int]]:
    if isinstance(cell, str) and cell.lstrip().startswith("[["):
        cell = list(map(cell_values, cell.split("]")))
    cell = cell_values(cell)
    tokens = cell if all(isinstance(each, list) for each in cell) else [cell]
    # Engines pad with -1, and fill a dense layer with that or with zeros.
    choices = (
        [_number("expert", each, MAX_EXPERTS) for each in ids if each not in (None, "", -1, "-1")]
        for ids in tokens
    )
    return [ids for ids in choices if len(ids) == 1 or any(ids)]
