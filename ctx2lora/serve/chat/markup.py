"""Splitting an answer in a model's own markup into reasoning, content and calls, as it comes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser

from ctx2lora.engine.text.chat_formats import Reasoning
from ctx2lora.engine.text.opening import REASONING_FIELDS
from ctx2lora.serve.chat.calls import CallParser, ParsedCall, marker_pattern
from ctx2lora.serve.chat.reader import AnswerPart, AnswerReader
from ctx2lora.serve.chat.timed import Budget

Fields = Mapping[str, Mapping[str, Any]]  # of a response template
Event = Mapping[str, Any]  # from transformers' parser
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


class _Newlines:
    """Drops the newlines next to a marker, by holding each back until we know what follows."""

    def __init__(self, follows_a_marker: bool) -> None:
        self._drops_leading, self._held = follows_a_marker, ""
        self._has_text = self._follows_a_call = False

    def certain(self, text: str) -> str:
        if self._drops_leading:
            text = text.lstrip("\n")
            self._drops_leading = not text
        text = self._held + text
        certain = text.rstrip("\n")
        self._held = text[len(certain) :]
        if certain:
            self._has_text, self._follows_a_call = True, False
        return certain

    def at_a_marker(self, drops_leading: bool = True) -> None:
        self._drops_leading, self._held, self._has_text = drops_leading, "", False

    def at_a_call(self) -> None:
        """Between two texts, the newlines of one side stay, or their words would run together."""
        if not self._has_text:
            self._held = ""
        self._drops_leading = bool(self._held) or not self._has_text
        self._follows_a_call = True

    def rest(self) -> str:
        return "" if self._follows_a_call else self._held


class MarkupReader(AnswerReader):
    """Only markers, and the newlines next to them, are dropped.

    Text streams as it comes. From the first call on it is kept until the answer ends, because only
    then can we tell where a call ends, and give one that cannot be read back whole.
    """

    def __init__(
        self,
        fields: Fields,
        prefix: str,
        budget: Budget,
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
        self._calls, self._is_parallel, self._has_called = calls, is_parallel, False
        self._has_one_block, self._keeps_gap = has_one_block, keeps_gap
        template, self._unmarked = _splitting(fields, calls)
        self._template = budget.load(template)
        self._parser: Any = ResponseParser(self._template, prefix=prefix)
        self._newlines = _Newlines(follows_a_marker)
        self._field, self._uncounted_tokens = self._unmarked, 0
        for event in self._parser.initial_events:
            self._follow(event)
        # The parser holds back the end of a prefix that could begin a marker, and gives it later.
        held = ResponseParser(self._template, prefix=prefix).finalize()[1] if prefix else []
        self._of_the_prompt = "".join(event.get("text", "") for event in held)

    def feed(self, text: str, is_last: bool) -> Iterator[AnswerPart]:
        if self._parser is None:
            yield AnswerPart("content", text)
            return
        events = self._parser.feed(text)
        self._count_token(events)
        parts = list(self._to_parts(events))
        yield from parts
        if is_last:
            yield from self._finish()
        elif self._has_one_block and any(part.kind == "content" and part.text for part in parts):
            self._parser = None
            yield AnswerPart("content", self._newlines.rest())

    def _count_token(self, events: Sequence[Event]) -> None:
        """A marker may take several tokens, which count as reasoning once it is whole."""
        self._uncounted_tokens += 1
        if self._field in REASONING_FIELDS or any(e["field"] in REASONING_FIELDS for e in events):
            self.reasoning_tokens += self._uncounted_tokens
            self._uncounted_tokens = 0
        elif events:
            self._uncounted_tokens = 0

    def _to_parts(self, events: Sequence[Event]) -> Iterator[AnswerPart]:
        for event in events:
            if event["field"] == CALLS_FIELD:
                continue
            if event["type"] == "region_chunk":
                yield self._text(event["text"].removeprefix(self._of_the_prompt))
                self._of_the_prompt = ""
            elif event["field"] != self._unmarked:
                is_gap_kept = self._keeps_gap and event["type"] == "region_close"
                self._newlines.at_a_marker(drops_leading=not is_gap_kept)
                self._of_the_prompt = ""
            self._follow(event)

    def _follow(self, event: Event) -> None:
        self._field = self._unmarked if event["type"] == "region_close" else event["field"]

    def _text(self, text: str) -> AnswerPart:
        return AnswerPart(self._kind(), self._newlines.certain(text))

    def _kind(self) -> str:
        return "reasoning" if self._field in REASONING_FIELDS else "content"

    def _finish(self) -> Iterator[AnswerPart]:
        """The parser gives all from the first call on as one text. We take one stretch of calls
        from it, and have a new parser split what is left.
        """
        for _ in range(MAX_CALL_MARKERS):
            message, events = self._parser.finalize()
            # The last event only says that the text has run out.
            yield from self._to_parts(events[:-1] if events and "value" in events[-1] else events)
            if self._calls is None or CALLS_FIELD not in message:
                break
            text = "".join(message[CALLS_FIELD])
            calls, end = self._calls.read(text)
            rest, self._of_the_prompt = text[end:], ""
            if calls and (self._is_parallel or not self._has_called):
                yield from self._called(calls)
                if not rest.strip() or self._calls.opener.match(rest.lstrip()):
                    rest = rest.lstrip()
            else:
                yield self._text(text[:end])
            self._parser = ResponseParser(self._template, prefix="")
            yield from self._to_parts(self._parser.feed(rest))
        else:
            yield self._text("".join(self._parser.finalize()[0].get(CALLS_FIELD, ())))
        yield AnswerPart(self._kind(), self._newlines.rest())

    def _called(self, calls: Sequence[ParsedCall]) -> Iterator[AnswerPart]:
        allowed = len(calls) if self._is_parallel else 1
        self._has_called = True
        self._newlines.at_a_call()
        for call in calls[:allowed]:
            yield AnswerPart("id", call.id)
            yield AnswerPart("name", call.name)
            yield AnswerPart("arguments", call.arguments)
        for call in calls[allowed:]:  # the rest of a list has no markup of its own to give back
            yield self._text(
                f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}\n'
            )


def _splitting(fields: Fields, calls: CallParser | None) -> tuple[dict[str, Any], str]:
    """Returns a response template that only splits the text, and its field for unmarked text."""
    split: dict[str, Any] = {
        name: {key: field[key] for key in _MARKER_KEYS if key in field}
        | _VERBATIM
        | {"transform": "{content}"}  # without one, the parser refuses a pattern's named groups
        for name, field in fields.items()
        if name != CALLS_FIELD
    }
    for field in split.values():
        if "open_pattern" in field:  # one that matches no text would open its field without end
            field["open_pattern"] = rf"(?:{field['open_pattern']})(?!\G)"
    without_opener = (
        name for name, field in split.items() if marker_pattern(field, "open") is None
    )
    unmarked = next(without_opener, "unmarked")
    split.setdefault(unmarked, _VERBATIM)
    if calls is not None:
        opener = {"open_pattern": f"(?P<opener>{calls.opener.pattern})"}
        split[CALLS_FIELD] = opener | _VERBATIM | {"transform": ["{opener}", "{content}"]}
    return {"start_anchor_pattern": r"\A", "fields": split}, unmarked


class ReasoningThen(AnswerReader):
    """Splits off the reasoning with `outer`, and gives the content to `inner`."""

    def __init__(self, outer: AnswerReader, inner: AnswerReader) -> None:
        self._outer, self._inner = outer, inner

    def feed(self, text: str, is_last: bool) -> Iterator[AnswerPart]:
        for part in self._outer.feed(text, is_last):
            if part.kind != "content":
                yield part
            elif part.text:
                yield from self._inner.feed(part.text, is_last)
        self.reasoning_tokens = self._outer.reasoning_tokens
