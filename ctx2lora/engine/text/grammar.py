"""Answers that follow a schema, a regular expression or a grammar, by llguidance."""

import copy
import json
import threading
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from ctx2lora.engine.text.fair_share import FairSemaphore
from ctx2lora.engine.text.markers import Markers
from ctx2lora.engine.text.memo import Memo
from ctx2lora.engine.text.trials import TrialFailed, Trials
from ctx2lora.errors import Ctx2LoraError, first_line

if TYPE_CHECKING:  # `make gpu-check` runs without it
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_BYTES = 256 << 10
GRAMMARS_KEPT, BYTES_KEPT = 64, 128 << 20  # for each tokenizer
# Most grammars compile to less than a megabyte. The large ones that answers use have a limit.
LARGE_BYTES, MAX_LARGE_BYTES_IN_USE = 2 << 20, 512 << 20
# Left unbounded, a small model can write spaces until its tokens run out.
_JSON_STYLE = {"whitespace_pattern": " ?"}


class Grammar(NamedTuple):
    format: str  # one that `llguidance.grammar_from` takes
    text: str
    # Whether newlines may follow the reasoning, which is unsafe if the answer may begin with one.
    allows_gap: bool = True
    reasoning_first: str = ""  # a grammar in Lark that has this one as its `@answer`


def parse_grammar(structured_outputs: Any) -> Grammar:
    """Reads vLLM's `structured_outputs`."""
    fields = structured_outputs.items() if isinstance(structured_outputs, Mapping) else ()
    match [(name, value) for name, value in fields if value is not None]:
        case [("json", Mapping() | str() as schema)]:
            return Grammar("json_schema", schema_text(schema))
        case [("json_object", True)]:
            return Grammar("json_schema", schema_text({"type": "object"}))
        case [("regex" | "grammar" as kind, str(text))]:
            return Grammar(kind, text, allows_gap=False)
        case [("choice", [_, *_] as texts)] if all(isinstance(each, str) for each in texts):
            choices = (json.dumps(each, ensure_ascii=False) for each in texts)
            allows_gap = not any(each.startswith("\n") for each in texts)
            return Grammar("lark", f"start: {' | '.join(choices)}", allows_gap)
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


class Constraint(Protocol):
    """What the engine asks of whatever limits an answer's tokens."""

    def copy(self) -> "Constraint": ...

    def allowed(self, width: int, end_tokens: Collection[int]) -> bytes | None:
        """A bit for each token, which is set if it may come next. None allows all."""

    def completes_with(self, token: int) -> bool: ...

    @property
    def error(self) -> str | None: ...


class GrammarsBusy(Ctx2LoraError):
    pass


class _CompiledGrammar(NamedTuple):
    start: "LLMatcher"
    tokenizer: "LLTokenizer"
    nbytes: int  # which all its matchers share


_COMPILING = FairSemaphore(total=4, each=3)
_large_in_use = WeakKeyDictionary["GrammarMatcher", _CompiledGrammar]()
_counting = threading.RLock()


class GrammarMatcher:
    """Where one answer stands in its grammar."""

    def __init__(self, compiled: _CompiledGrammar, state: "LLMatcher") -> None:
        self._compiled, self._matcher = compiled, state.deep_copy()
        if compiled.nbytes > LARGE_BYTES:
            with _counting:
                in_use = {compiled, *_large_in_use.values()}
                if sum(each.nbytes for each in in_use) > MAX_LARGE_BYTES_IN_USE:
                    raise GrammarsBusy("too many large grammars are in use; try again")
                _large_in_use[self] = compiled

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._compiled, self._matcher)

    def allowed(self, width: int, end_tokens: Collection[int]) -> bytes:
        mask = self._matcher.compute_bitmask()
        if not self._matcher.is_accepting():
            return mask
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=width, bitorder="little")
        # The request decides what ends an answer: it may add end tokens, or ignore them all.
        bits[[token for token in self._compiled.tokenizer.eos_tokens if token < width]] = 0
        bits[[token for token in end_tokens if token < width]] = 1
        if not bits.any():  # so that a grammar which cannot go on may still end
            bits[self._compiled.tokenizer.eos_token] = 1
        return np.packbits(bits, bitorder="little").tobytes()

    def completes_with(self, token: int) -> bool:
        """Consumes the token, and returns whether the grammar allows nothing after it."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    def takes(self, text: str) -> bool:
        """Consumes a text, and returns whether the grammar allowed all of it."""
        tokens = self._compiled.tokenizer.greedy_tokenize(text)
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    @property
    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def error(self) -> str | None:
        """Why the grammar cannot go on. Some of llguidance's limits show only during an answer."""
        cause = self._matcher.get_error()
        return f"the grammar cannot go on: {_gist(cause)}" if cause else None


class GrammarCompiler:
    """Compiles and caches one tokenizer's grammars, without the GIL. Any thread may use it."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        self._source, self._ends = tokenizer, end_tokens
        self._tokenizer: LLTokenizer | None = None
        self._markers: Markers | None = None
        self._lock, self._trials = threading.Lock(), Trials("ctx2lora.engine.text.grammar_trial")
        self._compiled = Memo[Grammar, _CompiledGrammar](
            GRAMMARS_KEPT, BYTES_KEPT, lambda compiled: compiled.nbytes
        )

    def matcher(self, grammar: Grammar, owner: Hashable = None) -> GrammarMatcher:
        """A new matcher at the grammar's start. One `owner` cannot keep others from compiling."""
        if (size := len(grammar.text.encode(errors="replace"))) > MAX_GRAMMAR_BYTES:
            raise Ctx2LoraError(f"it has {size:,} bytes, over the limit of {MAX_GRAMMAR_BYTES:,}")
        compiled = self._compiled.get(grammar, lambda: self._compile(grammar, owner))
        return GrammarMatcher(compiled, compiled.start)

    def tokenizer(self) -> "LLTokenizer":
        """llguidance's form of the tokenizer. The first call takes up to a second."""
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

    def markers(self) -> Markers:
        if self._markers is None:
            tokenizer, added = self.tokenizer(), self._source.added_tokens_decoder.items()
            special = {token.content: n for n, token in added if tokenizer.is_special_token(n)}
            self._markers = Markers(special)
        return self._markers

    def _description(self) -> tuple[str, list[int] | None]:
        if self._source is None:
            raise Ctx2LoraError("it needs a tokenizer")
        ends = sorted(token for token in self._ends if token < len(self._source))
        plain = copy.copy(self._source.backend_tokenizer)
        plain.no_padding()
        plain.no_truncation()
        return plain.to_str(), ends or None

    def _compile(self, grammar: Grammar, owner: Hashable) -> _CompiledGrammar:
        from ctx2lora.engine.text.grammar_trial import matcher_for

        tokenizer, job = self.tokenizer(), (grammar.format, grammar.text, grammar.reasoning_first)
        with _COMPILING.acquire(owner):
            try:
                text, error, nbytes = self._trials.run(job, self._description)
            except TrialFailed as failure:
                raise Ctx2LoraError(f"compiling it {failure}") from None
            if error:
                raise Ctx2LoraError(_gist(error))
            return _CompiledGrammar(matcher_for(tokenizer, text), tokenizer, nbytes)


def _gist(error: str) -> str:
    is_dead_end = error.startswith("NoExtension")
    return "no text can follow it" if is_dead_end else " ".join(error.split())[:300]
