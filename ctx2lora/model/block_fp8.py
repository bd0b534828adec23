"""Refusing the block FP8 checkpoints that transformers widens wrongly."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ctx2lora.errors import Ctx2LoraError

_SCALES = ("weight_scale_inv", "scale")


def fp8_block(config: Any) -> Sequence[int] | None:
    scheme = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    fields = dict(scheme or {})
    return (
        fields.get("weight_block_size", (128, 128)) if fields.get("quant_method") == "fp8" else None
    )


def check_whole_blocks(folder: Path, block: Sequence[int]) -> None:
    """transformers shares a side out evenly among its scales, so 128 + 32 becomes 80 + 80."""
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes |= {name: file.get_slice(name).get_shape() for name in names}
    for name, grid in shapes.items():
        layer, _, part = name.rpartition(".")
        weight = f"{layer}.weight" if part in _SCALES else name.removesuffix("_scale_inv")
        if weight == name or weight not in shapes or len(grid) < 2:
            continue
        for size, count, side in zip(shapes[weight][-2:], grid[-2:], block, strict=False):
            if size % side and 1 < count == ceil(size / side):
                raise Ctx2LoraError(
                    f"{weight} has a short last FP8 block ({size} values in blocks of {side}), "
                    "which would be widened with the wrong scales; use a float checkpoint"
                )
