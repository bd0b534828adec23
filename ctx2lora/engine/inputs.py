"""From a prompt as the user gives it to a request that the engine can take."""

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import torch

from ctx2lora.adapters.mixture import Mixture, Name
from ctx2lora.adapters.text_files import TOKENIZER_CONFIG, TextFiles
from ctx2lora.checkpoints.generation_config import context_window, template_for, templated
from ctx2lora.checkpoints.heap import returning_freed_memory
from ctx2lora.engine.params import BadOption, SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.detokenizer import Detokenizer
from ctx2lora.engine.text.fair_share import Turns, parts_of
from ctx2lora.engine.text.grammar import Constraint, Grammar, Matcher
from ctx2lora.engine.text.opening import Opening, Stage, opening_of
from ctx2lora.engine.text.rules import RuleBook, TextRules
from ctx2lora.engine.text.trials import TrialFailed
from ctx2lora.errors import Ctx2LoraError, first_line, prefixed
from ctx2lora.io.tables import checked_text
from ctx2lora.model.runtime import LoraRuntime

# No tokenizer's tokens average more, so a longer text is refused without being tokenised.
MOST_CHARACTERS_A_TOKEN = 64
MARKER_TOKENS = 64  # at a prompt's end, which are enough to hold the markers of reasoning
# Tokenising takes some 200 bytes for each character, and reading an adapter takes its whole size.
# A server's threads would otherwise all do so at once.
LONG_TEXT, VERY_LONG_TEXT = 1 << 13, 1 << 17
_TOKENISING, _READING_WEIGHTS = Turns(total=2, each=1), Turns(total=2, each=1)


class TooLong(Ctx2LoraError):
    pass


class TemplateRefusal(Ctx2LoraError):
    """The chat template has raised an error about a conversation."""


class InputsByAdapter:
    """The tokenizer is the model's, and may be None."""

    def __init__(
        self,
        runtime: LoraRuntime,
        tokenizer: Any,
        cache_tokens: int | None = None,
        max_length: int | None = None,
        *,
        is_shared: bool = False,
    ) -> None:
        self._runtime, self.rule_book = runtime, RuleBook(runtime.model, tokenizer, is_shared)
        limits = {
            "the model's": context_window(runtime.model.config),
            "the limit of": max_length,
            "the cache's": cache_tokens,
        }
        named = (Limit(size, name) for name, size in limits.items() if size)
        self.limit = min(named, default=Limit(sys.maxsize, ""))

    def of(self, name: Name | None) -> "Inputs":
        base = self._runtime.vocabulary
        if name is None:
            return Inputs(self.rule_book.rules_for({}), {}, self.limit, lambda _: base, ())
        registration = self._runtime.pool.find(name)

        def vocabulary(highest: int) -> int:
            # Only the weights can tell, and a mixture's parts have no tokens of their own.
            if highest >= base and not isinstance(name, Mixture):
                with _READING_WEIGHTS.turn(name):
                    if registration.vocabulary is None and not registration.sizes:
                        registration.vocabulary = registration.origin.read().vocabulary or base
            return registration.vocabulary or base

        with prefixed(f"the adapter {name!r}"):
            files = registration.origin.text_files()
            rules = self.rule_book.rules_for(files)
        return Inputs(rules, files, self.limit, vocabulary, parts_of(name))


class Limit(NamedTuple):
    tokens: int  # of a prompt with its answer
    whose: str


class Answering(NamedTuple):
    """How to answer a prompt."""

    params: SamplingParams
    n: int = 1
    stops: Sequence[str] = ()
    matcher: Matcher | None = None
    cache_salt: str = ""
    continues_prompt: bool = False
    shown_tokens: Collection[int] = ()  # the special ones that stay in the text
    guide: Constraint | None = None  # without a matcher: it limits parts of an answer that is free


