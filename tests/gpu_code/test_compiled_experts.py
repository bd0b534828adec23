"""What the compilers make of the experts' kernels."""

from functools import partial
from itertools import product

import pytest
import torch
import triton
from compiled_code import (
    DTYPE_PAIRS,
    INDEX_KERNELS,
    adapters,
    assert_sound,
    meta,
    with_every_choice,
)
from kernel_cases import DTYPES, ROUTE_CASES

from ctx2lora_kernels import route, sort_by_expert
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.quant.weight import Weight

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_experts(compiled, dtype, pool_dtype, tmp_path):
    """Transposed weights come with a bias, as in gpt-oss."""
    ids, topk_weights = meta(64, 8, dtype=torch.int64), meta(64, 8, dtype=torch.float32)
    pairs = Segments(ids, meta(512, dtype=torch.int32), meta(129, dtype=torch.int32))
    weight, x = meta(128, 2048, 2048, dtype=dtype), meta(512, 2048, dtype=dtype)
    stacks = [(Weight(weight), None), (Weight(weight.mT), meta(128, 2048, dtype=dtype))]
    pools = [adapters(8, pool_dtype, 8), *[None] * (dtype == pool_dtype)]
    for layer, pool in product(stacks, pools):
        with_every_choice(partial(triton_expert_mlp.experts_up, x[:64], *layer, pairs, True, pool))
        with_every_choice(
            partial(triton_expert_mlp.experts_down, x, *layer, pairs, topk_weights, pool)
        )
    expected = [
        f"triton_expert_kernels.{name}_kernel" for name in ("shrink", "project", "weighted_sum")
    ]
    assert_sound(compiled, pool_dtype, tmp_path, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_routing(compiled, dtype, tmp_path):
    for count, k, options in ROUTE_CASES.values():
        bias = meta(count, dtype=torch.float32) if options.get("bias") else None
        ids = route(meta(5, count, dtype=dtype), k, **options | {"bias": bias}, backend="triton")[1]
        sort_by_expert(ids, count, backend="triton")
    assert_sound(compiled, dtype, tmp_path, INDEX_KERNELS)
