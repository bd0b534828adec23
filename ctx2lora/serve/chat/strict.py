"""Holding the arguments of `strict` functions to their schemas while the model is free to call.

The answer is free until it names such a function. A grammar then guides the arguments, and lets go
at their end. It cannot say everything about text between tags, so each call is also checked.
"""

import codecs
import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

import regex
import torch
from torch import Tensor

from ctx2lora.engine.chat_formats import Calls, Tags
from ctx2lora.engine.grammar import Grammar, Matcher, schema_text
from ctx2lora.engine.inputs import Inputs
from ctx2lora.engine.markers import ANY_TEXT, Markers
from ctx2lora.engine.opening import Opening, Stage
from ctx2lora.engine.token_text import token_bytes
from ctx2lora.serve.chat.calls import pattern_of
from ctx2lora.serve.chat.forced import arguments_grammar
from ctx2lora.serve.chat.reader import Function
from ctx2lora.serve.chat.schemas import (
    alternatives,
    in_declared_order,
    listed_values,
    properties_of,
    types_of,
)

MAX_TAGS = 64  # llguidance remembers which have been written in the bits of one number
_RECENT_CHARACTERS = 1024
_JSON_HEAD = r'"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:'


class StrictCalls:
    """One request's. All functions share a grammar, in which their number comes first."""

    def __init__(self, functions: Mapping[str, Function], calls: Calls, inputs: Inputs) -> None:
        self._functions, grammars = functions, inputs.rules.grammars
        self._numbers = {name: number for number, name in enumerate(functions)}
        as_json = {
            number: [f"arguments{number}: /[ \\n]?/ %json {arguments_grammar(function).text}"]
            for number, function in enumerate(functions.values())
        }
        self._json = self._guide = grammars.matcher(_numbered(as_json), inputs.owner)
        self._guided = set(as_json if calls.field.get("content") == "json" else ())
        if calls.tags is not None:
            as_tags = {
                number: _tag_rules(number, function, calls.tags, grammars.markers())
                for number, function in enumerate(functions.values())
                if 0 < len(properties_of(function)) <= MAX_TAGS
            }
            self._guided = set(as_tags)
            if as_tags:
                self._guide = grammars.matcher(_numbered(as_tags), inputs.owner)
        opener = pattern_of(calls.field, "open") or ""
        self.trigger = regex.compile(opener if "(?P<name>" in opener else _JSON_HEAD, regex.DOTALL)

    def fits(self, name: str, arguments: dict[str, Any]) -> bool:
        if name not in self._functions:
            return True
        ordered = in_declared_order(arguments, self._functions[name].get("parameters"))
        texts = (json.dumps(each, ensure_ascii=False) for each in (arguments, ordered))
        return any(self._is_whole(f"{self._numbers[name]}:{text}") for text in texts)

    def _is_whole(self, text: str) -> bool:
        matcher = self._json.copy()
        return matcher.takes(text) and matcher.is_accepting

    def guide_for(self, name: str) -> Matcher | None:
        if (number := self._numbers.get(name)) not in self._guided:
            return None
        matcher = self._guide.copy()
        return matcher if matcher.takes(f"{number}:") else None


class StrictGuide:
    """One answer's constraint, for the engine."""

    error = None  # a guide that cannot go on lets go, and the check then refuses the call

    def __init__(self, strict: StrictCalls, opening: Opening, inputs: Inputs) -> None:
        self._strict, self._reasoning, self._spelling = (
            strict,
            opening.reasoning,
            inputs.rules.spelling,
        )
        self._is_thinking, self._recent = opening.stage is Stage.THINKING, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._matcher: Matcher | None = None

    def copy(self) -> "StrictGuide":
        """Of one that has not begun."""
        twin = copy.copy(self)
        twin._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return twin

    def barred(self, width: int, end_tokens: Collection[int]) -> Tensor:
        if self._matcher is not None:
            barred = self._matcher.barred(width, end_tokens)
            if self._matcher.error is None:
                return barred
            self._matcher = None
        return torch.zeros(width, dtype=torch.bool, device="cpu")

    def completes_with(self, token: int) -> bool:
        if self._matcher is not None:
            self._matcher.completes_with(token)
        else:
            self._watch(token)
        if self._matcher is not None and self._matcher.is_accepting:
            self._matcher = None
        return False

    def _watch(self, token: int) -> None:
        assert self._spelling is not None
        text = self._decoder.decode(token_bytes(self._spelling, token))
        self._recent = self._recent[-_RECENT_CHARACTERS:] + text
        if self._reasoning is not None:
            # On a channel, any next message ends the reasoning, and not only the final one.
            closer = self._reasoning.close.partition("<|start|>")[0]
            marker = closer if self._is_thinking else self._reasoning.open
            if marker in self._recent:
                self._is_thinking = not self._is_thinking
                self._recent = self._recent.partition(marker)[2]
        if not self._is_thinking and (found := self._strict.trigger.search(self._recent)):
            begun, self._recent = self._recent[found.end() :], ""  # a token may reach further
            if (matcher := self._strict.guide_for(found["name"])) is None:
                return
            if begun == text:
                matcher.completes_with(token)
            if begun == text or matcher.takes(begun):
                self._matcher = matcher


