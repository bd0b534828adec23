"""Whether a stranger's tokenizer is safe to run in a server's own process.

Its regular expressions run on every prompt and token, in libraries that cannot be interrupted. So
each must be one of the model's own, or have a shape that cannot backtrack without end.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ctx2lora.adapters.patterns import Patterns
from ctx2lora.errors import Ctx2LoraError

_STEPS = ("normalizer", "pre_tokenizer", "decoder")
# These limits hold for each top-level alternative of a pattern. The published tokenizers need two
# repeats and eight branches.
MAX_REPEATS, MAX_BRANCHES = 4, 12
MAX_GROWTH = 16  # of a text, by all replacements together

# References to groups can recurse, and comments can hide brackets from the count below.
_REFERENCE = re.compile(r"\\[1-9gk]|\(\?(?:[R&\d#+]|P[>=]|[a-z-]*x)")
_ONE_CHARACTER = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_NO_CHOICE = re.compile(r"(?<=\()\?|(?<=[*+?}])[?+]")  # a group's kind, or a repeat's manner
_REPEATED_GROUP = re.compile(r"\)[*+{]")


def require_quick_steps(described: Mapping[str, Any], base: Any) -> None:
    """`described` is a tokenizer.json. `base` is the model's tokenizer, or None."""
    backend, steps = getattr(base, "backend_tokenizer", None), [described.get(s) for s in _STEPS]
    base_steps = [
        json.loads(step.__getstate__()) for s in _STEPS if (step := getattr(backend, s, None))
    ]
    _require_quick(set(_strings_under("Regex", steps)) - set(_strings_under("Regex", base_steps)))
    inserted = (*_strings_under("content", steps), *_strings_under("prepend", steps))
    if math.prod(max(len(text), 1) for text in inserted) > MAX_GROWTH:
        raise Ctx2LoraError(f"its replacements can make a text over {MAX_GROWTH} times as long")


def require_quick_patterns(tokenizer: Any, base: Any) -> None:
    """Checks the response template's patterns, whose memory the server cannot limit."""
    given, inherited = (getattr(each, "response_template", None) for each in (tokenizer, base))
    patterns = set(_strings_under("_pattern", given)) - set(_strings_under("_pattern", inherited))
    _require_quick(patterns)
    Patterns("response_template", patterns)  # which refuses those that compile to a huge program


def _require_quick(patterns: set[str]) -> None:
    if slow := [pattern for pattern in patterns if not _is_quick(pattern)]:
        raise Ctx2LoraError(f"its regular expression {min(slow)!r:.60} could take too long")


def _is_quick(pattern: str) -> bool:
    shape = _NO_CHOICE.sub("", _ONE_CHARACTER.sub("c", pattern))
    if len(pattern) > 4096 or _REFERENCE.search(pattern) or _REPEATED_GROUP.search(shape):
        return False
    depth = repeats = choices = 0
    for character in shape:
        depth += (character == "(") - (character == ")")
        if character == "|" and not depth:
            repeats = choices = 0
        repeats += character in "*+{"
        choices += character == "?" or (character == "|" and depth > 0)
        if repeats > MAX_REPEATS or choices > MAX_BRANCHES:
            return False
    return True


def _strings_under(suffix: str, tree: Any) -> Iterator[str]:
    """Yields the strings, anywhere in a JSON value, whose keys end with `suffix`."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            if key.endswith(suffix) and isinstance(value, str):
                yield value
            yield from _strings_under(suffix, value)
    elif isinstance(tree, list):
        for value in tree:
            yield from _strings_under(suffix, value)
