"""A process that tries grammars first, since some overflow llguidance's stack or take minutes."""

import ctypes
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ctx2lora.engine.text.trials import answer_jobs


def matcher_for(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher whose first mask has been computed. The caller asks it for any error."""
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def _set_up(description: tuple[str, list[int] | None]) -> Callable[[Any], object]:
    text, ends = description
    return partial(_try, LLTokenizer(text, eos_token=ends))


def _try(tokenizer: LLTokenizer, job: tuple[Any, str, str]) -> tuple[str, str, int]:
    """The grammar in llguidance's own form, its error if any, and the bytes that it compiles to."""
    before = _resident_bytes()
    try:
        kind, text, outer = job
        grammar = grammar_from(kind, text)
        grammar = _nested(outer, grammar) if outer else grammar
        matcher = matcher_for(tokenizer, grammar)
    except BaseException as refusal:  # a panic in Rust is no Exception
        return "", str(refusal) or type(refusal).__name__, 0
    return grammar, matcher.get_error(), max(_resident_bytes() - before, 0)


def _nested(outer: str, grammar: str) -> str:
    """`grammar` as the sub-grammar `answer` of another. It is Lark, or llguidance's JSON list."""
    is_list = grammar.lstrip().startswith("{")
    answer, *others = json.loads(grammar)["grammars"] if is_list else [{"lark_grammar": grammar}]
    return json.dumps({"grammars": [{"lark_grammar": outer}, answer | {"name": "answer"}, *others]})


def _resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would count
    return int(psutil.Process().memory_info().rss)


if __name__ == "__main__":
    answer_jobs(_set_up)
