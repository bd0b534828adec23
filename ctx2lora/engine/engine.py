"""The engine as its users see it."""

import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ctx2lora.adapters.mixture import Mixture, Name
from ctx2lora.checkpoints.tokenizer.loading import own_tokenizer
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.inputs import Answering, Inputs, InputsByAdapter, is_continued
from ctx2lora.engine.offline import complete
from ctx2lora.engine.params import MAX_CHOICES, SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.grammar import grammar_of
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.wrapper import AdapterNames, MultiLoraModel, checked_names

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    text: str  # empty without a tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: str  # "stop", "length" or "error"
    cached_tokens: int  # of the prompt, that did not have to be computed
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
        given = {
            name: require_whole(name, size) for name, size in sizes.items() if size is not None
        }
        self.core = EngineCore(model, **given)
        tokenizer = own_tokenizer(model.model) if tokenizer is None else tokenizer
        self._inputs = InputsByAdapter(model.runtime, tokenizer, self.core.cache_tokens)
        self._lock = threading.Lock()

    @property
    def path(self) -> str:
        """In words: what runs the model, and why if that is not the fastest way."""
        return self.core.path

    def generate(
        self,
        prompts: Iterable[Prompt],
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
        names, seeds = checked_names(adapter_names, len(prompts)), _seeds(seed, len(prompts))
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
        )
        asked = Answering(params, n, _stops(stop), cache_salt=cache_salt)
        with prefixed("structured_outputs"):
            grammar = None if structured_outputs is None else grammar_of(structured_outputs)

        @cache
        def prepared(name: Name | None) -> tuple[Inputs, Answering]:
            inputs = self._inputs.of(name)
            if isinstance(name, Mixture):
                self.core.runtime.pool.check(name)
            return inputs, inputs.completed(asked, ignore_eos)

        requests = []
        for index, prompt in enumerate(prompts):
            subject, (inputs, answering) = f"prompts[{index}]", prepared(names[index])
            ids = inputs.token_ids(prompt, subject, chat_template_kwargs)
            continues = is_continued(prompt, chat_template_kwargs)
            if grammar is not None:
                opening = inputs.opening(prompt, ids, chat_template_kwargs)
                with prefixed("structured_outputs"):
                    matcher, shown = inputs.matcher(grammar, opening)
                constrained = asked._replace(matcher=matcher, shown_tokens=shown)
                answering = inputs.completed(constrained, ignore_eos)
            answering = answering._replace(continues_prompt=continues)
            requests += inputs.requests(ids, answering, subject, seeds[index])
        self.core.check_scoring(requests)
        with self._lock:
            complete(self.core, requests, [name for name in names for _ in range(n)])
        if failed := {index // n: each.error for index, each in enumerate(requests) if each.error}:
            message = "{} of the prompts failed; prompts[{}]: {}"
            warnings.warn(message.format(len(failed), *min(failed.items())), stacklevel=2)
        return list(map(_completion, requests))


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
