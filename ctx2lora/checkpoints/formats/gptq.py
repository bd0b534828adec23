"""GPTQ and AWQ, which store the same three tensors in different orders."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ctx2lora.checkpoints.checkpoint import FLOATS, StoredLayer
from ctx2lora.checkpoints.formats.common import (
    INTEGER_FORMS,
    LeftToTransformers,
    QuantFormat,
    by_group_index,
    ceil_div,
    unpack_bits,
    zero_offsets,
)
from ctx2lora.checkpoints.formats.ignored_settings import check_settings
from ctx2lora.errors import Ctx2LoraError, require_whole
from ctx2lora_kernels.quant import Codes, Form

_WORDS = (torch.int32,)
# Some of these are older names for the bits and the group size. The shapes check those anyway.
_SETTINGS = (
    "bits", "checkpoint_format", "desc_act", "dynamic", "format", "group_size", "q_group_size",
    "sym", "version", "w_bit", "wbits", "zero_point",
)  # fmt: skip


class Gptq(QuantFormat):
    MARKERS = ("qweight",)
    SETTINGS = (*_SETTINGS, "is_marlin_format")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        for overrides in (config.get("dynamic") or {}).values():
            check_settings(overrides or {}, ("bits", "desc_act", "group_size", "sym"))
        layouts = {_setting(config, key) for key in ("checkpoint_format", "format")} - {""}
        if other := layouts - {"gptq", "gptq_v2"}:
            raise LeftToTransformers(f"GPTQ in the {min(other)} layout")
        if config.get("is_marlin_format"):
            raise LeftToTransformers("GPTQ in the marlin layout")
        if config.get("bits") not in INTEGER_FORMS:
            raise LeftToTransformers(f"GPTQ with {config.get('bits')} bits")
        # Saving a config may add the default beside the key that the file had.
        self._stores_zeros_less_one = "gptq_v2" not in layouts

    def read(self, layer: StoredLayer) -> Iterator[Codes]:
        (words, rows), bits = layer.shape("qweight", 2), self.config["bits"]
        group = _group_size(self.config, words * 32 // bits)
        if self.config.get("dynamic"):  # each layer may have other bits and groups
            bits = layer.shape("qzeros", 2)[1] * 32 // rows
            if bits not in INTEGER_FORMS:
                raise layer.error("qweight", f"has {bits} bits, which is not supported")
            group = ceil_div(words * 32 // bits, layer.shape("scales", 2)[0])
            group = 1 << (group - 1).bit_length()
        groups, form = ceil_div(words * 32 // bits, group), INTEGER_FORMS[bits]
        scales = layer.read("scales", FLOATS, groups, rows).T
        zeros = layer.read("qzeros", _WORDS, groups, ceil_div(rows * bits, 32))
        # GPTQ stores each zero point less one. We add to the whole word, because a zero point of 0
        # has borrowed from its neighbour.
        if self._stores_zeros_less_one:
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        zeros = unpack_bits(zeros, bits)[:, :rows].T
        offsets = zero_offsets(form, zeros, scales, self.config.get("sym", True))
        codes = unpack_bits(layer.read("qweight", _WORDS).T, bits)
        matrix = Codes(form, codes, group, scales, offsets)
        has_index = "g_idx" in layer.parts or (self.config.get("desc_act") and groups > 1)
        yield by_group_index(matrix, layer, "g_idx") if has_index else matrix


class Awq(QuantFormat):
    MARKERS = ("qweight",)
    SETTINGS = _SETTINGS

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        keys = ("version", "format", "checkpoint_format")
        other = {_setting(config, key) for key in keys} - {"", "gemm"}
        if other := other | ({_setting(config, "backend")} & {"llm-awq"}):
            raise LeftToTransformers(f"AWQ in the {min(other)} layout")
        if config.get("bits", 4) != 4:
            raise LeftToTransformers(f"AWQ with {config['bits']} bits")

    def read(self, layer: StoredLayer) -> Iterator[Codes]:
        inputs, words = layer.shape("qweight", 2)
        group = _group_size(self.config, inputs)
        scales = layer.read("scales", FLOATS, ceil_div(inputs, group), 8 * words).T
        zeros = _by_row(layer.read("qzeros", _WORDS, scales.shape[1], words))
        offsets = zero_offsets(Form.INT4, zeros, scales, is_symmetric=False)
        yield Codes(Form.INT4, _by_row(layer.read("qweight", _WORDS)), group, scales, offsets)


def _by_row(words: Tensor) -> Tensor:
    """Unpacks AWQ's words to [out, in]. A word holds 8 rows: the even ones, and then the odd."""
    return unpack_bits(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


def _setting(config: Mapping[str, Any], key: str) -> str:
    return str(config.get(key) or "").lower()


def _group_size(config: Mapping[str, Any], inputs: int) -> int:
    size = config.get("group_size", 128)
    if size is None:
        raise Ctx2LoraError("quantization_config has no group_size")
    return inputs if size == -1 else require_whole("group_size", size)
