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
from ctx2lora.engine.text.fair_share import FairSemaphore, adapters_in
from ctx2lora.engine.text.grammar import Constraint, Grammar, GrammarMatcher
from ctx2lora.engine.text.opening import Opening, Stage, find_opening
from ctx2lora.engine.text.rules import RuleBook, TextRules
from ctx2lora.engine.text.trials import TrialFailed
from ctx2lora.errors import Ctx2LoraError, first_line, prefixed
from ctx2lora.io.tables import checked_text
from ctx2lora.model.runtime import LoraRuntime

# No tokenizer's tokens average more, so a longer text is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 64
MARKER_TOKENS = 64  # so many at a prompt's end are enough to hold the markers of reasoning
# Tokenising takes some 200 bytes for each character, and reading an adapter takes its whole size.
# A server's threads would otherwise all do so at once.
LONG_TEXT, VERY_LONG_TEXT = 1 << 13, 1 << 17
_TOKENISING, _READING_WEIGHTS = FairSemaphore(total=2, each=1), FairSemaphore(total=2, each=1)


class TooLong(Ctx2LoraError):
    pass


class TemplateRefusal(Ctx2LoraError):
    """The chat template has raised an error about a conversation."""


class InputProcessors:
    """Makes each adapter's input processor, since an adapter may bring a tokenizer or a template.

    `tokenizer` is the model's, and may be None. `is_shared` says that adapters are not trusted.
    """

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
        has_encoder = runtime.model.config.is_encoder_decoder
        named = (Limit(size, name, has_encoder) for name, size in limits.items() if size)
        self.limit = min(named, default=Limit(sys.maxsize, ""))

    def for_adapter(self, name: Name | None) -> "InputProcessor":
        base = self._runtime.vocabulary
        if name is None:
            return InputProcessor(self.rule_book.rules_for({}), {}, self.limit, lambda _: base, ())
        registration = self._runtime.pool.find(name)

        def vocabulary(highest: int) -> int:
            # Only an adapter's weights show whether it adds tokens. A mixture never does.
            if highest >= base and not isinstance(name, Mixture):
                with _READING_WEIGHTS.acquire(name):
                    if registration.vocabulary is None and not registration.sizes:
                        registration.vocabulary = registration.origin.read().vocabulary or base
            return registration.vocabulary or base

        with prefixed(f"the adapter {name!r}"):
            files = registration.origin.text_files()
            rules = self.rule_book.rules_for(files)
        return InputProcessor(rules, files, self.limit, vocabulary, adapters_in(name))


class Limit(NamedTuple):
    tokens: int  # for a prompt together with its answer
    source: str  # as an error message names it
    is_for_each: bool = False  # with an encoder, the prompt and the answer may each be that long


class AnswerOptions(NamedTuple):
    """The options for the answers to one prompt."""

    params: SamplingParams
    n: int = 1
    stops: Sequence[str] = ()
    matcher: GrammarMatcher | None = None
    cache_salt: str = ""
    continues_prompt: bool = False  # so that a space at the answer's start is kept
    shown_tokens: Collection[int] = ()  # the special tokens that stay in the text
    guide: Constraint | None = None  # if there is no matcher, it constrains parts of the answer


