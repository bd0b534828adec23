"""The backward pass of both ops, on each back end, against autograd in float64."""

from dataclasses import replace

import pytest
import torch
from kernel_cases import BACKENDS, DTYPES, device_for

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora, experts
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.testing.cases import (
    TOLERANCE,
    ExpertCase,
    ExpertProblem,
    LoraCase,
    LoraProblem,
    relative_error,
)
from ctx2lora_kernels.testing.gradient_cases import GradientProblem

DENSE = LoraCase([2, -1, 0, 2, 3], [4, 8, 17, 3], 37, [50, 16], length=7)  # slot 1 has no row
MOE = ExpertCase([1, -1, 0, 1], 5, 2, 32, 48, length=6, ranks=[3, 18], biased=True)
CASES = {
    "odd sizes": DENSE,
    "gains and biases": replace(DENSE, gain_and_bias=True, transposed=True),
    "long rows, wide, high rank": LoraCase([0, 1, 0], [100, 1], 200, [400], length=75),
    "packed": replace(DENSE, inputs=64, scheme="Q4_0"),
    "experts": MOE,
    "experts with placeholders": replace(MOE, placeholders=True),
    "transposed experts": replace(MOE, transposed=True),
    "packed experts": replace(MOE, width=32, scheme="Q4_0"),
}


def problem_for(name, dtype=torch.float32, device="cpu", frozen=(), **options):
    kind = LoraProblem if isinstance(CASES[name], LoraCase) else ExpertProblem
    return GradientProblem(kind(CASES[name], dtype, device, **options), frozen)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, dtype, backend):
    problem = problem_for(name, dtype, device_for(backend))
    # Between the experts' two projections, autograd rounds at each of the activation's steps.
    limit = TOLERANCE[dtype] * (4 if "experts" in name else 2)
    for ours, expected in zip(problem.run(backend), problem.expected(), strict=True):
        assert ours.dtype == expected.dtype
        assert relative_error(ours, expected) <= limit


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["odd sizes", "experts"])
def test_beside_a_frozen_adapter(name, backend):
    problem = problem_for(name, device=device_for(backend), frozen=[0])
    for ours, expected in zip(problem.run(backend), problem.expected(), strict=True):
        assert relative_error(ours, expected) <= TOLERANCE[torch.float32]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_that_is_not_finite_spoils_only_its_own_adapter(backend):
    problem = problem_for("gains and biases", device=device_for(backend))
    problem.direction[4] = torch.nan
    last = {each for weights in problem.problem.adapters[3] for each in vars(weights).values()}
    for leaf, grad in list(zip(problem.leaves, problem.run(backend), strict=True))[1:]:
        assert bool(grad.isfinite().all()) == (leaf not in last)


@pytest.mark.parametrize("name", ["long rows, wide, high rank", "experts"])
def test_the_bits_do_not_depend_on_the_threads(name):
    problem, threads = problem_for(name, torch.bfloat16), torch.get_num_threads()
    expected = problem.run("cpp")
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, problem.run("cpp"), expected))
    finally:
        torch.set_num_threads(threads)


def test_a_sites_gradient_is_as_large_as_its_own_factors():
    def weights():
        return LoraWeights(torch.randn(4, 8, requires_grad=True), torch.randn(8, 4))

    adapters = [[weights() for _ in range(50)]]
    pool = LoraPool.pack(adapters)
    out = batched_lora(torch.randn(1, 8), torch.eye(8), pool, RowTable.from_ids([0], pool), site=7)
    out.sum().backward()
    assert [each.a.grad is not None for each in adapters[0]] == [n == 7 for n in range(50)]
    assert adapters[0][7].a.grad.untyped_storage().nbytes() <= 2 * 4 * 8 * 4


@pytest.mark.parametrize("offset", [1, 1 << 40])
def test_an_offset_past_the_result_is_refused(offset):
    p = LoraProblem(LoraCase([0], [4], 8, [8]), torch.float32)
    lora = p.pool.factors, p.pool.table, 0, *p.rows.segments, 4
    with pytest.raises(RuntimeError, match="out of bounds"):
        ops.lora_factor_gradients(p.x[0], p.x[0], torch.tensor([offset]), 64, 1, *lora)


def test_the_reference_of_experts_has_second_derivatives():
    shapes, ids = [(3, 4), (3, 2), (3, 6, 4), (3, 4, 3)], torch.tensor([[0, 1], [2, 1], [0, 2]])
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(
        lambda x, *others: experts(x, ids, *others, backend="reference"), inputs
    )
