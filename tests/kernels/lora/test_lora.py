import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from candidates import forcing
from kernel_cases import (
    BACKENDS,
    DTYPES,
    LORA_CASES,
    TRITON,
    assert_close,
    device_for,
    needs_triton,
)

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora, batched_lora_
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.lora.batched import add_op, lora_linear_op
from ctx2lora_kernels.lora.row_table import checked_lora_args
from ctx2lora_kernels.testing.cases import LoraCase, LoraProblem, relative_error
from ctx2lora_kernels.testing.packed_cases import random_packed


def run(p, backend=None):
    return batched_lora(p.x, p.weights, p.pool, p.rows, bias=p.biases, backend=backend)


def base_products(p):
    return [F.linear(p.x, w, b) for w, b in zip(p.weights, p.biases, strict=True)]


def lora_args(p):
    return checked_lora_args(p.x, [w.shape for w in p.weights], p.pool, p.rows, 0)


def assert_solves(outs, problem):
    for out, expected in zip(outs, problem.expected(), strict=True):
        assert_close(out, expected, problem.x.dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("zero_base", [True, False], ids=["delta", "sum"])
@pytest.mark.parametrize("case", LORA_CASES)
def test_matches_float64(case, zero_base, dtype, backend):
    problem = LoraProblem(LORA_CASES[case], dtype, device_for(backend), zero_base=zero_base)
    assert_solves(run(problem, backend), problem)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["odd sizes", "gain and bias at high rank", "prefill"])
def test_in_place_form_writes_only_its_own_columns(case, backend):
    p = LoraProblem(LORA_CASES[case], torch.float32, device_for(backend))
    framed = [F.pad(base.flatten(0, 1), (3, 5), value=7.0) for base in base_products(p)]
    rows = RowTable.from_ids([i for i in p.case.ids for _ in range(p.case.length)], p.pool)
    x = F.pad(p.x.flatten(0, 1), (1, 2), value=float("nan"))[:, 1:-2]
    batched_lora_([out[:, 3:-5] for out in framed], x, p.pool, rows, backend=backend)
    for out, expected in zip(framed, p.expected(), strict=True):
        assert_close(out, F.pad(expected.flatten(0, 1), (3, 5), value=7.0), torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["low ranks", "group at high rank", "prefill"])
@pytest.mark.parametrize(
    ("dtype", "pool_dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
    ],
)
def test_pool_of_another_dtype(dtype, pool_dtype, case, backend):
    problem = LoraProblem(LORA_CASES[case], dtype, device_for(backend), pool_dtype=pool_dtype)
    assert_solves(run(problem, backend), problem)


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_of_any_strides(backend):
    p = LoraProblem(LORA_CASES["prefill"], torch.float32, device_for(backend))
    p.x = p.x.mT.contiguous().mT
    p.weights = [w.repeat_interleave(2, dim=1)[:, ::2] for w in p.weights]
    p.biases = [torch.randn(2 * len(w), device=w.device)[::2] for w in p.weights]
    assert_solves(run(p, backend), p)


@needs_triton
@pytest.mark.parametrize("path", ["two launches", "one launch"])
@pytest.mark.parametrize("block_m", [16, 32])
def test_every_triton_path_is_right_above_the_hinted_rank(path, block_m, monkeypatch):
    monkeypatch.setattr(
        "ctx2lora_kernels.lora.batched.lora_kernel", lambda *_: tuning.LoraKernel(path, block_m)
    )
    p = LoraProblem(
        LoraCase([1, -1, 0], [70, 3], 600, [40], length=2), torch.float32, device_for("triton")
    )
    outs = base_products(p)
    add_op("triton", outs, p.x, lora_args(p)._replace(rank_hint=1))
    assert_solves(outs, p)


CANDIDATE_CASES = {
    "one element": torch.float32,
    "odd sizes": torch.float16,
    "rank 512 beside rank 1": torch.bfloat16,
    "no adapter at all": torch.float32,
    "gain and bias": torch.bfloat16,
    "aligned group": torch.float16,
    "transposed prefill": torch.float32,
    "prefill with gain and bias": torch.float32,
}


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("form", ["delta", "sum", "in place"])
@pytest.mark.parametrize("case", CANDIDATE_CASES)
def test_the_candidates_match_float64(case, form, backend):
    dtype, device = CANDIDATE_CASES[case], device_for(backend)
    p = LoraProblem(LORA_CASES[case], dtype, device, zero_base=form == "delta")
    with forcing("one launch", "dependent launch"):
        if form == "in place":
            batched_lora_(outs := base_products(p), p.x, p.pool, p.rows, backend=backend)
        else:
            outs = run(p, backend)
    assert_solves(outs, p)


