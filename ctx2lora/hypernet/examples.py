"""What the frozen model contributes to training, computed once and kept on disk."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ctx2lora.adapters.sources import write_tensors
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.hypernet.chunking import token_ids
from ctx2lora.hypernet.documents import Document
from ctx2lora.hypernet.hypernetwork import Hypernetwork
from ctx2lora.hypernet.recipe import Recipe
from ctx2lora.hypernet.stacks import Stack
from ctx2lora.io.writing import replacing
from ctx2lora.model.text import PLAIN_DECODING, chat_text, end_tokens

SHARD_DOCUMENTS = 128
TEACHER_PROMPT = (
    "You are a helpful assistant.\n\n{context}\n\n"
    "Use the text above where it is relevant.\n\n{prompt}"
)


class Answer(NamedTuple):
    ids: Tensor  # the question without the document, and all but the last token of the answer
    top_ids: Tensor  # [answer tokens, k]
    top_probabilities: Tensor
    state: Tensor  # the input of the first adapted layer; empty if that is layer 0


class Example(NamedTuple):
    chunks: list[Tensor]  # the encoder's states as [tokens, states, width], or else token ids
    answers: list[Answer]


class Preparer:
    def __init__(self, hyper: Hypernetwork, recipe: Recipe) -> None:
        self._hyper, self._recipe = hyper, recipe
        self._model, self._tokenizer = hyper.base_model, hyper._tokenizer
        self._stack, self._first_layer = Stack(self._model), min(hyper._shape.layers)
        self._state = lru_cache(1024)(self._state_of)  # questions and answers often recur
        ends = [self._end_of_turn(), *end_tokens(self._model, self._tokenizer)]
        self._ends = [end for end in ends if end is not None]
        if not self._ends:
            raise Ctx2LoraError("the model has no token that ends an answer")

    @torch.no_grad()
    def write_shard(self, documents: Sequence[Document], path: Path) -> None:
        tensors = {}
        for number, document in enumerate(documents):
            with prefixed(document.place):
                chunks, answers = self._hyper._chunks(document.context), self._answers(document)
            if self._recipe.caches_context:
                chunks = self._encoded(chunks)
            tensors[f"{number}.counts"] = torch.tensor([len(chunks), len(answers)])
            tensors |= {f"{number}.chunk.{n}": chunk for n, chunk in enumerate(chunks)}
            for n, answer in enumerate(answers):
                tensors |= {f"{number}.{key}.{n}": value for key, value in answer._asdict().items()}
        with replacing(path) as temporary:
            write_tensors(temporary, {key: tensor.cpu() for key, tensor in tensors.items()})

    def _encoded(self, chunks: list[Tensor]) -> list[Tensor]:
        states = torch.stack(self._hyper._encode(chunks)[0], dim=2)
        return [each[: len(ids)] for each, ids in zip(states, chunks, strict=True)]

    def _answers(self, document: Document) -> list[Answer]:
        answers = []
        for number, prompt in enumerate(document.prompts):
            if self._recipe.loss == "distill":
                tokens, top_ids, top_probabilities = self._teach(document.context, prompt)
                if tokens[-1] not in self._ends:
                    continue  # the teacher did not finish
            else:
                tokens = [*token_ids(self._tokenizer, document.responses[number]), self._ends[0]]
                top_ids, top_probabilities = (
                    torch.tensor(tokens)[:, None],
                    torch.ones(len(tokens), 1),
                )
            ids = (*self._turn(prompt), *tokens[:-1])
            answers.append(Answer(torch.tensor(ids), top_ids, top_probabilities, self._state(ids)))
        return answers

    def _teach(self, context: str, prompt: str) -> tuple[list[int], Tensor, Tensor]:
        """The greedy answer with the document in view, and the likeliest tokens at each step."""
        turn = self._turn(TEACHER_PROMPT.format(context=context.strip(), prompt=prompt))
        most, window = self._recipe.max_answer_tokens, self._hyper._window
        if window is not None and len(turn) + most > window:
            raise Ctx2LoraError(f"the teacher needs {len(turn) + most} tokens, but takes {window}")
        ids = torch.tensor([turn], device=self._model.device)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=most,
            do_sample=False,
            **PLAIN_DECODING,
            eos_token_id=self._ends,
            pad_token_id=self._ends[0],
            output_logits=True,
            return_dict_in_generate=True,
        )
        probabilities = torch.cat(output.logits).float().softmax(-1)
        top = probabilities.topk(min(self._recipe.top_k, probabilities.shape[1]))
        return output.sequences[0, len(turn) :].tolist(), top.indices, top.values

    def _turn(self, text: str) -> list[int]:
        if self._tokenizer.chat_template is None:
            return list(self._tokenizer.encode(text))
        return token_ids(self._tokenizer, chat_text(self._tokenizer, text))

    def _state_of(self, ids: tuple[int, ...]) -> Tensor:
        if not (layer := self._first_layer):
            return torch.empty(0)
        inputs = torch.tensor([ids], device=self._model.device)
        return self._stack.states(layer + 1, [layer], input_ids=inputs)[0][0].cpu()

    def _end_of_turn(self) -> int | None:
        """The special token that the chat template puts after an answer."""
        if self._tokenizer.chat_template is None:
            return None
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        after = self._tokenizer.apply_chat_template(turns, tokenize=False).rpartition("\ue000")[2]
        special = self._tokenizer.added_tokens_decoder
        ends = (i for i in token_ids(self._tokenizer, after) if i in special and special[i].special)
        return next(ends, None)


class Examples:
    """The shards of a data set, read as they are needed."""

    def __init__(self, shards: Sequence[Path], documents: int) -> None:
        self._shards = shards
        self._open = lru_cache(64)(lambda shard: safe_open(shards[shard], "pt"))
        self.usable = [number for number in range(documents) if self._get(number, "counts")[1]]

    def __getitem__(self, number: int) -> Example:
        chunks, answers = self._get(number, "counts").tolist()
        return Example(
            [self._get(number, f"chunk.{n}") for n in range(chunks)],
            [
                Answer(*(self._get(number, f"{key}.{n}") for key in Answer._fields))
                for n in range(answers)
            ],
        )

    def _get(self, number: int, key: str) -> Any:
        shard, within = divmod(number, SHARD_DOCUMENTS)
        try:
            return self._open(shard).get_tensor(f"{within}.{key}")
        except SafetensorError as error:
            path = self._shards[shard]
            raise Ctx2LoraError(f"{path} is damaged; delete it, and it is made again") from error
