"""What the compilers make of the remaining kernels, and whether the checks catch a fault."""

import re
from importlib.util import find_spec

import pytest
import torch
import triton
import triton.language as tl
from candidates import forcing
from compiled_code import (
    SHARED_MEMORY,
    adapters,
    assert_sound,
    cuobjdump,
    faults,
    meta,
    packed_on_meta,
    run_stacked,
)

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.checksum import checksums_op
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora import triton_batched, triton_gradients
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.weight import Weight
from ctx2lora_kernels.step import gpu
from ctx2lora_kernels.testing.step_cases import StepCase, StepProblem

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")


def test_triton_checksums(compiled, tmp_path):
    checksums_op("triton", [meta(4096, 4096, dtype=torch.bfloat16)], [8128])
    assert_sound(compiled, torch.bfloat16, tmp_path, ["triton_checksum.checksum_kernel"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_triton_factor_gradients(compiled, dtype, tmp_path):
    lora, x = adapters(8, dtype, 16), meta(1024, 4096, dtype=dtype)
    offsets = meta(len(lora.table), dtype=torch.int64)
    for experts in (1, 128):
        triton_gradients.factor_gradients(x, x, offsets, 1 << 20, experts, lora)
    kernels = [f"triton_gradients.gradient_{each}_kernel" for each in ("shrink", "sum")]
    assert_sound(compiled, dtype, tmp_path, kernels)


@pytest.mark.parametrize("compiled", [90], indirect=True)
@pytest.mark.parametrize("size", [1, 13])
def test_triton_compiles_sizes_that_it_specialises(compiled, size):
    """A size of 1 turns into a constant, which the interpreter never shows."""
    half = torch.bfloat16
    for length, rank in [(1, 8), (1, 64), (40, 8)]:
        outs = [meta(1, length, width, dtype=half) for width in (size, 16, 1)]
        triton_batched.add_deltas(outs, meta(1, length, size, dtype=half), adapters(1, half, rank))
    run_stacked(size, size, size, [size, 16, 1], half)
    ids = meta(1, 1, dtype=torch.int64)
    pairs = Segments(ids, meta(1, dtype=torch.int32), meta(2, dtype=torch.int32))
    x, pool = meta(1, size, dtype=half), adapters(1, half, 8)
    triton_expert_mlp.experts_up(
        x, Weight(meta(1, 2 * size, size, dtype=half)), None, pairs, True, pool
    )
    triton_expert_mlp.experts_down(
        x, Weight(meta(1, size, size, dtype=half)), None, pairs, meta(1, 1, dtype=half), pool
    )
    with forcing("one launch", card=tuning.current_card()):
        run_stacked(size, size, size, [size, 16, 1], half)
        triton_batched.try_one_launch(x, [Weight(meta(size, size, dtype=half))], [None], pool)
    triton_gradients.factor_gradients(x, x, ids[0], size, size, pool)
    triton_linear.linear(x, packed_on_meta("W8A8", size, size), meta(size, dtype=half))
    triton_linear.rows(ids[0], packed_on_meta("GPTQ", size, size), half)
    case = StepCase(
        1, 1, 2 * size, size, size, 1, 3.0, 1, size, layers=1, vocabulary=size, ranks=[1]
    )
    problem = StepProblem(case, half, "meta")
    cache, step, pool = problem.arguments([(0, 1)])
    gpu.GpuProgram(problem.program).run(cache, step, pool, gpu.Options(size == 1))
    assert len({name for name, _ in compiled.values()}) >= 16


def test_the_checks_catch_scalar_loads_and_plain_tf32(compiled, tmp_path, monkeypatch):
    odd = torch.bfloat16
    triton_batched.add_deltas(
        [meta(1, 4097, dtype=odd)], meta(1, 4097, dtype=odd), adapters(1, odd, 8)
    )
    plain_dot[(1,)](meta(256, dtype=torch.float32))
    found = [
        fault for name, kernel in compiled.values() for fault in faults(name, kernel, odd, tmp_path)
    ]
    assert any("scalar loads" in fault for fault in found)
    assert "plain TF32" in found


@triton.jit
def plain_dot(data):
    square = data + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(square, tl.dot(tl.load(square), tl.load(square)))


def loads_in_flight(code):
    """The most 16-byte loads with no arithmetic or branch between them."""
    return max(part.count("LDG.E.128") for part in re.split(r"\b(?:FFMA|BRA)\b", code))


@pytest.mark.parametrize("architecture", SHARED_MEMORY, ids="sm_{}".format)
def test_cuda_kernels(architecture):
    library = find_spec("ctx2lora_kernels._cuda")
    assert library, "the CUDA library was not built; is nvcc installed?"
    options = ("-arch", f"sm_{architecture}", library.origin)
    usage = re.findall(
        r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)", cuobjdump("-res-usage", *options)
    )
    assert (
        len(usage) == 3 * 2 * 3 + 3 + 1
    )  # LoRA by dtype and alignment, routing by dtype, the sort
    assert [name for name, stack, shared in usage if int(stack) or int(shared) > 48 * 1024] == []
    functions = cuobjdump("-sass", *options).split("Function : ")[1:]
    aligned = [code for code in functions if re.match(r"\S*lora_\S*Li[48]E", code)]
    assert len(aligned) == 3 * 3
    for code in aligned:
        assert loads_in_flight(code) >= 8, code.split()[0]
        assert not re.search(r"(LDG|STG)\.E\.U16", code), code.split()[0]
