"""compressed-tensors: integers, FP8 and NVFP4."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.checkpoints.checkpoint import FLOATS, StoredLayer
from ctx2lora.checkpoints.formats.common import (
    E2M1,
    FP8,
    INTEGER_FORMS,
    QuantFormat,
    by_group_index,
    ceil_div,
    fp8_codes,
    signed_codes,
    unpack_bits,
    zero_offsets,
)
from ctx2lora.checkpoints.formats.ignored_settings import check_settings
from ctx2lora.checkpoints.formats.microscaled import by_row, checked_block
from ctx2lora.errors import Ctx2LoraError, require_whole
from ctx2lora_kernels.quant import ZERO_POINTS, Codes, Form

_LAYOUTS = [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack")]
_WEIGHT_SETTINGS = (
    "actorder", "block_structure", "group_size", "num_bits", "strategy", "symmetric", "type",
)  # fmt: skip
_WHOLE = 1 << 40


class _GroupScheme(NamedTuple):
    form: Form
    is_packed: bool  # whether several integers share an int32
    height: int  # of the block that shares a scale
    width: int
    is_symmetric: bool
    has_group_index: bool


class CompressedTensors(QuantFormat):
    MARKERS = ("weight_scale", "weight_packed")
    SETTINGS = ("config_groups", "format", "sparsity_config", "version")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        sparsity = config.get("sparsity_config")
        if sparsity and sparsity.get("format") != "dense":
            raise Ctx2LoraError("its weights are sparse (sparsity_config), which is not supported")
        groups = (config.get("config_groups") or {}).values()
        for group in groups:
            check_settings(group, ("format", "weights"))
            check_settings(group.get("weights") or {}, _WEIGHT_SETTINGS)
        self._schemes = dict.fromkeys(
            _scheme(each["weights"], each.get("format") or config.get("format"))
            for each in groups
            if each.get("weights")
        )

    def read(self, layer: StoredLayer) -> Iterator[Codes]:
        """Tries each of the config's schemes. The layer's tensors tell which one it has."""
        found, errors = [], []
        for scheme in self._schemes:
            try:
                found.append(_read(layer, scheme))
            except Ctx2LoraError as error:
                errors.append(error)
        if not found:
            raise errors[0] if errors else Ctx2LoraError(f"config_groups leaves out {layer.name}")
        if not all(torch.equal(each.floats(), found[0].floats()) for each in found[1:]):
            raise Ctx2LoraError(f"{layer.name} fits several of the config_groups")
        yield found[0]


def _scheme(weights: Mapping[str, Any], layout: str | None) -> _GroupScheme:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    if layout not in _LAYOUTS:
        raise Ctx2LoraError(f"the compressed-tensors format {layout!r} is not supported")
    forms = INTEGER_FORMS if kind == "int" else {4: Form.TABLE4, 8: Form.FLOAT8}
    if kind not in ("int", "float") or bits not in forms:
        raise Ctx2LoraError(f"compressed-tensors' {kind} weights of {bits} bits are not supported")
    is_packed, size = layout == "pack-quantized", weights.get("group_size")
    by_size = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.get("strategy") or by_size:
        case "tensor":
            block = (_WHOLE, _WHOLE)
        case "channel":
            block = (1, _WHOLE)
        case "group" | "tensor_group":
            block = (1, require_whole("group_size", size))
        case "block" if sides := checked_block(weights.get("block_structure")):
            block = sides
        case other:
            raise Ctx2LoraError(f"the compressed-tensors strategy {other!r} is not supported")
    form = Form.INT8 if kind == "int" and not is_packed else forms[bits]
    has_index = weights.get("actorder") in ("group", "dynamic", True)
    return _GroupScheme(form, is_packed, *block, weights.get("symmetric", True), has_index)


def _read(layer: StoredLayer, scheme: _GroupScheme) -> Codes:
    form, codes = scheme.form, _codes(layer, scheme)
    rows, inputs = codes.shape
    grid = ceil_div(rows, scheme.height), ceil_div(inputs, scheme.width)
    scales = layer.read("weight_scale", FP8 if form == Form.TABLE4 else FLOATS, *grid)
    if form == Form.TABLE4:
        scales = scales.float() / layer.read("weight_global_scale", FLOATS, 1).float()
    offsets = None
    if "weight_zero_point" in layer.parts or not scheme.is_symmetric:
        offsets = _offsets(layer, scheme, scales)
    matrix = Codes(
        form,
        codes,
        min(scheme.width, inputs),
        by_row(scales, scheme.height, rows),
        None if offsets is None else by_row(offsets, scheme.height, rows),
        table=E2M1 if form == Form.TABLE4 else None,
    )
    # An index that calibration never set holds -1.
    has_index = "weight_g_idx" in layer.parts and (layer.read("weight_g_idx", ()) != -1).any()
    if has_index or (scheme.has_group_index and "weight_g_idx" not in layer.parts):
        return by_group_index(matrix, layer, "weight_g_idx")
    return matrix


def _codes(layer: StoredLayer, scheme: _GroupScheme) -> Tensor:
    if scheme.form == Form.TABLE4:
        layer.shape("weight_packed", 2)
        return unpack_bits(layer.read("weight_packed", (torch.uint8,)), 4)
    if scheme.is_packed:
        bits = 4 if scheme.form == Form.INT4 else 8
        rows, inputs = layer.read("weight_shape", (torch.int64, torch.int32), 2).tolist()
        words = layer.read("weight_packed", (torch.int32,), rows, ceil_div(inputs * bits, 32))
        return unpack_bits(words, bits)[:, :inputs]
    layer.shape("weight", 2)
    if scheme.form == Form.FLOAT8:
        return fp8_codes(layer)
    return signed_codes(layer.read("weight", (torch.int8,)))


def _offsets(layer: StoredLayer, scheme: _GroupScheme, scales: Tensor) -> Tensor | None:
    part, (rows, groups) = "weight_zero_point", scales.shape
    if scheme.form not in ZERO_POINTS:
        if layer.read(part, ()).float().any():
            raise layer.error(part, "shifts floats, which is not supported")
        return None
    if layer.read(part, ()).dtype == torch.int32:
        bits = 4 if scheme.form == Form.INT4 else 8
        words = layer.read(part, (), ceil_div(rows * bits, 32), groups)
        zeros = unpack_bits(words.T, bits)[:, :rows].T
    else:
        zeros = layer.read(part, (torch.int8,), rows, groups).int() + ZERO_POINTS[scheme.form]
    return zero_offsets(scheme.form, zeros, scales, scheme.is_symmetric)
