import pytest
import torch
from kernel_cases import BACKENDS, DTYPES, EXPERT_CASES, TRITON, device_for

from ctx2lora_kernels import LoraPool, LoraWeights, experts, sort_by_expert
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.core.tuning_table import trying
from ctx2lora_kernels.lora.row_table import checked_lora_args
from ctx2lora_kernels.quant.weight import Weight
from ctx2lora_kernels.testing.cases import (
    EXPERT_TOLERANCE,
    ExpertCase,
    ExpertProblem,
    relative_error,
)


def assert_solves(out, problem):
    assert (out.dtype, out.shape) == (problem.x.dtype, problem.x.shape)
    assert relative_error(out, problem.expected()) <= EXPERT_TOLERANCE[out.dtype]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", EXPERT_CASES)
def test_matches_float64(case, dtype, backend):
    problem = ExpertProblem(EXPERT_CASES[case], dtype, device_for(backend))
    assert_solves(problem.run(backend), problem)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [name for name, case in EXPERT_CASES.items() if case.ranks])
def test_deltas_alone_match_float64(case, backend):
    problem = ExpertProblem(EXPERT_CASES[case], torch.float32, device_for(backend), zero_base=True)
    assert_solves(problem.run(backend), problem)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_broken_adapter_does_not_reach_its_neighbours(backend):
    p = ExpertProblem(
        ExpertCase([0, 1, -1], 2, 2, 16, 16, ranks=[2, 2]), torch.float32, device_for(backend)
    )
    expected = p.expected()
    p.adapters[1][0].b.fill_(torch.inf)
    p.pool = LoraPool.pack(p.adapters)
    assert relative_error(p.run(backend)[::2], expected[::2]) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tokens(backend):
    p = ExpertProblem(
        ExpertCase([0], 2, 2, 16, 16, length=0, ranks=[2]), torch.float32, device_for(backend)
    )
    assert p.run(backend).shape == (1, 0, 16)


def test_cpp_experts_past_32_bit_offsets():
    p = ExpertProblem(ExpertCase([-1] * 4, 2, 2, 16, 8), torch.bfloat16)
    far_apart = torch.empty(2**31 + 256, dtype=torch.bfloat16).as_strided(
        p.up.shape, (2**31, 16, 1)
    )
    p.up = far_apart.copy_(p.up)
    assert_solves(p.run("cpp"), p)


def test_gradients_flow_through_the_reference():
    p = ExpertProblem(EXPERT_CASES["odd sizes"], torch.float64)
    inputs = (p.x.requires_grad_(), p.weights.double().requires_grad_())
    assert torch.autograd.gradcheck(
        lambda x, weights: experts(x, p.ids, weights, p.up, p.down), inputs
    )


def test_opcheck():
    p = ExpertProblem(EXPERT_CASES["placeholders"], torch.float32)
    order, _, offsets = sort_by_expert(p.ids, len(p.up))
    *pool, rows, rank = checked_lora_args(p.x, [p.up.shape], p.pool, p.rows, 0)
    pairs = (p.ids, order, offsets)
    up = (p.x.flatten(0, 1), *Weight(p.up), p.up_bias, *pairs, True, *pool, *rows, rank)
    torch.library.opcheck(ops.experts_up.default, up)
    down = (ops.experts_up(*up), *Weight(p.down), None, *pairs, p.weights, *[None] * 7)
    torch.library.opcheck(ops.experts_down.default, down)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"ids": p.ids[1:]}, "a row for each token"),
        (lambda p: {"ids": p.ids.float()}, "int32 or int64"),
        (lambda p: {"weights": p.weights[:, :1]}, "match ids"),
        (lambda p: {"up": p.up.mT}, "does not match x"),
        (lambda p: {"down": p.down[1:]}, "does not feed"),
        (lambda p: {"down_bias": p.x}, "does not match weight"),
        (lambda p: {"activation": "gelu"}, "or a function"),
        (lambda p: {"activation": torch.relu}, "the activation gave"),
        (lambda p: {"pool": p.pool}, "go together"),
        (
            lambda p: {"pool": LoraPool.pack([a[::-1] for a in p.adapters]), "rows": p.rows},
            "is for a weight of",
        ),
    ],
)
def test_bad_arguments(change, message):
    p = ExpertProblem(EXPERT_CASES["adapters"], torch.float32)
    arguments = {"x": p.x, "ids": p.ids, "weights": p.weights, "up": p.up, "down": p.down}
    with pytest.raises(ValueError, match=message):
        experts(**arguments | change(p))


def test_expert_adapters_take_no_gain():
    with pytest.raises(ValueError, match="takes no gain"):
        LoraWeights(torch.zeros(2, 1, 3), torch.zeros(2, 4, 1), gain=torch.ones(2, 4))


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("case", ["prefill", "adapters in prefill"])
def test_every_tile(case, backend):
    p = ExpertProblem(EXPERT_CASES[case], torch.float16, device_for(backend))
    with trying({}) as trial:
        p.run(backend)
    # A card is asked about several things, each with its own number of choices.
    for index in range(1, max(map(len, trial.asked.values()))):
        with trying({key: each[index] for key, each in trial.asked.items() if index < len(each)}):
            assert_solves(p.run(backend), p)
