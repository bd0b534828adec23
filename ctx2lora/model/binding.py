"""Fitting an adapter's tensors to a model's sites: all of them, or not at all."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ctx2lora.adapters.adapter import BASE_BIAS, BASE_WEIGHT, A, Adapter, B
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.model.expert_factors import (
    PER_EXPERT_PATH,
    Share,
    share_of,
    stack_shares,
    unpack_parameter,
)
from ctx2lora.model.linear import weight_shape
from ctx2lora.model.sites import Site
from ctx2lora_kernels.pool import MAX_RANK, LoraWeights

Parts = dict[str, Tensor]


def bind(
    adapter: Adapter, model: nn.Module, sites: Sequence[Site], dtype: torch.dtype
) -> list[LoraWeights | None]:
    """The adapter's weights for each site, checked to be finite in `dtype`."""
    binder = _Binder(adapter, model, sites, dtype)
    for path, parts in adapter._modules.items():
        with prefixed(path):
            binder.add(path, parts)
    return binder.finish()


class _Binder:
    """The config speaks of paths as the adapter has them, which may be transformers 4's."""

    def __init__(
        self, adapter: Adapter, model: nn.Module, sites: Sequence[Site], dtype: torch.dtype
    ) -> None:
        self._adapter, self._config = adapter, adapter._config
        self._model, self._sites, self._dtype = model, sites, dtype
        self._modules = dict(model.named_modules())
        self._sites_of: dict[str, dict[str, Site]] = defaultdict(dict)
        for site in sites:
            self._sites_of[site.path][site.parameter] = site
        self._bound: dict[Site, LoraWeights] = {}
        self._shares: dict[Site, dict[Share, LoraWeights]] = defaultdict(dict)
        self._per_expert_forms: set[tuple[str, str, int]] = set()
        base = self._config.fields.get("base_model_name_or_path")
        self._hint = f" (the adapter was trained on {base!r})" if base else ""

    def add(self, written: str, parts: Parts) -> None:
        # PEFT nests one wrapper for each targeted parameter of a module, the first innermost.
        depth = 0
        while written.endswith(".base_layer"):
            written, depth = written.removesuffix(".base_layer"), depth + 1
        path = self._renamed(written)
        if path not in self._modules:
            return self._add_share(written, path, parts)
        module = self._modules[path]
        _check_saved_base(module, parts)
        if A not in parts and B not in parts:
            return None
        targeted = [
            name
            for name in module._parameters
            if self._config.targets_parameter(f"{written}.{name}")
        ]
        if depth >= max(len(targeted), 1):
            raise Ctx2LoraError("the adapter has more factors for it than its config targets")
        parameter = targeted[-1 - depth] if targeted else "weight"
        if (site := self._sites_of[path].get(parameter)) is None:
            raise Ctx2LoraError(
                f"LoRA on the {parameter} of this {type(module).__name__} is not supported"
            )
        if targeted and weight_shape(module):
            # Some models read such a weight and never call its layer, which we could not notice.
            raise Ctx2LoraError(
                "target_parameters on a linear layer is not supported; use target_modules"
            )
        if site in self._bound:
            raise Ctx2LoraError("the adapter has factors for it under two names")
        name = f"{written}.{parameter}" if targeted else self._targeted(written)
        if len(site.shape) == 2:
            self._bound[site] = self._pair(name, parts, *site.shape)
            return None
        experts, outputs, inputs = site.shape
        if A in parts and parts[A].shape[-1:] == (outputs,):
            outputs, inputs = inputs, outputs
        packed = self._factors(self._config.rank(name), parts, outputs, inputs, experts)
        self._bound[site] = unpack_parameter(self._config, site, *packed, self._config.scale(name))
        return None

    def finish(self) -> list[LoraWeights | None]:
        for site, shares in self._shares.items():
            with prefixed(f"{site.path}.{site.parameter}"):
                if site in self._bound:
                    raise Ctx2LoraError("the adapter has factors for it in two forms")
                try:
                    self._bound[site] = stack_shares(site, shares)
                except ValueError as error:
                    raise Ctx2LoraError(f"gate and up together: {error}") from error
        for missing in self._targeted_without_factors():
            raise Ctx2LoraError(
                f"{missing}: the config targets it, but the adapter has no factors for it"
                + self._hint
            )
        return [self._bound.get(site) for site in self._sites]

    def _targeted_without_factors(self) -> list[str]:
        missing = [
            site.path
            for site in self._sites
            if site not in self._bound
            and (
                self._config.targets_parameter(f"{site.path}.{site.parameter}")
                or (len(site.shape) == 2 and self._config.targets(site.path))
            )
        ]
        for experts, name, count in self._per_expert_forms:
            paths = (f"{experts}.{number}.{name}" for number in range(count))
            missing += [
                p for p in paths if p not in self._adapter._modules and self._config.targets(p)
            ]
        return missing

    def _add_share(self, written: str, path: str, parts: Parts) -> None:
        match = PER_EXPERT_PATH.fullmatch(path)
        if match is None or (found := share_of(match, self._sites_of[match["experts"]])) is None:
            raise Ctx2LoraError(f"the model has no such module{self._hint}")
        site, share = found
        if share in self._shares[site] or parts.keys() - {A, B}:
            raise Ctx2LoraError("the adapter has more for it than one pair of factors")
        self._shares[site][share] = self._pair(
            self._targeted(written), parts, len(share.outputs), site.shape[2]
        )
        experts, _, name = written.rsplit(".", 2)
        self._per_expert_forms.add((experts, name, site.shape[0]))

    def _targeted(self, written: str) -> str:
        if self._config.targets(written) is False:
            raise Ctx2LoraError("the adapter has factors for it, but its config does not target it")
        return written

    def _pair(self, name: str, parts: Parts, outputs: int, inputs: int) -> LoraWeights:
        a, b = self._factors(self._config.rank(name), parts, outputs, inputs)
        return LoraWeights(a, b, self._config.scale(name))

    def _factors(
        self, rank: int, parts: Parts, outputs: int, inputs: int, experts: int = 1
    ) -> tuple[Tensor, Tensor]:
        if rank > MAX_RANK:
            raise Ctx2LoraError(f"rank {rank} is above the limit of {MAX_RANK}")
        for name, shape in ((A, (experts * rank, inputs)), (B, (outputs, experts * rank))):
            if name not in parts:
                raise Ctx2LoraError(f"{name} is missing")
            if parts[name].shape != shape:
                raise Ctx2LoraError(
                    f"{name} is {list(parts[name].shape)}, but the layer and the config's rank "
                    f"call for {list(shape)}{self._hint}"
                )
            _check_finite(name, parts[name], self._dtype)
        return parts[A], parts[B]

    def _renamed(self, path: str) -> str:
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


def _check_finite(name: str, factor: Tensor, dtype: torch.dtype) -> None:
    lowest, highest = map(float, (factor.float() if factor.itemsize == 1 else factor).aminmax())
    if not -torch.inf < lowest <= highest < torch.inf:
        raise Ctx2LoraError(f"{name} holds NaN or infinity")
    if max(-lowest, highest) > torch.finfo(dtype).max:
        raise Ctx2LoraError(f"{name} overflows {dtype}; pass adapter_dtype=torch.float32")


def _check_saved_base(module: nn.Module, parts: dict[str, Tensor]) -> None:
    """PEFT saves a copy of an adapted head or embedding, and overwrites the base with it."""
    for key, name in ((BASE_WEIGHT, "weight"), (BASE_BIAS, "bias")):
        if key not in parts:
            continue
        saved, base = parts[key], getattr(module, name, None)
        if base is not None and not base.is_meta:
            # Either may be the other, rounded.
            base = base.cpu()
            if torch.equal(saved.to(base.dtype), base) or torch.equal(base.to(saved.dtype), saved):
                continue
        raise Ctx2LoraError(f"{key} differs from the model's, and replacing it is not supported")
