"""Routing in text: one JSON document, JSON lines, or a table."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.files import parse_json
from ctx2lora.placement.traces.formats.counts_or_tokens import check_array
from ctx2lora.placement.traces.formats.csv_tables import read_table
from ctx2lora.placement.traces.formats.responses import is_response, parse_response
from ctx2lora.placement.traces.formats.table_rows import is_row
from ctx2lora.placement.traces.formats.token_tables import TokenTable
from ctx2lora.placement.traces.reading import NotRouting, Reading, TraceEntry, attempted
from ctx2lora.placement.traces.records import Counts, RequestRouting, is_record, parse_record

LINES_SUFFIXES = (".jsonl", ".ndjson")
# Parsed JSON takes about ten times its size.
MAX_RECORD_BYTES = 1 << 30
_LARGE_TEXT = 1 << 20
_STEPS = re.compile(r'"logical_count"\s*:\s*(\[)\s*(?=\[\s*\[)')
_AFTER_A_STEP = re.compile(r"\s*([,\]])\s*")


def read_routing(
    name: str, lines: Iterator[str], label: str, reading: Reading
) -> Iterator[TraceEntry]:
    """`label` is for records that have none of their own."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    try:
        number, head = next(numbered, (1, ""))
    except Ctx2LoraError as error:
        raise NotRouting(str(error)) from error
    plain_name = name.lower().removesuffix(".gz")
    has_lines = plain_name.endswith(LINES_SUFFIXES)
    if not (has_lines or plain_name.endswith(".json") or head.lstrip().startswith(("{", "["))):
        yield from read_table(name, chain(["\n"] * (number - 1), [head], lines), reading)
        return
    if has_lines and not head:
        return
    first = _parsed(head, name, number)
    if isinstance(first, Ctx2LoraError) and (not has_lines or head.strip() in ("{", "[")):
        first = _parsed(_joined(chain([head], lines), name), name, number)
    del head
    table = TokenTable(name, reading)
    values = chain([(number, first)], ((n, _parsed(line, name, n)) for n, line in numbered))
    for line, value in values:
        place = f"{name}, line {line}" if has_lines or line > number else name
        is_list = isinstance(value, list) and value and _is_item(value[0], place)
        for item in value if is_list else [value]:
            if isinstance(item, Ctx2LoraError):
                yield TraceEntry(place, item)
            elif isinstance(item, dict) and not is_record(item) and _is_item(item, place):
                if is_row(item):
                    yield from table.add(line, item)
                else:
                    yield from attempted(place, parse_response, item, reading)
            elif not isinstance(item, dict) or item.get("type") != "meta":  # a logger's header
                (entry,) = attempted(place, _record, item, label, reading)
                if (
                    line == number
                    and isinstance(entry.record, Ctx2LoraError)
                    and not is_record(item)
                ):
                    entry = TraceEntry(place, NotRouting(str(entry.record)))
                yield entry
    yield from table.finish()


def _record(value: object, label: str, reading: Reading) -> list[RequestRouting | Counts]:
    record = parse_record(value, label)
    if isinstance(value, list) and isinstance(record, RequestRouting):  # no key says what it holds
        check_array(np.concatenate(list(record.phases.values())), reading)
    return [record]


def _is_item(value: object, place: str) -> bool:
    with prefixed(place):
        return isinstance(value, dict) and (is_row(value) or is_response(value))


def _joined(lines: Iterator[str], name: str) -> str:
    text = io.StringIO()
    for line in lines:
        if text.write(line) and text.tell() > MAX_RECORD_BYTES:
            raise Ctx2LoraError(f"{name}: one record of over {MAX_RECORD_BYTES >> 30} GiB")
    return text.getvalue()


def _parsed(text: str, name: str, line: int) -> Any:
    """Returns the parsed value, or the error in its place."""
    import orjson  # not at the top: `make gpu-check` imports the planner where orjson is absent

    try:
        if len(text) > _LARGE_TEXT and (steps := _STEPS.search(text)):
            return _with_steps_as_an_array(text, steps)
        return orjson.loads(text)
    except (ValueError, TypeError, RecursionError):
        # Python's loggers write NaN, which only its own parser takes. That also names the line.
        try:
            return parse_json(text.rstrip(), name, line)
        except Ctx2LoraError as error:
            return error


def _with_steps_as_an_array(text: str, start: re.Match[str]) -> Any:
    """As Python's lists, a thousand steps of a large model would take a gigabyte."""
    decoder, steps, position, mark = json.JSONDecoder(), [], start.end(), ","
    while mark == ",":
        step, position = decoder.raw_decode(text, position)
        steps.append(np.array(step))
        if (after := _AFTER_A_STEP.match(text, position)) is None:
            raise ValueError
        position, mark = after.end(), after[1]
    rest = json.loads(f"{text[: start.start(1)]}null{text[position:]}")
    if "logical_count" not in rest:
        raise ValueError
    return rest | {"logical_count": np.stack(steps)}
