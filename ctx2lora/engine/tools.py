"""Tool calls: a grammar that forces them, and finding them in an answer as it comes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from ctx2lora.engine.grammar import Grammar, schema_text
from ctx2lora.errors import Ctx2LoraError

MAX_FORCED_CALLS = 16
Function = Mapping[str, Any]  # as OpenAI describes one

_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_TEXT_FIELDS = {"content": "content", "reasoning_content": "reasoning", "thinking": "reasoning"}


class Part(NamedTuple):
    """The next piece of an answer."""

    kind: str  # "content", "reasoning", "name", which begins a call, or "arguments"
    text: str


def arguments_grammar(function: Function) -> Grammar:
    schema = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
    if schema["type"] != "object":
        raise Ctx2LoraError(f"the parameters of {function['name']} must be of type object")
    return Grammar("json_schema", schema_text(schema))


def calls_grammar(functions: Sequence[Function], is_parallel: bool) -> Grammar:
    """A JSON list of calls. Each schema stays a root, so that its references hold."""
    more = f'(", " call){{0,{MAX_FORCED_CALLS - 1}}}' if is_parallel else ""
    rules = [f'start: "[" call {more} "]"']
    rules.append(f"call: {' | '.join(f'call{n}' for n in range(len(functions)))}")
    for number, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "arguments": '
        rules.append(f'call{number}: {json.dumps(head)} arguments{number} "}}"')
        rules.append(f"arguments{number}: %json {arguments_grammar(function).text}")
    return Grammar("lark", "\n".join(rules))


def response_template(tokenizer: Any, config: Any) -> Any:
    """The tokenizer's, or the one that transformers' own server has for such a model, or None."""
    with suppress(ImportError):
        from transformers.cli.serving.utils import get_response_template

        # Some releases take the model, and others its config.
        either = SimpleNamespace(config=config, model_type=config.model_type)
        return get_response_template(tokenizer, either)
    return getattr(tokenizer, "response_template", None)


class Reader:
    """Of an answer that is all content."""

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        yield Part("content", text)


class NamedCallReader(Reader):
    """Of an answer that follows `arguments_grammar`."""

    def __init__(self, name: str) -> None:
        self._unsent = [Part("name", name)]

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        unsent, self._unsent = self._unsent, []
        yield from (*unsent, Part("arguments", text))


class ForcedCallsReader(Reader):
    """Of an answer that follows `calls_grammar`."""

    def __init__(self) -> None:
        self._between: str | None = ""  # the text since the last call, or None inside one
        self._depth, self._is_quoted, self._is_escaped = 0, False, False

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        while text:
            if self._between is not None:
                self._between += text
                if (head := _HEAD.search(self._between)) is None:
                    return
                text, self._between = self._between[head.end() :], None
                yield Part("name", json.loads(head[1]))
            end = self._end_of_arguments(text)
            yield Part("arguments", text[:end])
            text, self._between = ("", None) if end is None else (text[end:], "")

    def _end_of_arguments(self, text: str) -> int | None:
        for end, character in enumerate(text, 1):
            if self._is_escaped or character == "\\":
                self._is_escaped = not self._is_escaped
            elif character == '"':
                self._is_quoted = not self._is_quoted
            elif character in "{}" and not self._is_quoted:
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return end
        return None


class ParsingReader(Reader):
    """Of an answer in the model's own markup. From a call that cannot be read on, it is content."""

    def __init__(self, parser: Any, is_parallel: bool) -> None:
        self._parser, self._is_parallel, self._calls = parser, is_parallel, 0
        self._unread = ""  # since the last piece that gave anything
        self._has_failed = False
        self._spaces: dict[str, str] = {}  # by kind: held back, in case they are its end

    def feed(self, text: str, is_last: bool) -> Iterator[Part]:
        self._unread += text
        parts: list[Part] | None = None
        with suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
            if not self._has_failed:
                events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
                parts = [part for event in events for part in self._parts_of(event)]
        if parts is None:
            self._has_failed, parts = True, [Part("content", self._unread)]
        self._unread = "" if parts else self._unread
        for part in parts:
            self._calls += part.kind == "name"
            if self._is_parallel or self._calls < 2 or part.kind in _TEXT_FIELDS.values():
                yield part

    def _parts_of(self, event: Mapping[str, Any]) -> Iterator[Part]:
        kind = _TEXT_FIELDS.get(event["field"])
        if kind and event["type"] == "region_chunk" and not event["dirty"]:
            has_begun = kind in self._spaces
            text = self._spaces[kind] + event["text"] if has_begun else event["text"].lstrip()
            if has_begun or text:
                self._spaces[kind] = text[len(text.rstrip()) :]
            yield Part(kind, text.rstrip())
        elif event["field"] == "tool_calls" and event["type"] == "region_close":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                function = call.get("function", call)
                arguments = function.get("arguments", {})
                if not isinstance(function["name"], str):
                    raise TypeError
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                yield from (Part("name", function["name"]), Part("arguments", arguments))
