"""Experts with random weights, for timing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.placement.models import ExpertSize
from ctx2lora_kernels.quant import pack
from ctx2lora_kernels.testing import SAMPLE_ROWS, SCHEMES, random_codes, tiled

# The checkpoint format that stands for each quantised dtype.
_SCHEME_NAMES = {"fp8": "block FP8", "int8": "Q8_0", "fp4": "MXFP4", "int4": "Q4_0"}


class ExpertStacks(NamedTuple):
    up: Tensor
    down: Tensor


def random_stacks(count: int, size: ExpertSize, device: torch.device) -> ExpertStacks:
    """Every process gets the same floats. Packed weights work on bfloat16."""
    generator = torch.Generator().manual_seed(0)

    def stack(outputs: int, inputs: int) -> Tensor:
        if scheme := _SCHEME_NAMES.get(str(size.dtype)):
            sample = pack(random_codes(SCHEMES[scheme], SAMPLE_ROWS, inputs, 0))
            return tiled(sample, (count, outputs, inputs), torch.bfloat16, device)
        # Drawing rows from a sample is far quicker than drawing every value.
        rows = torch.randn(SAMPLE_ROWS, inputs, generator=generator) / inputs**0.5
        drawn = torch.randint(SAMPLE_ROWS, (count, outputs), generator=generator)
        dtype: torch.dtype = getattr(torch, str(size.dtype))
        stacked: Tensor = rows.to(device, dtype)[drawn.to(device)]
        return stacked

    up = stack((size.matrices - 1) * size.intermediate, size.hidden)
    return ExpertStacks(up, stack(size.hidden, size.intermediate))
