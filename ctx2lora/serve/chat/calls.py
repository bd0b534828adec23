"""Reading one stretch of tool-call markup, with transformers' response parser."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import regex
from transformers.utils.chat_parsing import parse_response

from ctx2lora.engine.text.chat_formats import Calls
from ctx2lora.serve.chat.reader import Function
from ctx2lora.serve.chat.schemas import allowed_types, declared_properties, json_type
from ctx2lora.serve.chat.timed import Budget

CLOSERS_TRIED = 16  # an argument may hold the text that ends a call
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as Jinja prints them
_Match: TypeAlias = "regex.Match[str]"
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str  # the model's own, or ""


def marker_pattern(field: Mapping[str, Any], side: str) -> str | None:
    """The pattern for a marker such as "open", which a template gives as texts or as a pattern."""
    if (literals := field.get(side)) is None:
        return field.get(f"{side}_pattern")
    listed = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return "|".join(map(regex.escape, listed))


class CallParser:
    """`fits` checks the arguments of a call that has been read against its function's schema."""

    def __init__(
        self,
        calls: Calls,
        functions: Mapping[str, Function],
        budget: Budget,
        fits: Callable[[str, dict[str, Any]], bool] = lambda *_: True,
    ) -> None:
        self._calls, self._functions, self._fits, field = calls, functions, fits, calls.field
        opener, closer = marker_pattern(field, "open") or r"(?=\S)", marker_pattern(field, "close")
        self.opener = budget.compile(opener)
        self._closer = budget.compile(closer) if closer else None
        self._content, self._options = field.get("content", "text"), field.get("content_args", {})
        self._tags = budget.compile(self._options.get("tag_pattern", ""))
        # We find where a call ends, so the parser may close it only at the end of what it gets.
        whole = {"open_pattern": rf"\A(?:{opener})", "close_pattern": rf"(?:{closer or ''})\Z"}
        others = {k: v for k, v in field.items() if not k.startswith(("open", "close", "repeats"))}
        self._template = budget.load(
            {"start_anchor_pattern": r"\A", "fields": {"calls": others | whole}}
        )

    def read(self, text: str) -> tuple[list[ParsedCall], int]:
        """Returns the calls that the text begins with, and where they end.

        If the markup cannot be read, there are no calls, and the end is the unreadable part's.
        """
        if (opening := self.opener.match(text)) is None:
            return [], len(text)
        for body_end, end in self._ends(text, opening.end()):
            with suppress(*_UNREADABLE):
                return self._parse(opening, text[opening.end() : body_end], text[body_end:end]), end
        if self._closer and (closing := self._closer.search(text, opening.end())):
            return [], max(closing.end(), 1)
        following = self.opener.search(text, opening.end() + 1)
        return [], following.start() if following else len(text)

    def _ends(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        """Yields each candidate for the end of the call's body, with the end of the call."""
        if self._closer:
            yield from (each.span() for each in self._closer.matches(text, start)[:CLOSERS_TRIED])
        elif self._content == "json":
            with suppress(ValueError, RecursionError):
                first = len(text) - len(text[start:].lstrip())
                _, end = json.JSONDecoder().raw_decode(text, first)
                yield end, end
        # The closing marker may be an end token. Tags that are cut short would look whole too.
        if not self._closer or self._content != "xml-inline":
            yield len(text), len(text)

    def _parse(self, opening: _Match, body: str, closing: str) -> list[ParsedCall]:
        if not (opening[0] or body or closing):  # the parser would open and close it without end
            raise ValueError("it is empty")
        # The parser searches for tags with no limit on its time, so we do it first.
        tags = self._tags.matches(body) if self._content == "xml-inline" else []
        if self._content == "xml-inline" and _size(body) > sum(_size(tag[0]) for tag in tags):
            raise ValueError("the parser would pass over the text outside the tags")
        for pattern, replacement in self._calls.rewrites:
            body = regex.sub(pattern, replacement, body)
        found = parse_response(opening[0] + body + closing, self._template, prefix="")["calls"]
        given_id = opening.groupdict().get("id")
        return [
            self._call(each, tags, given_id)
            for each in (found if isinstance(found, list) else [found])
        ]

    def _call(self, found: dict[str, Any], tags: list[_Match], given_id: str | None) -> ParsedCall:
        fields = dict(found.get("function", found))
        name, given_id = fields.pop("name"), fields.pop("id", given_id)
        fields.pop("type", None)
        key = next((key for key in _ARGUMENT_KEYS if key in fields), "")
        arguments = fields.pop(key, {})
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if fields or not isinstance(name, str) or not name or not isinstance(arguments, dict):
            raise ValueError("it is no call, or has more than a call can carry")
        if self._calls.is_unmarked and name not in self._functions:
            raise ValueError("it is an answer in JSON")
        if self._content == "xml-inline":
            arguments = self._typed(arguments, self._functions.get(name, {}), tags)
        if not self._fits(name, arguments):
            raise ValueError("the arguments do not fit their schema")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # JSON can spell half a character, which we could not send
        return ParsedCall(name, text, given_id if isinstance(given_id, str) else "")

    def _typed(
        self, arguments: dict[str, Any], function: Function, tags: list[_Match]
    ) -> dict[str, Any]:
        """Between tags every value is text, so its type comes from the markup or the schema."""
        if len(tags) > len(arguments) and not self._options.get("merge_duplicates"):
            raise ValueError("an argument comes twice, and the parser has kept only the last")
        if self._options.keys() & {"value_parser", "value_parser_by"}:
            return arguments
        is_text = {tag["key"]: tag.groupdict().get("is_text") for tag in tags}
        properties, root = declared_properties(function), function.get("parameters")

        def typed(key: str, value: Any) -> Any:
            if not isinstance(value, str) or is_text.get(key) == "true":
                return value
            if is_text.get(key) == "false":
                return _PYTHON_WORDS[value] if value in _PYTHON_WORDS else json.loads(value)
            return _as_type(value, allowed_types(properties.get(key), root))

        return {key: typed(key, value) for key, value in arguments.items()}


def _size(text: str) -> int:
    """The number of characters that are not white space."""
    return sum(map(len, text.split()))


def _as_type(text: str, types: set[str]) -> Any:
    """The text stays as it is unless it spells a value of one of the other types."""
    word = text.strip()
    try:
        value: Any = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else json.loads(text)
        spelt = json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kind = json_type(value)
    if kind in ("integer", "number") and (not types or "string" in types) and spelt != text:
        return text  # such as a version 1.10
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    is_whole = kind == "number" and "integer" in types and value.is_integer()
    if kind == "string" or (types and not is_allowed and not is_whole):
        return text
    return value if is_allowed or not types else int(value)
