"""bitsandbytes' NF4, FP4 and LLM.int8."""

import json
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ctx2lora.checkpoints.checkpoint import FLOATS, StoredLayer
from ctx2lora.checkpoints.formats.common import QuantFormat, ceil_div, signed_codes
from ctx2lora.errors import require_whole
from ctx2lora_kernels.quant import Codes, Form

_STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))


class Bitsandbytes(QuantFormat):
    MARKERS = (*_STATES, "SCB")
    SETTINGS = (
        "load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit",
        "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_quant_type",
        "bnb_4bit_use_double_quant", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight",
    )  # fmt: skip

    def read(self, layer: StoredLayer) -> Iterator[Codes]:
        yield _int8(layer) if "SCB" in layer.parts else _four_bits(layer)


def in_flat_blocks(codes: Tensor, table: Tensor, absmax: Tensor, block: int) -> Codes:
    """`Codes` from bitsandbytes' blocks, which run on from one row into the next.

    Our groups end with the row, so each block is cut into groups whose size divides a row.
    """
    group = math.gcd(codes.shape[1], block)
    scales = absmax.repeat_interleave(block // group)[: codes.numel() // group]
    return Codes(Form.TABLE4, codes, group, scales.view(len(codes), -1), table=table)


def _int8(layer: StoredLayer) -> Codes:
    rows, inputs = layer.shape("weight", 2)
    if "weight_format" in layer.parts and layer.read("weight_format", (), 1):
        raise layer.error("weight_format", "names a GPU's own layout, which is not supported")
    codes = signed_codes(layer.read("weight", (torch.int8,)))
    return Codes(Form.INT8, codes, inputs, layer.read("SCB", FLOATS, rows, 1).float() / 127)


def _four_bits(layer: StoredLayer) -> Codes:
    part = next(each for each in _STATES if each in layer.parts)
    try:
        state = json.loads(layer.read(part, (torch.uint8,)).numpy().tobytes())
        rows, inputs, block = (
            require_whole(part, n) for n in (*state["shape"], state["blocksize"])
        )
        nested = "nested_offset" in state and (
            require_whole(part, state["nested_blocksize"]),
            float(state["nested_offset"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise layer.error(part, "does not describe a matrix") from error
    count, blocks = rows * inputs, ceil_div(rows * inputs, block)
    data = layer.read("weight", ()).flatten().view(torch.uint8)
    if len(data) != ceil_div(count, 2):
        raise layer.error("weight", f"has {len(data)} bytes, not {ceil_div(count, 2)}")
    # A model that has run on some CPUs saves its scales transposed.
    stored = (blocks // rows, rows) if len(layer.shape("weight.absmax")) == 2 else (blocks, 1)
    if nested:
        step, offset = nested
        table = layer.read("weight.nested_quant_map", FLOATS, 256).float()
        outer = layer.read("weight.nested_absmax", FLOATS, ceil_div(blocks, step)).float()
        inner = table[layer.read("weight.absmax", (torch.uint8,), *stored).flatten().int()]
        absmax = inner * outer[torch.arange(blocks, device="cpu") // step] + offset
    else:
        absmax = layer.read("weight.absmax", FLOATS, *stored)
    absmax = absmax.view(stored).T.flatten()
    codes = torch.stack([data >> 4, data & 15], 1).flatten()[:count].view(rows, inputs)
    return in_flat_blocks(codes, layer.read("weight.quant_map", FLOATS, 16).float(), absmax, block)
