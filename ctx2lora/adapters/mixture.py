"""A weighted sum of adapters, which runs as one adapter with their factors concatenated."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from ctx2lora.adapters.residents import EXTRA_LORA, Extra, Fitted
from ctx2lora.errors import Ctx2LoraError, brief
from ctx2lora_kernels.lora import MAX_RANK, LoraWeights

MAX_PARTS, MAX_WEIGHT = 8, 100


class Mixture(tuple[tuple[str, float], ...]):
    """Pairs of an adapter's name and its weight, the largest weight first."""

    def __repr__(self) -> str:
        return repr(dict(self))


Name = str | Mixture


def checked_mixture(weights: Mapping[Any, Any]) -> Name:
    """A user's weights as a `Mixture`, or as a plain name for one adapter of weight 1."""
    if not 1 <= len(weights) <= MAX_PARTS:
        raise Ctx2LoraError(f"a mixture takes 1 to {MAX_PARTS} adapters, not {len(weights)}")
    for name, weight in weights.items():
        is_number = isinstance(weight, Real) and not isinstance(weight, bool)
        if not isinstance(name, str) or not is_number or not abs(weight) <= MAX_WEIGHT:
            raise Ctx2LoraError(
                f"a mixture maps names to numbers from {-MAX_WEIGHT} to {MAX_WEIGHT}, "
                f"not {brief(name)} to {brief(weight)}"
            )
    parts = sorted(((n, float(w)) for n, w in weights.items()), key=lambda p: (-abs(p[1]), p[0]))
    return parts[0][0] if [weight for _, weight in parts] == [1] else Mixture(parts)


def mixed(mixture: Mixture, parts: Sequence[Fitted], dtype: torch.dtype) -> Fitted:
    """The adapter that a mixture stands for.

    Each part is first rounded to the pool's `dtype`, so the result is the same whether that part
    was read from the pool or from its files.
    """
    for (name, _), part in zip(mixture, parts, strict=True):
        if kind := _kind_without_a_sum(part):
            raise Ctx2LoraError(f"{name!r} has {kind}, so it cannot be part of a mixture")

    def summed(terms: Sequence[LoraWeights | None]) -> LoraWeights | None:
        scaled = [(t, t.scale * weight) for t, (_, weight) in zip(terms, mixture, strict=True) if t]
        if not scaled:
            return None
        if (rank := sum(term.rank for term, _ in scaled)) > MAX_RANK:
            raise Ctx2LoraError(f"the ranks add up to {rank}, above the limit of {MAX_RANK}")
        largest = max((scale for _, scale in scaled), key=abs)
        a = [term.a.to("cpu", dtype) * (scale / (largest or 1)) for term, scale in scaled]
        b = [term.b.mT.to("cpu", dtype) for term, _ in scaled]
        return LoraWeights(torch.cat(a, -2), torch.cat(b, -2).mT, largest)

    extras = {}
    for path, extra in {path: e for part in parts for path, e in part.extras.items()}.items():
        total = summed([_lora_in(part.extras.get(path)) for part in parts])
        assert total is not None
        tensors = total.a.T, total.b.T, torch.tensor(total.scale, dtype=torch.float32, device="cpu")
        extras[path] = Extra(extra.device, dict(zip(EXTRA_LORA, tensors, strict=True)))
    return Fitted([summed(terms) for terms in zip(*(p.sites for p in parts), strict=True)], extras)


def _lora_in(extra: Extra | None) -> LoraWeights | None:
    if extra is None:
        return None
    down, up, scale = (extra.tensors[name] for name in EXTRA_LORA)
    return LoraWeights(down.T, up.T, float(scale))


def _kind_without_a_sum(part: Fitted) -> str | None:
    """The feature, if any, that keeps this adapter out of mixtures."""
    sites = list(filter(None, part.sites))
    if any(each.gain is not None for each in sites):
        return "DoRA's magnitudes"
    if any(each.bias is not None for each in sites):
        return "biases"
    if part.vocabulary or any(e.tensors.keys() != set(EXTRA_LORA) for e in part.extras.values()):
        return "replaced modules, tokens of its own or DoRA on an embedding"
    return None
