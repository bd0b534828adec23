"""A grammar, in llguidance's Lark, for a function's arguments where they stand between tags."""

import json
from typing import Any

from ctx2lora.engine.text.chat_formats import Tags
from ctx2lora.engine.text.grammar import schema_text
from ctx2lora.engine.text.markers import Markers
from ctx2lora.serve.chat.reader import Function
from ctx2lora.serve.chat.schemas import (
    allowed_types,
    alternatives,
    declared_properties,
    listed_values,
)

MAX_TAGS = 64  # llguidance remembers which have been written in the bits of one number
# Templates print values as Python does, so models have learnt both spellings.
_NULL, _BOOLEAN = ['"null"', '"None"'], ['"True"', '"False"']


class TagGrammar:
    """Each argument comes at most once and in any order, and all that are required come.

    Several functions share one grammar, so the name of each rule ends in the function's `number`.
    """

    def __init__(self, number: int, function: Function, tags: Tags, markers: Markers) -> None:
        self._number, self._tags, self._markers = number, tags, markers
        self._root, self._properties = function["parameters"], declared_properties(function)
        # A text runs up to the marker that closes it. In some formats another line follows that.
        after_value = tags.text.partition("{value}")[2].lstrip("\n")
        self._text_end, _, self._after_text = after_value.partition("\n")

    def rules(self) -> list[str]:
        """The grammar's rules. The one to start from is named `arguments` plus the number."""
        number, tags, rest = self._number, self._tags, f"rest{self._number}"
        required = [key for key in self._properties if key in (self._root.get("required") or ())]
        optional = [key for key in self._properties if key not in required]
        begin, end = self._spelt(tags.begin), self._spelt(tags.end)
        rules = [f"arguments{number}: {begin} {rest}::0x0 {end}"]
        rules += self._markers.until(f"text{number}", self._text_end)
        # The parameter of `rest` has a bit for each argument, with the required ones lowest.
        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        separator = f"{self._spelt(tags.separator)}?" if tags.separator else ""
        for bit, key in enumerate(required + optional):
            rules.append(
                f"tag{number}_{bit}: ({' | '.join(self._argument_forms(key))}) {separator}"
            )
            choices.append(f"tag{number}_{bit} {rest}::set_bit({bit}) %if bit_clear({bit})")
        rules.append(f"{rest}::_ : {' | '.join(choices)}")
        return rules + (self._nested_rules() if tags.quote else [])

    def _spelt(self, text: str) -> str:
        return ' "\\n"? '.join(map(self._markers.literal, text.split("\n")))

    def _around(self, tag: str, key: str) -> tuple[str, str]:
        before, _, after = tag.partition("{value}")
        return self._spelt(before.replace("{key}", key)), self._spelt(after)

    def _argument_forms(self, key: str) -> list[str]:
        """An argument is written in one way if its value is a string, and in another if not."""
        schema, forms = self._properties[key], []
        types = allowed_types(schema, self._root)
        before, after = self._around(self._tags.text, key)
        if texts := _listed_texts(schema, self._root):
            forms.append(f"{before} ({' | '.join(map(self._markers.literal, texts))}) {after}")
        elif "string" in types or not types:
            forms.append(f'{before} text{self._number} "\\n"? {self._spelt(self._after_text)}')
        if types != {"string"}:
            before, after = self._around(self._tags.other, key)
            forms.append(f"{before} ({' | '.join(self._value_rules(schema, types))}) {after}")
        return forms

    def _value_rules(self, schema: Any, types: set[str]) -> list[str]:
        """The rules for an argument's values that are not strings."""
        values = list(_NULL) if "null" in types else []
        if "boolean" in types and not self._tags.quote:
            values += _BOOLEAN
        nested = types & {"array", "object"} if self._tags.quote else set()
        if nested:
            values.append(f"nested{self._number}")
        if not types or types - {"string", "null"} - nested:
            values.append(f"%json {_standalone(schema, self._root)}")
        return values

    def _nested_rules(self) -> list[str]:
        """For lists and objects that are not JSON. Only the check afterwards knows their schema."""
        item, nested = f"item{self._number}", f"nested{self._number}"
        member = f'/[^:{{}}\\[\\],<]+/ ":" {item}'
        items, members = (f'({each} ("," {each})*)?' for each in (item, member))
        text = f"{self._spelt(self._tags.quote)} text{self._number}"
        return [
            f'{nested}: "[" {items} "]" | "{{" {members} "}}"',
            f"{item}: {nested} | {text} | /[\\w.+-]+/",
        ]


def _standalone(schema: Any, root: Function) -> str:
    """One argument's schema. Its references start at the function's, which must then come too."""
    schema = schema if isinstance(schema, dict) else {}
    if '"$ref"' not in json.dumps(schema):
        return schema_text(schema)
    text = schema_text({**schema, "$defs": {"root": root}})
    return text.replace('"$ref": "#', '"$ref": "#/$defs/root')


def _listed_texts(schema: Any, root: Function) -> list[str]:
    """The strings that a schema allows, if it lists them all."""
    texts: list[str] = []
    for each in alternatives(schema, root):
        if values := listed_values(each):
            texts += [value for value in values if isinstance(value, str)]
        elif "string" in allowed_types({"type": each.get("type")}, root):
            return []
    return texts if all(texts) else []
