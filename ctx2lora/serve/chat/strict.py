"""Holding the arguments of `strict` functions to their schemas while the model is free to call.

The answer is free until it names such a function. A grammar then guides the arguments, and lets go
at their end. It cannot say everything about text between tags, so each call is also checked.
"""

import codecs
import copy
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from ctx2lora.engine.inputs import InputProcessor
from ctx2lora.engine.text.chat_formats import Calls
from ctx2lora.engine.text.grammar import Grammar, GrammarMatcher
from ctx2lora.engine.text.markers import ANY_TEXT
from ctx2lora.engine.text.opening import Opening, Stage
from ctx2lora.engine.text.token_text import token_bytes
from ctx2lora.serve.chat.calls import marker_pattern
from ctx2lora.serve.chat.forced import arguments_grammar
from ctx2lora.serve.chat.reader import Function
from ctx2lora.serve.chat.schemas import declared_properties, in_declared_order
from ctx2lora.serve.chat.tag_grammar import MAX_TAGS, TagGrammar
from ctx2lora.serve.chat.timed import Budget, TooSlow

_RECENT_CHARACTERS = 1024
_EXPONENT = regex.compile(r'"(?:\\.|[^"\\])*+"(*SKIP)(*FAIL)|[\d.]++e[+-]\d+')  # outside strings
_JSON_HEAD = r'"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:'


class StrictCalls:
    """The strict functions of one request.

    They share a grammar, so that a request compiles once. Its texts begin with a function's number,
    which we give to the matcher ourselves.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        calls: Calls,
        processor: InputProcessor,
        budget: Budget,
    ) -> None:
        self._functions, grammars = functions, processor.rules.grammars
        self._numbers = {name: number for number, name in enumerate(functions)}
        as_json = {
            number: [f"arguments{number}: /[ \\n]?/ %json {arguments_grammar(function).text}"]
            for number, function in enumerate(functions.values())
        }
        self._json = self._guide = grammars.matcher(_numbered(as_json), processor.owner)
        self._guided = set(as_json if calls.field.get("content") == "json" else ())
        if calls.tags is not None:
            as_tags = {
                number: TagGrammar(number, function, calls.tags, grammars.markers()).rules()
                for number, function in enumerate(functions.values())
                if 0 < len(declared_properties(function)) <= MAX_TAGS
            }
            self._guided = set(as_tags)
            if as_tags:
                self._guide = grammars.matcher(_numbered(as_tags), processor.owner)
        opener = marker_pattern(calls.field, "open") or ""
        self.trigger = budget.compile(opener if "(?P<name>" in opener else _JSON_HEAD)

    def fits(self, name: str, arguments: dict[str, Any]) -> bool:
        if name not in self._functions:
            return True
        ordered = in_declared_order(arguments, self._functions[name].get("parameters"))
        texts = map(_json_for_the_grammar, (arguments, ordered))
        return any(self._is_whole(f"{self._numbers[name]}:{text}") for text in texts)

    def _is_whole(self, text: str) -> bool:
        matcher = self._json.copy()
        return matcher.takes(text) and matcher.is_accepting

    def guide_for(self, name: str) -> GrammarMatcher | None:
        if (number := self._numbers.get(name)) not in self._guided:
            return None
        matcher = self._guide.copy()
        return matcher if matcher.takes(f"{number}:") else None


class StrictGuide:
    """One answer's constraint, for the engine."""

    error = None  # a guide that cannot go on lets go, and the check then refuses the call

    def __init__(self, strict: StrictCalls, opening: Opening, processor: InputProcessor) -> None:
        self._strict, self._reasoning = strict, opening.reasoning
        self._spelling = processor.rules.spelling
        self._is_thinking, self._recent = opening.stage is Stage.THINKING, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._matcher: GrammarMatcher | None = None

    def copy(self) -> "StrictGuide":
        """Only a guide that has seen no token is copied."""
        twin = copy.copy(self)
        twin._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return twin

    def allowed(self, width: int, end_tokens: Collection[int]) -> bytes | None:
        if self._matcher is not None:
            mask = self._matcher.allowed(width, end_tokens)
            if self._matcher.error is None:
                return mask
            self._matcher = None
        return None

    def completes_with(self, token: int) -> bool:
        if self._matcher is not None:
            self._matcher.completes_with(token)
        else:
            with suppress(TooSlow):  # this is the engine's thread; the answer's reader reports it
                self._watch(token)
        if self._matcher is not None and self._matcher.is_accepting:
            self._matcher = None
        return False

    def _watch(self, token: int) -> None:
        """Starts the grammar once the answer has named a strict function."""
        assert self._spelling is not None
        text = self._decoder.decode(token_bytes(self._spelling, token))
        self._recent = self._recent[-_RECENT_CHARACTERS:] + text
        self._follow_the_reasoning()
        found = None if self._is_thinking else self._strict.trigger.search(self._recent)
        if found is None or found.end("name") == len(self._recent):  # the name may go on
            return
        begun, self._recent = self._recent[found.end() :], ""  # a token may reach further
        if (matcher := self._strict.guide_for(found["name"])) is None:
            return
        if begun == text:  # it may be a special token, which its text would not stand for
            matcher.completes_with(token)
        elif not matcher.takes(begun):
            return
        self._matcher = matcher

    def _follow_the_reasoning(self) -> None:
        if self._reasoning is None:
            return
        # On a channel, any next message ends the reasoning, and not only the final one.
        closer = self._reasoning.close.partition("<|start|>")[0]
        marker = closer if self._is_thinking else self._reasoning.open
        if marker in self._recent:
            self._is_thinking = not self._is_thinking
            self._recent = self._recent.partition(marker)[2]


def _json_for_the_grammar(arguments: dict[str, Any]) -> str:
    """llguidance takes neither an exponent in a number that has bounds, nor a bare DEL."""
    text = json.dumps(arguments, ensure_ascii=False).replace("\x7f", "\\u007f")
    return _EXPONENT.sub(lambda number: f"{Decimal(number[0]):f}", text)


def _numbered(rules: Mapping[int, list[str]]) -> Grammar:
    """Any text may follow the arguments, so that the token that ends them may go on."""
    choices = " | ".join(f'"{number}:" arguments{number}' for number in rules)
    lines = [line for function_rules in rules.values() for line in function_rules]
    return Grammar("lark", "\n".join([f"start: ({choices}) TEXT", *lines, ANY_TEXT]))
