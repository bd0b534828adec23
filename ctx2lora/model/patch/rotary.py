"""Rotary embeddings in one call for each of the queries and keys.

Attention layers call a function of their modelling file, so we wrap that function. The wrapper acts
only on the cosines that a patched model's rotary module has marked.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.model.patch.overrides import ForwardOverride, kernels_can_replace
from ctx2lora_kernels.core import choose_backend
from ctx2lora_kernels.layers import rotary_op, rotary_reference

_FUNCTION, _MARK = "apply_rotary_pos_emb", "_ctx2lora_rotary"
_stock_rotations: dict[str, Any] = {}  # by modelling file


def wrap_rotations(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the rotary modules whose file now has our function."""
    rotaries = (each for each in modules if type(each).__name__.endswith("RotaryEmbedding"))
    return [each for each in rotaries if _wrap_rotation(type(each).__module__)]


def restore_rotations() -> None:
    for file, stock in list(_stock_rotations.items()):
        if _has_our_rotation(file):
            setattr(*_home_of_rotation(file), stock)


def _has_our_rotation(file: str) -> bool:
    """Whether that modelling file's function is our wrapper, and not someone's wrapper of that."""
    function = getattr(*_home_of_rotation(file), None)
    return function is not None and getattr(function, _MARK, None) is function


def _home_of_rotation(file: str) -> tuple[Any, str]:
    """The object and the attribute at which to wrap a modelling file's function.

    transformers may have made that function a module. We then wrap its forward, because unpickling
    looks up its class in the file.
    """
    holder = sys.modules.get(file)
    function = getattr(holder, _FUNCTION, None)
    return (function, "forward") if isinstance(function, nn.Module) else (holder, _FUNCTION)


def _wrap_rotation(file: str) -> bool:
    home = _home_of_rotation(file)
    if not _has_our_rotation(file) and _rotates_halves(stock := getattr(*home, None)):
        _stock_rotations[file] = stock
        setattr(*home, _wrapped(stock))
    return _has_our_rotation(file)


class RotaryForward(ForwardOverride):
    """Marks the cosines that the kernel can take."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.original(*args, **kwargs)
        # A compiler does better with the original, which it can fuse with its neighbours.
        if not torch.compiler.is_compiling() and isinstance(output, tuple) and len(output) == 2:
            cos, sin = output
            form = cos.shape, cos.dtype
            is_usual = cos.is_cpu and cos.dim() == 3 and form == (sin.shape, sin.dtype)
            if is_usual and kernels_can_replace(cos, sin) and choose_backend(cos) == "cpp":
                setattr(cos, _MARK, form)
        return output


def _wrapped(stock: Any) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and not torch.compiler.is_compiling():
            q, k, cos, sin = args
            fits = hasattr(cos, _MARK) and _fits(q, cos) and _fits(k, cos)
            if fits and kernels_can_replace(q, k):
                return rotary_op("cpp", q, cos, sin), rotary_op("cpp", k, cos, sin)
        return stock(*args, **kwargs)

    setattr(apply, _MARK, apply)
    return apply


def _fits(x: Tensor, cos: Tensor) -> bool:
    (rows, tokens, features), dtype = getattr(cos, _MARK)
    shape = x.shape
    is_whole = shape[2:] == (tokens, features) and rows in (1, shape[0]) and features % 2 == 0
    return is_whole and x.dtype == dtype and x.is_cpu


def _rotates_halves(function: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, cos, sin = (
        torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        for shape in [(2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), (2, 3, 8)]
    )
    try:
        pairs = zip(function(q, k, cos, sin), (q, k), strict=True)
        return all(
            torch.allclose(theirs, rotary_reference(x, cos, sin), atol=1e-6) for theirs, x in pairs
        )
    except Exception:  # there is none, or it takes other arguments or shapes
        return False
