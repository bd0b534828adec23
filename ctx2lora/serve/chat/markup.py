"""Splitting an answer in a model's own markup into reasoning, content and calls, as it comes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser

from ctx2lora.engine.chat_formats import Reasoning
from ctx2lora.engine.opening import REASONING_FIELDS
from ctx2lora.serve.chat.calls import CallParser
from ctx2lora.serve.chat.reader import Part, Reader

Fields = Mapping[str, Mapping[str, Any]]  # of a response template
CALLS_FIELD = "tool_calls"
MAX_CALL_MARKERS = 256  # after so many, the rest of an answer is content
_VERBATIM = {"content": "text", "content_args": {"strip": False}}
_MARKER_KEYS = ("open", "open_pattern", "close", "close_pattern")


def leading_block(reasoning: Reasoning | None) -> Fields:
    """Only the start of an answer opens reasoning. Later, the model is speaking of the marker."""
    if reasoning is None:
        return {}
    opener = rf"\A\s*{regex.escape(reasoning.open.rstrip())}"
    fields: dict[str, Any] = {"reasoning": {"open_pattern": opener, "close": reasoning.close}}
    if reasoning.answer_header:
        fields["content"] = {"close_pattern": rf"\A{regex.escape(reasoning.answer_header)}"}
    return fields


class MarkupReader(Reader):
    """Only markers, and the newlines next to them, are dropped.

    Text streams as it comes. From the first call on it is kept until the answer ends, because only
    then can we tell where a call ends, and give one that cannot be read back whole.
    """

    def __init__(
        self,
        fields: Fields,
        prefix: str,
        *,
        follows_a_marker: bool = False,
        calls: CallParser | None = None,
        is_parallel: bool = True,
        has_one_block: bool = False,
        keeps_gap: bool = False,
    ) -> None:
        """`prefix` is the part of the answer that the prompt holds. With `has_one_block`, nothing
        in the content is markup. With `keeps_gap`, newlines after the reasoning are content.
        """
        self._calls, self._is_parallel, self._count = calls, is_parallel, 0
        self._has_one_block, self._keeps_gap = has_one_block, keeps_gap
        self._template, self._unmarked = _splitting(fields, calls)
        self._parser: Any = ResponseParser(self._template, prefix=prefix)
        self._follows_a_marker, self._newlines = follows_a_marker, ""
        self._field, self._uncounted = self._unmarked, 0
        for event in self._parser.initial_events:
            self._follow(event)

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        if self._parser is None:
            yield Part("content", text)
            return
        events = self._parser.feed(text)
        # A marker may take several tokens, which count as reasoning once it is whole.
        self._uncounted += 1
        if self._field in REASONING_FIELDS or any(e["field"] in REASONING_FIELDS for e in events):
            self.reasoning_tokens += self._uncounted
        self._uncounted *= not events and self._field not in REASONING_FIELDS
        parts = list(self._parts_of(events))
        yield from parts
        if is_last:
            yield from self._finish()
        elif self._has_one_block and any(part.kind == "content" and part.text for part in parts):
            self._parser = None
            yield Part("content", self._newlines)

    def _parts_of(self, events: Sequence[Mapping[str, Any]]) -> Iterator[Part]:
        for event in events:
            if event["field"] == CALLS_FIELD:
                continue
            if event["type"] == "region_chunk":
                yield self._text(event["text"])
            elif event["field"] != self._unmarked:
                self._at_a_marker()
                self._follows_a_marker = not (self._keeps_gap and event["type"] == "region_close")
            self._follow(event)

    def _follow(self, event: Mapping[str, Any]) -> None:
        self._field = self._unmarked if event["type"] == "region_close" else event["field"]

    def _at_a_marker(self) -> None:
        self._follows_a_marker, self._newlines = True, ""

    def _text(self, text: str) -> Part:
        """Newlines at its end are held back, in case a marker follows."""
        if self._follows_a_marker:
            text = text.lstrip("\n")
            self._follows_a_marker = not text
        text = self._newlines + text
        certain = text.rstrip("\n")
        self._newlines = text[len(certain) :]
        return Part(self._kind(), certain)

    def _kind(self) -> str:
        return "reasoning" if self._field in REASONING_FIELDS else "content"

    def _finish(self) -> Iterator[Part]:
        for _ in range(MAX_CALL_MARKERS):
            message, events = self._parser.finalize()
            # The last event only says that the text has run out.
            yield from self._parts_of(events[:-1] if events and "value" in events[-1] else events)
            if self._calls is None or CALLS_FIELD not in message:
                break
            rest = "".join(message[CALLS_FIELD])
            calls, end = self._calls.read(rest)
            if calls:
                yield from self._called(calls)
            else:
                yield self._text(rest[:end])
            rest = rest[end:]
            if calls and (not rest.strip() or self._calls.opener.match(rest.lstrip())):
                rest = rest.lstrip()
            self._parser = ResponseParser(self._template, prefix="")
            yield from self._parts_of(self._parser.feed(rest))
        else:
            yield self._text("".join(self._parser.finalize()[0].get(CALLS_FIELD, ())))
        yield Part(self._kind(), self._newlines)

    def _called(self, calls: Sequence[Any]) -> Iterator[Part]:
        for call in calls:
            self._count += 1
            if self._is_parallel or self._count == 1:
                self._at_a_marker()
                yield from map(Part, ("id", "name", "arguments"), (call.id, *call[:2]))
            else:  # the client takes one call, and what else the model wrote must not be lost
                yield self._text(
                    f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}\n'
                )


def _splitting(fields: Fields, calls: CallParser | None) -> tuple[dict[str, Any], str]:
    """A response template that only splits the text, and its field for what has no markers."""
    split: dict[str, Any] = {
        name: {key: field[key] for key in _MARKER_KEYS if key in field}
        | _VERBATIM
        | {"transform": "{content}"}  # without one, the parser refuses a pattern's named groups
        for name, field in fields.items()
        if name != CALLS_FIELD
    }
    unmarked = (name for name, field in split.items() if not field.keys() & _MARKER_KEYS[:2])
    split.setdefault(name := next(unmarked, "unmarked"), _VERBATIM)
    if calls is not None:
        opener = {"open_pattern": f"(?P<opener>{calls.opener.pattern})"}
        split[CALLS_FIELD] = opener | _VERBATIM | {"transform": ["{opener}", "{content}"]}
    return {"start_anchor_pattern": r"\A", "fields": split}, name


class ReasoningThen(Reader):
    """Of an answer whose content, after the reasoning, is for another reader."""

    def __init__(self, outer: Reader, inner: Reader) -> None:
        self._outer, self._inner = outer, inner

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        for part in self._outer.feed(text, is_last):
            if part.kind != "content":
                yield part
            elif part.text:
                yield from self._inner.feed(part.text, is_last)
        self.reasoning_tokens = self._outer.reasoning_tokens