def _numbered(rules: Mapping[int, list[str]]) -> Grammar:
    """Any text may follow the arguments, so that the token that ends them may go on."""
    choices = " | ".join(f'"{number}:" arguments{number}' for number in rules)
    lines = [line for own in rules.values() for line in own]
    return Grammar("lark", "\n".join([f"start: ({choices}) TEXT", *lines, ANY_TEXT]))


def _tag_rules(number: int, function: Function, tags: Tags, markers: Markers) -> list[str]:
    """Each argument at most once and in any order, and all that are required."""

    def spelt(text: str) -> str:
        return ' "\\n"? '.join(map(markers.literal, text.split("\n")))

    root, properties = function["parameters"], properties_of(function)
    required = root.get("required") or ()
    keys = sorted(properties, key=lambda key: key not in required)
    count, rest = sum(key in required for key in keys), f"rest{number}"
    text_end, _, after_text = tags.text.partition("{value}")[2].lstrip("\n").partition("\n")
    rules = [f"arguments{number}: {spelt(tags.begin)} {rest}::0x0 {spelt(tags.end)}"]
    rules += markers.until(f"text{number}", text_end)
    choices = [f'"" %if is_ones([0:{count}])' if count else '""']
    for bit, key in enumerate(keys):
        types, forms = types_of(properties[key], root), []
        before, after = map(spelt, tags.text.replace("{key}", key).split("{value}"))
        if texts := _listed_texts(properties[key], root):
            forms.append(f"{before} ({' | '.join(map(markers.literal, texts))}) {after}")
        elif "string" in types or not types:
            forms.append(f'{before} text{number} "\\n"? {spelt(after_text)}')
        if types != {"string"}:
            before, after = map(spelt, tags.other.replace("{key}", key).split("{value}"))
            value = f"value{number}_{bit}"
            rules.append(f"{value}: {_value_rule(number, properties[key], root, types, tags)}")
            forms.append(f"{before} {value} {after}")
        separator = f"{spelt(tags.separator)}?" if tags.separator else ""
        rules.append(f"tag{number}_{bit}: ({' | '.join(forms)}) {separator}")
        choices.append(f"tag{number}_{bit} {rest}::set_bit({bit}) %if bit_clear({bit})")
    if tags.quote:
        item = f"item{number}"
        member = f'/[^:{{}}\\[\\],<]+/ ":" {item}'
        items, members = (f'({each} ("," {each})*)?' for each in (item, member))
        rules.append(f'nested{number}: "[" {items} "]" | "{{" {members} "}}"')
        rules.append(f"{item}: nested{number} | {spelt(tags.quote)} text{number} | /[\\w.+-]+/")
    return [*rules, f"{rest}::_ : {' | '.join(choices)}"]


def _value_rule(number: int, schema: Any, root: Function, types: set[str], tags: Tags) -> str:
    """For the values of an argument that are not strings."""
    if types - {"string"} == {"null"}:
        return '"null" | "None"'
    if tags.quote and types & {"array", "object"}:
        return f"nested{number}" + ' | "null"' * ("null" in types)
    definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
    return f"%json {schema_text(definitions | (schema if isinstance(schema, dict) else {}))}"


def _listed_texts(schema: Any, root: Function) -> list[str]:
    """The strings that a schema allows, if it lists them all."""
    texts: list[str] = []
    for each in alternatives(schema, root):
        if values := listed_values(each):
            texts += [value for value in values if isinstance(value, str)]
        elif "string" in types_of({"type": each.get("type")}, root):
            return []
    return texts if all(texts) else []
