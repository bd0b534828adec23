"""From the module paths in an adapter's file to those of the model."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ctx2lora.checkpoints.modules import KV_MODULES
from ctx2lora.model.bind.expert_factors import PER_EXPERT_PATH

# What training code calls the model that it wraps. Any other name may be another network, such as
# a vision tower, whose layers must not be taken for the model's.
_WRAPPER_NAMES = {
    "backbone", "base_model", "language_model", "llm", "model", "module", "policy",
    "pretrained_model", "text_model", "transformer",
}  # fmt: skip
# The parts of a multimodal model: its text model, and the towers for images and sound.
_TEXT_MODEL = re.compile(r"(^|\.)(language_model|text_model)\.")
_TOWER = re.compile(r"(^|[._])(vision|visual|image|video|audio|projector|connector)([._]|$)")
_HEAD_ALIAS = re.compile(r"(model\.)?unembed_tokens")  # Tinker's name


class Paths:
    """Finds the prefix to remove from an adapter's paths, and the one to add.

    `adapted` are the adapter's paths that have factors, and the longest serves as the example.
    """

    def __init__(self, model: Any, modules: Mapping[str, nn.Module], adapted: list[str]) -> None:
        text = [path for path in adapted if not _TOWER.search(path)]
        example = max(text or adapted, key=len).replace(".base_layer", "")
        self._model, self._modules = model, modules
        base = getattr(model, "base_model_prefix", "")
        names = example.split(".")
        wrappers = next(
            (n for n, name in enumerate(names) if name not in {*_WRAPPER_NAMES, base}), 0
        )
        texts = [f"{base}.language_model.", f"{base}.text_model."]
        prefixes = [
            ("".join(f"{name}." for name in names[:count]), added)
            for added in dict.fromkeys(["", f"{base}.", *texts, "language_model.", "model."])
            for count in range(wrappers + 1)
        ]
        fitting = (p for p in prefixes if self._exists(self._with_prefix(example, *p)))
        self._surplus, self._lacking = next(fitting, ("", ""))
        written_for_both, runs_on_both = (
            bool(_TEXT_MODEL.search(path)) for path in (example, self.resolve(example))
        )
        self._model_lacks_towers = written_for_both and not any(map(_TOWER.search, modules))
        self._adapter_lacks_towers = runs_on_both and not written_for_both and text == adapted

    def is_unused(self, path: str) -> bool:
        """Whether the adapter's tensors for a module that the model lacks could play no part."""
        is_tower = self._model_lacks_towers and bool(_TOWER.search(path))
        return path not in self._modules and (is_tower or self._is_shared_kv(path))

    def may_be_missing(self, path: str) -> bool:
        """Whether the model that the adapter was made for may have lacked this module."""
        is_tower = self._adapter_lacks_towers and bool(_TOWER.search(path))
        return is_tower or self._is_shared_kv(path)

    def resolve(self, written: str) -> str:
        if written not in self._modules and _HEAD_ALIAS.fullmatch(written):
            written = "lm_head"
        # A head lies outside the network whose prefix we found, so it may lose less of its path.
        options = [self._with_prefix(written, self._surplus, self._lacking)]
        if not self._exists(options[0]):
            names = self._surplus.split(".")[:-1]
            outer = ("".join(f"{name}." for name in names[:n]) for n in range(len(names) + 1))
            options += [self._with_prefix(written, surplus, "") for surplus in outer]
        return next(filter(self._exists, options), options[0])

    def _is_shared_kv(self, path: str) -> bool:
        """Whether the module is unused, as its layer takes an earlier one's keys and values."""
        attention, _, name = path.rpartition(".")
        is_sharing = getattr(self._modules.get(attention), "is_kv_shared_layer", False)
        return name in KV_MODULES and bool(is_sharing)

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
        rules = get_model_conversion_mapping(self._model)
        return [rule for rule in rules if isinstance(rule, WeightRenaming)]
