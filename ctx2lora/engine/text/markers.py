"""Writing a model's markers into a grammar, in llguidance's Lark."""

import json
from collections.abc import Mapping

import regex

from ctx2lora.engine.text.chat_formats import Reasoning
from ctx2lora.engine.text.opening import Stage

ANY_TEXT = "TEXT: /(?s:.*)/"


class Markers:
    """To llguidance, a special token is not its text, so each is named by its id."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._ids = special_ids
        self._splitter = regex.compile(r"(\L<special>)", special=[*special_ids, "\0"])

    def pieces(self, text: str) -> list[str | int]:
        return [self._ids.get(piece, piece) for piece in self._splitter.split(text) if piece]

    def literal(self, text: str) -> str:
        return " ".join(map(_spelt, self.pieces(text)))

    def until(self, rule: str, marker: str) -> list[str]:
        """Rules for any text up to the marker's end, whether it comes as its tokens or as text."""
        rules, pieces = [f"{rule}_spelt[lazy]: TEXT {_spelt(marker)}"], self.pieces(marker)
        if all(isinstance(piece, str) for piece in pieces):
            return [f"{rule}: {rule}_spelt", *rules]
        lead = _spelt(pieces.pop(0)) if isinstance(pieces[0], str) else ""
        rest, head = " ".join(map(_spelt, pieces)), f"{rule.upper()}_HEAD"
        return [f"{rule}: {head} {rest} | {rule}_spelt", f"{head}: TEXT {lead}", *rules]

    def reasoning_first(self, reasoning: Reasoning, stage: Stage, allows_gap: bool) -> str:
        """A grammar in which the sub-grammar `answer` starts where the reasoning ends."""
        block = "thoughts" + " /\\n{1,2}/?" * allows_gap
        if stage is Stage.MAY_THINK:
            # GLM begins its turn with a newline.
            block = f'("\\n"? {self.literal(reasoning.open)} {block}'
            if reasoning.answer_header:
                block += f" | {self.literal(reasoning.answer_header)}"
            block += ")?"
        rules = [f"start: {block} @answer", *self.until("thoughts", reasoning.close), ANY_TEXT]
        return "\n".join(rules)


def _spelt(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
