"""Calls that the request demands: a grammar that forces them, and reading them as they come."""

import json
import re
from collections.abc import Iterator, Sequence

from ctx2lora.engine.text.grammar import Grammar, schema_text
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.serve.chat.reader import AnswerPart, AnswerReader, Function

MAX_FORCED_CALLS = 16

_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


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


class NamedCallReader(AnswerReader):
    """Reads an answer that follows `arguments_grammar`."""

    def __init__(self, name: str) -> None:
        self._unsent = [AnswerPart("name", name)]

    def feed(self, text: str, is_last: bool) -> Iterator[AnswerPart]:
        unsent, self._unsent = self._unsent, []
        yield from (*unsent, AnswerPart("arguments", text))


class ForcedCallsReader(AnswerReader):
    """Reads an answer that follows `calls_grammar`."""

    def __init__(self) -> None:
        self._between: str | None = ""  # the text since the last call, or None inside one
        self._depth, self._is_quoted, self._is_escaped = 0, False, False

    def feed(self, text: str, is_last: bool) -> Iterator[AnswerPart]:
        while text:
            if self._between is not None:
                self._between += text
                if (head := _HEAD.search(self._between)) is None:
                    return
                text, self._between = self._between[head.end() :], None
                yield AnswerPart("name", json.loads(head[1]))
            end = self._end_of_arguments(text)
            yield AnswerPart("arguments", text[:end])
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
