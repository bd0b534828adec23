"""Text in, text out."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.prompts import Prompt
from ctx2lora.model.loading import load_tokenizer
from ctx2lora.model.wrapper import MultiLoraModel

# For `generate`, which would take these from the model's generation config even when greedy.
PLAIN_DECODING: Mapping[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "min_length": 0,
    "min_new_tokens": None,
    "min_p": None,
    "typical_p": None,
    "epsilon_cutoff": None,
    "eta_cutoff": None,
}
# Below this, dividing the logits can overflow, and the choice is the greedy one anyway.
MIN_TEMPERATURE = 1e-5


def chat_text(tokenizer: Any, text: str) -> str:
    turn = [{"role": "user", "content": text}]
    return str(tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False))


def context_window(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The generation config's, and then the tokenizer's."""
    ends = model.generation_config.eos_token_id
    listed = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    return [end for end in listed if end is not None]


class TextGenerator:
    """With `chat`, each prompt is a user's turn in the model's chat template, if it has one."""

    def __init__(
        self,
        model: Any,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        *,
        chat: bool = True,
        pool_bytes: int | None = None,
    ) -> None:
        name = model.name_or_path
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise Ctx2LoraError(f"{name} is a {type(model).__name__}, which does not continue text")
        self.model = MultiLoraModel(model, pool_bytes)
        self.tokenizer = load_tokenizer(name)
        self._chat = chat and self.tokenizer.chat_template is not None
        for adapter, source in (adapters or {}).items():
            self.model.load_adapter(source, adapter)

    def encode(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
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

    def check_fits(self, prompts: Sequence[Prompt], max_new_tokens: int) -> None:
        """Before any work is done, so that a long prompt does not end a run halfway."""
        config = self.model.config
        limit = context_window(config)
        added = 0 if config.is_encoder_decoder else max_new_tokens
        for number, prompt in enumerate(prompts, 1):
            length = self.encode([prompt])["input_ids"].shape[1]
            if length == 0:
                raise Ctx2LoraError(f"prompt {number} has no tokens")
            if limit is not None and length + added > limit:
                raise Ctx2LoraError(
                    f"prompt {number} has {length} tokens; with {added} new ones "
                    f"that is over the model's {limit}"
                )

    def answer(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> list[str]:
        """All prompts in one batch; greedy at temperature 0."""
        inputs = self.encode(prompts)
        sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": 0}
        is_greedy = temperature < MIN_TEMPERATURE
        tokens = self.model.generate(
            **inputs,
            **PLAIN_DECODING,
            **{} if is_greedy else sampling,
            do_sample=not is_greedy,
            max_new_tokens=max_new_tokens,
            return_dict_in_generate=False,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        start = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return list(self.tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True))
