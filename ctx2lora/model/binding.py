"""Fitting an adapter's tensors to a model's sites: all of them, or not at all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctx2lora.adapters.adapter import BASE_BIAS, BASE_WEIGHT, A, Adapter, B
from ctx2lora.adapters.config import LoraConfig
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.model.sites import Site
from ctx2lora_kernels.pool import MAX_RANK, LoraWeights


def bind(
    adapter: Adapter, model: nn.Module, sites: Sequence[Site], dtype: torch.dtype
) -> list[LoraWeights | None]:
    """The adapter's weights for each site, in `dtype`."""
    config, modules = adapter._config, dict(model.named_modules())
    by_path = {site.path: site for site in sites}
    bound: list[LoraWeights | None] = [None] * len(sites)
    for path, parts in adapter._modules.items():
        with prefixed(path):
            if path not in modules:
                raise Ctx2LoraError(f"the model has no such module{_base_model_hint(config)}")
            _check_saved_base(modules[path], parts)
            if A not in parts and B not in parts:
                continue
            if path not in by_path:
                kind = type(modules[path]).__name__
                raise Ctx2LoraError(f"LoRA on a {kind} is not supported")
            if config.targets(path) is False:
                raise Ctx2LoraError(
                    "the adapter has factors for it, but its config does not target it"
                )
            bound[by_path[path].index] = _weights(config, by_path[path], parts, dtype)
    for site in sites:
        if bound[site.index] is None and config.targets(site.path):
            raise Ctx2LoraError(
                f"{site.path}: the config targets it, but the adapter has no factors for it"
                + _base_model_hint(config)
            )
    return bound


def _weights(
    config: LoraConfig, site: Site, parts: dict[str, Tensor], dtype: torch.dtype
) -> LoraWeights:
    rank, (outputs, inputs) = config.rank(site.path), site.shape
    if rank > MAX_RANK:
        raise Ctx2LoraError(f"rank {rank} is above the limit of {MAX_RANK}")
    a = _factor(config, parts, A, (rank, inputs), dtype)
    b = _factor(config, parts, B, (outputs, rank), dtype)
    return LoraWeights(a, b, config.scale(site.path))


def _factor(
    config: LoraConfig,
    parts: dict[str, Tensor],
    name: str,
    shape: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    if name not in parts:
        raise Ctx2LoraError(f"{name} is missing")
    if parts[name].shape != shape:
        raise Ctx2LoraError(
            f"{name} is {list(parts[name].shape)}, but the layer and the config's rank call for "
            f"{list(shape)}{_base_model_hint(config)}"
        )
    factor = parts[name].to(dtype)
    if not factor.isfinite().all():
        if parts[name].double().isfinite().all():
            raise Ctx2LoraError(f"{name} overflows {dtype}; pass adapter_dtype=torch.float32")
        raise Ctx2LoraError(f"{name} holds NaN or infinity")
    return factor


def _check_saved_base(module: nn.Module, parts: dict[str, Tensor]) -> None:
    """PEFT saves a copy of an adapted head or embedding, and overwrites the base with it."""
    for key, name in ((BASE_WEIGHT, "weight"), (BASE_BIAS, "bias")):
        if key not in parts:
            continue
        saved, base = parts[key], getattr(module, name, None)
        if base is not None and not base.is_meta:
            # Whichever of the two is narrower may be the other, rounded.
            narrower = min(saved.dtype, base.dtype, key=lambda dtype: dtype.itemsize)
            if torch.equal(saved.to(narrower), base.to("cpu", narrower)):
                continue
        raise Ctx2LoraError(f"{key} differs from the model's, and replacing it is not supported")


def _base_model_hint(config: LoraConfig) -> str:
    base = config.fields.get("base_model_name_or_path")
    return f" (the adapter was trained on {base!r})" if base else ""
