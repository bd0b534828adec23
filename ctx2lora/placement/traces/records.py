"""From a parsed file to a request's choices, or to counts."""

import array
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, require_version
from ctx2lora.placement.layouts import Floats, Ints
from ctx2lora.placement.models import (
    MAX_EXPERTS,
    MAX_LAYERS,
    ExpertSize,
    parse_expert_size,
    stated_size,
)

VERSION_KEY, VERSION = "ctx2lora_version", 1  # in the records that we write
PHASES = ("decode", "prefill")


class Choices(NamedTuple):
    layers: tuple[int, ...]
    ids: Ints  # [tokens, layers, k]


class RequestRouting(NamedTuple):
    """The experts that each token of one request chose."""

    label: str
    layers: tuple[int, ...]
    phases: dict[str, Ints]  # [tokens, layers, k], for each phase that has tokens
    model_layers: int | None = None
    experts: int | None = None
    has_phases: bool = True
    pads_with_zeros: bool = False  # whether its dense layers are rows of zeros
    expert_size: ExpertSize | None = None


class Counts(NamedTuple):
    steps: Floats  # [steps, layers, experts]
    top_k: int | None = None


def is_record(value: object) -> bool:
    return isinstance(value, dict) and ("decode_steps" in value or "logical_count" in value)


def parse_record(record: object, folders: str) -> RequestRouting | Counts:
    """`folders` labels the layout whose records have no label of their own."""
    if isinstance(record, list) and record:
        return _request(folders, record[:1], record[1:])
    if not isinstance(record, dict):
        raise Ctx2LoraError("expected a request's record or SGLang's counts")
    require_version(record.get(VERSION_KEY, VERSION), VERSION)
    if "logical_count" in record:
        return parse_counts(record["logical_count"])
    if "last_physical_to_logical_map" in record:
        raise Ctx2LoraError("SGLang's per_token and per_pass dumps are read only as .pt files")
    prefills = [
        value
        for key, value in record.items()
        if str(key).startswith("prefill") and isinstance(value, list | dict) and value
    ]
    # Drop lists of numbers, such as prefill_token_ids. Any other lone key may be damaged choices.
    prefills = [v for v in prefills if isinstance(v, dict) or not isinstance(v[0], int)]
    if len(prefills) > 1:
        prefills = [v for v in prefills if isinstance(v, dict) or isinstance(v[0], dict)]
    if len(prefills) > 1:
        raise Ctx2LoraError("several keys that start with 'prefill' hold choices")
    if "decode_steps" not in record:
        raise Ctx2LoraError(
            "its keys are neither a record's ('decode_steps'), nor counts' ('logical_count'), nor "
            "a response's, nor a token's ('layer' and 'experts')"
        )
    label = record.get("dataset")
    request = _request(
        "" if label is None else str(label),
        _as_steps(prefills[0] if prefills else None),
        _as_steps(record["decode_steps"]),
    )
    if record.get("num_layers") is not None:
        least = request.layers[-1] + 1
        request = request._replace(
            model_layers=stated_size(record, "num_layers", least, MAX_LAYERS)
        )
    if record.get("num_experts") is not None:
        request = request._replace(experts=stated_size(record, "num_experts", 1, MAX_EXPERTS))
    if VERSION_KEY in record and "expert_size" in record:
        with prefixed("expert_size"):
            request = request._replace(expert_size=parse_expert_size(record["expert_size"]))
    return request


def parse_counts(values: Any) -> Counts:
    try:
        counts = np.asarray(values)
    except (ValueError, TypeError):
        raise Ctx2LoraError("the rows of the counts differ in length") from None
    if counts.ndim not in (2, 3) or counts.dtype.kind not in "iuf" or not counts.size:
        raise Ctx2LoraError("counts must be numbers, [layers][experts] or [steps][layers][experts]")
    if counts.shape[-1] > MAX_EXPERTS:
        raise Ctx2LoraError(f"{counts.shape[-1]} experts; the limit is {MAX_EXPERTS}")
    if not 0 <= counts.min() <= counts.max() < np.inf:
        raise Ctx2LoraError("a count is negative or not finite")
    return Counts(counts.reshape(-1, *counts.shape[-2:]))


def parse_array(ids: Ints, prompt_rows: int | None = None) -> RequestRouting:
    """An engine's `routed_experts`, in which a dense layer is all zeros or all -1."""
    if ids.ndim != 3 or ids.dtype.kind not in "iu" or not ids.size:
        raise Ctx2LoraError(
            f"expected integers of shape [tokens, layers, k], not {ids.dtype} {list(ids.shape)}"
        )
    is_routed = ids.max((0, 2)) > 0
    if ids.shape[2] == 1:  # there, zeros can be real choices
        is_routed |= ids.min((0, 2)) == 0
    if not is_routed.any():
        raise Ctx2LoraError("no layer holds any choices")
    layers = tuple(np.flatnonzero(is_routed).tolist())
    routed = ids if is_routed.all() else ids[:, is_routed]
    parts = zip(PHASES, (routed[prompt_rows:], routed[: prompt_rows or 0]), strict=True)
    phases = {phase: checked_ids(Choices(layers, part)) for phase, part in parts if len(part)}
    has_phases = prompt_rows is not None
    return RequestRouting(
        "", layers, phases, ids.shape[1], has_phases=has_phases, pads_with_zeros=True
    )


