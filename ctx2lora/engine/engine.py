"""The offline engine: from prompts to texts, in the caller's thread."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ctx2lora.adapters.mixture import Mixture, Name
from ctx2lora.checkpoints.tokenizer.loading import stored_tokenizer
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.inputs import AnswerOptions, InputProcessor, InputProcessors, is_continued
from ctx2lora.engine.offline import complete
from ctx2lora.engine.params import MAX_CHOICES, LogprobsMode, SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.grammar import Grammar, parse_grammar
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.prompts import Prompt
from ctx2lora.model.patch.registry import without_adapters
from ctx2lora.model.using import UsingBlock
from ctx2lora.wrapper import AdapterNames, MultiLoraModel, checked_names

PromptInput = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    text: str  # empty without a tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: str  # "stop", "length" or "error"
    cached_tokens: int  # the prompt's tokens that came from the prefix cache
    error: str | None
    # If asked for: for each token, by id, the likeliest in order and then the token itself.
    logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[dict[int, float] | None] | None = None  # the first token has none


class Engine:
    """Continues many prompts at once, each with its own adapter. Calls from threads take turns.

    The cache holds `cache_tokens` for all running prompts and cached prefixes, and a step takes up
    to `batch_size` prompts and `batch_tokens` tokens. The defaults follow the free memory.
    """

    def __init__(
        self,
        model: MultiLoraModel,
        tokenizer: Any = None,
        *,
        cache_tokens: int | None = None,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        if not isinstance(model, MultiLoraModel):
            raise Ctx2LoraError(f"the engine takes a MultiLoraModel, not {type(model).__name__}")
        if tokenizer is not None and not hasattr(tokenizer, "eos_token_id"):
            raise Ctx2LoraError(
                f"expected a transformers tokenizer, not {type(tokenizer).__name__}"
            )
        sizes = {
            "cache_tokens": cache_tokens,
            "batch_size": batch_size,
            "batch_tokens": batch_tokens,
        }
        given: dict[str, Any] = {
            name: require_whole(name, size) for name, size in sizes.items() if size is not None
        }
        with without_adapters(model.model):
            self.core = EngineCore(model, **given)
        self.model = model
        self.tokenizer = stored_tokenizer(model.model) if tokenizer is None else tokenizer
        self._processors = InputProcessors(model.runtime, self.tokenizer, self.core.cache_tokens)
        self._lock = threading.Lock()

    @property
    def path(self) -> str:
        """What runs the model, and why if that is slow, as of the start or the last call."""
        return self.core.path

    def generate(
        self,
        prompts: Iterable[PromptInput],
        adapter_names: AdapterNames = None,
        *,
        max_new_tokens: int,
        n: int = 1,
        temperature: float = 0,
        top_p: float = 1,
        top_k: int = 0,
        min_p: float = 0,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | Sequence[int] | None = None,
        min_tokens: int = 0,
        stop: str | Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        ignore_eos: bool = False,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        logprobs_mode: LogprobsMode = "raw",
        structured_outputs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str = "",
    ) -> list[Completion]:
        """`n` completions for each text, chat or list of token ids, in order. Greedy by default.

        Bad input is refused before any work. A prompt that fails later gets the `finish_reason`
        "error" and a warning, and the others go on. `seed` is one for all prompts, or one for each.
        The other options mean what they do in vLLM.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise Ctx2LoraError("prompts must be a list; for one prompt, pass [prompt]")
        if require_whole("n", n) > MAX_CHOICES:
            raise Ctx2LoraError(f"n is over the limit of {MAX_CHOICES}")
        if not isinstance(cache_salt, str):
            raise Ctx2LoraError(f"cache_salt must be a text, not {cache_salt!r:.40}")
        prompts = list(prompts)
        block = self.model.runtime.patch.current.batch
        if adapter_names is None and isinstance(block, UsingBlock):
            names = block.for_rows(len(prompts)).names
        else:
            names = checked_names(adapter_names, len(prompts))
        seeds = _seeds(seed, len(prompts))
        params = SamplingParams(
            require_whole("max_new_tokens", max_new_tokens, int(prompt_logprobs is None)),
            end_tokens=() if stop_token_ids is None else stop_token_ids,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias={} if logit_bias is None else logit_bias,
            min_tokens=min_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            logprobs_mode=logprobs_mode,
        )
        asked = AnswerOptions(params, n, _stops(stop), cache_salt=cache_salt, continues_prompt=True)
        with prefixed("structured_outputs"):
            grammar = None if structured_outputs is None else parse_grammar(structured_outputs)
        subjects = [f"prompts[{index}]" for index in range(len(prompts))]
        rows = zip(prompts, names, seeds, subjects, strict=True)
        requests = self._requests(rows, asked, chat_template_kwargs, grammar, ignore_eos)
        self.core.check_scoring(requests)
        self._run(requests, [name for name in names for _ in range(n)], lambda: None)
        if failed := {index // n: each.error for index, each in enumerate(requests) if each.error}:
            message = "{} of the prompts failed; prompts[{}]: {}"
            warnings.warn(message.format(len(failed), *min(failed.items())), stacklevel=2)
        return list(map(_completion, requests))

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. A change of an adapter or of the model does not need this."""
        with self._lock:
            self.core.scheduler.blocks.unpublish_all()

    def answer(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
        template_options: Mapping[str, Any] | None = None,
        on_answer: Callable[[int, str], object] = lambda *_: None,
    ) -> list[str]:
        """`generate` as our commands need it: a prompt that fails is an error, and `on_answer` gets
        each index and text in order, as soon as it can.
        """
        params = SamplingParams(max_new_tokens, temperature=temperature, top_p=top_p)
        seeds: list[int | None] = [None] * len(prompts)
        if seed is not None:
            torch.manual_seed(seed)
            if temperature:  # a seed for each, so that the batch size does not change the answers
                seeds = [int(torch.randint(2**62, (), device="cpu")) for _ in prompts]
        texts, names = self._as_chats(prompts, chat)
        subjects = [f"prompt {index + 1}" for index in range(len(prompts))]
        rows = zip(texts, names, seeds, subjects, strict=True)
        requests = self._requests(rows, AnswerOptions(params), template_options)
        answers: list[str] = []

        def deliver_in_order() -> None:
            while (index := len(answers)) < len(requests) and requests[index].finish_reason:
                if (error := requests[index].error) is not None:
                    raise Ctx2LoraError(f"{subjects[index]}: {error}")
                answers.append("".join(requests[index].pieces))
                on_answer(index, answers[-1])

        self._run(requests, names, deliver_in_order)
        deliver_in_order()
        return answers

    def encode(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """The tokens that `answer` would see, as one padded batch of arguments for the wrapper."""
        texts, names = self._as_chats(prompts, chat=True)
        rows = [
            self._processors.for_adapter(name).token_ids(text, "a prompt")
            for text, name in zip(texts, names, strict=True)
        ]
        return self._padded(rows, side="left") | {"adapter_names": [p.adapter for p in prompts]}

    def _as_chats(
        self, prompts: Sequence[Prompt], chat: bool
    ) -> tuple[list[PromptInput], list[Name | None]]:
        """With `chat`, a text becomes a user's turn if its adapter or the model has a template."""
        names = checked_names([each.adapter for each in prompts], len(prompts))
        rules = {name: self._processors.for_adapter(name).rules for name in dict.fromkeys(names)}
        texts: list[PromptInput] = []
        for (text, _), name in zip(prompts, names, strict=True):
            is_chat = chat and rules[name].chat_template is not None
            texts.append([{"role": "user", "content": text}] if is_chat else text)
        return texts, names

    def _requests(
        self,
        rows: Iterable[tuple[PromptInput, Name | None, int | None, str]],
        asked: AnswerOptions,
        template_options: Mapping[str, Any] | None,
        grammar: Grammar | None = None,
        ignore_eos: bool = False,
    ) -> list[Request]:
        """A row has a prompt, its adapter, its seed, and what errors call it.

        All prompts are checked before any runs, so that a long one does not end a run halfway.
        """

        @cache
        def prepared(name: Name | None) -> tuple[InputProcessor, AnswerOptions]:
            processor = self._processors.for_adapter(name)
            if isinstance(name, Mixture):
                self.model.runtime.pool.check(name)
            return processor, processor.with_adapter_defaults(asked, ignore_eos)

        requests = []
        for prompt, name, seed, subject in rows:
            processor, options = prepared(name)
            ids = processor.token_ids(prompt, subject, template_options)
            if grammar is not None:
                opening = processor.opening(prompt, ids, template_options)
                with prefixed("structured_outputs"):
                    matcher, shown = processor.matcher(grammar, opening)
                constrained = asked._replace(matcher=matcher, shown_tokens=shown)
                options = processor.with_adapter_defaults(constrained, ignore_eos)
            if not is_continued(prompt, template_options):
                options = options._replace(continues_prompt=False)
            requests += processor.requests(ids, options, subject, seed)
        return requests

    def _run(
        self,
        requests: Sequence[Request],
        names: Sequence[Name | None],
        on_finish: Callable[[], object],
    ) -> None:
        with self._lock, without_adapters(self.model.model):
            complete(self.core, requests, names, on_finish)

    def _padded(self, rows: Sequence[list[int]], side: str) -> dict[str, Any]:
        padded = self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
        return dict(padded.to(self.model.device))


def _completion(request: Request) -> Completion:
    params, scored = request.params, request.parent or request
    has_scores = params.prompt_logprobs is not None and not (scored.is_scoring or scored.error)
    return Completion(
        "".join(request.pieces),
        request.new_tokens,
        str(request.finish_reason),
        request.cached_tokens,
        request.error,
        None if params.logprobs is None else request.logprobs,
        [None, *scored.prompt_logprobs] if has_scores else None,
    )


def _seeds(seed: Any, count: int) -> list[int | None]:
    seeds = list(seed) if isinstance(seed, Sequence) else [seed] * count
    if len(seeds) != count:
        raise Ctx2LoraError(f"got {len(seeds)} seeds for {count} prompts")
    return [None if each is None else require_whole("seed", each, 0) % 2**64 for each in seeds]


def _stops(stop: Any) -> list[str]:
    stops = list(stop) if isinstance(stop, list | tuple) else [] if stop is None else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise Ctx2LoraError(f"stop must be texts that are not empty, not {stop!r:.40}")
    return stops
