"""Random adapters in PEFT's format, and random prompts."""

from collections.abc import Sequence
from functools import partial

import torch

from ctx2lora.adapters.adapter import Adapter, adapter_from_peft
from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.keys import KEY_PREFIX, A, B
from ctx2lora.model.sites import Site
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.testing.random_adapters import random_factors


def body_sites(model: MultiLoraModel) -> list[Site]:
    """All the weights that an adapter can change, except the output head."""
    head = model.model.get_output_embeddings()
    return [site for site in model.runtime.sites if site.module is not head]


def random_prompts(vocabulary: int, rows: int, length: int) -> torch.Tensor:
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))


def random_adapter(
    sites: Sequence[Site], rank: int, seed: int, task_type: str | None = "CAUSAL_LM"
) -> Adapter:
    """The adapter is strong enough that dropping it fails a check of the logits."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    tensors: dict[str, torch.Tensor] = {}
    modules, parameters = [], []
    for site in sites:
        *stack, outputs, inputs = site.shape
        key = KEY_PREFIX + site.path
        if stack:
            parameters.append(f"{site.path}.{site.parameter}")
            key += "" if site.parameter == "down_proj" else ".base_layer"
        else:
            modules.append(site.path)
        factors = random_factors(site.shape, rank, normal, 0.02 if stack else 0.2)
        # PEFT joins the experts' factors along the rank.
        tensors[f"{key}.{A}"] = factors.a.reshape(-1, inputs)
        tensors[f"{key}.{B}"] = factors.b.movedim(-2, 0).reshape(outputs, -1)
    config = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",
        "task_type": task_type,
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": modules,
        "target_parameters": parameters or None,
    }
    return adapter_from_peft(LoraConfig(config), tensors)
