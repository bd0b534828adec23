"""What a call needs so that its backward pass, which comes later, finds its adapters."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ctx2lora.adapters.pool import AdapterPool, Lease, Pinned
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import Batch, TrainableAt
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.training.parameters import TrainableAdapter
from ctx2lora_kernels.lora import HOLD, Trainable, is_last_backward_pass, trainable_site

_CHECKPOINT = "_gradient_checkpointing_func"  # transformers and diffusers both call it so


class _Hold:
    """The adapters stay in the pool while this object lives."""


def held_for_backward(pool: AdapterPool, pinned: Pinned) -> Pinned:
    """The same adapters, which now stay in place until autograd lets go of their factors.

    Autograd would take a write anywhere in the pool for a change of those. `.data` has a version
    counter of its own, and the lease keeps writes away from the adapters themselves.
    """
    lease, hold = Lease(), _Hold()
    weakref.finalize(hold, pool.release, lease)
    pool.share(Lease(list(pinned.residents)), lease)
    factors = [each.data for each in pinned.factors]
    for each in factors:
        vars(each)[HOLD] = hold
    return replace(pinned, factors=factors)


def trainable_by_site(by_slot: Sequence[TrainableAdapter | None], pinned: Pinned) -> TrainableAt:
    versions = [{} if each is None else each.sites for each in by_slot]

    def at(site: int) -> Trainable | None:
        weights = [each[site].weights() if site in each else None for each in versions]
        return trainable_site(weights, pinned.factors[pinned.homes[site]])

    return at


def follow_checkpoints(model: nn.Module, patch: Patch) -> None:
    """Gradient checkpointing runs a block again in the backward pass, and that needs its batch."""
    patch.current.expects_backward(True)
    for attributes in map(vars, model.modules()):
        if isinstance(checkpoint := attributes.get(_CHECKPOINT), _WithBatch):
            checkpoint.patch = patch  # the model may have been wrapped anew
        elif checkpoint is not None:
            attributes[_CHECKPOINT] = _WithBatch(checkpoint, patch)


@dataclass
class _WithBatch:
    checkpoint: Callable[..., Any]
    patch: Patch

    def __call__(self, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        patch, batch = self.patch, self.patch.current.batch
        if batch is None or not batch.is_training:
            return self.checkpoint(block, *args, **kwargs)

        later: Batch | None = batch.for_recomputation()
        has_run = False

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal later, has_run
            if patch.is_removed:
                raise Ctx2LoraError("the model was unpatched before the backward pass")
            if not has_run:  # the call's own batch is still the thread's
                has_run = True
                return block(*args, **kwargs)
            with patch.current.set(later):
                if is_last_backward_pass():  # a loss that is kept must not keep the adapters
                    later = None
                return block(*args, **kwargs)

        return self.checkpoint(run, *args, **kwargs)
