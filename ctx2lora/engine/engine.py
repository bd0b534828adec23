"""The engine as its users see it."""

import math
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.inputs import InputsByAdapter, is_chat
from ctx2lora.engine.offline import complete
from ctx2lora.engine.request import SamplingParams
from ctx2lora.errors import Ctx2LoraError, require_whole
from ctx2lora.model.loading import own_tokenizer
from ctx2lora.model.wrapper import AdapterNames, MultiLoraModel, checked_names, runtime_of

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    text: str  # empty without a tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: str  # "stop", "length" or "error"
    cached_tokens: int  # of the prompt, that did not have to be computed
    error: str | None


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
        self._core = EngineCore(runtime_of(model), **given)
        tokenizer = own_tokenizer(model.model) if tokenizer is None else tokenizer
        self._inputs = InputsByAdapter(runtime_of(model), tokenizer, self._core.cache_tokens)
        self._lock = threading.Lock()

    @property
    def path(self) -> str:
        """In words: what runs the model, and why if that is not the fastest way."""
        return self._core.path

    def generate(
        self,
        prompts: Iterable[Prompt],
        adapter_names: AdapterNames = None,
        *,
        max_new_tokens: int,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> list[Completion]:
        """One completion for each text, chat or list of token ids, in order. Greedy by default.

        Bad input is refused before any work. A prompt that fails later gets the `finish_reason`
        "error" and a warning, and the others go on. `seed` is one for all prompts, or one for each.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise Ctx2LoraError("prompts must be a list; for one prompt, pass [prompt]")
        prompts = list(prompts)
        names = checked_names(adapter_names, len(prompts))
        params = SamplingParams(
            require_whole("max_new_tokens", max_new_tokens),
            temperature=_number("temperature", temperature, math.inf),
            top_p=_number("top_p", top_p, 1),
        )
        seeds, stops = _seeds(seed, len(prompts)), _stops(stop)
        requests, inputs_of = [], cache(self._inputs.of)
        for index, prompt in enumerate(prompts):
            subject, inputs = f"prompts[{index}]", inputs_of(names[index])
            requests.append(
                inputs.request(
                    inputs.token_ids(prompt, subject),
                    params,
                    subject,
                    seed=seeds[index],
                    stops=stops,
                    ignore_eos=ignore_eos,
                    continues_prompt=not is_chat(prompt),
                )
            )
        with self._lock:
            complete(self._core, requests, names)
        if failed := [(index, each.error) for index, each in enumerate(requests) if each.error]:
            message = "{} of the prompts failed; prompts[{}]: {}".format(len(failed), *failed[0])
            warnings.warn(message, stacklevel=2)
        return [
            Completion(
                "".join(r.pieces), r.new_tokens, str(r.finish_reason), r.cached_tokens, r.error
            )
            for r in requests
        ]


def core_of(engine: Engine) -> EngineCore:
    """For our other packages. An attribute would be public for good."""
    return engine._core


def _number(name: str, value: object, most: float) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not 0 <= float(value) <= most:
        limit = "or more" if most == math.inf else f"to {most}"
        raise Ctx2LoraError(f"{name} must be a number, 0 {limit}, not {value!r:.40}")
    return float(value)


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