@pytest.mark.parametrize("backend", TRITON)
def test_autocast_gives_its_dtype_whatever_is_tuned_or_compiled(backend):
    p = LoraProblem(LORA_CASES["group"], torch.float32, device_for(backend))
    dtypes = []

    def trace_only(graph, _):
        (outs,) = graph.graph.output_node().args
        dtypes.extend(each.meta["example_value"].dtype for each in outs)
        return lambda *_: [None] * len(outs)

    with torch.autocast(p.x.device.type, torch.float16):
        with forcing("one launch"):
            outs = run(p, backend)
        torch.compile(lambda: run(p, backend), fullgraph=True, backend=trace_only)()
    assert [out.dtype for out in outs] == dtypes == [torch.float16] * len(outs)
    for out, expected in zip(outs, p.expected(), strict=True):
        assert_close(out, expected, torch.float16)


@pytest.mark.parametrize("backend", TRITON)
def test_one_launch_takes_weights_of_different_forms(backend):
    device = device_for(backend)
    p = LoraProblem(LoraCase([0, -1, 1], [4, 20], 256, [24, 70, 8]), torch.float32, device)
    p.weights[:2] = (
        random_packed(scheme, weight.shape, torch.float32, device)
        for scheme, weight in zip(["Q4_K", "GPTQ"], p.weights, strict=False)
    )
    with forcing("one launch"):
        assert_solves(run(p, backend), p)


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("candidates", [(), ("one launch",)], ids=str)
def test_a_program_takes_several_tiles_and_passes_empty_slots(backend, candidates, monkeypatch):
    monkeypatch.setattr(tuning, "RAGGED_TILES", 1)
    monkeypatch.setattr("ctx2lora_kernels.core.triton_common.SEARCH_BLOCK.value", 4)
    case = LoraCase([6, 0, -1, 17, 3, 6, 2], [2] * 21, 16, [16], length=9)
    p = LoraProblem(case, torch.float32, device_for(backend))
    with forcing(*candidates):
        assert_solves(run(p, backend), p)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [1, 9])
def test_a_broken_row_or_adapter_does_not_reach_its_neighbours(length, backend):
    p = LoraProblem(
        LoraCase([0, 1, -1, 0], [5, 3], 21, [19], length), torch.float32, device_for(backend)
    )
    expected = p.expected()[0]
    p.x[3] = float("inf")
    p.adapters[1][0].a.fill_(float("nan"))
    p.pool = LoraPool.pack(p.adapters)
    assert_close(run(p, backend)[0][[0, 2]], expected[[0, 2]], torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("ids", "length"), [([], 1), ([0], 0)])
