"""The model with the document in its prompt. It runs on the engine, which caches that prefix."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ctx2lora.checkpoints.generation_config import context_window, end_tokens, templated
from ctx2lora.documents.chunking import token_ids
from ctx2lora.documents.student import Answer, shared_length
from ctx2lora.engine.engine import Engine
from ctx2lora.engine.offline import complete
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import BATCH_SIZE, BLOCK_SIZE

TEACHER_PROMPT = (
    "You are a helpful assistant.\n\n{context}\n\n"
    "Use the text above where it is relevant.\n\n{prompt}"
)


def with_document(context: str, prompt: str) -> str:
    return TEACHER_PROMPT.format(context=context.strip(), prompt=prompt)


class _AnyTopK(SamplingParams):
    most_logprobs = math.inf


class Teacher:
    def __init__(self, model: Any, tokenizer: Any, top_k: int, **template_options: Any) -> None:
        self._template_options = template_options
        self.tokenizer, self.window = tokenizer, context_window(model.config) or math.inf
        self._model, self._top_k = MultiLoraModel(model), top_k
        self._engine: Engine | None = None
        ends = [self._end_of_turn(), *end_tokens(model, tokenizer)]
        self.ends = [end for end in ends if end is not None]
        if not self.ends:
            raise Ctx2LoraError("the model has no token that ends an answer")

    def answers(
        self, context: str | None, prompts: Sequence[str], max_tokens: int
    ) -> list[tuple[Answer, bool]]:
        """Each greedy answer, with the likeliest tokens at each step, and whether it ended."""
        prompt_ids = [
            self.turn(p if context is None else with_document(context, p)) for p in prompts
        ]
        params = _AnyTopK(max_tokens, end_tokens=self.ends, logprobs=self._top_k)
        requests = [Request(ids, params) for ids in prompt_ids]
        complete(self._engine_for(prompt_ids, max_tokens).core, requests, [None] * len(prompt_ids))
        return [
            (self._answer(prompt, request), request.finish_reason == "stop")
            for prompt, request in zip(prompts, requests, strict=True)
        ]

    def given(self, prompt: str, response: str) -> Answer:
        """The given response as an answer in which each token has probability 1."""
        tokens = [*token_ids(self.tokenizer, response), self.ends[0]]
        ids, top_ids = torch.tensor(self.turn(prompt) + tokens[:-1]), torch.tensor(tokens)[:, None]
        return Answer(ids, top_ids, torch.ones(top_ids.shape), torch.empty(0))

    def lines(self, texts: Sequence[str], max_tokens: int, seed: int) -> list[str]:
        """A sampled continuation of each text, to the end of its line."""
        prompts = [self.tokenizer.encode(text, verbose=False) for text in texts]
        done = self._engine_for(prompts, max_tokens).generate(
            prompts,
            max_new_tokens=max_tokens,
            temperature=0.85,
            min_p=0.05,
            stop="\n",
            seed=range(seed, seed + len(prompts)),
        )
        if errors := [each.error for each in done if each.error]:
            raise Ctx2LoraError(errors[0])
        return [each.text for each in done]

    def turn(self, text: str) -> list[int]:
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer.encode(text, verbose=False))
        messages = [{"role": "user", "content": text}]
        return token_ids(
            self.tokenizer, templated(self.tokenizer, messages, options=self._template_options)
        )

    def _answer(self, prompt: str, request: Request) -> Answer:
        if request.error:
            raise Ctx2LoraError(request.error)
        ids = [torch.tensor([*each][: self._top_k]) for each in request.logprobs]
        values = [torch.tensor([*each.values()][: self._top_k]) for each in request.logprobs]
        return Answer(
            torch.tensor(self.turn(prompt) + request.new_tokens[:-1]),
            pad_sequence(ids, batch_first=True),
            pad_sequence([each.exp() for each in values], batch_first=True),
            torch.empty(0),
        )

    def _engine_for(self, prompts: Sequence[list[int]], max_tokens: int) -> Engine:
        """An engine whose cache holds one batch.

        A larger cache would only keep finished documents.
        """
        longest = max(map(len, prompts), default=0) + max_tokens
        if longest > self.window:
            raise Ctx2LoraError(f"the teacher needs {longest} tokens, but takes {self.window}")
        shared = shared_length(prompts)
        needed = shared + min(len(prompts), BATCH_SIZE) * (longest - shared + 2 * BLOCK_SIZE)
        if self._engine is None or self._engine.core.cache_tokens < needed:
            self._engine = None
            self._engine = Engine(self._model, self.tokenizer, cache_tokens=needed * 5 // 4 + 1)
        return self._engine

    def _end_of_turn(self) -> int | None:
        """The special token that the chat template puts after an answer."""
        if self.tokenizer.chat_template is None:
            return None
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        after = self.tokenizer.apply_chat_template(messages, tokenize=False).rpartition("\ue000")[2]
        special = self.tokenizer.added_tokens_decoder
        ends = (i for i in token_ids(self.tokenizer, after) if i in special and special[i].special)
        return next(ends, None)
