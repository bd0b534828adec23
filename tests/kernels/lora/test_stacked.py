import pytest
import torch
from candidates import forcing
from kernel_cases import BACKENDS, DTYPES, TRITON, assert_close, device_for
from stacked_cases import STACKED_CASES, StackedCase, StackedProblem

from ctx2lora_kernels import SlotTable, experts, lora_expand_, lora_shrink_, stacked_lora_
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.testing.cases import ACTIVATIONS, ExpertCase, ExpertProblem, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN


def fused(p, backend=None):
    out = p.base.clone()
    stacked_lora_(out, p.x, p.a, p.b, p.table, offset=p.case.offset, backend=backend)
    return out


def apart(p, backend=None):
    out, table = p.base.clone(), p.table
    shrunk = torch.full((len(p.a), len(out), p.case.max_rank), torch.nan, device=out.device)
    lora_shrink_(shrunk, p.x, p.a, table, backend=backend)
    assert torch.compiler.is_compiling() or shrunk.isfinite().all()  # a collective may sum them
    lora_expand_(out, shrunk, p.b, table, offset=p.case.offset, backend=backend)
    return out


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", STACKED_CASES)
def test_matches_float64(case, dtype, backend):
    p = StackedProblem(STACKED_CASES[case], dtype, device_for(backend))
    assert_close(fused(p, backend), p.expected(), dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", STACKED_CASES)
def test_deltas_alone_with_shrink_and_expand_apart(case, backend):
    p = StackedProblem(STACKED_CASES[case], torch.float32, device_for(backend), zero_base=True)
    assert_close(apart(p, backend), p.expected(), torch.float32)


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("case", STACKED_CASES)
def test_the_candidates_match_float64(case, backend):
    p = StackedProblem(STACKED_CASES[case], torch.bfloat16, device_for(backend))
    with forcing("one launch", "dependent launch"):
        assert_close(fused(p, backend), p.expected(), torch.bfloat16)


@pytest.mark.parametrize("backend", BACKENDS)
def test_factors_may_have_another_dtype_and_no_expert_axis(backend):
    p = StackedProblem(STACKED_CASES["qkv"], torch.float16, device_for(backend))
    p.x, p.base = p.x.float(), p.base.float()
    expected = p.expected()
    p.a, p.b = ([each[:, 0] for each in stacks] for stacks in (p.a, p.b))
    assert relative_error(fused(p, backend), expected) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tokens(backend):
    p = StackedProblem(StackedCase([], [4], 8, 16, [16]), torch.float32, device_for(backend))
    assert fused(p, backend).shape == apart(p, backend).shape == (0, 18)


def test_slots_past_32_bit_offsets():
    p = StackedProblem(StackedCase([1, 0], [4, 8], 8, 16, [16]), torch.bfloat16)
    far_apart = torch.empty(2**31 + 128, dtype=torch.bfloat16)
    p.a = [far_apart.as_strided(p.a[0].shape, (2**31, 128, 16, 1)).copy_(p.a[0])]
    assert_close(fused(p), p.expected(), torch.bfloat16)


def test_opcheck():
    p = StackedProblem(StackedCase([1, -1, 0], [8, 8], 8, 16, [16, 4]), torch.float32)
    a, b, slots = [*p.a], [*p.b], (*p.table.args.rows, *p.table.args[1:])
    shrunk = torch.zeros(2, 3, 8)
    torch.library.opcheck(ops.lora_shrink_.default, (shrunk, p.x, a, *slots))
    torch.library.opcheck(ops.lora_expand_.default, (p.base, shrunk + 1, b, 1, *slots))
    torch.library.opcheck(ops.stacked_lora_.default, (p.base, p.x, a, b, 1, *slots))
    torch.library.opcheck(ops.sum_choices.default, (torch.randn(6, 4), p.ids, p.x[:, :2], 1))


def replanned(p, slots):
    """The same buffers with other tokens, and the adapters in each other's slots."""
    other = StackedProblem(p.case._replace(slots=slots, ranks=p.case.ranks[::-1]), p.x.dtype)
    for ours, theirs in zip([*p.a, *p.b], [*other.a, *other.b], strict=True):
        ours.copy_(theirs)
    p.tokens.ranks.copy_(other.tokens.ranks)
    p.tokens.plan(slots)
    return other


@pytest.mark.parametrize("call", [fused, apart])
@pytest.mark.parametrize("experts", [0, 3])
def test_one_trace_without_guards_serves_every_batch(call, experts):
    p = StackedProblem(
        StackedCase([-1] * 9, [2, 8], 8, 16, [16, 4], experts=experts), torch.float32
    )
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    drop = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(lambda p: call(p), backend=keep, fullgraph=True, options=drop)
    for tensor in (p.x, p.base, p.ids):
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled(p)
    for slots in ([1, -1, 0, 1, 0], [0], [1] * 10):
        other = replanned(p, slots)
        p.x, p.base, p.ids, p.case = other.x, other.base, other.ids, other.case
        assert_close(compiled(p), other.expected(), torch.float32)
        p.case = p.case._replace(ranks=[2, 8])
    assert len(graphs) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="it emulates a graph")
