"""What the compilers make of the products with packed weights."""

from functools import partial
from itertools import product

import pytest
import torch
import triton
from compiled_code import adapters, assert_sound, meta, packed_on_meta, with_every_choice

from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.weight import stack

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *product(["Q4_K", "NF4", "block FP8"], [torch.bfloat16]),
        ("GPTQ", torch.float16),
        ("Q6_K", torch.float32),
    ],
    ids=str,
)
def test_triton_packed(compiled, scheme, dtype, tmp_path):
    weight, x = packed_on_meta(scheme, 1024, 2048), meta(512, 2048, dtype=dtype)
    with_every_choice(partial(triton_linear.linear, x[:8], weight, meta(1024, dtype=dtype)))
    ids, pool = meta(64, 8, dtype=torch.int64), adapters(8, dtype, 8)
    pairs = Segments(ids, meta(512, dtype=torch.int32), meta(3, dtype=torch.int32))
    experts = stack([weight._replace(table=None)] * 2)._replace(table=weight.table)
    with_every_choice(
        partial(triton_expert_mlp.experts_up, x[:64], experts, None, pairs, True, pool)
    )
    expected = [f"triton_linear.{name}_kernel" for name in ("matmul", "sum_splits", "dequantize")]
    expected += ["triton_tile_table.tile_table_kernel"]
    expected += [] if weight.order is None else ["triton_linear.reorder_kernel"]
    assert_sound(
        compiled,
        dtype,
        tmp_path,
        [*expected, "triton_expert_lora.shrink_kernel", "triton_expert_kernels.project_kernel"],
    )
