"""Text in, text out, for our commands."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.inputs import Inputs
from ctx2lora.engine.offline import complete
from ctx2lora.engine.request import Request, SamplingParams
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import Prompt
from ctx2lora.model.loading import load_tokenizer
from ctx2lora.model.text import PLAIN_DECODING, chat_text, context_window, continues_text
from ctx2lora.model.wrapper import MultiLoraModel, checked_names, runtime_of
from ctx2lora_kernels.tuning import BATCH_SIZE

# Below this, dividing the logits can overflow, and the choice is the greedy one anyway.
MIN_TEMPERATURE = 1e-5


class TextGenerator:
    """With `chat`, each prompt is a user's turn in the model's chat template, if it has one."""

    def __init__(
        self,
        model: Any,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        *,
        chat: bool = True,
        pool_bytes: int | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> None:
        name = model.name_or_path
        if not continues_text(model):
            raise Ctx2LoraError(f"{name} is a {type(model).__name__}, which does not continue text")
        self.model = MultiLoraModel(model, pool_bytes)
        self.tokenizer = load_tokenizer(name)
        self._chat = chat and self.tokenizer.chat_template is not None
        self._batch_size = batch_size
        for adapter, source in (adapters or {}).items():
            self.model.load_adapter(source, adapter)

    @cached_property
    def core(self) -> EngineCore:
        return EngineCore(runtime_of(self.model), batch_size=self._batch_size)

    def encode(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """As one padded batch, for the wrapper."""
        texts = [prompt.text for prompt in prompts]
        if self._chat:
            texts = [chat_text(self.tokenizer, text) for text in texts]
        encoded = self.tokenizer(
            texts,
            add_special_tokens=not self._chat,
            padding=True,
            padding_side="right" if self.model.config.is_encoder_decoder else "left",
            return_tensors="pt",
            return_token_type_ids=False,
        )
        return {**encoded.to(self.model.device), "adapter_names": [p.adapter for p in prompts]}

    def answer(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        on_answer: Callable[[int, str], object] = lambda *_: None,
    ) -> list[str]:
        """Greedy at temperature 0. `on_answer` gets each index and answer, in order, when it can.

        All prompts are checked before any work, so that a long one does not end a run halfway.
        """
        answers: list[str] = []

        def deliver(tokens: Sequence[int]) -> None:
            answers.append(self.tokenizer.decode(tokens, skip_special_tokens=True))
            on_answer(len(answers) - 1, answers[-1])

        run = self._in_batches if self.model.config.is_encoder_decoder else self._on_engine
        run(prompts, SamplingParams(max_new_tokens, (), temperature, top_p), deliver)
        return answers

    def _on_engine(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        deliver: Callable[[Sequence[int]], None],
    ) -> None:
        inputs = Inputs(self.core, self.tokenizer)
        params = replace(params, end_tokens=inputs.end_tokens)
        requests: list[Request] = []
        for number, (text, _) in enumerate(prompts, 1):
            subject = f"prompt {number}"
            ids = inputs.token_ids(
                [{"role": "user", "content": text}] if self._chat else text, subject
            )
            # A seed for each, so that the batch size does not change the answers.
            seed = int(torch.randint(2**62, (), device="cpu")) if params.temperature else None
            requests.append(
                inputs.request(ids, params, subject, seed=seed, stops=(), continues_prompt=False)
            )
        delivered = 0

        def deliver_in_order() -> None:
            nonlocal delivered
            while delivered < len(requests) and (request := requests[delivered]).finish_reason:
                delivered += 1
                if request.error is not None:
                    raise Ctx2LoraError(f"prompt {delivered}: {request.error}")
                deliver(request.new_tokens)

        names = checked_names([each.adapter for each in prompts], len(prompts))
        complete(self.core, requests, names, deliver_in_order)
        deliver_in_order()

    def _in_batches(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        deliver: Callable[[Sequence[int]], None],
    ) -> None:
        """A model with an encoder is not the engine's."""
        limit = context_window(self.model.config) or torch.inf
        for number, prompt in enumerate(prompts, 1):
            if not 0 < (length := self.encode([prompt])["input_ids"].shape[1]) <= limit:
                raise Ctx2LoraError(
                    f"prompt {number} has {length} tokens, but the model takes 1 to {limit}"
                )
        is_greedy = params.temperature < MIN_TEMPERATURE
        sampling: dict[str, Any] = (
            {}
            if is_greedy
            else {"temperature": params.temperature, "top_p": params.top_p, "top_k": 0}
        )
        for start in range(0, len(prompts), self._batch_size):
            tokens = self.model.generate(
                **self.encode(prompts[start : start + self._batch_size]),
                **PLAIN_DECODING,
                **sampling,
                do_sample=not is_greedy,
                max_new_tokens=params.max_new_tokens,
                return_dict_in_generate=False,
                pad_token_id=self.tokenizer.pad_token_id,
            )
            for row in tokens.tolist():
                deliver(row)
