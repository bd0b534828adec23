"""Which markup an answer will have, and where in it the prompt has left off."""

import re
from collections.abc import Callable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from ctx2lora.engine.text.chat_formats import CALLS, REASONING, Calls, Reasoning

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # all are in use
_MARKER_CHARACTERS = 256  # so many at a prompt's end are enough to hold both markers


class Stage(Enum):
    MAY_THINK = 1  # the model decides whether to open its reasoning
    THINKING = 2
    ANSWERING = 3


class Opening(NamedTuple):
    """The formats of an answer's reasoning and calls, and the state in which it begins."""

    reasoning: Reasoning | None
    calls: Calls | None
    response_template: Mapping[str, Any] | None  # the tokenizer's, which overrides those two
    stage: Stage
    written: str  # the reasoning's markers with which the template has ended the prompt
    continued: str  # what the final message holds already, if the answer goes on with it

    @property
    def follows_a_marker(self) -> bool:
        """Whether the template has put no newline after its marker, so that the model will."""
        return not self.continued and self.written.endswith((">", "]"))


def find_opening(
    chat_template: str | None,
    response_template: Mapping[str, Any] | None,
    is_token: Callable[[str], bool],
    end_of_prompt: str,
    continued: str | None,
) -> Opening:
    """`continued` is the final message that the answer goes on with, or None for a new turn."""
    calls = calls_in(chat_template)
    announced = _declared_reasoning(response_template) or _reasoning_in(chat_template)
    # A model may think although its template never mentions it, as under an adapter's plain one.
    in_vocabulary = (each for each in REASONING.values() if is_token(each.close))
    reasoning = announced or (calls and calls.reasoning) or next(in_vocabulary, None)
    if reasoning is None:
        return Opening(None, calls, response_template, Stage.ANSWERING, "", continued or "")

    written = _markers_at_the_end(end_of_prompt, continued or "", reasoning)
    begun = written + (continued or "")
    if begun.lstrip().startswith(reasoning.open.strip()) and reasoning.close not in begun:
        stage = Stage.THINKING
    elif announced and not written and continued is None:
        # A grammar makes room for reasoning only where it is announced, or it would invite some.
        stage = Stage.MAY_THINK
    else:
        stage = Stage.ANSWERING
    return Opening(reasoning, calls, response_template, stage, written, continued or "")


@lru_cache(64)
def calls_in(chat_template: str | None) -> Calls | None:
    for calls in CALLS.values():
        if any(all(mark in (chat_template or "") for mark in marks) for marks in calls.marks):
            return calls
    return None


@lru_cache(64)
def _reasoning_in(chat_template: str | None) -> Reasoning | None:
    return next((each for mark, each in REASONING.items() if mark in (chat_template or "")), None)


def _markers_at_the_end(prompt: str, continued: str, reasoning: Reasoning) -> str:
    """Markers count only just before the answer, since a user's text may hold them too."""
    opener, closer = re.escape(reasoning.open.strip()), re.escape(reasoning.close)
    if continued.strip():
        prompt = prompt.rstrip().removesuffix(continued.strip())
    found = re.search(rf"({opener}\s*)?({closer}\s*)?\Z", prompt[-_MARKER_CHARACTERS:])
    return found[0] if found else ""


def _declared_reasoning(template: Mapping[str, Any] | None) -> Reasoning | None:
    """The markers of reasoning that a tokenizer's response template declares."""
    fields = template.get("fields") if template else None
    for name in REASONING_FIELDS:
        if isinstance(fields, Mapping) and isinstance(field := fields.get(name), Mapping):
            opener, closer = _marker(field, "open"), _marker(field, "close")
            # Channels need the header of the answer too, which only our own description has.
            known = (each for each in REASONING.values() if each.open == opener)
            return next(known, Reasoning(opener, closer)) if opener and closer else None
    return None


def _marker(field: Mapping[str, Any], side: str) -> str:
    """The text of a field's marker. Apart from optional white space, a pattern must spell one
    fixed text, or the result is "".
    """
    if literal := field.get(side):
        return str(literal[0] if isinstance(literal, list) else literal)
    pattern = re.sub(r"\\[sn][*?]", "", str(field.get(f"{side}_pattern", ""))).replace(r"\n", "\n")
    if re.search(r"\\\w|[.*+?|^$()\[\]{}]", re.sub(r"\\\W", "", pattern)):
        return ""
    return re.sub(r"\\(\W)", r"\1", pattern)
