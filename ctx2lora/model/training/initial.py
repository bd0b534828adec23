"""A new adapter, with the targets and the first values that PEFT would give it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.adapters.adapter import Adapter, adapter_from_peft
from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.in_memory import config_fields
from ctx2lora.adapters.keys import KEY_PREFIX, MAGNITUDE, A, B
from ctx2lora.errors import Ctx2LoraError, brief
from ctx2lora.model.bind.expert_factors import EXPERT_ROLES
from ctx2lora.model.bind.folding import dora_terms
from ctx2lora.model.sites import Site, float_dtype, weight_shape
from ctx2lora.model.training.parameters import check_trainable
from ctx2lora_kernels.lora import MAX_RANK, LoraWeights

# The first release of PEFT that stores the factors of square experts the way round that we do.
_EXPERTS_VERSION = "0.19.1"


def new_adapter(model: Any, sites: list[Site], given_config: Any, seed: int) -> Adapter:
    fields = config_fields(given_config)
    fields["base_model_name_or_path"] = getattr(model, "name_or_path", None) or None
    config = LoraConfig(fields)
    check_trainable(config)
    method = fields.get("init_lora_weights", True)
    if method not in (True, False, "gaussian"):
        raise Ctx2LoraError(
            f"init_lora_weights={brief(method)} is not supported here; make the adapter in PEFT, "
            "and load it with is_trainable=True"
        )
    layers, parameters = _targeted_layers(model, sites, config), _targeted_parameters(sites, config)
    if not layers and not parameters:
        raise Ctx2LoraError("the config's targets match no layer of the model")
    if parameters and fields.get("use_dora"):
        raise Ctx2LoraError("DoRA does not apply to target_parameters")

    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, Tensor] = {}
    for written, (name, site) in (layers | parameters).items():
        if (rank := config.rank(name)) > MAX_RANK:
            raise Ctx2LoraError(f"rank {rank} is above the limit of {MAX_RANK}")
        a, b = _first_factors(site, rank, method, generator)
        parts = {A: a, B: b}
        if fields.get("use_dora"):
            lora = LoraWeights(a, b, config.scale(name))
            parts[MAGNITUDE] = dora_terms(site.module, lora, float_dtype(model))[0].cpu()
        tensors |= {f"{KEY_PREFIX}{written}.{part}": each for part, each in parts.items()}
    if _is_all_linear(config):  # which means other layers in other releases of PEFT
        fields["target_modules"] = list(layers)
    if parameters:
        fields["peft_version"] = _EXPERTS_VERSION
    return adapter_from_peft(LoraConfig(fields), tensors)


def _is_all_linear(config: LoraConfig) -> bool:
    return str(config.fields.get("target_modules")).lower() == "all-linear"


def _targeted_layers(
    model: Any, sites: list[Site], config: LoraConfig
) -> dict[str, tuple[str, Site]]:
    """By their paths in the file: the name that the config knows each by, and its site."""
    targets = config.fields.get("target_modules")
    if not (targets or config.fields.get("target_parameters")):
        raise Ctx2LoraError('the config needs target_modules, such as "all-linear"')
    head = getattr(model, "get_output_embeddings", lambda: None)()

    def is_targeted(site: Site) -> bool:
        if (is_named := config.targets(site.path)) is not None:
            return is_named
        return bool(weight_shape(site.module)) and site.module is not head

    found = {s.path: (s.path, s) for s in sites if len(s.shape) == 2 and is_targeted(s)}
    for path, module in model.named_modules():
        is_leaf = bool(module._parameters)
        if is_leaf and config.targets(path) and path not in found:
            raise Ctx2LoraError(f"{path}: LoRA on this {type(module).__name__} cannot train")
    if isinstance(targets, list) and any(len(site.shape) == 3 for site in sites):
        names = {path.rpartition(".")[2] for path in found}
        if unmatched := (EXPERT_ROLES.keys() & targets) - names:
            raise Ctx2LoraError(
                f"the experts have no module {min(unmatched)}; name their stacks in "
                'target_parameters, as ["experts.gate_up_proj", "experts.down_proj"]'
            )
    return found


def _targeted_parameters(sites: list[Site], config: LoraConfig) -> dict[str, tuple[str, Site]]:
    """PEFT nests a wrapper for each targeted parameter of a module, with the first innermost."""
    by_module: dict[nn.Module, dict[str, Site]] = defaultdict(dict)
    for site in sites:
        if config.targets_parameter(f"{site.path}.{site.parameter}"):
            by_module[site.module][site.parameter] = site
    found = {}
    for module, targeted in by_module.items():
        outermost_first = [
            targeted[name] for name in reversed(module._parameters) if name in targeted
        ]
        for depth, site in enumerate(outermost_first):
            found[site.path + ".base_layer" * depth] = f"{site.path}.{site.parameter}", site
    return found


def _first_factors(
    site: Site, rank: int, method: bool | str, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Each starts as an `nn.Linear` would, unless the method says otherwise."""
    *experts, outputs, inputs = site.shape
    width = rank * (experts[0] if experts else 1)
    a, b = (torch.zeros(shape, device="cpu") for shape in ((width, inputs), (outputs, width)))
    if method == "gaussian":
        a.normal_(std=1 / rank, generator=generator)
    else:
        a.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    if method is False:
        b.uniform_(-(width**-0.5), width**-0.5, generator=generator)
    # On a 1x1 convolution, PEFT's factors are convolutions too.
    kernel = getattr(site.module, "kernel_size", ())
    return a.view(*a.shape, *kernel), b.view(*b.shape, *kernel)
