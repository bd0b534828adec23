"""Running part of a model's stack of blocks.

Each run works on a shallow copy, which shares the weights and leaves the model to other threads.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.patch.overrides import shallow_copy


class _Reached(Exception):
    """The last wanted state is there, so the rest need not run."""


class Stack:
    """A decoder-only model and its list of blocks."""

    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config.get_text_config()
        found = (
            path
            for path, module in model.named_modules()
            if isinstance(module, nn.ModuleList)
            and len(module) == getattr(config, "num_hidden_layers", None)
            and model.get_submodule(path.rpartition(".")[0]) is model.get_decoder()
        )
        if model.config.is_encoder_decoder or (path := next(found, None)) is None:
            raise Ctx2LoraError(f"a {type(model).__name__} is not a decoder-only language model")
        self.path, self.blocks = path, list(model.get_submodule(path))

    def copy(self, replacements: Mapping[int, Tensor]) -> "Stack":
        """A copy that shares every tensor but `replacements`, which maps old ids to new ones."""
        shared = {id(each): each for each in (*self.model.parameters(), *self.model.buffers())}
        return Stack(copy.deepcopy(self.model, {**shared, **replacements}))

    def with_soft_capping(self) -> "Stack":
        """SDPA leaves out Gemma 2's cap on attention scores, so such a model gets an eager copy."""
        config = self.model.config.get_text_config()
        is_capped = getattr(config, "attn_logit_softcapping", None)
        if not is_capped or config._attn_implementation != "sdpa":
            return self
        eager = self.copy({})
        eager.model.set_attn_implementation("eager")
        return eager

    def module_path(self, layer: int, name: str) -> str:
        if layer >= len(self.blocks):
            raise Ctx2LoraError(f"the base model has no layer {layer}")
        paths = [p for p, _ in self.blocks[layer].named_modules() if f".{p}".endswith(f".{name}")]
        if len(paths) != 1:
            raise Ctx2LoraError(
                f"layer {layer} of the base model has {len(paths)} modules {name!r}"
            )
        return f"{self.path}.{layer}.{paths[0]}"

    def states(self, depth: int, wanted: Sequence[int], **inputs: Any) -> list[Tensor]:
        """The inputs of the `wanted` blocks. `depth` stands for the normed output of that many."""
        seen: dict[int, Tensor] = {}

        def keep(index: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            seen[index] = args[0] if args else kwargs["hidden_states"]
            if index == max(wanted):
                raise _Reached

        blocks = self.blocks[:depth]
        for index in set(wanted) - {depth}:
            blocks[index] = _twin(blocks[index])
            blocks[index].register_forward_pre_hook(partial(keep, index), with_kwargs=True)
        decoder = self._with_blocks(blocks).get_submodule(self.path.rpartition(".")[0])
        with suppress(_Reached):
            seen[depth] = decoder(**inputs, use_cache=False)[0]
        return [seen[index] for index in wanted]

    def from_layer(self, layer: int, state: Tensor, is_scored: Tensor) -> Callable[..., Any]:
        """The model, with `state` in place of what the blocks below `layer` would compute.

        Its logits are one row, of the tokens that `is_scored` marks.
        """
        skipped = [_twin(block) for block in self.blocks[:layer]]
        for block in skipped:
            block.forward = lambda *_, **__: state
        model = self._with_blocks(skipped + self.blocks[layer:])
        head = _twin(self.model.get_output_embeddings())
        head.register_forward_pre_hook(lambda _, args: args[0][is_scored][None])
        return partial(_replaced(model, self._head_path, head), use_cache=False)

    @cached_property
    def _head_path(self) -> str:
        head = self.model.get_output_embeddings()
        return str(next(path for path, module in self.model.named_modules() if module is head))

    def _with_blocks(self, blocks: list[nn.Module]) -> nn.Module:
        return _replaced(self.model, self.path, nn.ModuleList(blocks))


def _replaced(model: nn.Module, path: str, replacement: nn.Module) -> nn.Module:
    names = path.split(".")
    for depth in reversed(range(len(names))):
        parent = _twin(model.get_submodule(".".join(names[:depth])))
        vars(parent).pop("forward", None)  # accelerate's, which is bound to the original
        parent._modules[names[depth]], replacement = replacement, parent
    return replacement


def _twin(module: nn.Module) -> Any:
    """A shallow copy whose children and hooks can be changed."""
    tables = ("_modules", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
    return shallow_copy(module, **{name: vars(module)[name].copy() for name in tables})