def test_empty_batch(ids, length, backend):
    p = LoraProblem(LoraCase(ids, [4], 8, [6], length), torch.float32, device_for(backend))
    assert run(p, backend)[0].shape == (len(ids), length, 6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_site_can_be_chosen_and_an_adapter_can_skip_it(backend):
    p = LoraProblem(LoraCase([0, 1], [4, 6], 8, [6, 10]), torch.float32, device_for(backend))
    pool = LoraPool.pack([p.adapters[0], [p.adapters[1][0], None]])
    out = batched_lora(p.x, p.weights[1], pool, p.rows, site=1, backend=backend)
    assert_close(out, torch.stack([p.expected()[1][0], base_products(p)[1][1]]), torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [1, 20])
def test_bf16_error_is_no_worse_than_pefts_arithmetic(length, backend):
    case = LoraCase([0, 0], [16], 576, [576], length)
    p = LoraProblem(case, torch.bfloat16, device_for(backend), zero_base=True)
    lora = p.adapters[0][0]
    peft = (lora.scale * p.x.float() @ lora.a.float().T @ lora.b.float().T).bfloat16()
    (expected,) = p.expected()
    assert relative_error(run(p, backend)[0], expected) <= 1.05 * relative_error(peft, expected)


def with_leaves(p):
    """The problem's tensors, and the op and its float64 definition as functions of them."""
    fields = [
        (slot, site, name)
        for slot, sites in enumerate(p.adapters)
        for site, weights in enumerate(sites)
        for name in ("a", "b", "gain", "bias")
        if getattr(weights, name) is not None
    ]
    tensors = [p.x, *p.weights, *p.biases, *(getattr(p.adapters[s][i], n) for s, i, n in fields)]

    def rebuilt(x, *rest):
        q, count = copy.copy(p), len(p.weights)
        q.x, q.weights, q.biases = x, list(rest[:count]), list(rest[count : 2 * count])
        q.adapters = [list(sites) for sites in p.adapters]
        for (slot, site, name), value in zip(fields, rest[2 * count :], strict=True):
            q.adapters[slot][site] = replace(q.adapters[slot][site], **{name: value})
        return q

    def op(*leaves, **options):
        q = rebuilt(*leaves)
        pool = LoraPool.pack(q.adapters)
        return torch.cat(batched_lora(q.x, q.weights, pool, q.rows, bias=q.biases, **options), -1)

    def definition(*leaves):
        return torch.cat(rebuilt(*leaves).expected(), -1)

    return [tensor.clone().requires_grad_() for tensor in tensors], op, definition


def test_gradcheck():
    case = LoraCase([2, -1, 0, 2, 1], [1, 3, 2, 2], 4, [3, 2], length=2, gain_and_bias=True)
    leaves, op, _ = with_leaves(LoraProblem(case, torch.float64))
    assert torch.autograd.gradcheck(partial(op, backend="reference"), leaves)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_on_the_kernels(backend):
    p = LoraProblem(LORA_CASES["gain and bias"], torch.float32, device_for(backend))
    leaves, op, definition = with_leaves(p)
    actual, expected = op(*leaves, backend=backend), definition(*leaves)
    direction = torch.randn_like(actual)
    options = {"materialize_grads": True}
    for ours, theirs in zip(
        torch.autograd.grad(actual, leaves, direction, **options),
        torch.autograd.grad(expected, leaves, direction.double(), **options),
        strict=True,
    ):
        assert relative_error(ours, theirs) < 1e-5
    with pytest.raises(ValueError, match="no gradient"):
        batched_lora_(base_products(p), leaves[0], p.pool, p.rows)


def test_the_slow_path_is_not_taken_in_silence():
    p = LoraProblem(LORA_CASES["odd sizes"], torch.float64)
    with pytest.warns(UserWarning, match="float64.*reference"):
        assert relative_error(run(p)[0], p.expected()[0]) < 1e-14


def test_opcheck():
    p = LoraProblem(LORA_CASES["gain and bias"], torch.float32)
    torch.library.opcheck(ops.linear.default, (p.x, p.weights, [p.biases[0], None]))
    torch.library.opcheck(
        ops.lora_linear.default, lora_linear_op.flatten(p.x, p.weights, p.biases, lora_args(p))
    )
    torch.library.opcheck(
        ops.lora_add_.default, add_op.flatten(base_products(p), p.x, lora_args(p))
    )


def test_compiles_to_one_graph():
    p = LoraProblem(LORA_CASES["group"], torch.float32)
    assert_solves(torch.compile(lambda: run(p), fullgraph=True, backend="aot_eager")(), p)


class TestBadInput:
    @pytest.fixture
    def p(self):
        return LoraProblem(LoraCase([0, 1, -1], [4, 2], 16, [32]), torch.float32)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda p: {"x": p.x.repeat(2, 1, 1)}, "has 3 rows"),
            (lambda p: {"x": p.x.bfloat16()}, "does not match x"),
            (lambda p: {"x": p.x[..., :8]}, "does not match x"),
            (lambda p: {"weight": p.weights[0][:8]}, "is for a weight of"),
            (lambda p: {"bias": torch.zeros(3)}, "does not match weight"),
            (lambda p: {"site": 1}, "too few"),
            (lambda p: {"site": -1}, "too few"),
            (lambda p: {"pool": LoraPool.pack(p.adapters[:1])}, "another number of slots"),
            (lambda p: {"backend": "fast"}, "unknown back end"),
        ],
    )
    def test_arguments(self, p, change, message):
        arguments = {"x": p.x, "weight": p.weights[0], "pool": p.pool, "rows": p.rows}
        with pytest.raises(ValueError, match=message):
            batched_lora(**arguments | change(p))

    def test_overlapping_output(self, p):
        both = torch.zeros(3, 1, 32)
        with pytest.raises(ValueError, match="share memory"):
            batched_lora_(both, both[..., :16], p.pool, p.rows)
        with pytest.raises(ValueError, match="contiguous"):
            batched_lora_(torch.zeros(32).expand(3, 32), p.x[:, 0], p.pool, p.rows)

    @pytest.mark.parametrize("ids", [[2], [2**32], [0.5], [[0]]])
    def test_ids(self, p, ids):
        with pytest.raises(ValueError, match=r"out of range|int32 or int64"):
            RowTable.from_ids(ids, p.pool)

    def test_weights(self, p):
        with pytest.raises(ValueError, match="limit of 512"):
            LoraWeights(torch.zeros(513, 2), torch.zeros(2, 513))
        with pytest.raises(ValueError, match=r"\[rank, in\]"):
            LoraWeights(torch.zeros(4, 8), torch.zeros(4, 8))
        with pytest.raises(ValueError, match="disagree on the shape"):
            LoraPool.pack([p.adapters[0], [LoraWeights(torch.zeros(4, 8), torch.zeros(8, 4))]])

    @pytest.mark.parametrize("field", range(5))
    def test_a_damaged_table_is_refused_on_the_cpu(self, p, field):
        lora = lora_args(p)
        lora.table[0, 0, field] = 2**40
        with pytest.raises((ValueError, RuntimeError), match="does not fit the pool"):
            lora_linear_op("cpp", p.x, p.weights, p.biases, lora)

    @needs_triton
    @pytest.mark.parametrize("length", [1, 9])
    @pytest.mark.parametrize("damage", ["table", "rows"])
    def test_a_damaged_table_touches_nothing_in_triton(self, damage, length):
        p = LoraProblem(LoraCase([0], [4], 16, [32], length), torch.float32, device_for("triton"))
        lora, outs = lora_args(p), base_products(p)
        for tensor in [lora.table[..., 1:5]] if damage == "table" else lora.rows[:2]:
            tensor.fill_(2**30)
        add_op("triton", outs, p.x, lora)
        assert torch.equal(outs[0], base_products(p)[0])
