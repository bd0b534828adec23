"""What is particular to the C++ back end: instruction sets, threads, conversions and addresses."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies as st
from kernel_cases import DTYPES, ISAS, assert_close
from stacked_cases import STACKED_CASES, StackedProblem

from ctx2lora_kernels import batched_lora, route, stacked_lora_
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.step.cpu import CpuProgram
from ctx2lora_kernels.testing.cases import ExpertCase, ExpertProblem, LoraCase, LoraProblem
from ctx2lora_kernels.testing.packed_cases import SCHEMES
from ctx2lora_kernels.testing.step_cases import StepCase, StepProblem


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


def integers(*shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(shape[0])).bfloat16()


@pytest.mark.parametrize("transposed", [False, True], ids=["nk", "kn"])
@pytest.mark.parametrize("margin", [3, 4], ids=["odd stride", "even stride"])
@pytest.mark.parametrize("inputs", [2, 30, 32, 33, 258, 2048, 4130, 10274])
def test_every_bf16_product_counts_once(inputs, margin, transposed):
    """Small integers sum exactly. NaNs surround the weight, whose offset is odd."""
    for rows, width in [
        (1, 1),
        (2, 7),
        (3, 50),
        (4, 4),
        (5, 9),
        (6, 3),
        (8, 17),
        (13, 98),
        (17, 24),
        (30, 64),
        (41, 6),
        (130, 81),
    ]:
        x, values = integers(rows, inputs), integers(width, inputs)
        stored = values.T if transposed else values
        room = stored.new_full((len(stored) + 2, stored.shape[1] // 2 * 2 + margin), torch.nan)
        first = 1 - margin % 2
        weight = room[1:-1, first : first + stored.shape[1]].copy_(stored)
        (out,) = ops.linear(x, [weight.T if transposed else weight], [None])
        assert torch.equal(out, (x.double() @ values.double().T).bfloat16()), (rows, width)


@pytest.mark.parametrize("rows", [1, 9, 40])
def test_a_non_finite_value_stays_in_its_row_and_column(rows):
    x, weight = torch.ones(rows + 1, 34).bfloat16(), torch.ones(6, 34).bfloat16()
    x[-1, 32], weight[5, 33] = torch.nan, torch.inf
    for stored in (weight, weight.T.contiguous().T):
        (out,) = ops.linear(x, [stored], [None])
        expected = (x.double() @ weight.double().T).bfloat16()
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_bits_with_any_threads(call):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(torch.cat([out.flatten() for out in call()]))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


# Threads share the columns in strips of 48, so these widths leave the last strip only a few. In
# fp32, no rounding of the output hides another order of the sums.
@pytest.mark.parametrize("length", [1, 7, 21, 150])
@pytest.mark.parametrize("transposed", [False, True], ids=["nk", "kn"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_bits_of_a_product_do_not_depend_on_the_threads(dtype, transposed, length):
    for inputs, widths in (2100, [101]), (130, [40, 53, 7, 196]):
        p = LoraProblem(LoraCase([0, 1], [8, 100], inputs, widths, length, True, transposed), dtype)
        assert_same_bits_with_any_threads(
            partial(batched_lora, p.x, p.weights, p.pool, p.rows, bias=p.biases)
        )


# The factors are several times what may wait in the cache, so most are applied in the pauses of the
# base product, at moments that vary with the threads.
@pytest.mark.parametrize("rows", [7, 37])
@pytest.mark.parametrize("transposed", [False, True], ids=["nk", "kn"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adapters_that_run_during_the_base_product(dtype, transposed, rows):
    ranks = [(16, 0, 33, 5, 1)[slot % 5] for slot in range(rows - 1)]
    case = LoraCase(range(-1, rows - 1), ranks, 1300, [700, 52], 1, True, transposed)
    p = LoraProblem(case, dtype)
    call = partial(batched_lora, p.x, p.weights, p.pool, p.rows, bias=p.biases)
    for out, expected in zip(call(), p.expected(), strict=True):
        assert_close(out, expected, dtype)
    assert_same_bits_with_any_threads(call)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bits_of_a_packed_product_do_not_depend_on_the_threads(dtype, scheme):
    for length in (1, 3, 40):
        p = LoraProblem(LoraCase([0], [8], 512, [149, 52, 100], length, scheme=scheme), dtype)
        exact, other, floats = p.weights
        with_int8 = other.weight._replace(int8_activations=other.weight.supports_int8_activations)
        weights = [exact, PackedTensor(with_int8, dtype), floats.floats()]
        assert_same_bits_with_any_threads(partial(batched_lora, p.x, weights, p.pool, p.rows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bits_of_the_other_ops_do_not_depend_on_the_threads(dtype):
    moe = ExpertProblem(ExpertCase([0, -1], 2, 2, 100, 50, length=15, ranks=[8]), dtype)
    stacked = StackedProblem(STACKED_CASES["ragged prefill"], dtype)
    decoder = StepProblem(StepCase(head_dim=50, experts=2), dtype, "cpu")
    cache, step, lora = decoder.arguments([(0, 70), (600, 1)])

    def call():
        out = stacked.base.clone()
        stacked_lora_(out, stacked.x, stacked.a, stacked.b, stacked.table)
        logits = CpuProgram(decoder.program).run([each.clone() for each in cache], step, lora)
        return moe.run(), out, logits, route(stacked.x, 4)[0]

    assert_same_bits_with_any_threads(call)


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


@pytest.mark.parametrize("isa", ISAS[:-1])
@pytest.mark.slow
def test_lesser_instruction_sets(isa):
    selection = "cpp or (test_cpu and not instruction_set)"
    result = run_with_isa(
        isa, "-P", "-m", "pytest", "-q", str(Path(__file__).parent), "-k", selection
    )
    assert result.returncode == 0, result.stdout[-3000:]


def test_an_unknown_instruction_set_is_refused():
    result = run_with_isa("mmx", "-c", "import ctx2lora_kernels")
    assert "CTX2LORA_CPU_ISA is 'mmx'" in result.stderr
