"""The table of cases that drives every back end."""

from importlib.util import find_spec

import pytest
import torch

from ctx2lora_kernels.core.backends import HAS_TRITON
from ctx2lora_kernels.core.native import CPU_ISA
from ctx2lora_kernels.testing.cases import TOLERANCE, ExpertCase, LoraCase, relative_error

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ISAS = ["portable", "avx2", "avx512", CPU_ISA]
ISAS = ISAS[: ISAS.index(CPU_ISA) + 1]  # those that this processor runs
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
TRITON = [pytest.param("triton", marks=[needs_triton, pytest.mark.slow])]
BACKENDS = ["reference", "cpp", *TRITON]
# A library that is built but does not load has to fail, so this asks only whether it is there.
CUDA_BACKEND = ["cuda"] if find_spec("ctx2lora_kernels._cuda") else []
BACKENDS += CUDA_BACKEND if torch.cuda.is_available() else []

LORA_CASES = {
    "one element": LoraCase([0], [1], 1, [1]),
    "odd sizes": LoraCase([1, -1, 0, 1, 2], [1, 7, 13], 13, [7]),
    "low ranks": LoraCase([2, 0, -1, 1], [16, 8, 4], 576, [1100]),
    "rank 512 beside rank 1": LoraCase([1, 0, 2, -1], [512, 1, 100], 300, [130]),
    "split input": LoraCase([0, 1], [33, 64], 1700, [48]),
    "group": LoraCase([1, 0, -1], [8, 16], 64, [576, 1, 50]),
    "group at high rank": LoraCase([1, 0, -1], [17, 40], 64, [50, 576]),
    "aligned group": LoraCase([1, 0], [3, 16], 1040, [2304, 8, 264], gain_and_bias=True),
    "aligned at high rank": LoraCase([0, 1], [300, 17], 1040, [264, 8], gain_and_bias=True),
    "no adapter at all": LoraCase([-1, -1], [4], 32, [32]),
    "unused slots": LoraCase([3, 3], [2, 3, 4, 5, 6], 24, [40], length=3),
    "gain and bias": LoraCase([0, 1, -1, 2, 3], [4, 8, 2, 0], 40, [70, 9], gain_and_bias=True),
    "gain and bias at high rank": LoraCase([2, 0, -1, 1], [20, 0, 3], 40, [70], gain_and_bias=True),
    "transposed": LoraCase([0, -1, 1], [4, 9], 75, [301], transposed=True),
    "transposed prefill": LoraCase([0, -1, 1], [4, 9], 300, [77], length=13, transposed=True),
    "prefill": LoraCase([1, 0, -1, 1], [16, 5], 300, [131, 48], length=37),
    "rows that straddle tiles": LoraCase([0, 1, 2, 3, 4], [16, 8, 4, 16, 3], 96, [48], length=11),
    "prefill of long rows": LoraCase([0, -1], [16], 1703, [61, 12], length=26),
    "prefill at high rank": LoraCase([1, 0, 1], [512, 65], 530, [50], length=9),
    "prefill with gain and bias": LoraCase(
        [2, -1, 0, 1], [3, 0, 20], 16, [33], length=7, gain_and_bias=True
    ),
    "scattered tokens": LoraCase([i * 7 % 4 - 1 for i in range(300)], [8, 1, 24], 48, [52]),
}

EXPERT_CASES = {
    "one of everything": ExpertCase([-1] * 9, 1, 1, 8, 1),
    "odd sizes": ExpertCase([-1] * 3, 7, 3, 13, 21),
    "more experts than pairs": ExpertCase([-1], 160, 4, 300, 70),
    "prefill": ExpertCase([-1, -1], 3, 2, 70, 130, length=75),
    "gpt-oss": ExpertCase(
        [-1] * 5, 4, 2, 40, 25, activation="interleaved", transposed=True, biased=True
    ),
    "no gate": ExpertCase([-1], 3, 2, 24, 40, length=40, activation="no gate", transposed=True),
    "placeholders": ExpertCase(
        [0, -1], 4, 3, 16, 16, length=9, ranks=[2], biased=True, placeholders=True
    ),
    "placeholders, own gate": ExpertCase(
        [-1] * 4, 4, 2, 16, 16, activation="no gate", placeholders=True
    ),
    "adapters": ExpertCase([1, -1, 0, 2, 1], 4, 2, 75, 40, ranks=[1, 8, 50]),
    "adapters in prefill": ExpertCase(
        [1, 0, -1], 2, 2, 32, 70, length=30, ranks=[16, 3], biased=True
    ),
    "adapters, gpt-oss": ExpertCase(
        [0, 1], 3, 2, 24, 16, ranks=[4, 2], activation="interleaved", transposed=True
    ),
    "block FP8": ExpertCase([0, -1], 3, 2, 160, 40, ranks=[4], biased=True, scheme="block FP8"),
    "GPTQ in prefill": ExpertCase([0, -1], 2, 2, 136, 21, length=20, ranks=[3], scheme="GPTQ"),
    "Q4_K": ExpertCase([-1], 3, 2, 256, 256, scheme="Q4_K"),
}

# name: (experts, k, options); a true "bias" stands for a random one
ROUTE_CASES = {
    "one expert": (1, 1, {}),
    "softmax": (60, 4, {}),
    "renormalised": (128, 8, {"renormalize": True}),
    "softmax after": (32, 8, {"scoring": "topk_softmax", "scale": 0.5}),
    "all of them": (13, 13, {"scoring": "sigmoid"}),
    "largest": (1024, 32, {"renormalize": True}),
    "softmax with bias": (384, 6, {"bias": True}),
    "softmax after, with bias": (7, 3, {"bias": True, "scoring": "topk_softmax"}),
    "groups by max": (160, 6, {"groups": 8, "top_groups": 3, "scale": 16.0}),
    "odd groups by top 2": (21, 5, {"groups": 7, "top_groups": 2, "group_score": "top2"}),
    "deepseek-v3": (
        256,
        8,
        {
            "scoring": "sigmoid",
            "bias": True,
            "groups": 8,
            "top_groups": 4,
            "group_score": "top2",
            "renormalize": True,
            "scale": 2.5,
        },
    ),
    "groups of one": (40, 2, {"groups": 40, "top_groups": 35}),
}

# name: (tokens, k, experts)
SORT_CASES = {
    "empty": (0, 2, 3),
    "one": (1, 1, 1),
    "sparse": (7, 3, 300),
    "long": (700, 4, 13),
    "widest": (30, 8, 1024),
}


def route_problem(case, tokens, dtype, backend):
    experts, k, options = ROUTE_CASES[case]
    torch.manual_seed(0)
    logits = (2 * torch.randn(tokens, experts + 3)).to(device_for(backend), dtype)[:, 2:-1]
    if options.get("bias"):  # negative, so that a group masked with 0 would win
        options = options | {"bias": torch.randn(experts).to(logits.device) * 0.1 - 2}
    return logits, k, options


def with_non_finite_values(logits, k, options):
    logits[:4] = torch.tensor([0.0, torch.nan, -torch.inf, torch.inf])[:, None]
    logits[4, ::2], logits[5, 1::3], logits[5, ::3] = torch.nan, torch.inf, -torch.inf
    if "bias" in options:
        options["bias"][::2] = torch.nan
    return logits, k, options


def sort_problem(case, backend):
    tokens, k, experts = SORT_CASES[case]
    torch.manual_seed(0)
    ids = torch.randint(-1, experts + 1, (k, tokens), device=device_for(backend)).T
    ids[2::5, 0] = 2**32
    return ids, experts


def device_for(backend):
    return "cuda" if backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= TOLERANCE[dtype]
