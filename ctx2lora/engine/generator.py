"""Text in, text out, for our commands."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch

from ctx2lora.checkpoints.generation_config import PLAIN_DECODING, continues_text
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.inputs import Answering, Inputs, InputsByAdapter
from ctx2lora.engine.offline import complete
from ctx2lora.engine.params import SamplingParams
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import BASE_NAME, Prompt
from ctx2lora.wrapper import MultiLoraModel, checked_names
from ctx2lora_kernels.core.tuning import BATCH_SIZE

# Below this, dividing the logits can overflow, and the choice is the greedy one anyway.
MIN_TEMPERATURE = 1e-5

Sources = Mapping[str, str | os.PathLike[str]]


def with_adapters(model: Any, adapters: Sources, pool_bytes: int | None = None) -> MultiLoraModel:
    if not continues_text(model):
        kind = type(model).__name__
        raise Ctx2LoraError(f"{model.name_or_path} is a {kind}, which does not continue text")
    wrapper = MultiLoraModel(model, pool_bytes)
    for name, source in adapters.items():
        wrapper.load_adapter(source, name)
    return wrapper


class TextGenerator:
    """With `chat`, each prompt is a user's turn in its adapter's chat template, or the model's."""

    def __init__(
        self,
        model: Any,
        adapters: Sources | None = None,
        *,
        chat: bool = True,
        batch_size: int = BATCH_SIZE,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = with_adapters(model, adapters or {})
        self.tokenizer = load_tokenizer(model)
        self._chat, self._batch_size, self._template_options = chat, batch_size, template_options

    @cached_property
    def core(self) -> EngineCore:
        return EngineCore(self.model, batch_size=self._batch_size)

    @cached_property
    def _inputs(self) -> InputsByAdapter:
        cache_tokens = None if self.model.config.is_encoder_decoder else self.core.cache_tokens
        return InputsByAdapter(self.model.runtime, self.tokenizer, cache_tokens)

    def encode(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """As one padded batch, for the wrapper."""
        return self._padded([ids for _, ids in self._read(prompts)], prompts)

    def answer(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        on_answer: Callable[[int, str], object] = lambda *_: None,
    ) -> list[str]:
        """Greedy at temperature 0. `on_answer` gets each index and answer, in order, when it can.

        All prompts are checked before any work, so that a long one does not end a run halfway.
        """
        params = SamplingParams(max_new_tokens, temperature=temperature, top_p=top_p)
        has_encoder = self.model.config.is_encoder_decoder
        if seed is not None:
            torch.manual_seed(seed)
        is_seeded = seed is not None and temperature > 0
        read, requests, answers = list(self._read(prompts)), [], list[str]()
        for number, (inputs, ids) in enumerate(read, 1):
            # A seed for each, so that the batch size does not change the answers.
            own = int(torch.randint(2**62, (), device="cpu")) if is_seeded else None
            start = [] if has_encoder else ids
            requests += inputs.requests(
                start, inputs.completed(Answering(params)), f"prompt {number}", own
            )

        def deliver_in_order() -> None:
            while (index := len(answers)) < len(requests) and requests[index].finish_reason:
                if (error := requests[index].error) is not None:
                    raise Ctx2LoraError(f"prompt {index + 1}: {error}")
                answers.append("".join(requests[index].pieces))
                on_answer(index, answers[-1])

        if has_encoder:
            rows = self._in_batches([ids for _, ids in read], prompts, params)
            for request, tokens in zip(requests, rows, strict=True):
                for token in tokens:
                    if request.finish_reason is None:
                        request.append(token)
                request.finish_reason = request.finish_reason or "stop"
                deliver_in_order()
        else:
            names = checked_names([each.adapter for each in prompts], len(prompts))
            complete(self.core, requests, names, deliver_in_order)
            deliver_in_order()
        return answers

    def _read(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Inputs, list[int]]]:
        inputs_of = cache(self._inputs.of)
        for number, (text, name) in enumerate(prompts, 1):
            inputs = inputs_of(None if name == BASE_NAME else name)
            is_chat = self._chat and inputs.rules.chat_template is not None
            prompt = [{"role": "user", "content": text}] if is_chat else text
            options = self._template_options if is_chat else None
            yield inputs, inputs.token_ids(prompt, f"prompt {number}", options)

    def _padded(self, rows: Sequence[list[int]], prompts: Sequence[Prompt]) -> dict[str, Any]:
        side = "right" if self.model.config.is_encoder_decoder else "left"
        padded = self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
        return {**padded.to(self.model.device), "adapter_names": [p.adapter for p in prompts]}

    def _in_batches(
        self, rows: Sequence[list[int]], prompts: Sequence[Prompt], params: SamplingParams
    ) -> Iterator[list[int]]:
        """A model with an encoder is not the engine's."""
        limit = self._inputs.limit.tokens
        for number, ids in enumerate(rows, 1):
            if len(ids) > limit:
                raise Ctx2LoraError(
                    f"prompt {number} has {len(ids)} tokens, but the model takes 1 to {limit}"
                )
        is_greedy = params.temperature < MIN_TEMPERATURE
        sampling: dict[str, Any] = (
            {}
            if is_greedy
            else {"temperature": params.temperature, "top_p": params.top_p, "top_k": 0}
        )
        for start in range(0, len(prompts), self._batch_size):
            batch = slice(start, start + self._batch_size)
            tokens = self.model.generate(
                **self._padded(rows[batch], prompts[batch]),
                **PLAIN_DECODING,
                **sampling,
                do_sample=not is_greedy,
                max_new_tokens=params.max_new_tokens,
                return_dict_in_generate=False,
                pad_token_id=self.tokenizer.pad_token_id,
            )
            yield from tokens[:, 1:].tolist()  # after the decoder's start token
