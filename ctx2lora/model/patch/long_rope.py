"""Rotary embeddings whose frequencies follow the length: LongRoPE and dynamic NTK.

transformers takes that length from the batch's longest row, and for dynamic NTK from earlier calls
too. In a call of ours, each row gets the frequencies that it would get alone and without padding.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel

from ctx2lora.model.batch import CurrentBatch
from ctx2lora.model.patch.overrides import ForwardOverride, shallow_copy
from ctx2lora.model.patch.watch import OptionalHook

_LIMIT = "original_max_position_embeddings"


def _follows_length(rule: object) -> bool:
    return isinstance(rule, str) and (rule == "longrope" or "dynamic" in rule)


def find_long_ropes(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    for path, module in modules.items():
        rules = vars(module).get("rope_type")
        if any(map(_follows_length, rules.values() if isinstance(rules, dict) else [rules])):
            names = list(inspect.signature(type(module).forward).parameters)
            if names[2:3] == ["position_ids"]:
                yield path


class LongRopeForward(ForwardOverride):
    module: Any

    def __init__(self, module: nn.Module, current: CurrentBatch) -> None:
        self._current = current
        super().__init__(module)

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`position_ids` is [..., rows, tokens], and each output is [..., rows, tokens, size]."""
        module, batch = self.module, self._current.batch
        layer_type = args[0] if args else kwargs.get("layer_type")
        rule = module.rope_type if layer_type is None else module.rope_type[layer_type]
        if batch is None or not _follows_length(rule):
            return self.original(x, position_ids, *args, **kwargs)

        def at_length(length: int, positions: Tensor) -> Any:
            """Runs the module as for a sequence of `length`, by appending that last position."""
            forward, twin = type(module).forward, _with_copied_buffers(module)
            last = torch.full_like(positions[..., :1], length - 1)
            if rule != "longrope":  # a short input resets what dynamic NTK kept from earlier calls
                forward(twin, x, torch.zeros_like(last), *args, **kwargs)
            output = forward(twin, x, torch.cat([positions, last], -1), *args, **kwargs)
            # The module would have kept these constants, and they are slow to make at every step.
            for name in [name for name in vars(twin) if name.endswith("long_inv_freq")]:
                setattr(module, name, getattr(twin, name))
            return tree_map(lambda each: each[..., :-1, :].contiguous(), output)

        token_positions = position_ids.reshape(-1, *position_ids.shape[-2:]).amax(0)
        lengths = token_positions.amax(1, keepdim=True) + 1
        if rule == "longrope":
            rope = module.config.rope_parameters
            limit = (rope if layer_type is None else rope[layer_type])[_LIMIT]
            short = at_length(limit, position_ids.clamp(max=limit - 1))
            is_long = lengths[..., None] > limit
            # Only on a CPU can we look without waiting for a device.
            if is_long.is_cpu and not torch.compiler.is_compiling() and not is_long.any():
                return short
            long = at_length(limit + 1, position_ids)
            return tree_map(lambda a, b: torch.where(is_long, a, b), long, short)
        if batch.prompt_lengths is not None:
            prompts = torch.tensor(batch.prompt_lengths, device=token_positions.device)
            lengths = torch.maximum(token_positions + 1, prompts[:, None])
            position_ids = position_ids.expand(*position_ids.shape[:-2], *lengths.shape)
        lengths = lengths.expand(position_ids.shape[-2:])
        return _by_length(at_length, position_ids, lengths, module.original_max_seq_len)


def _by_length(
    at_length: Callable[[int, Tensor], Any], positions: Tensor, lengths: Tensor, limit: int
) -> Any:
    """For dynamic NTK, where each length past the limit has other frequencies."""
    output = at_length(limit, positions.clamp(max=limit - 1))
    for length in lengths[lengths > limit].unique().tolist():
        rows, tokens = (lengths == length).nonzero(as_tuple=True)
        parts = at_length(length, positions[..., None, rows, tokens])
        for whole, part in zip(tree_leaves(output), tree_leaves(parts), strict=True):
            whole[..., rows.to(whole.device), tokens.to(whole.device), :] = part[..., 0, :, :]
    return output


def _with_copied_buffers(module: Any) -> Any:
    """A copy to run, because the module writes frequencies into buffers that other threads read."""
    if torch.compiler.is_compiling():
        return module
    return shallow_copy(module, _buffers={name: b.clone() for name, b in module._buffers.items()})


class UnpaddedPositions(OptionalHook):
    """Keeps padding out of a row's length. It hooks the network that holds the rotary module."""

    def __init__(self, module: nn.Module, current: CurrentBatch) -> None:
        self.module, self._current = module, current
        self._names = list(inspect.signature(type(module).forward).parameters)[1:]

    @classmethod
    def above(
        cls, path: str, modules: Mapping[str, nn.Module], current: CurrentBatch
    ) -> "UnpaddedPositions | None":
        while path:
            path = path.rpartition(".")[0]
            if isinstance(modules[path], PreTrainedModel):
                hook = cls(modules[path], current)
                return hook if "position_ids" in hook._names else None
        return None

    def hook(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = dict(zip(self._names, args, strict=False)) | kwargs
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if self._current.batch is None or not isinstance(mask, Tensor) or mask.dim() != 2:
            return None
        is_token = mask != 0
        if positions is None:
            ids = inputs.get("input_ids")
            count = (inputs["inputs_embeds"] if ids is None else ids).shape[1]
            has_begun = is_token.cumsum(1) > 0
            positions = (has_begun.cumsum(1) - 1).clamp(min=0)[:, -count:]
        is_token = is_token[:, -positions.shape[-1] :].to(positions.device)
        last = (positions * is_token).amax(-1, keepdim=True)
        return (), inputs | {"position_ids": torch.minimum(positions, last)}


def recomputing_by_row(model: Any) -> Any:
    """A copy of the model whose `generate` recomputes the cache when any row passes the limit.

    Phi-3 does that once, when the padded batch passes LongRoPE's limit in its config. So for each
    step we raise that limit by the padding of the last row that has passed it.
    """
    if (limit := vars(model.config).get(_LIMIT)) is None:
        return model
    preparer = shallow_copy(model, config=copy.copy(model.config))

    @wraps(model.prepare_inputs_for_generation)  # `generate` looks at its signature
    def prepare(input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask, width = kwargs.get("attention_mask"), input_ids.shape[1]
        if isinstance(mask, Tensor) and mask.shape == input_ids.shape and width > limit:
            limits = (limit + (mask == 0).sum(1)).tolist()
            vars(preparer.config)[_LIMIT] = max((n for n in limits if n < width), default=width)
        return preparer.prepare_inputs_for_generation(input_ids, *args, **kwargs)

    return shallow_copy(model, prepare_inputs_for_generation=prepare)
