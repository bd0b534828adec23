"""The loss of a batch of documents, each row running with its own document's adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ctx2lora.adapters.pool import Pinned
from ctx2lora.hypernet.examples import Answer, Example
from ctx2lora.hypernet.hypernetwork import Hypernetwork
from ctx2lora.hypernet.network import Factors
from ctx2lora.hypernet.stacks import Stack
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.patch.registry import patch_of
from ctx2lora_kernels import LoraPool, LoraWeights
from ctx2lora_kernels.pool import storage_of


class Objective:
    def __init__(self, hyper: Hypernetwork, network: Any, l1: float) -> None:
        """`network` is the hypernetwork's, wrapped for several devices if need be."""
        self._hyper, self._network, self._l1 = hyper, network, l1
        self._stack, self._patch = Stack(hyper.base_model), patch_of(hyper.base_model)
        self._site_of = {site.path: site.index for site in self._patch.sites}
        self._device = hyper.base_model.device

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        """[documents]: the mean over each one's answers of the mean over their tokens."""
        documents = self._factors(examples)
        answers = [answer for example in examples for answer in example.answers]
        slots = [slot for slot, example in enumerate(examples) for _ in example.answers]
        with self._patch.running(AdaptedBatch(self._pinned(documents), slots, 1, False)):
            logits = self._logits(answers)
        top_ids, top_probabilities = (
            self._padded([answer.top_ids for answer in answers]),
            self._padded([answer.top_probabilities for answer in answers]),
        )
        sums = -(top_probabilities * logits.float().log_softmax(-1).gather(2, top_ids)).sum((1, 2))
        means = sums / torch.tensor([len(answer.top_ids) for answer in answers]).to(sums)
        by_document = means.split([len(example.answers) for example in examples])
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
            states = list(pad_sequence(chunks, batch_first=True).to(self._device).unbind(2))
            lengths = torch.tensor([len(chunk) for chunk in chunks], device=self._device)
            is_token = torch.arange(states[0].shape[1], device=self._device) < lengths[:, None]
        else:
            states, is_token = self._hyper._encode(chunks)
        return list(self._network(states, is_token, [len(example.chunks) for example in examples]))

    def _pinned(self, documents: Sequence[Factors]) -> Pinned:
        adapters = []
        for factors in documents:
            sites: list[LoraWeights | None] = [None] * len(self._site_of)
            for name, (a, b) in factors.items():
                for path, layer_a, layer_b in zip(self._hyper._paths[name], a, b, strict=True):
                    weights = LoraWeights(layer_a, layer_b.T, self._hyper._shape.alpha)
                    sites[self._site_of[path]] = weights
            adapters.append(sites)
        pool = storage_of(LoraPool.pack(adapters))
        homes = [0] * len(self._site_of)
        return Pinned([], pool.table.cpu(), [pool.factors], homes, pool.max_rank)

    def _logits(self, answers: Sequence[Answer]) -> Tensor:
        """Padded on the left, so that the answers end together and only their logits are made."""
        mask = self._padded([torch.ones_like(answer.ids) for answer in answers])
        state = self._padded([answer.state for answer in answers])
        model = self._stack.from_layer(min(self._hyper._shape.layers), state)
        longest = max(len(answer.top_ids) for answer in answers)
        logits: Tensor = model(
            input_ids=self._padded([answer.ids for answer in answers]),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=longest,
        ).logits
        return logits[:, -longest:]

    def _padded(self, rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(self._device)