@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize(("tokens", "experts"), [(4, 0), (90, 0), (4, 2), (90, 2)])
def test_a_graph_replays_with_other_adapters(backend, tokens, experts, monkeypatch):
    from graph_replay import Graph

    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", backend)
    case = StackedCase([-1] * tokens, [2, 8], 8, 16, [16, 4], experts=experts)
    p, outs = StackedProblem(case, torch.float32), []
    replay = Graph(lambda: outs.append(fused(p)))
    other = replanned(p, [token % 3 - 1 for token in range(tokens)])
    replay()
    assert_close(outs[0], other.expected(), torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("activation", ["swiglu", "no gate"])
def test_ranks_with_an_expert_map_and_hooks_add_up_to_the_whole_layer(backend, activation):
    case = ExpertCase([1, -1, 0], 4, 2, 24, 16, ranks=[2, 8], biased=True, activation=activation)
    p = ExpertProblem(case, torch.float32, device_for(backend))
    table, x = SlotTable(3, 2, device=p.x.device), p.x.flatten(0, -2)
    table.plan(case.slots)
    factors = []
    for site in zip(*p.adapters, strict=True):
        a = [torch.nn.functional.pad(w.a, (0, 0, 0, 8 - w.a.shape[1])) for w in site]
        b = [torch.nn.functional.pad(w.b * w.scale, (0, 8 - w.a.shape[1])) for w in site]
        factors.append((torch.stack(a), torch.stack(b)))

    def part(own):
        places = torch.tensor([own.index(e) if e in own else -1 for e in range(4)], device=x.device)
        pairs = table.for_experts(p.ids, len(own), expert_map=places)
        up, down = (
            lambda y, x, a=a, b=b: stacked_lora_(y, x, a[:, own], b[:, own], pairs, backend=backend)
            for a, b in factors
        )
        return experts(
            x, p.ids, p.weights, p.up[own], p.down[own], up_bias=p.up_bias[own],
            down_bias=p.down_bias[own], activation=ACTIVATIONS[activation][0], expert_map=places,
            after_up=up, after_down=down, backend=backend,
        )  # fmt: skip

    assert relative_error(part([3, 0, 1]) + part([2]), p.expected().view_as(x)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"a": p.a[:2]}, "does not match b"),
        (lambda p: {"a": []}, "no stack"),
        (lambda p: {"a": [a[1:] for a in p.a]}, "not a stack of 3 slots"),
        (lambda p: {"b": [b.mT.contiguous().mT for b in p.b]}, "must be contiguous"),
        (lambda p: {"x": p.x[:, 1:]}, "does not match a"),
        (lambda p: {"x": p.x[1:]}, "6 rows"),
        (lambda p: {"x": p.base[:, :576]}, "share memory"),
        (lambda p: {"offset": 3}, "has no 672 columns"),
        (lambda p: {"out": p.base[:2], "x": p.x[:2]}, "planned for 4 tokens"),
        (lambda p: {"x": p.x.requires_grad_()}, "no gradient"),
    ],
)
def test_bad_arguments(change, message):
    p = StackedProblem(STACKED_CASES["qkv"], torch.float32)
    arguments = {"out": p.base, "x": p.x, "a": p.a, "b": p.b, "table": p.table}
    with pytest.raises(ValueError, match=message):
        stacked_lora_(**arguments | change(p))


def test_bad_plans():
    table = SlotTable(2, 3)
    for slots, message in ([0, 3], "out of range"), ([0, 1, 2], "too many"), ([0.5], "int32"):
        with pytest.raises(ValueError, match=message):
            table.plan(slots)
    with pytest.raises(ValueError, match="call for_experts again"):
        table.for_experts(torch.zeros(2, 1, dtype=torch.int64), 1).plan([0])
