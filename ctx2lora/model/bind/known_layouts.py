"""Fitting a stored adapter as an earlier one was fitted, if only their values differ.

A fleet's adapters mostly share their config and the header of their safetensors file. Parsing that
header and matching its names with the model's is most of a load, and a server's steps wait for it.
"""

import json
from collections import deque
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch

from ctx2lora.adapters.adapter import Adapter, StoredAdapter
from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.keys import KEY_PREFIX, A, B
from ctx2lora.adapters.residents import Fitted, check_finite
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.files import opened
from ctx2lora_kernels.lora import LoraWeights

MAX_LAYOUTS, MAX_HEADER_BYTES = 8, 1 << 20
# PyTorch reduces this many values on the calling thread, and so leaves the engine's cores alone.
_CHECKED_AT_ONCE = 1 << 15


class _Outline(NamedTuple):
    """All that fitting depends on, but for the values."""

    config: str  # a text, since the order of `rank_pattern` matters
    header: bytes


_Place = tuple[torch.Size, tuple[int, ...], int]  # a factor's shape, strides and offset in the file


class _Layout(NamedTuple):
    outline: _Outline
    dtype: torch.dtype
    num_values: int
    sites: list[tuple[_Place, _Place, float] | None]  # A, B and the scale

    def read(self, file: BufferedReader, pool_dtype: torch.dtype) -> Fitted | None:
        """Returns None for a bad file. The usual way of loading then names the fault."""
        values = torch.empty(self.num_values, dtype=self.dtype, device="cpu")
        if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes or file.read(1):
            return None
        try:
            for piece in values.split(_CHECKED_AT_ONCE):
                check_finite("a factor", piece, pool_dtype)
        except Ctx2LoraError:
            return None

        def weights(a: _Place, b: _Place, scale: float) -> LoraWeights:
            return LoraWeights(values.as_strided(*a), values.as_strided(*b), scale)

        return Fitted([site and weights(*site) for site in self.sites], {})


class KnownLayouts:
    """The layouts of the latest plain adapters of one model. Any thread may use it."""

    def __init__(self) -> None:
        self._layouts = deque[_Layout](maxlen=MAX_LAYOUTS)

    def fit(
        self, source: StoredAdapter, pool_dtype: torch.dtype, bind: Callable[[Adapter], Fitted]
    ) -> Fitted:
        """Calls `bind` unless the adapter's layout is known."""
        outline = None

        def read_if_known(config: LoraConfig, weights: Path) -> Fitted | None:
            nonlocal outline
            with opened(weights) as file:
                size = int.from_bytes(file.read(8), "little")
                if weights.suffix != ".safetensors" or size > MAX_HEADER_BYTES:
                    return None
                outline = _Outline(_as_text(config), file.read(size))
                known = next((e for e in self._layouts.copy() if e.outline == outline), None)
                return known and known.read(file, pool_dtype)

        if isinstance(found := source.read_with(read_if_known), Fitted):
            return found
        fitted = bind(found)
        if layout := outline and _plain_layout(outline, found, fitted):
            self._layouts.append(layout)
        return fitted


def _as_text(config: LoraConfig) -> str:
    if isinstance(targets := config.fields.get("target_modules"), list):
        targets = sorted(targets)  # PEFT writes them in a random order
    return repr(config.fields | {"target_modules": targets})


def _plain_layout(outline: _Outline, adapter: Adapter, fitted: Fitted) -> _Layout | None:
    """An adapter is plain if its file holds only factors of one dtype, which are used as they are.

    safetensors has checked that the header's tensors fill the file.
    """
    header = json.loads(outline.header)
    header.pop("__metadata__", None)
    keys = {
        id(parts[part]): f"{KEY_PREFIX}{path}.{part}"
        for path, parts in adapter.modules.items()
        for part in (A, B)
        if part in parts
    }
    factors = [factor for each in fitted.sites if each for factor in (each.a, each.b)]
    is_file = sorted(keys.get(id(factor), "") for factor in factors) == sorted(header)
    if not is_file or len({factor.dtype for factor in factors}) != 1 or fitted.extras:
        return None

    def place(factor: torch.Tensor) -> _Place:
        start, _ = header[keys[id(factor)]]["data_offsets"]
        return factor.shape, factor.stride(), start // factor.itemsize

    sites = [(place(w.a), place(w.b), w.scale) if w else None for w in fitted.sites]
    return _Layout(outline, factors[0].dtype, sum(factor.numel() for factor in factors), sites)
