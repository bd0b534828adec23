"""Answers that follow a schema, a regular expression or a grammar, by llguidance."""

import copy
import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError, first_line

if TYPE_CHECKING:  # `make gpu-check` runs without it
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_BYTES = 256 << 10
GRAMMARS_KEPT, TRIALS_AT_ONCE = 64, 4
# Left unbounded, a small model can write spaces until its tokens run out.
_JSON_STYLE = {"whitespace_pattern": " ?"}


class Grammar(NamedTuple):
    format: str  # one that `llguidance.grammar_from` takes
    text: str


def grammar_of(wish: Any) -> Grammar:
    """From vLLM's `structured_outputs`."""
    fields = wish.items() if isinstance(wish, Mapping) else ()
    match [(name, value) for name, value in fields if value is not None]:
        case [("json", Mapping() | str() as schema)]:
            return Grammar("json_schema", schema_text(schema))
        case [("json_object", True)]:
            return Grammar("json_schema", schema_text({"type": "object"}))
        case [("regex" | "grammar" as kind, str(text))]:
            return Grammar(kind, text)
        case [("choice", [_, *_] as texts)] if all(isinstance(each, str) for each in texts):
            choices = (json.dumps(each, ensure_ascii=False) for each in texts)
            return Grammar("lark", f"start: {' | '.join(choices)}")
    raise Ctx2LoraError(
        "it takes exactly one of json (a schema), json_object (true), "
        "regex, choice (a list of texts) and grammar"
    )


def schema_text(schema: Mapping[str, Any] | str) -> str:
    try:
        fields = json.loads(schema) if isinstance(schema, str) else schema
        return json.dumps(
            {"x-guidance": _JSON_STYLE, **fields}, ensure_ascii=False, allow_nan=False
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise Ctx2LoraError(f"the schema is not a JSON object: {first_line(error)}") from error


class Matcher:
    """Where one answer stands in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def barred(self, width: int, end_tokens: Collection[int]) -> Tensor:
        """Of the next token, on the CPU."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        barred = np.unpackbits(bits, count=width, bitorder="little") == 0
        if self._matcher.is_accepting():  # an adapter or a request may have more than it knows
            barred[[token for token in end_tokens if token < width]] = False
        return torch.from_numpy(barred)

    def completes_with(self, token: int) -> bool:
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    @property
    def error(self) -> str | None:
        """Some limits show only on the way."""
        cause = self._matcher.get_error()
        return f"the grammar cannot go on: {_gist(cause)}" if cause else None


class _Entry:
    def __init__(self, _: Grammar) -> None:
        self.lock = threading.Lock()
        self.result: Matcher | str | None = None  # or why there is none


class GrammarCompiler:
    """For one tokenizer. Any thread may use it, and compiling does not hold Python's lock."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        self._source, self._ends = tokenizer, end_tokens
        self._tokenizer: LLTokenizer | None = None
        self._lock, self._trials = threading.Lock(), threading.Semaphore(TRIALS_AT_ONCE)
        self._entry = lru_cache(GRAMMARS_KEPT)(_Entry)
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _end_all, self._idle)

    def matcher(self, grammar: Grammar) -> Matcher:
        if (size := len(grammar.text.encode(errors="replace"))) > MAX_GRAMMAR_BYTES:
            raise Ctx2LoraError(f"it has {size:,} bytes, over the limit of {MAX_GRAMMAR_BYTES:,}")
        with self._lock:
            entry = self._entry(grammar)
        with entry.lock:
            entry.result = entry.result or self._compile(grammar)
            if isinstance(entry.result, str):
                raise Ctx2LoraError(entry.result)
            return entry.result.copy()

    def tokenizer(self) -> "LLTokenizer":
        """The first call takes up to a second."""
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                try:
                    text, ends = self._description()
                    self._tokenizer = LLTokenizer(text, eos_token=ends)
                except (AttributeError, ValueError) as error:
                    raise Ctx2LoraError(
                        "it needs a fast tokenizer that spells with bytes, and llguidance cannot "
                        f"use this one: {first_line(error)}"
                    ) from error
            return self._tokenizer

    def _description(self) -> tuple[str, list[int] | None]:
        if self._source is None:
            raise Ctx2LoraError("it needs a tokenizer")
        ends = sorted(token for token in self._ends if token < len(self._source))
        plain = copy.copy(self._source.backend_tokenizer)
        plain.no_padding()
        plain.no_truncation()
        return plain.to_str(), ends or None

    def _compile(self, grammar: Grammar) -> Matcher | str:
        from ctx2lora.engine.grammar_trial import CPU_SECONDS, matcher_for

        tokenizer = self.tokenizer()
        with self._trials:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            lines: list[object] = [grammar]
            if process is None or process.poll() is not None:
                process, lines = _start_trials(), [self._description(), grammar]
            try:
                answer = _ask(process, lines)
            except BaseException:
                _end_all([process])
                raise
            if not answer:
                _end_all([process])
                if process.returncode == -signal.SIGPROF:
                    return f"it takes more than {CPU_SECONDS} seconds to compile"
                if process.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
                    return "it is nested too deeply"
                raise RuntimeError(f"the grammar's compiler ended with {process.returncode}")
            self._idle.append(process)
            text, error = json.loads(answer)
            return _gist(error) if error else Matcher(matcher_for(tokenizer, text))


def _start_trials() -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C is ours alone. It ends when its input does."""
    from ctx2lora.engine import grammar_trial

    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, "-P", grammar_trial.__file__],
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        **pipes,
    )


def _ask(process: "subprocess.Popen[bytes]", lines: list[object]) -> bytes:
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(BrokenPipeError):
        process.stdin.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        process.stdin.flush()
    return process.stdout.readline()


def _end_all(processes: "list[subprocess.Popen[bytes]]") -> None:
    for process in processes:
        with suppress(BrokenPipeError), process:
            process.kill()


def _gist(error: str) -> str:
    is_dead_end = error.startswith("NoExtension")
    return "no text can follow it" if is_dead_end else " ".join(error.split())[:300]
