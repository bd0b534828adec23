"""What the compilers make of the LoRA kernels."""

from functools import partial
from itertools import product

import pytest
import torch
import triton
from compiled_code import DTYPE_PAIRS, adapters, assert_sound, meta, run_stacked, with_every_choice
from kernel_cases import DTYPES

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.lora import triton_batched

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_lora(compiled, dtype, pool_dtype, tmp_path):
    groups = [[4096, 1024, 1024], [4096], [14336, 14336]]
    for rank, widths in product([16, 64], groups if pool_dtype == torch.bfloat16 else groups[:1]):
        x, *outs = (meta(4, 16, width, dtype=dtype) for width in (4096, *widths))
        with_every_choice(
            partial(triton_batched.add_deltas, outs, x, adapters(4, pool_dtype, rank))
        )
    expected = [
        f"triton_{path}.{part}_kernel"
        for path in ("decode", "prefill")
        for part in ("shrink", "expand")
    ]
    assert_sound(compiled, pool_dtype, tmp_path, ["triton_decode.fused_kernel", *expected])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_stacked(compiled, dtype, tmp_path):
    for tokens, rank in product([4, 4096], [16, 64] if dtype == torch.bfloat16 else [16]):
        with_every_choice(partial(run_stacked, tokens, rank, 4096, [4096, 1024, 1024], dtype))
    assert_sound(
        compiled, dtype, tmp_path, ["triton_stacked.shrink_kernel", "triton_stacked.expand_kernel"]
    )


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_counts_cause_no_second_compilation(compiled):
    """Triton specialises an int inside a record, whatever `do_not_specialize` says."""
    half, tile = torch.bfloat16, tuning.FUSED_TILE
    for count in (1, 3, 16):  # of rows, of tokens in each and of slots, and the site
        lora, x = adapters(count, half, 16)._replace(site=count), meta(count**2, 64, dtype=half)
        tiled = triton_batched.TiledLora(x, (64,), lora, tile)
        tiled.shrink()
        tiled.expand((x,))
    assert len(compiled) == 2
