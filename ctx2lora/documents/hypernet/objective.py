"""The loss of a batch of documents, each row running with its own document's adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctx2lora.documents.hypernet.examples import Example
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork, pad_chunks
from ctx2lora.documents.hypernet.network import Factors
from ctx2lora.documents.student import Student, Weights
from ctx2lora_kernels import LoraWeights


class Objective:
    def __init__(self, hyper: Hypernetwork, network: Any, l1: float) -> None:
        """`network` is the hypernetwork's, wrapped for several devices if need be."""
        self._hyper, self._network, self._l1 = hyper, network, l1
        self._student = Student(hyper.base_model, min(hyper.architecture.layers))

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        """Each document's loss: the mean over its answers of their mean over tokens, plus L1."""
        documents = self._factors(examples)
        by_document = self._student.losses(
            list(map(self._weights, documents)), [example.answers for example in examples]
        )
        sizes = [
            sum(a.abs().mean() + b.abs().mean() for a, b in each.values()) for each in documents
        ]
        penalty = self._l1 / len(documents[0])
        return torch.stack(
            [m.mean() + penalty * s for m, s in zip(by_document, sizes, strict=True)]
        )

    def _factors(self, examples: Sequence[Example]) -> list[Factors]:
        chunks = [chunk for example in examples for chunk in example.chunks]
        if chunks[0].is_floating_point():
            batch, is_token = pad_chunks(chunks, self._hyper.base_model.device)
            states = list(batch.unbind(2))
        else:
            states, is_token = self._hyper.encode(chunks)
        return list(self._network(states, is_token, [len(example.chunks) for example in examples]))

    def _weights(self, factors: Factors) -> Weights:
        return {
            path: LoraWeights(layer_a, layer_b.T, self._hyper.architecture.alpha)
            for name, (a, b) in factors.items()
            for path, layer_a, layer_b in zip(self._hyper.paths[name], a, b, strict=True)
        }