class InputProcessor:
    """Turns prompts into requests for one adapter. Errors name a `subject`, such as "prompt 3"."""

    def __init__(
        self,
        rules: TextRules,
        files: TextFiles,
        limit: Limit,
        vocabulary: Callable[[int], int],
        owner: Hashable,
    ) -> None:
        """`vocabulary` gives the number of tokens, given the highest id that a prompt uses.

        `owner` is the key by which slow work, such as compiling a grammar, is shared out fairly.
        """
        self.owner, self.has_adapter_tokenizer = owner, TOKENIZER_CONFIG in files
        self.rules, self._files, self._vocabulary = rules, files, vocabulary
        self._tokenizer, self._limit, self.max_length = rules.tokenizer, limit, limit.tokens

    def token_ids(
        self,
        prompt: Any,
        subject: str,
        template_options: Mapping[str, Any] | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[int]:
        """The checked ids of a prompt, which is a text, a chat, or ids already."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str) or is_chat(prompt):
            text = self.render(prompt, subject, template_options)
            if len(text) > MAX_CHARACTERS_PER_TOKEN * self.max_length:
                raise self._too_long(f"{subject} has {len(text)} characters, which")
            adds = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
            ids = self.encode(text, subject, adds)
        elif isinstance(prompt, list | tuple | range):
            ids = list(prompt)
        else:
            hint = "; for one chat, pass [chat]" if isinstance(prompt, dict) else ""
            raise Ctx2LoraError(
                f"{subject} must be a text, a chat or token ids, not {prompt!r:.40}{hint}"
            )
        if not ids:
            raise Ctx2LoraError(f"{subject} has no tokens")
        return self._checked_ids(ids, subject)

    def _checked_ids(self, ids: Sequence[Any], subject: str) -> list[int]:
        integers = ids if {*map(type, ids)} == {int} else [n for n in ids if _is_integer(n)]
        size = self._vocabulary(max(integers, default=0))
        if len(integers) < len(ids) or not 0 <= min(integers) <= max(integers) < size:
            wrong = next(n for n in ids if not _is_integer(n) or not 0 <= n < size)
            raise Ctx2LoraError(
                f"{subject} has the token id {wrong!r:.40}, "
                f"but token ids must be between 0 and {size - 1}"
            )
        return list(map(int, ids))

    def requests(
        self, ids: list[int], options: AnswerOptions, subject: str, seed: int | None
    ) -> list[Request]:
        """A request for each of the `n` answers. The k-th gets the seed plus k."""
        params, matcher, spelling = options.params, options.matcher, self.rules.spelling
        if params.max_new_tokens + (0 if self._limit.is_for_each else len(ids)) > self.max_length:
            raise self._too_long(
                f"{subject} has {len(ids)} tokens; with {params.max_new_tokens} new ones that"
            )
        if len(ids) > self.max_length:  # only with an encoder, whose prompt was not counted above
            raise Ctx2LoraError(
                f"{subject} has {len(ids)} tokens, but the model takes 1 to {self.max_length}"
            )
        if options.stops and spelling is None:
            raise Ctx2LoraError("stop strings need a tokenizer")
        # A grammar speaks of the text as its tokens spell it, with any space at the start.
        before = ids if options.continues_prompt or matcher else []
        requests: list[Request] = []
        for number in range(options.n):
            request = Request(list(ids), params, text_files=self._files)
            constraint = matcher or options.guide
            request.matcher = constraint and constraint.copy()
            request.cache_salt = options.cache_salt
            if seed is not None:
                request.is_invariant = True
                request.generator = torch.Generator().manual_seed((seed + number) % 2**64)
            if spelling is not None:
                request.detokenizer = Detokenizer(
                    spelling, options.stops, before, options.shown_tokens
                )
            requests.append(request)
        requests[0].num_children = len(requests) - 1
        for each in requests[1:]:
            each.parent = requests[0]
        return requests

    def with_adapter_defaults(
        self, asked: AnswerOptions, ignore_eos: bool = False
    ) -> AnswerOptions:
        """Checks token ids against the vocabulary, and adds the adapter's end tokens and stops."""
        params = asked.params
        for name, ids in (("logit_bias", params.logit_bias), ("stop_token_ids", params.end_tokens)):
            try:
                self._checked_ids(list(ids) or [0], name)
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
        response_template, spelling = self.rules.response_template, self.rules.spelling
        text = self._tokenizer.decode(end, clean_up_tokenization_spaces=False) if spelling else ""

        def is_token(marker: str) -> bool:
            return spelling is not None and spelling.decoder.token_to_id(marker) is not None

        return find_opening(template, response_template, is_token, text, continued)

    def matcher(self, grammar: Grammar, opening: Opening) -> tuple[GrammarMatcher, Collection[int]]:
        """Returns a matcher that applies the grammar once any reasoning has ended.

        It comes with the special tokens that mark the reasoning, which must stay in the text.
        """
        grammars, reasoning = self.rules.grammars, opening.reasoning
        if reasoning is None or opening.stage is Stage.ANSWERING:
            return grammars.matcher(grammar, self.owner), ()
        outer = grammars.markers().reasoning_first(reasoning, opening.stage, grammar.allows_gap)
        matcher = grammars.matcher(grammar._replace(reasoning_first=outer), self.owner)
        return matcher, self.special_tokens_in(reasoning.open + reasoning.close)

    def special_tokens_in(self, markup: str | None) -> Collection[int]:
        """The special tokens whose text occurs in `markup`, or all of them for None."""
        special = self.rules.spelling.hidden if self.rules.spelling else {}
        if markup is None:
            return special.keys()
        return {token for token, text in special.items() if text in markup}

    def render(self, prompt: Any, subject: str, options: Mapping[str, Any] | None) -> str:
        """Applies the chat template to a chat. A text is returned as it is."""
        if isinstance(prompt, str):
            return prompt
        if self._tokenizer is None or (template := self.rules.chat_template) is None:
            raise Ctx2LoraError(f"{subject} is a chat, but the model has no chat template")
        try:
            if (process := self.rules.template_process) is not None:
                return process.render(self._tokenizer, prompt, template, options, self.owner)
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
                stack.enter_context(_TOKENISING.acquire(self.owner))
            if len(text) > VERY_LONG_TEXT:  # or each thread's heap would keep that much
                stack.enter_context(returning_freed_memory())
            ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(ids)

    def decode(self, ids: Sequence[int], subject: str) -> str:
        """The text of these tokens, special ones included."""
        known = self._checked_ids(ids, subject) if ids else []
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def _too_long(self, size: str) -> TooLong:
        advice = "; raise cache_tokens" if self._limit.source == "the cache's" else ""
        return TooLong(f"{size} is over {self._limit.source} {self.max_length} tokens{advice}")


def _is_integer(token: Any) -> bool:
    return isinstance(token, Integral) and not isinstance(token, bool)


def is_continued(prompt: Any, template_options: Mapping[str, Any] | None) -> bool:
    """Whether the answer goes on from the prompt's last word."""
    return not is_chat(prompt) or bool((template_options or {}).get("continue_final_message"))


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
