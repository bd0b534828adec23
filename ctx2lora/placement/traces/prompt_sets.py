"""Prompts to record, from text, a table, or token shards with a position index."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.tables import checked_text, read_rows
from ctx2lora.placement.traces.formats.responses import load_array

TEXT_COLUMNS, LABEL_COLUMNS = ("prompt", "text"), ("label", "dataset")
INDEX_COLUMNS = ("token_positions", "token_dataset_path", "split")


class LabelledPrompt(NamedTuple):
    place: str
    content: str | list[int]
    label: str


def read_prompt_set(path: Path) -> Iterator[LabelledPrompt]:
    """A prompt without a label takes the file's name."""
    if path.suffix.lower() == ".npy":
        raise Ctx2LoraError(f"{path}: give the position index of the shards, not a shard")
    others = [*LABEL_COLUMNS, *INDEX_COLUMNS]
    for place, row in read_rows(path, TEXT_COLUMNS, others, may_be_plain=True):
        with prefixed(place):
            label = next(
                (row[c] for c in (*LABEL_COLUMNS, "split") if row.get(c) is not None), None
            )
            label = path.stem if label is None else checked_text(str(label), "the label")
            if "token_positions" in row:
                yield from (LabelledPrompt(place, ids, label) for ids in _spans(row, path.parent))
                continue
            if (column := next((c for c in TEXT_COLUMNS if c in row), None)) is None:
                raise Ctx2LoraError('there is no "prompt", "text" or "token_positions"')
            yield LabelledPrompt(place, checked_text(row[column], "the prompt"), label)


def _spans(row: dict[str, Any], folder: Path) -> Iterator[list[int]]:
    # The path is that of its author's machine. This kind of path splits at either slash.
    name = PureWindowsPath(checked_text(row.get("token_dataset_path"), "token_dataset_path")).name
    if not (shard := folder / name).is_file():
        raise Ctx2LoraError(f"the shard {name} is not beside the index")
    with prefixed(str(shard)):
        tokens = load_array(shard)
        if getattr(getattr(tokens, "dtype", None), "kind", "") not in ("i", "u"):
            raise Ctx2LoraError("token ids must be integers")
    tokens = tokens.reshape(-1)
    try:
        positions = row["token_positions"]
        if isinstance(positions, dict):  # how `datasets` stores a sequence of records
            pairs = list(zip(positions["start_pos"], positions["end_pos"], strict=True))
        else:
            pairs = [(span["start_pos"], span["end_pos"]) for span in positions]
        origin = pairs[0][0]
    except (LookupError, TypeError, ValueError):
        raise Ctx2LoraError("token_positions must list start_pos and end_pos") from None
    for start, end in pairs:
        require_whole("start_pos", start, require_whole("start_pos", origin, 0))
        if require_whole("end_pos", end, start + 1) - origin > len(tokens):
            raise Ctx2LoraError(f"{name} has {len(tokens)} tokens, but a span needs {end - origin}")
    for start, end in pairs:
        yield tokens[start - origin : end - origin].tolist()
