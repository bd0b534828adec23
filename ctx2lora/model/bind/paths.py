"""From the module paths in an adapter's file to those of the model."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ctx2lora.model.bind.expert_factors import PER_EXPERT_PATH

# What training code calls the model that it wraps. Any other name may be another network, such as
# a vision tower, whose layers must not be taken for the model's.
_WRAPPER_NAMES = {
    "backbone", "base_model", "language_model", "llm", "model", "module", "policy",
    "pretrained_model", "transformer",
}  # fmt: skip


class Paths:
    """`example` is one of the adapter's paths. It shows the prefix that they all have."""

    def __init__(self, model: nn.Module, modules: Mapping[str, nn.Module], example: str) -> None:
        self._model, self._modules = model, modules
        base = getattr(model, "base_model_prefix", "")
        names = example.split(".")
        wrappers = next(
            (n for n, name in enumerate(names) if name not in {*_WRAPPER_NAMES, base}), 0
        )
        prefixes = [
            ("".join(f"{name}." for name in names[:count]), added)
            for added in ("", f"{base}.", f"{base}.language_model.")
            for count in range(wrappers + 1)
        ]
        fitting = (p for p in prefixes if self._exists(self._with_prefix(example, *p)))
        self._surplus, self._lacking = next(fitting, ("", ""))

    def resolve(self, written: str) -> str:
        # A head lies beside the network that has the other prefix, or below the same wrapper.
        options = [self._with_prefix(written, self._surplus, self._lacking)]
        if not self._exists(options[0]):
            names = self._surplus.split(".")[:-1]
            outer = ("".join(f"{name}." for name in names[:n]) for n in range(len(names) + 1))
            options += [self._with_prefix(written, surplus, "") for surplus in outer]
        return next(filter(self._exists, options), options[0])

    def _exists(self, path: str) -> bool:
        match = None if path in self._modules else PER_EXPERT_PATH.fullmatch(path)
        return (match["experts"] if match else path) in self._modules

    def _with_prefix(self, path: str, surplus: str, lacking: str) -> str:
        if path.startswith(surplus):
            path = lacking + path.removeprefix(surplus)
        if path in self._modules:
            return path
        key = f"{path}.weight"
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        return key.removesuffix(".weight")

    @cached_property
    def _renamings(self) -> list[Any]:
        """What transformers applies to the keys of this model's older checkpoints."""
        if not isinstance(self._model, PreTrainedModel):
            return []
        return [
            c for c in get_model_conversion_mapping(self._model) if isinstance(c, WeightRenaming)
        ]
