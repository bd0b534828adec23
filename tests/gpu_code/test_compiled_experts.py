"""What the compilers make of the experts' kernels."""

import re
from functools import partial

import pytest
import torch
import triton
from compiled_code import (
    DTYPE_PAIRS,
    SHARED_MEMORY,
    adapters,
    assert_sound,
    faults,
    meta,
    product_loops,
    with_every_choice,
)
from kernel_cases import DTYPES, ROUTE_CASES

from ctx2lora_kernels import route, sort_by_expert
from ctx2lora_kernels.moe import checked_rule, triton_routing
from ctx2lora_kernels.moe.triton_expert_mlp import experts_down, experts_up
from ctx2lora_kernels.moe.triton_tile_table import tile_pairs
from ctx2lora_kernels.quant.weight import Weight

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

KERNELS = [
    "triton_tile_table.tile_table_kernel",
    "triton_expert_lora.shrink_kernel",
    "triton_expert_kernels.project_kernel",
    "triton_expert_kernels.weighted_sum_kernel",
]


def project(tokens, weight, bias, is_up, pool, is_chained=False):
    """The table, and one projection of Qwen3-30B-A3B's 8 experts a token."""
    x, stack = (
        meta(tokens * (1 if is_up else 8), weight.shape[2], dtype=weight.dtype),
        Weight(weight),
    )
    table = tile_pairs(meta(tokens, 8, dtype=torch.int64), [stack], x.dtype, pool, is_chained)
    if is_up:
        experts_up(x, stack, bias, table, True, pool)
    else:
        experts_down(x, stack, bias, table, meta(tokens, 8, dtype=torch.float32), pool)


def products(compiled):
    return [kernel for name, kernel in compiled.values() if name.endswith(".project_kernel")]


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_experts(compiled, dtype, pool_dtype, tmp_path):
    """Transposed weights come with a bias, as in gpt-oss."""
    weight, bias = meta(128, 2048, 2048, dtype=dtype), meta(128, 2048, dtype=dtype)
    pools = [adapters(8, pool_dtype, 8), *[None] * (dtype == pool_dtype)]
    for pool in pools:
        with_every_choice(partial(project, 64, weight, None, True, pool))
        down = partial(project, 64, weight.mT, bias, False, pool)
        if pool_dtype == torch.bfloat16:  # every tile for every dtype would take too long
            with_every_choice(down)
        down()
    assert_sound(compiled, pool_dtype, tmp_path, KERNELS)


@pytest.mark.parametrize(
    ("projection", "dtype"),
    [("up", torch.bfloat16), ("down", torch.bfloat16), ("down", torch.float16)],
    ids=str,
)
def test_adapted_prefill_keeps_the_large_tile(compiled, projection, dtype, tmp_path):
    is_up = projection == "up"
    weight = meta(128, *((1536, 2048) if is_up else (2048, 768)), dtype=dtype)
    project(8192, weight, None, is_up, adapters(8, dtype, 8))
    (kernel,) = products(compiled)
    assert not list(faults("triton_expert_kernels.project_kernel", kernel, dtype, tmp_path))
    has_room = SHARED_MEMORY[kernel.metadata.target.arch] > 200 << 10
    assert f"tensor<128x{256 if has_room else 128}xf32>" in kernel.asm["ttir"]
    expand, base = product_loops(kernel, tmp_path)
    for loop in (expand, base):
        assert not re.search(r"\b(STS|LDG)\b", loop)
    # Every copy takes 16 bytes, but those of a step's three numbers and of fp16's units.
    narrow = [len(re.findall(r"LDGSTS(?!\S*\.128 )", loop)) for loop in (expand, base)]
    assert narrow == [3 if dtype == torch.bfloat16 else 4, 0]
    if kernel.metadata.target.arch == 90:
        assert set(re.findall(r"m64n\d+k\d+", kernel.asm["ptx"])) == {"m64n256k16"}
        # One wgmma stays in flight over each step, unless fp16's sums have to be rescaled. Triton
        # asks for that with `pendings = 1`, but ptxas may refuse, so this reads what it made.
        waits = [re.findall(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", loop) for loop in (expand, base)]
        assert waits == [["1" if dtype == torch.bfloat16 else "0"], ["1"]]


@pytest.mark.parametrize("compiled", [90, 100, 120], indirect=True, ids="sm_{}".format)
def test_chained_experts_wait_before_they_touch_memory(compiled, tmp_path):
    half, rule = torch.bfloat16, checked_rule(128, 8, "softmax", 1, 1, "max", True, 1.0)
    triton_routing.route(meta(32, 128, dtype=half), None, rule, meta(128, dtype=half), True)
    project(32, meta(128, 2048, 768, dtype=half), None, False, adapters(32, half, 16), True)
    assert_sound(compiled, half, tmp_path, [*KERNELS, "triton_routing.route_kernel"])
    assert all(kernel.metadata.launch_pdl for _, kernel in compiled.values())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_routing(compiled, dtype, tmp_path):
    for count, k, options in ROUTE_CASES.values():
        bias = meta(count, dtype=torch.float32) if options.get("bias") else None
        ids = route(meta(5, count, dtype=dtype), k, **options | {"bias": bias}, backend="triton")[1]
        sort_by_expert(ids, count, backend="triton")
    expected = ["triton_routing.route_kernel", "triton_sorting.sort_kernel"]
    assert_sound(compiled, dtype, tmp_path, expected)
