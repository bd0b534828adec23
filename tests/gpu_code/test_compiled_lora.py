"""What the compilers make of the LoRA kernels."""

import re
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from compiled_code import (
    DTYPE_PAIRS,
    adapters,
    assert_sound,
    faults,
    meta,
    product_loops,
    run_stacked,
    with_every_choice,
)
from kernel_cases import DTYPES

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.triton_chain import await_input, chaining
from ctx2lora_kernels.lora import triton_batched
from ctx2lora_kernels.quant.weight import Weight

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

PROJECT = "triton_project.project_kernel"
IN_PLACE = ["triton_adapters.shrink_kernel", "triton_adapters.expand_kernel", PROJECT]
QKV = [4096, 1024, 1024]
SIZES = [(64, 16), (4096, 16), (64, 64)]  # tokens and rank


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_lora(compiled, dtype, pool_dtype, tmp_path):
    for tokens, rank in SIZES:
        x, *outs = (meta(tokens, width, dtype=dtype) for width in (4096, *QKV))
        call = partial(triton_batched.add_deltas, outs, x, adapters(4, pool_dtype, rank))
        if (tokens, rank) == SIZES[0]:
            with_every_choice(call, "" if pool_dtype == torch.bfloat16 else "lora")
        elif dtype == pool_dtype != torch.float32 or tokens == 4096:
            call()
    assert_sound(compiled, pool_dtype, tmp_path, IN_PLACE)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_triton_stacked(compiled, dtype, tmp_path):
    with_every_choice(partial(run_stacked, 4, 16, 4096, QKV, dtype), "lora")
    run_stacked(4096, 64 if dtype == torch.bfloat16 else 16, 4096, QKV, dtype)
    assert_sound(compiled, dtype, tmp_path, IN_PLACE)


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        *((tokens, torch.bfloat16) for tokens in (16, 32, 64, 128)),
        *((128, torch.float32), (32, torch.float16)),
    ],
    ids=str,
)
def test_one_launch_streams_every_operand(compiled, tokens, dtype, tmp_path):
    """In each of its loops, the weight's and the adapters', loads run ahead of the products."""
    weights, x = [Weight(meta(4096, 4096, dtype=dtype))], meta(tokens, 4096, dtype=dtype)
    lora, bias = adapters(tokens, dtype, 16), meta(4096, dtype=dtype)
    call = partial(triton_batched.try_one_launch, x, weights, [bias], lora)
    with_every_choice(call, "projections")
    assert_sound(compiled, dtype, tmp_path, [PROJECT, "triton_planes.finish_kernel"])
    for kernel in (kernel for name, kernel in compiled.values() if name == PROJECT):
        plain_loads = re.findall(r"tt\.load .*: tensor<\d+x\d\d+x!tt", kernel.asm["ttgir"])
        assert len(plain_loads) == 1  # the bias
        loops = product_loops(kernel, tmp_path) if dtype == torch.bfloat16 else []
        assert all(loop.count("WARPGROUP.DEPBAR") <= 1 for loop in loops), "a wait for each wgmma"


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_counts_cause_no_second_compilation(compiled, monkeypatch):
    """Triton specialises an int inside a record, whatever `do_not_specialize` says."""
    half = torch.bfloat16
    for path in ("two launches", "one launch"):
        kernel = tuning.LoraKernel(path, 16)
        monkeypatch.setattr(triton_batched, "kernel_for", lambda *_, kernel=kernel: kernel)
        for count in (1, 3, 16):  # of rows, of tokens in each and of slots, and the site
            lora = adapters(count, half, 16)._replace(site=count % 7)
            triton_batched.add_deltas([x := meta(count**2, 64, dtype=half)], x, lora)
    assert len(compiled) == 3


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_the_checks_catch_a_load_before_the_wait(compiled, tmp_path):
    early_load[(1,)](meta(2, dtype=torch.int32), 5, **chaining(True))
    ((name, kernel),) = compiled.values()
    assert [*faults(name, kernel, torch.bfloat16, tmp_path)] == [
        "a load or a store before the wait"
    ]


@triton.jit
def early_load(data, count, CHAINED: tl.constexpr):
    if count > 7:
        await_input(CHAINED)
    tl.store(data + 1, tl.load(data))
