"""The loss that a causal model computes from `labels`, on our kernel while adapters train."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.overrides import trains_on_cpu_kernels
from ctx2lora_kernels.layers import CrossEntropyWithGradients

_ATTRIBUTE = "_loss_function"  # where transformers keeps a model's own


def fuse_loss(model: nn.Module, current: CurrentBatch) -> None:
    if getattr(model, "loss_type", None) == "ForCausalLM" and not hasattr(model, _ATTRIBUTE):
        setattr(model, _ATTRIBUTE, _CausalLoss(current))


def unfuse_loss(model: nn.Module) -> None:
    if isinstance(vars(model).get(_ATTRIBUTE), _CausalLoss):
        delattr(model, _ATTRIBUTE)


@dataclass
class _CausalLoss:
    current: CurrentBatch

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if trains_on_cpu_kernels(self.current, logits) and logits.shape[-1] == vocab_size:
            targets = shift_labels
            if targets is None:
                targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
            counts = targets != ignore_index
            # transformers reports labels that do not fit.
            fits = targets.is_cpu and targets.shape == logits.shape[:-1]
            if fits and not targets.is_floating_point() and (targets[counts] >= 0).all():
                targets = targets.long().where(counts, -1).contiguous()
                total = CrossEntropyWithGradients.apply(logits, targets).sum()
                return total / (counts.sum() if num_items_in_batch is None else num_items_in_batch)
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options
        )