def _as_steps(value: object) -> Sequence[Any]:
    if value is None or isinstance(value, list):
        return value or []
    return [value]


def _request(label: str, prefill: Sequence[Any], decode: Sequence[Any]) -> RequestRouting:
    found: dict[str, Choices] = {}
    for phase, steps in zip(PHASES, (decode, prefill), strict=True):
        k = found["decode"].ids.shape[2] if found else None
        with prefixed(phase):
            if steps and (choices := _uniform_steps(steps, k) or _any_steps(steps, k)):
                found[phase] = choices._replace(ids=checked_ids(choices))
    if not found:
        raise Ctx2LoraError("it holds no tokens")
    if len({(layers, ids.shape[2]) for layers, ids in found.values()}) > 1:
        raise Ctx2LoraError("prefill and decode differ in their layers, or in experts a token")
    layers = next(iter(found.values())).layers
    last = max(map(_layer_number, (prefill or decode)[0]), default=0)  # it may be a dense one
    phases = {phase: choices.ids for phase, choices in found.items()}
    return RequestRouting(label, layers, phases, max(last, layers[-1]) + 1)


def _layer_number(key: object) -> int:
    text = str(key)
    if not (text.isascii() and text.isdigit() and len(text) < 9 and int(text) < MAX_LAYERS):
        raise Ctx2LoraError(f"{key!r:.40} is not a layer number")
    return int(text)


def _uniform_steps(steps: Sequence[Any], k: int | None) -> Choices | None:
    """Reads the common case, one token a step, without a Python loop. Returns None for others."""
    try:
        keys = sorted((key for key, ids in steps[0].items() if ids is not None), key=_layer_number)
        dense = steps[0].keys() - set(keys)
        if len(keys) < 2 or len(set(map(len, steps))) > 1:
            return None
        if any(step[key] is not None for key in dense for step in steps):
            return None
        rows = list(chain.from_iterable(map(itemgetter(*keys), steps)))
        if isinstance(rows[0][0], list) and set(map(len, rows)) == {1}:
            rows = list(chain.from_iterable(rows))
        if not isinstance(rows[0], list) or set(map(len, rows)) != {k or len(rows[0])}:
            return None
        ids = _pack(rows).reshape(len(steps), len(keys), -1)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        return None
    return Choices(tuple(map(_layer_number, keys)), ids)


def _pack(rows: Sequence[Sequence[int]]) -> Ints:
    """Unlike NumPy, `bytes` and `array` refuse floats and text."""
    try:
        return np.frombuffer(bytes(chain.from_iterable(rows)), np.uint8)
    except ValueError:
        return np.frombuffer(array.array("q", list(chain.from_iterable(rows))), np.int64)


def _any_steps(steps: Sequence[Any], k: int | None) -> Choices | None:
    layers: tuple[int, ...] | None = None
    parts: list[Ints] = []
    for number, step in enumerate(steps):
        with prefixed(f"step {number}"):
            if not isinstance(step, dict):
                raise Ctx2LoraError("expected a map from layer to experts")
            matrices = {
                _layer_number(key): _matrix(key, ids, k)
                for key, ids in step.items()
                if ids is not None
            }
            if layers not in (None, layers := tuple(sorted(matrices))):
                raise Ctx2LoraError("its layers differ from those of the step before")
            shapes = {matrix.shape for matrix in matrices.values()}
            if len(shapes) > 1 or (parts and shapes.pop()[1] != parts[0].shape[2]):
                raise Ctx2LoraError("the number of tokens, or of experts a token, varies")
            if matrices:
                parts.append(np.stack([matrices[layer] for layer in layers], 1))
    return Choices(layers, np.concatenate(parts)) if layers else None


def _matrix(key: object, ids: Any, k: int | None) -> Ints:
    """Returns one layer's choices in a step as [tokens, k]."""
    try:
        if isinstance(ids, np.ndarray):
            matrix = ids
        elif isinstance(ids[0], list) and len(set(map(len, ids))) == 1:
            matrix = _pack(ids).reshape(len(ids), -1)
        else:
            matrix = _pack([ids]).reshape(-1, k or len(ids))
        if matrix.size:
            return matrix
    except (LookupError, TypeError, ValueError, OverflowError):
        pass
    raise Ctx2LoraError(f"layer {key}: expected whole numbers, [k] or [tokens][k], not {ids!r:.40}")


def checked_ids(choices: Choices) -> Ints:
    layers, ids = choices
    if len(set(layers)) < len(layers):
        raise Ctx2LoraError("a layer is listed twice")
    lowest, highest = int(ids.min()), int(ids.max())
    if lowest < 0 or highest >= MAX_EXPERTS:
        wrong = lowest if lowest < 0 else highest
        raise Ctx2LoraError(f"the expert id {wrong} is not between 0 and {MAX_EXPERTS - 1}")
    ids = np.ascontiguousarray(ids, np.uint8 if highest < 256 else np.uint16)
    columns = np.ascontiguousarray(ids.reshape(-1, ids.shape[2]).T)
    for gap in range(1, len(columns)):
        if (repeats := columns[gap:] == columns[:-gap]).any():
            token, layer = divmod(int(repeats.any(0).argmax()), len(layers))
            raise Ctx2LoraError(f"token {token} has one expert twice in layer {layers[layer]}")
    return ids