class Inputs:
    """Those of one adapter. Errors speak of `subject`, such as "prompt 3"."""

    def __init__(
        self,
        rules: TextRules,
        files: TextFiles,
        limit: Limit,
        vocabulary: Callable[[int], int],
        owner: Hashable,
    ) -> None:
        """`vocabulary` takes the highest id in a prompt. Slow work is shared out by `owner`."""
        self.owner, self.has_own_tokenizer = owner, TOKENIZER_CONFIG in files
        self.rules, self._files, self._vocabulary = rules, files, vocabulary
        self._tokenizer, (self.max_length, self._limit) = rules.tokenizer, limit
        self.can_chat = rules.chat_template is not None

    def token_ids(
        self,
        prompt: Any,
        subject: str,
        template_options: Mapping[str, Any] | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[int]:
        """Of a text, a chat, or ids."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str) or is_chat(prompt):
            text = self.text_of(prompt, subject, template_options)
            if len(text) > MOST_CHARACTERS_A_TOKEN * self.max_length:
                raise self._too_long(f"{subject} has {len(text)} characters, which")
            adds = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
            ids = self.encode(text, subject, adds)
        elif isinstance(prompt, list | tuple | range):
            ids = list(prompt)
        else:
            raise Ctx2LoraError(
                f"{subject} must be a text, a chat or token ids, not {prompt!r:.40}"
            )
        if not ids:
            raise Ctx2LoraError(f"{subject} has no tokens")
        return self._known(ids, subject)

    def _known(self, ids: Sequence[Any], subject: str) -> list[int]:
        whole = ids if {*map(type, ids)} == {int} else [n for n in ids if _is_whole(n)]
        size = self._vocabulary(max(whole, default=0))
        if len(whole) < len(ids) or not 0 <= min(whole) <= max(whole) < size:
            wrong = next(n for n in ids if not _is_whole(n) or not 0 <= n < size)
            raise Ctx2LoraError(
                f"{subject} has the token id {wrong!r:.40}, "
                f"but token ids must be between 0 and {size - 1}"
            )
        return list(map(int, ids))

    def requests(
        self, ids: list[int], answering: Answering, subject: str, seed: int | None
    ) -> list[Request]:
        """One for each answer. The k-th has the seed plus k."""
        params, matcher, spelling = answering.params, answering.matcher, self.rules.spelling
        if len(ids) + params.max_new_tokens > self.max_length:
            raise self._too_long(
                f"{subject} has {len(ids)} tokens; with {params.max_new_tokens} new ones that"
            )
        if answering.stops and spelling is None:
            raise Ctx2LoraError("stop strings need a tokenizer")
        # A grammar speaks of the text as its tokens spell it, with any space at the start.
        before = ids if answering.continues_prompt or matcher else []
        requests: list[Request] = []
        for number in range(answering.n):
            request = Request(list(ids), params, text_files=self._files)
            constraint = matcher or answering.guide
            request.matcher = constraint and constraint.copy()
            request.cache_salt = answering.cache_salt
            if seed is not None:
                request.is_invariant = True
                request.generator = torch.Generator().manual_seed((seed + number) % 2**64)
            if spelling is not None:
                request.detokenizer = Detokenizer(
                    spelling, answering.stops, before, answering.shown_tokens
                )
            requests.append(request)
        requests[0].num_children = len(requests) - 1
        for each in requests[1:]:
            each.parent = requests[0]
        return requests

    def completed(self, asked: Answering, ignore_eos: bool = False) -> Answering:
        """Checked against the vocabulary, and with the adapter's own ends."""
        params = asked.params
        for name, ids in (("logit_bias", params.logit_bias), ("stop_token_ids", params.end_tokens)):
            try:
                self._known(list(ids) or [0], name)
            except Ctx2LoraError as error:
                raise BadOption(name, str(error)) from None
        if ignore_eos:
            return asked
        ends = self.rules.end_tokens.union(map(int, params.end_tokens))
        stops = [*asked.stops, *(() if asked.matcher else self.rules.stops)]
        return asked._replace(params=replace(params, end_tokens=ends), stops=stops)

    def opening(self, prompt: Any, ids: list[int], options: Mapping[str, Any] | None) -> Opening:
        """Where the answer to a prompt begins. `ids` are that prompt's."""
        template = template_for(self.rules.chat_template, bool((options or {}).get("tools")))
        continued = None
        if is_continued(prompt, options):
            content = prompt[-1].get("content") if is_chat(prompt) else ""
            continued = content if isinstance(content, str) else ""
        end = ids[-MARKER_TOKENS - len((continued or "").encode(errors="replace")) :]
        own, spelling = self.rules.response_template, self.rules.spelling
        text = self._tokenizer.decode(end, clean_up_tokenization_spaces=False) if spelling else ""

        def is_token(marker: str) -> bool:
            return spelling is not None and spelling.decoder.token_to_id(marker) is not None

        return opening_of(template, own, is_token, text, continued)

    def matcher(self, grammar: Grammar, opening: Opening) -> tuple[Matcher, Collection[int]]:
        """It starts where the reasoning ends. And the special tokens that show where that is."""
        grammars, reasoning = self.rules.grammars, opening.reasoning
        if reasoning is None or opening.stage is Stage.ANSWERING:
            return grammars.matcher(grammar, self.owner), ()
        outer = grammars.markers().reasoning_first(reasoning, opening.stage, grammar.allows_gap)
        matcher = grammars.matcher(grammar._replace(reasoning_first=outer), self.owner)
        return matcher, self.special_tokens_in(reasoning.open + reasoning.close)

    def special_tokens_in(self, markup: str | None) -> Collection[int]:
        """All of them for None."""
        special = self.rules.spelling.hidden if self.rules.spelling else {}
        if markup is None:
            return special.keys()
        return {token for token, text in special.items() if text in markup}

    def text_of(self, prompt: Any, subject: str, options: Mapping[str, Any] | None) -> str:
        """Of a text or a chat."""
        if isinstance(prompt, str):
            return prompt
        if self._tokenizer is None or (template := self.rules.chat_template) is None:
            raise Ctx2LoraError(f"{subject} is a chat, but the model has no chat template")
        try:
            if (apart := self.rules.template_process) is not None:
                return apart.render(self._tokenizer, prompt, template, options, self.owner)
            return templated(self._tokenizer, prompt, template, options)
        except ChildProcessError:  # which is our failure, and not the template's
            raise
        except TrialFailed as failure:
            raise Ctx2LoraError(f"{subject}: the chat template {failure}") from None
        except Exception as error:  # a template refuses a conversation by raising what it likes
            raise TemplateRefusal(f"{subject}: the chat template: {first_line(error)}") from error

    def encode(self, text: str, subject: str, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise Ctx2LoraError(f"{subject} is a text, but the model has no tokenizer; pass one")
        text = text and checked_text(text, subject)
        with ExitStack() as stack:
            if len(text) > LONG_TEXT:
                stack.enter_context(_TOKENISING.turn(self.owner))
            if len(text) > VERY_LONG_TEXT:  # or each thread's heap would keep that much
                stack.enter_context(returning_freed_memory())
            ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(ids)

    def decode(self, ids: Sequence[int], subject: str) -> str:
        """With its special tokens."""
        known = self._known(ids, subject) if ids else []
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def _too_long(self, size: str) -> TooLong:
        advice = "; raise cache_tokens" if self._limit == "the cache's" else ""
        return TooLong(f"{size} is over {self._limit} {self.max_length} tokens{advice}")


def _is_whole(token: Any) -> bool:
    return isinstance(token, Integral) and not isinstance(token, bool)


def is_continued(prompt: Any, template_options: Mapping[str, Any] | None) -> bool:
    """Whether the answer goes on from the prompt's last word."""
    return not is_chat(prompt) or bool((template_options or {}).get("continue_final_message"))


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
