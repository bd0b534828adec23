"""The forward of patched Linear and Conv1D layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import Batch, CurrentBatch
from ctx2lora.model.patch.overrides import ForwardOverride, kernels_can_replace, runs_forward
from ctx2lora.model.patch.packed_copy import PackedCopy
from ctx2lora.model.patch.watch import foreign_hooks, has_global_hooks
from ctx2lora.model.sites import Site, is_kernel_weight
from ctx2lora_kernels.core import choose_backend, needs_grad
from ctx2lora_kernels.lora import (
    LoraArgs,
    Trainable,
    adapt_with_gradients,
    add_op,
    project,
    project_with_gradients,
)

# Siblings with these names usually get the same input, so one call can serve them all. That is
# checked on every call: a wrong guess costs one wasted product, and the group is dissolved.
SHARED_INPUT_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("wi_0", "wi_1"),
    ("w1", "w3"),
)


class LinearForward(ForwardOverride):
    def __init__(self, site: Site, current: CurrentBatch) -> None:
        module = site.module
        self.site, self.group, self._current = site, [self], current
        self.is_conv1d = runs_forward(module, Conv1D)
        is_copied = runs_forward(module) and PackedCopy.suits(module)
        self.packed_copy = PackedCopy(module) if is_copied else None
        self.is_plain = self.is_conv1d or is_copied or runs_forward(module, nn.Linear)
        super().__init__(module)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._current.refuse_lost_recomputation()
        batch = self._current.batch
        if batch is None:
            outs = fused([self], input, None)
            return outs[0] if outs else self.original(input, *args, **kwargs)
        if self.site.index in batch.ahead:
            shared_input, version, out = batch.ahead.pop(self.site.index)
            if shared_input is input and version == _write_count(input):
                return out
            self.dissolve_group()
        group = self.group
        if len(group) > 1 and batch.computes_ahead:
            if any(member.site.index in batch.ahead for member in group):
                self.dissolve_group()  # a sibling's output from last time was never used
            elif not _is_hooked(group) and (outs := fused(group, input, batch)):
                version = _write_count(input)
                for member, out in zip(group, outs, strict=True):
                    batch.ahead[member.site.index] = (input, version, out)
                return batch.ahead.pop(self.site.index)[2]
        if outs := fused([self], input, batch):
            return outs[0]
        return self._add_deltas(self.original(input, *args, **kwargs), input, batch)

    def dissolve_group(self) -> None:
        for member in self.group:
            member.group = [member]

    def _add_deltas(self, out: Any, x: Tensor, batch: Batch) -> Any:
        if (lora := batch.lora_for([self.site], x)) is None:
            return out
        width, inputs = self.site.shape
        is_linear = isinstance(out, Tensor) and out.shape == (*x.shape[:-1], width)
        if not is_linear or x.shape[-1] != inputs:
            raise Ctx2LoraError(
                f"{self.site.path} does not behave as a linear layer, so LoRA cannot adapt it"
            )
        return with_deltas(out, x, lora, *batch.trainable_for([self.site]))


def with_deltas(out: Tensor, x: Tensor, lora: LoraArgs, trainable: Trainable | None) -> Tensor:
    """A base product with its adapters applied, in place if no gradient is needed."""
    if trainable is not None or needs_grad((x, out)):
        return adapt_with_gradients(out, x, lora, trainable, choose_backend(x))
    out = out.contiguous()
    add_op(choose_backend(x), [out], x, lora)
    return out


def _is_hooked(layers: list[LinearForward]) -> bool:
    """Whether a hook might change the input or a weight between the calls of two siblings.

    PyTorch's version counter does not see every such write.
    """
    modules = (layer.module for layer in layers)
    hooked = (each for each in modules if each._forward_pre_hooks or each._forward_hooks)
    return has_global_hooks() or any(any(foreign_hooks(each)) for each in hooked)


def _write_count(x: Tensor) -> int:
    """The tensor's version, which rises with each write in place. It is 0 where none is kept."""
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


def fused(layers: list[LinearForward], x: Tensor, batch: Batch | None) -> list[Tensor] | None:
    """The layers' outputs from one call of the op, or None where their own forward has to run."""
    weights: list[Tensor] = []
    biases: list[Tensor | None] = []
    for layer in layers:
        parameters = layer.module._parameters  # nn.Module's attribute lookup is slow
        weight: Tensor | None = parameters.get("weight")
        if layer.packed_copy is not None:
            weight = None if (packed := layer.packed_copy.get()) is None else packed.to(x.dtype)
        if not layer.is_plain or not is_kernel_weight(weight) or "bias" not in parameters:
            return None
        if weight.dtype != x.dtype or weight.device != x.device:
            return None
        weights.append(weight.T if layer.is_conv1d else weight)
        bias = parameters["bias"]
        biases.append(bias if bias is None or layer.packed_copy is None else bias.to(x.dtype))
    sites = [layer.site for layer in layers]
    if batch is not None and batch.is_training and kernels_can_replace(x.detach()):
        adapters = batch.lora_for(sites, x), batch.trainable_for(sites)
        return project_with_gradients(x, weights, biases, *adapters, choose_backend(x))
    if not kernels_can_replace(x, *weights, *biases):
        return None
    lora = None if batch is None else batch.lora_for(sites, x)
    return project(x, weights, biases, lora, choose_backend(x))
