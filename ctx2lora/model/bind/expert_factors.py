"""LoRA on experts. PEFT stores it by expert or by stacked weight, and we need stacks of factors."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.errors import Ctx2LoraError, brief, prefixed
from ctx2lora.model.sites import Site
from ctx2lora_kernels.lora import LoraWeights

# transformers 4 had a Linear for each expert and projection.
EXPERT_ROLES = {
    "w1": "gate",
    "w3": "up",
    "w2": "down",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}
PER_EXPERT_PATH = re.compile(
    rf"(?P<experts>.+)\.(?P<number>\d+)\.(?P<name>{'|'.join(EXPERT_ROLES)})"
)


class Shard(NamedTuple):
    """The part of a stacked weight that one of those Linears became."""

    expert: int
    outputs: range


def find_shard(match: re.Match[str], sites: dict[str, Site]) -> tuple[Site, Shard] | None:
    """The stack and the rows that a per-expert path means. `sites` are by parameter name."""
    role, expert = EXPERT_ROLES[match["name"]], int(match["number"])
    site = sites.get(f"{role}_proj") or (sites.get("gate_up_proj") if role != "down" else None)
    if site is None or expert >= site.shape[0]:
        return None
    width = site.shape[1]
    if site.parameter != "gate_up_proj":
        return site, Shard(expert, range(width))
    is_up = int(role == "up")
    if not site.module.is_concatenated:
        return site, Shard(expert, range(is_up, width, 2))
    return site, Shard(expert, range(is_up * width // 2, (is_up + 1) * width // 2))


def stack_shards(site: Site, shards: dict[Shard, LoraWeights]) -> LoraWeights:
    """Stacks per-expert factors, with zeros for what is absent.

    Gate and up each keep their ranks, so B is block-diagonal.

    The result follows the plain LoRA formula even where PEFT's conversion does not: with rsLoRA,
    with rank patterns, or with only one of gate and up.
    """
    experts, outputs, inputs = site.shape
    ranks = [
        sum(w.rank for shard, w in shards.items() if shard.expert == e) for e in range(experts)
    ]
    scale = max((w.scale for w in shards.values()), key=abs) or 1.0
    a, b = torch.zeros(experts, max(ranks), inputs), torch.zeros(experts, outputs, max(ranks))
    for (expert, rows), w in shards.items():
        ranks[expert] -= w.rank
        span = slice(ranks[expert], ranks[expert] + w.rank)
        a[expert, span] = w.a
        b[expert, rows.start : rows.stop : rows.step, span] = w.b.float() * (w.scale / scale)
    return LoraWeights(a, b, scale)


class PackedFactors(NamedTuple):
    """PEFT's pair for a stacked weight. A has the experts in blocks, and B has them interleaved."""

    a: Tensor
    b: Tensor
    scale: float


def unpack_parameters(
    config: LoraConfig, packed: dict[Site, PackedFactors]
) -> dict[Site, LoraWeights]:
    """Splits PEFT's factors by expert.

    Some releases of PEFT *flip* the pair, so that B A is the transpose of the change to [out, in].
    """
    # PEFT orients both weights of a module alike, and the shape of one that is not square shows
    # how.
    shown = {
        site.module: factors.a.shape[1] != site.shape[2]
        for site, factors in packed.items()
        if site.shape[1] != site.shape[2]
    }
    unpacked = {}
    for site, (a, b, scale) in packed.items():
        experts, outputs, inputs = site.shape
        if outputs != inputs:
            is_flipped = a.shape[1] != inputs
        elif site.module in shown:
            is_flipped = shown[site.module]
        else:
            with prefixed(site.path):
                is_flipped = _is_flipped(config, site.module)
        a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        unpacked[site] = LoraWeights(b.mT, a.mT, scale) if is_flipped else LoraWeights(a, b, scale)
    return unpacked


def _is_flipped(config: LoraConfig, module: Any) -> bool:
    """Decides by the release of PEFT that wrote the file. The orientation has changed twice."""
    written = config.fields.get("peft_version")
    match = re.match(r"(\d+)\.(\d+)\.(\d+)(.*)", str(written))
    version = tuple(map(int, match.groups()[:3])) if match else ()
    if match is None or (match[4] and (0, 18, 1) <= version <= (0, 19, 1)):
        raise Ctx2LoraError(
            f"these experts are square, and peft_version {brief(written)} does not tell which way "
            "round their factors are; in adapter_config.json, set it to the release that trained "
            'them, such as "0.17.1", which wrote none'
        )
    if version < (0, 19, 0):
        return not module.is_transposed
    return version == (0, 19, 0)
