"""Which markup an answer will have, and where in it the prompt has left off."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from ctx2lora.engine.chat_formats import CALLS, REASONING, Calls, Reasoning

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # all are in use


class Stage(Enum):
    MAY_THINK = 1  # the model decides whether to open its reasoning
    THINKING = 2
    ANSWERING = 3


class Opening(NamedTuple):
    reasoning: Reasoning | None
    calls: Calls | None
    response_template: Mapping[str, Any] | None  # the tokenizer's own, which comes before those two
    stage: Stage
    written: str  # the reasoning's markers with which the template has ended the prompt
    continued: str  # what the final message holds already, if the answer goes on with it


def opening_of(
    chat_template: str | None, response_template: Any, end_of_prompt: str, continued: str | None
) -> Opening:
    """`continued` is None for a new turn of a chat."""
    reasoning, calls = _formats_in(chat_template or "")
    own = response_template if isinstance(response_template, Mapping) else None
    reasoning = _own_reasoning(own) or reasoning
    # A grammar makes room for reasoning only where it is announced, or it would invite some.
    stage = Stage.MAY_THINK if reasoning and continued is None else Stage.ANSWERING
    reasoning, written = reasoning or (calls.reasoning if calls else None), ""
    if reasoning is not None:
        opener, closer = reasoning.open.strip(), reasoning.close
        before = end_of_prompt.rstrip().removesuffix((continued or "").strip())
        # Markers count only at the very end, since a user's text may hold them too.
        found = re.search(rf"({re.escape(opener)}\s*)?({re.escape(closer)}\s*)?\Z", before[-256:])
        if found and (written := found[0]):
            stage, written = Stage.ANSWERING, written + end_of_prompt[len(end_of_prompt.rstrip()) :]
        begun = written + (continued or "")
        if begun.lstrip().startswith(opener) and closer not in begun:
            stage = Stage.THINKING
    return Opening(reasoning, calls, own, stage, written, continued or "")


@lru_cache(64)
def _formats_in(template: str) -> tuple[Reasoning | None, Calls | None]:
    def is_used(calls: Calls) -> bool:
        return any(all(mark in template for mark in marks) for marks in calls.marks)

    reasoning = (markers for mark, markers in REASONING.items() if mark in template)
    return next(reasoning, None), next(filter(is_used, CALLS.values()), None)


def _own_reasoning(template: Mapping[str, Any] | None) -> Reasoning | None:
    fields = template.get("fields") if template else None
    for name in REASONING_FIELDS:
        if isinstance(fields, Mapping) and isinstance(field := fields.get(name), Mapping):
            opener, closer = _marker(field, "open"), _marker(field, "close")
            # Channels need the header of the answer too, which only our own description has.
            known = (each for each in REASONING.values() if each.open == opener)
            return next(known, Reasoning(opener, closer)) if opener and closer else None
    return None


def _marker(field: Mapping[str, Any], side: str) -> str:
    """Its text, or "" if it is a pattern that more than white space keeps from being one."""
    if literal := field.get(side):
        return str(literal[0] if isinstance(literal, list) else literal)
    pattern = re.sub(r"\\[sn][*?]", "", str(field.get(f"{side}_pattern", ""))).replace(r"\n", "\n")
    if re.search(r"\\\w|[.*+?|^$()\[\]{}]", re.sub(r"\\\W", "", pattern)):
        return ""
    return re.sub(r"\\(\W)", r"\1", pattern)
