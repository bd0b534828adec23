"""The table of cases that drives every back end."""

import pytest
import torch

from ctx2lora.bench.cases import TOLERANCE, LoraCase, relative_error
from ctx2lora_kernels.backends import HAS_TRITON

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")
BACKENDS = ["reference", "cpp", pytest.param("triton", marks=needs_triton)]

LORA_CASES = {
    "one element": LoraCase([0], [1], 1, [1]),
    "odd sizes": LoraCase([1, -1, 0, 1, 2], [1, 7, 13], 13, [7]),
    "low ranks": LoraCase([2, 0, -1, 1], [16, 8, 4], 576, [1100]),
    "rank 512 beside rank 1": LoraCase([1, 0, 2, -1], [512, 1, 100], 300, [130]),
    "split input": LoraCase([0, 1], [33, 64], 1700, [48]),
    "group": LoraCase([1, 0, -1], [8, 16], 64, [576, 1, 50]),
    "group at high rank": LoraCase([1, 0, -1], [17, 40], 64, [50, 576]),
    "no adapter at all": LoraCase([-1, -1], [4], 32, [32]),
    "unused slots": LoraCase([3, 3], [2, 3, 4, 5, 6], 24, [40], length=3),
    "gain and bias": LoraCase([0, 1, -1, 2, 3], [4, 8, 2, 0], 40, [70, 9], gain_and_bias=True),
    "gain and bias at high rank": LoraCase([2, 0, -1, 1], [20, 0, 3], 40, [70], gain_and_bias=True),
    "transposed": LoraCase([0, -1, 1], [4, 9], 75, [301], transposed=True),
    "transposed prefill": LoraCase([0, -1, 1], [4, 9], 300, [77], length=13, transposed=True),
    "prefill": LoraCase([1, 0, -1, 1], [16, 5], 300, [131, 48], length=37),
    "prefill at high rank": LoraCase([1, 0, 1], [512, 65], 530, [50], length=9),
    "prefill with gain and bias": LoraCase(
        [2, -1, 0, 1], [3, 0, 20], 16, [33], length=7, gain_and_bias=True
    ),
    "scattered tokens": LoraCase([i * 7 % 4 - 1 for i in range(300)], [8, 1, 24], 48, [52]),
}


def device_for(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= TOLERANCE[dtype]
