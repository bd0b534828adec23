"""One document's adapter while it is trained."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ctx2lora.adapters.adapter import Adapter, adapter_from_factors
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.documents.recipe import Distillation
from ctx2lora.documents.stacks import Stack
from ctx2lora.documents.student import Answer, Weights
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.patch.registry import ensure_patched
from ctx2lora.model.sites import Site, weight_shape
from ctx2lora_kernels import LoraWeights

# In each block we adapt the first of these that matches: its MLP, its attention, or its state-space
# mixer.
_TARGETS = (
    re.compile(r"(mlp|feed_forward|ffn|shared_experts?)\.(?!.*router)(?!(\w*_)?gate$)|^fc\d$"),
    re.compile(r"(attn|attention)\.|\b[qkvo]_proj$"),
    re.compile(r"\b(in|up|down)_proj$"),
)
BETAS, WARMUP_STEPS, DECAYING_PART, USUAL_WIDTH = (0.5, 0.95), 2, 0.6, 1024
# Models' weights differ tenfold in size, so a site's delta is scaled by this fraction of its
# weight's norm.
UNIT = 1 / 14


def target_scales(model: Any, first_layer: int) -> dict[Site, float]:
    """The weights to adapt, each with the factor on its adapter's output."""
    stack, chosen = Stack(model), []
    linears = (each for each in ensure_patched(model).sites if weight_shape(each.module))
    sites = [each for each in linears if each.may_see_rows and not each.is_in_tower]
    for layer in range(first_layer, len(stack.blocks)):
        start = f"{stack.path}.{layer}."
        in_block = {s.path.removeprefix(start): s for s in sites if s.path.startswith(start)}
        matches = ([s for name, s in in_block.items() if kind.search(name)] for kind in _TARGETS)
        chosen += next(filter(None, matches), [])
    if not chosen:
        raise Ctx2LoraError(f"a {type(model).__name__} has no linear layers that we can adapt")
    return {site: UNIT * _spectral_norm(site, model.dtype) for site in chosen}


@torch.no_grad()
def _spectral_norm(site: Site, dtype: torch.dtype) -> float:
    """Estimates the weight's norm as that of a random matrix with entries of the same size.

    The weight may be packed, so we measure it by calling the layer.
    """
    outputs, inputs = site.shape
    x = torch.randn(16, inputs, generator=torch.Generator().manual_seed(0)).to(site.device, dtype)
    y = (site.module(x).float() - site.module(-x).float()) / 2
    return float(y.square().mean().sqrt()) * (1 + math.sqrt(outputs / inputs))


class Learner:
    def __init__(
        self,
        scales: Mapping[Site, float],
        batches: Iterator[list[Answer]],
        steps: int,
        settings: Distillation,
    ) -> None:
        self.batches, self.steps, self.done = batches, steps, 0
        self._scales, self._settings = scales, settings
        generator, rank = torch.Generator().manual_seed(settings.seed), settings.rank
        self._factors: dict[Site, tuple[Tensor, Tensor]] = {}
        for site in scales:
            outputs, inputs = site.shape
            a = torch.randn(rank, inputs, generator=generator).to(site.device) / math.sqrt(inputs)
            self._factors[site] = a.requires_grad_(), a.new_zeros(rank, outputs).requires_grad_()
        by_width = defaultdict(list)
        for factor in chain(*self._factors.values()):
            by_width[factor.shape[1]].append(factor)
        # The rate depends on the width, so that a step changes a factor's norm as much in a wide
        # model as in a narrow one.
        groups = [
            {"params": factors, "peak": settings.learning_rate * math.sqrt(USUAL_WIDTH / width)}
            for width, factors in by_width.items()
        ]
        self._optimizer = torch.optim.Adam(groups, betas=BETAS, fused=True)

    def weights(self) -> Weights:
        return {
            site.path: LoraWeights(a, b.T, self._scales[site])
            for site, (a, b) in self._factors.items()
        }

    def step(self) -> None:
        rising, falling = (self.done + 1) / WARMUP_STEPS, 1 - self.done / self.steps
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * min(1, rising, falling / DECAYING_PART)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.done += 1

    def adapter(self, base_model: str, text_files: TextFiles | None = None) -> Adapter:
        factors = {}
        for site, (a, b) in self._factors.items():
            scaled = self._scales[site] * b.detach().cpu()
            factors[site.path] = a.detach().cpu().clone(), scaled.T.contiguous()
        if not all(factor.isfinite().all() for factor in chain(*factors.values())):
            raise Ctx2LoraError("training diverged; use float32, or a lower learning rate")
        fields = {
            "task_type": "CAUSAL_LM",
            "r": self._settings.rank,
            "lora_alpha": self._settings.rank,
            "fan_in_fan_out": any(isinstance(site.module, Conv1D) for site in self._factors),
        }
        return adapter_from_factors(factors, base_model, fields, text_files)
