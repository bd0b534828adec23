"""A process that tries grammars first, since some overflow llguidance's stack or take minutes.

It reads a tokenizer and then grammars, as lines of JSON, and answers each grammar with one.
"""

import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

CPU_SECONDS = 2
_STACK_BYTES = 2 << 20  # less than the threads have that will use the grammar


def matcher_for(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """With its first mask computed. Errors are left in it."""
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def _answer() -> None:
    text, ends = json.loads(sys.stdin.readline())
    tokenizer = LLTokenizer(text, eos_token=ends)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # which ends the process
        try:
            grammar = grammar_from(*json.loads(line))
            error = matcher_for(tokenizer, grammar).get_error()
        except BaseException as refusal:  # as is a panic in Rust
            grammar, error = "", str(refusal)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([grammar, error]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
