"""A trainable adapter's parameters, and the weights that they make at each site."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.gguf_lora import GgufLoraConfig
from ctx2lora.adapters.keys import MAGNITUDE, A, B
from ctx2lora.adapters.residents import Fitted
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.bind.base_model import auto_class_for
from ctx2lora.model.bind.folding import dora_terms
from ctx2lora.model.sites import Site
from ctx2lora.model.stamps import take_stamps
from ctx2lora_kernels.core import checksums
from ctx2lora_kernels.lora import LoraWeights

_TRAINED_PARTS = (A, B, MAGNITUDE)
# For each field of a config that cannot train, the value that asks for nothing.
_UNTRAINABLE = {
    "lora_dropout": 0,
    "bias": "none",
    "lora_bias": False,
    "modules_to_save": None,
    "trainable_token_indices": None,
    "velora_config": None,
    "monteclora_config": None,
}


def check_trainable(config: LoraConfig) -> None:
    if isinstance(config, GgufLoraConfig):
        raise Ctx2LoraError("an adapter in llama.cpp's format cannot train; use PEFT's files")
    for name, neutral in _UNTRAINABLE.items():
        if (value := config.fields.get(name)) and value != neutral:
            raise Ctx2LoraError(
                f"{name}={value!r:.40} cannot train; set it to {neutral!r} in the config"
            )
    if auto_class_for(config):
        raise Ctx2LoraError(
            f"task_type={config.fields['task_type']!r} trains a copy of the head, which is not "
            "supported; set it to None, and train the model's own head beside the adapter"
        )
    if str(config.fields.get("init_lora_weights")).lower() == "mica":
        raise Ctx2LoraError("MiCA, which trains A alone, is not supported in training")


class _Factor(NamedTuple):
    """A parameter as the kernels see it. PEFT keeps the factors of all experts in one matrix."""

    parameter: nn.Parameter
    shape: torch.Size
    strides: tuple[int, ...]

    def tensor(self) -> Tensor:
        if self.shape == self.parameter.shape:
            return self.parameter
        return self.parameter.contiguous().as_strided(self.shape, self.strides)


@dataclass(eq=False)
class TrainedSite:
    site: Site
    a: _Factor
    b: _Factor
    scale: float
    magnitude: nn.Parameter | None  # DoRA's
    # As in PEFT, no gradient flows through the norms of DoRA's merged weight.
    norms: Tensor | None = None
    base_bias: Tensor | None = None
    _plain: LoraWeights | None = field(default=None, init=False)

    @property
    def parameters(self) -> list[nn.Parameter]:
        found = self.a.parameter, self.b.parameter, self.magnitude
        return [each for each in found if each is not None]

    def weights(self) -> LoraWeights:
        if self._plain is not None:
            return self._plain
        a, b = self.a.tensor(), self.b.tensor()
        if self.magnitude is not None and self.norms is not None:
            gain = self.magnitude.flatten() / self.norms
            # The op scales the base layer's bias with the rest, and DoRA does not.
            bias = None if self.base_bias is None else self.base_bias * (1 - gain)
            return LoraWeights(a, b, self.scale, gain, bias)
        weights = LoraWeights(a, b, self.scale)
        if a is self.a.parameter and b is self.b.parameter:  # so it never goes out of date
            self._plain = weights
        return weights

    def with_new_norms(self, model_dtype: torch.dtype) -> "TrainedSite":
        """A copy, since the backward pass of an earlier call may still need the old norms."""
        if self.magnitude is None:
            return self
        lora = LoraWeights(self.a.tensor(), self.b.tensor(), self.scale)
        norms, bias = dora_terms(self.site.module, lora, model_dtype)
        norms = norms.to(self.magnitude.device)
        return replace(
            self, norms=norms, base_bias=None if bias is None else bias.detach().to(norms)
        )


class TrainableAdapter:
    """It has fp32 parameters in PEFT's shapes, on the devices of the layers that they adapt."""

    def __init__(
        self, source: Adapter, sites: list[Site], fit: Callable[[Adapter], Fitted]
    ) -> None:
        check_trainable(source.config)
        for path, parts in source.modules.items():
            # PEFT saves an adapted head's own weight too. If that differs, it is refused below.
            if others := parts.keys() - {*_TRAINED_PARTS, "base_layer.weight"}:
                raise Ctx2LoraError(f"{path}: its {min(others)} cannot train")
        self._adapter = source.with_tensors(_as_parameter)
        self.text_files, self._num_sites = source.text_files, len(sites)
        fitted = fit(self._adapter)
        if fitted.extras or fitted.vocabulary:
            path = next(iter(fitted.extras), "the vocabulary")
            raise Ctx2LoraError(f"{path}: an adapter that replaces it cannot train")
        # Fitting has made views of the parameters, which show the site that each belongs to.
        owners = {parts[A]: parts for parts in self._adapter.modules.values() if A in parts}
        self.sites: dict[int, TrainedSite] = {}
        for site, weights in zip(sites, fitted.sites, strict=True):
            if weights is not None:
                a, b = (_factor(view, site) for view in (weights.a, weights.b))
                magnitude: Any = owners.get(a.parameter, {}).get(MAGNITUDE)
                self.sites[site.index] = TrainedSite(site, a, b, weights.scale, magnitude)
        self.parameters = [each for site in self.sites.values() for each in site.parameters]
        self.pooled_stamp: object = None  # of the values that the pool holds
        self.follow_devices()

    def stamp(self) -> object:
        """It reads every value, since fused optimisers and `.data` leave `_version` alone."""
        with_dora = (each.site for each in self.sites.values() if each.magnitude is not None)
        bases = take_stamps([site.module.parameters() for site in with_dora])
        return checksums(self.parameters, sampled=False), bases

    def fitted(self, model_dtype: torch.dtype) -> Fitted:
        """The weights as they are now. The caller has turned gradients off."""
        self.sites = {index: each.with_new_norms(model_dtype) for index, each in self.sites.items()}
        weights = {index: each.weights() for index, each in self.sites.items()}
        return Fitted(list(map(weights.get, range(self._num_sites))), {})

    def snapshot(self) -> Adapter:
        return self._adapter.with_tensors(lambda _, tensor: tensor.detach().to("cpu", copy=True))

    def follow_devices(self) -> None:
        for each in self.sites.values():
            device = each.site.device
            for parameter in (p for p in each.parameters if p.device != device):
                grad, parameter.grad = parameter.grad, None
                parameter.data = parameter.data.to(device)
                parameter.grad = None if grad is None else grad.to(device)
                self.pooled_stamp = None


def _as_parameter(part: str, tensor: Tensor) -> Tensor:
    if part not in _TRAINED_PARTS:
        return tensor
    return nn.Parameter(tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format))


def _factor(view: Tensor, site: Site) -> _Factor:
    parameter = view if view._base is None else view._base
    if not isinstance(parameter, nn.Parameter):
        raise Ctx2LoraError(
            f"{site.path}: factors that are saved expert by expert cannot train; load the adapter "
            "in PEFT and save it again, which stacks them"
        )
    return _Factor(parameter, view.shape, view.stride())
