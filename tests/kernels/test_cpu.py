"""What is particular to the C++ back end: instruction sets, threads, conversions and addresses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import LORA_CASES, assert_close

from ctx2lora.bench.cases import LoraCase, LoraProblem
from ctx2lora_kernels import batched_lora
from ctx2lora_kernels.native import CPU_ISA, ops


@st.composite
def lora_cases(draw):
    ranks = draw(st.lists(st.integers(1, 120), min_size=1, max_size=4))
    return LoraCase(
        ids=draw(st.lists(st.integers(-1, len(ranks) - 1), min_size=1, max_size=9)),
        ranks=ranks,
        inputs=draw(st.integers(8, 600)),
        widths=draw(st.lists(st.integers(8, 400), min_size=1, max_size=3)),
        length=draw(st.sampled_from([1, 2, 3, 7, 25, 67])),
        gain_and_bias=draw(st.booleans()),
        transposed=draw(st.booleans()),
    )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(lora_cases(), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_random_shapes(case, dtype):
    p = LoraProblem(case, dtype)
    outs = batched_lora(p.x, p.weights, p.pool, p.rows, bias=p.biases, backend="cpp")
    for out, expected in zip(outs, p.expected(), strict=True):
        assert_close(out, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_widens_and_rounds_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    for factor in (1.0, 1.5, 0.3, 1.0078125):
        x = torch.tensor([[factor]], dtype=dtype)
        (out,) = ops.linear(x, [values], [None])
        expected = (values.float() * x.float()).to(dtype).T
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", ["low ranks", "prefill", "prefill at high rank"])
def test_any_thread_count_gives_the_same_bits(case):
    p = LoraProblem(LORA_CASES[case], torch.bfloat16)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(torch.cat(batched_lora(p.x, p.weights, p.pool, p.rows), dim=-1))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


def test_offsets_past_32_bits():
    x = torch.empty(2**31 + 16, dtype=torch.bfloat16).as_strided((2, 16), (2**31, 1))
    x.copy_(torch.randn(2, 16))  # only these pages become resident
    (out,) = ops.linear(x, [x], [None])
    assert_close(out, x.double() @ x.double().T, torch.bfloat16)


def run_with_isa(isa, *arguments):
    environment = os.environ | {"CTX2LORA_CPU_ISA": isa}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "isa", {"avx512": ["avx2", "portable"], "avx2": ["portable"]}.get(CPU_ISA, [])
)
def test_lesser_instruction_sets(isa):
    selection = "cpp or (test_cpu and not instruction_set)"
    result = run_with_isa(
        isa, "-P", "-m", "pytest", "-q", str(Path(__file__).parent), "-k", selection
    )
    assert result.returncode == 0, result.stdout[-3000:]


def test_an_unknown_instruction_set_is_refused():
    result = run_with_isa("mmx", "-c", "import ctx2lora_kernels")
    assert "CTX2LORA_CPU_ISA is 'mmx'" in result.stderr
