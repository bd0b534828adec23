"""Which parameter of a model each tensor of a checkpoint fills, and whether it may be packed."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from ctx2lora.checkpoints.modules import has_stacked_experts, token_tables

# These layers stay in floats. They are small, and a rounding error in them changes which expert or
# label wins.
_DECIDING = {"gate", "router", "shared_expert_gate", "score", "classifier"}


def takes_transposed(module: nn.Module, parameter: str) -> bool | None:
    """Whether the module stores this weight as [..., in, out]. None if no kernel reads it."""
    if has_stacked_experts(module):
        return bool(module.is_transposed) if parameter.endswith("_proj") else None
    if parameter == "weight" and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return None if getattr(module, "max_norm", None) else isinstance(module, Conv1D)
    return None


def parameter_holders(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each parameter's path, module and name. A tied parameter comes once for each module."""
    for path, _ in model.named_parameters(remove_duplicate=False):
        parent, _, name = path.rpartition(".")
        yield path, model.get_submodule(parent), name


def unpackable_experts(model: nn.Module) -> Iterator[str]:
    """The stacked weights of experts that do not use transformers' experts interface."""
    for path, module, name in parameter_holders(model):
        is_stack = "Expert" in type(module).__name__ and getattr(module, name).dim() == 3
        if is_stack and not has_stacked_experts(module):
            yield path


class KeyMap:
    """Maps a checkpoint's keys to the tensors of an empty model, as transformers does."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        self._model, self._state = model, model.state_dict()
        self._known: dict[str, tuple[str, str | None]] = {}
        self._tables = token_tables(model).values()
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, WeightConverter)]
        splitters = (each for each in self._converters if len(each.target_patterns) > 1)
        self._splitting = {pattern for each in splitters for pattern in each.source_patterns}

    def target(self, key: str) -> str | None:
        """The name of the model's tensor that this key fills, if there is one."""
        name = self.renamed(key)
        return name if name in self._state else None

    def renamed(self, key: str) -> str:
        """The key after transformers' renaming, whether or not the model has such a tensor."""
        return self._renamed(key)[0]

    def is_merged(self, key: str) -> bool:
        """Whether transformers makes one of the model's tensors from this one and others."""
        name, pattern = self._renamed(key)
        return name in self._state and pattern is not None and pattern not in self._splitting

    def holder(self, target: str) -> tuple[nn.Module, str]:
        parent, _, name = target.rpartition(".")
        return self._model.get_submodule(parent), name

    def is_transposed(self, target: str, shape: Sequence[int]) -> bool:
        """Whether a stored tensor of that shape is [..., in, out]."""
        wanted = tuple(self._state[target].shape)
        is_converted = tuple(shape) != wanted and (*shape[:-2], *shape[:-3:-1]) == wanted
        return bool(takes_transposed(*self.holder(target))) != is_converted

    def bits(self, target: str, wanted: int) -> int | None:
        """The bits to which `quantize` packs a weight, or None to leave it in floats.

        The head and the embedding get 8, because 4 cost them too much accuracy.
        """
        module, name = self.holder(target)
        if module in self._tables:
            return 8 if name == "weight" else None
        is_deciding = not _DECIDING.isdisjoint(target.split("."))
        is_kept = is_deciding or isinstance(module, nn.Embedding)
        return None if is_kept or takes_transposed(module, name) is None else wanted

    def _renamed(self, key: str) -> tuple[str, str | None]:
        """The new name, and the pattern of the converter that gives it."""
        if key not in self._known:
            rules, prefix = (self._renamings, self._converters), self._model.base_model_prefix
            name, pattern = rename_source_key(key, *rules, prefix, self._state)
            is_right_already = name not in self._state and key in self._state
            self._known[key] = (key, None) if is_right_already else (name, pattern)
        return self._known[key]
