"""Small floats with a scale for each block: DeepSeek's and Qwen's FP8, and gpt-oss's MXFP4."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ctx2lora.checkpoints.checkpoint import FLOATS, Stored, StoredLayer
from ctx2lora.checkpoints.formats.common import (
    E2M1,
    FP8,
    LeftToTransformers,
    QuantFormat,
    ceil_div,
    fp8_codes,
    unpack_bits,
)
from ctx2lora.errors import Ctx2LoraError, require_whole
from ctx2lora_kernels.quant import Codes, Form

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_E4M3 = re.compile(r"(torch\.)?((float8|fp8)_)?e4m3(fn)?|fp8")
_SCALES = ("weight_scale_inv", "scale_inv", "scale", "weight_scale")


class BlockFp8(QuantFormat):
    SETTINGS = (
        "bits", "checkpoint_format", "fmt", "format", "group_size", "is_checkpoint_fp8_serialized",
        "sym", "weight_block_size", "weight_per_tensor", "weight_scale_method",
        "weight_scale_semantics",
    )  # fmt: skip

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        # GPTQModel stores a divisor for each block, under the name that others use for a
        # multiplier.
        self._divides = "weight_scale_semantics" in config
        if self._divides and (semantics := config["weight_scale_semantics"]) != "inverse":
            raise Ctx2LoraError(f"the weight_scale_semantics {semantics!r} is not supported")
        kind = config.get("fmt") or config.get("format") or "e4m3"
        if not _E4M3.fullmatch(str(kind).lower()):
            if self._divides:  # transformers would multiply
                raise Ctx2LoraError(f"GPTQModel's FP8 of the kind {kind} is not supported")
            raise LeftToTransformers(f"FP8 of the kind {kind}")
        usual_block = None if self._divides else (128, 128)
        self._block = checked_block(config.get("weight_block_size", usual_block))

    def layer_prefix(self, name: str, stored: Stored) -> str | None:
        if stored.dtype not in FP8:
            return None
        return name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"

    def read(self, layer: StoredLayer) -> Iterator[Codes]:
        *experts, rows, inputs = layer.shape("weight", 2 + layer.is_stack)
        part = next((each for each in _SCALES if each in layer.parts), _SCALES[layer.is_stack])
        grid = layer.shape(part)[len(experts) :]
        height, width = self._block or (1, inputs)
        if set(grid) <= {1} and (not self._block or len(grid) < 2):  # one for the whole tensor
            height, width = rows, inputs
        grid = (ceil_div(rows, height), ceil_div(inputs, width))
        scales = _as_floats(layer.read(part, FLOATS + _EXPONENTS, *experts, *grid))
        scales = scales.float().reciprocal() if self._divides else scales
        matrices = fp8_codes(layer).view(-1, rows, inputs)
        for matrix, blocks in zip(matrices, scales.view(-1, *grid), strict=True):
            if layer.is_stack and layer.is_transposed:
                yield Codes(Form.FLOAT8, matrix.T, height, by_row(blocks.T, width, inputs))
            else:
                yield Codes(Form.FLOAT8, matrix, width, by_row(blocks, height, rows))


class Mxfp4(QuantFormat):
    def layer_prefix(self, name: str, stored: Stored) -> str | None:
        return name.removesuffix("blocks") if name.endswith("_proj_blocks") else None

    def read(self, layer: StoredLayer) -> Iterator[Codes]:
        experts, rows, groups, _ = layer.shape("blocks", 4)
        blocks = layer.read("blocks", (torch.uint8,), experts, rows, groups, 16)
        scales = _as_floats(layer.read("scales", _EXPONENTS, experts, rows, groups))
        if scales.isnan().any():
            raise layer.error("scales", "holds NaN")
        for matrix, scale in zip(blocks, scales, strict=True):
            yield Codes(Form.TABLE4, unpack_bits(matrix.flatten(1), 4), 32, scale, table=E2M1)


def checked_block(sides: Sequence[int] | None) -> tuple[int, int] | None:
    if sides is None:
        return None
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        raise Ctx2LoraError(f"a block must have two sides, not {sides!r:.40}")
    return require_whole("a block's height", sides[0]), require_whole("a block's width", sides[1])


def by_row(scales: Tensor, height: int, rows: int) -> Tensor:
    """Repeats each block's scales for its `height` rows. The last block may be short."""
    return scales[torch.arange(rows, device=scales.device) // height]


def _as_floats(scales: Tensor) -> Tensor:
    """Decodes scales that are stored as exponents. bf16 holds each of those powers of two."""
    return scales.view(torch.float8_e8m0fnu).bfloat16() if scales.itemsize == 1 else scales
