"""A hypernetwork's training examples, which the frozen model computes once and keeps on disk."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ctx2lora.adapters.sources import write_tensors
from ctx2lora.documents.datasets import Document
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
from ctx2lora.documents.recipe import Recipe
from ctx2lora.documents.student import Answer, Student
from ctx2lora.documents.teacher import Teacher
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.writing import replacing

SHARD_DOCUMENTS = 128


class Example(NamedTuple):
    chunks: list[Tensor]  # the encoder's states as [tokens, states, width], or else token ids
    answers: list[Answer]


class Preparer:
    def __init__(self, hyper: Hypernetwork, recipe: Recipe) -> None:
        self._hyper, self._recipe = hyper, recipe
        self._teacher = Teacher(hyper.base_model, hyper.tokenizer, recipe.top_k)
        self._student = Student(hyper.base_model, min(hyper.architecture.layers))
        self._given = lru_cache(1024)(self._given_answer)  # questions and answers often recur

    @torch.no_grad()
    def write_shard(self, documents: Sequence[Document], path: Path) -> None:
        tensors = {}
        for number, document in enumerate(documents):
            with prefixed(document.place):
                chunks, answers = self._hyper.chunks(document.context), self._answers(document)
            if self._recipe.caches_context:
                chunks = self._encoded(chunks)
            tensors[f"{number}.counts"] = torch.tensor([len(chunks), len(answers)])
            tensors |= {f"{number}.chunk.{n}": chunk for n, chunk in enumerate(chunks)}
            for n, answer in enumerate(answers):
                tensors |= {f"{number}.{key}.{n}": value for key, value in answer._asdict().items()}
        with replacing(path) as temporary:
            write_tensors(temporary, {key: tensor.cpu() for key, tensor in tensors.items()})

    def _encoded(self, chunks: list[Tensor]) -> list[Tensor]:
        states = torch.stack(self._hyper.encode(chunks)[0], dim=2)
        return [each[: len(ids)] for each, ids in zip(states, chunks, strict=True)]

    def _answers(self, document: Document) -> list[Answer]:
        if self._recipe.loss != "distill":
            return list(map(self._given, document.prompts, document.responses))
        most = self._recipe.max_answer_tokens
        answers = self._teacher.answers(document.context, document.prompts, most)
        return self._student.with_states([answer for answer, has_ended in answers if has_ended])

    def _given_answer(self, prompt: str, response: str) -> Answer:
        return self._student.with_states([self._teacher.given(prompt, response)])[0]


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
