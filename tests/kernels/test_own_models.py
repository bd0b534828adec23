"""The ops in a hand-written model: under autocast, compiled and exported."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import BACKENDS, EXPERT_CASES, LORA_CASES, device_for
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from ctx2lora_kernels import (
    LoraPool,
    LoraWeights,
    RowTable,
    SlotTable,
    batched_lora,
    batched_lora_,
    experts,
    route,
    sort_by_expert,
    stacked_lora_,
)
from ctx2lora_kernels.testing.cases import ExpertProblem, LoraCase, LoraProblem, relative_error
from ctx2lora_kernels.testing.packed_cases import random_packed

HIDDEN, WIDTH, EXPERTS = 16, 8, 4
SHAPES = [(HIDDEN, HIDDEN)] * 3 + [(EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)]
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _new_compiler():
    torch.compiler.reset()


def adapter(rank, shapes=SHAPES):
    return [
        LoraWeights(torch.randn(*stack, rank, inputs) / 4, torch.randn(*stack, outputs, rank) / 4)
        for *stack, outputs, inputs in shapes
    ]


class Block(nn.Module):
    """Two slices of a fused output, a linear layer and experts, all with adapters."""

    def __init__(self, pool, in_place=True):
        super().__init__()
        self.pool, self.in_place = pool, in_place
        self.fused, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.up, self.down = (nn.Parameter(torch.randn(shape) / 4) for shape in SHAPES[3:])

    def forward(self, x, ids):
        rows = RowTable.from_ids(ids, self.pool)
        q, k, v = self.fused(x).chunk(3, -1)
        if self.in_place:
            batched_lora_([q, v], x, self.pool, rows)
        h = batched_lora(q * k + v, self.out.weight, self.pool, rows, bias=self.out.bias, site=2)
        weights, chosen = route(self.router(h), 2, renormalize=True)
        return experts(h, chosen, weights, self.up, self.down, pool=self.pool, rows=rows, site=3)

    def expected(self, x, ids, adapters):
        """In float64, with each row's adapter merged into the weights."""
        m, outs = copy.deepcopy(self).double(), []
        for row, slot in zip(x.double(), ids.tolist(), strict=True):
            sites = adapters.get(slot) or [None] * 5
            delta = [0 if w is None else w.b.double() @ w.a.double() for w in sites]
            q, k, v = m.fused(row).chunk(3, -1)
            if self.in_place:
                q, v = (
                    y + row @ (torch.zeros(HIDDEN, HIDDEN) + d).double().T
                    for y, d in zip((q, v), delta, strict=False)
                )
            h = F.linear(q * k + v, m.out.weight + delta[2], m.out.bias)
            top = m.router(h).topk(2)
            gate, up = torch.einsum("tkoi,ti->tko", (m.up + delta[3])[top.indices], h).chunk(2, -1)
            y = torch.einsum("tkoi,tki->tko", (m.down + delta[4])[top.indices], F.silu(gate) * up)
            outs.append((y * top.values.softmax(-1)[..., None]).sum(1))
        return torch.stack(outs)


def reserved():
    return LoraPool.reserve(3, len(SHAPES), 1 << 20)


def assert_runs(run, block, adapters, ids=(2, -1, 0), tokens=5):
    x, ids = torch.randn(len(ids), tokens, HIDDEN), torch.tensor(ids)
    assert relative_error(run(x, ids), block.expected(x, ids, adapters)) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("compiler", COMPILERS)
def test_one_graph_serves_every_adapter_that_is_stored_later(compiler):
    block, counter, adapters = Block(reserved()), CompileCounterWithBackend(compiler), {}
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    assert_runs(compiled, block, adapters)
    counter.clear()
    for slot, sites in [
        (0, [*adapter(2)[:2], None, None, None]),
        (2, adapter(8)),
        (0, adapter(70)),
    ]:
        block.pool.store(slot, sites)
        adapters[slot] = sites
        assert_runs(compiled, block, adapters, tokens=6 + slot)
    block.pool.clear(2)
    assert_runs(compiled, block, {0: adapters[0]}, ids=(0, 2, 1, 0, -1, 0, 2))
    assert counter.frame_count == 0
    with pytest.raises(RuntimeError, match="past the last slot"):
        compiled(torch.randn(3, 5, HIDDEN), torch.tensor([0, 3, 1]))


@torch.no_grad()
def test_pools_that_are_packed_anew_share_a_graph():
    block, counter, adapters = Block(None), CompileCounterWithBackend("eager"), {0: adapter(1)}
    compiled = torch.compile(block, fullgraph=True, backend=counter)
    for rank in (2, 4, 32, 100):
        adapters[len(adapters)] = adapter(rank)
        block.pool = LoraPool.pack([*adapters.values()])
        assert_runs(compiled, block, adapters, ids=(len(adapters) - 1, -1, 0))
    assert counter.frame_count == 2  # the second has the pool's sizes as symbols


@torch.no_grad()
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_call_on_an_empty_pool_fixes_the_shapes_that_it_may_hold(is_compiled):
    """A graph that was traced or captured by then would misread factors of another shape."""
    block = Block(reserved())
    run = torch.compile(block, fullgraph=True, backend="eager") if is_compiled else block
    assert_runs(run, block, {})
    narrow = adapter(2, [(8, HIDDEN), *SHAPES[1:]])
    with pytest.raises(ValueError, match=r"site 0 is for a weight of \(16, 16\)"):
        block.pool.store(0, narrow)
    block.pool = reserved()
    block.pool.store(0, narrow)
    with pytest.raises(Exception, match=r"site 0 is for a weight of \(8, 16\)"):
        assert_runs(run, block, {})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_an_exported_model_takes_other_sizes_ids_and_adapters(strict, with_gradients):
    block, adapters = Block(reserved(), in_place=not with_gradients), {0: adapter(4)}
    block.pool.store(0, adapters[0])
    rows, tokens = torch.export.Dim("rows", max=64), torch.export.Dim("tokens", max=512)
    with torch.set_grad_enabled(with_gradients):
        program = torch.export.export(
            block,
            (torch.randn(2, 7, HIDDEN), torch.tensor([0, -1])),
            dynamic_shapes=({0: rows, 1: tokens}, {0: rows}),
            strict=strict,
        )
    adapters[2] = adapter(9)
    block.pool.store(2, adapters[2])
    with torch.no_grad():
        assert_runs(program.module(), block, adapters)
        assert_runs(program.module(), block, adapters, ids=(2,), tokens=1)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_compiled_model_has_the_gradients_of_the_eager_one(compiler):
    adapters = [adapter(2), adapter(5)]
    adapters[0][2] = replace(adapters[0][2], gain=torch.rand(HIDDEN), bias=torch.rand(HIDDEN))
    parts = (part for sites in adapters for w in sites[2:] for part in (w.a, w.b, w.gain, w.bias))
    x, ids = torch.randn(3, 5, HIDDEN), torch.tensor([1, -1, 0])
    block = Block(None, in_place=False)
    leaves = [each.requires_grad_() for each in (x, *parts) if each is not None]
    leaves += block.parameters()

    def gradients(run):
        block.pool = LoraPool.pack(adapters)
        return torch.autograd.grad(run(x, ids).square().sum(), leaves)

    compiled = torch.compile(block, fullgraph=True, backend=compiler)
    for ours, eager in zip(gradients(compiled), gradients(block), strict=True):
        assert relative_error(ours, eager) < 1e-5


def test_compiled_experts_have_gradients_with_biases_and_placeholders():
    p = ExpertProblem(EXPERT_CASES["placeholders"], torch.float32)
    leaves = [each.requires_grad_() for each in (p.x, p.up, p.down, p.up_bias, p.down_bias)]
    runs = torch.compile(p.run, fullgraph=True, backend="aot_eager"), p.run
    for ours, eager in zip(
        *(torch.autograd.grad(run().sum(), leaves) for run in runs), strict=True
    ):
        assert relative_error(ours, eager) < 1e-5


class TestAutocast:
    """The result is that of the same call on operands which were cast by hand."""

    @pytest.mark.parametrize("backend", BACKENDS)
    @pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16])
    def test_batched_lora(self, x_dtype, backend):
        p = LoraProblem(LORA_CASES["gain and bias"], torch.float32, device_for(backend))
        x, weight, bias, options = p.x.to(x_dtype), p.weights[0], p.biases[0], {"backend": backend}
        with torch.autocast(x.device.type, torch.float16):
            out = batched_lora(x, weight, p.pool, p.rows, bias=bias, **options)
            in_place = F.linear(x, weight, bias)
            batched_lora_(in_place, x, p.pool, p.rows, **options)
        cast = batched_lora(x.half(), weight.half(), p.pool, p.rows, bias=bias.half(), **options)
        assert out.dtype == in_place.dtype == torch.float16
        assert out.equal(cast)
        assert relative_error(in_place, p.expected()[0]) < 2e-3

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_experts_and_route(self, backend):
        p = ExpertProblem(EXPERT_CASES["placeholders"], torch.float32, device_for(backend))
        logits = torch.randn(5, 8, device=p.x.device)
        with torch.autocast(p.x.device.type, torch.float16):
            out, routed = p.run(backend), route(logits, 2, backend=backend)
        for name in ("x", "up", "down", "up_bias", "down_bias"):
            setattr(p, name, getattr(p, name).half())
        assert out.dtype == torch.float16
        assert out.equal(p.run(backend))
        assert all(map(torch.equal, routed, route(logits, 2, backend=backend)))

    @pytest.mark.parametrize("backend", ["reference", "cpp"])
    def test_the_stacked_op_still_sums_in_fp32(self, backend):
        x, a, b, out = (
            torch.randn(1, 64),
            torch.randn(1, 4, 64),
            torch.randn(1, 8, 4),
            torch.zeros(1, 8),
        )
        table = SlotTable(1, 1)
        table.plan([0])
        with torch.autocast("cpu", torch.bfloat16):
            stacked_lora_(out, x, a, b, table, backend=backend)
        assert relative_error(out, x.double() @ a[0].double().T @ b[0].double().T) < 1e-6

    def test_float64_is_left_alone(self):
        p = LoraProblem(LORA_CASES["odd sizes"], torch.float64)
        with torch.autocast("cpu", torch.bfloat16):
            out = batched_lora(p.x, p.weights[0], p.pool, p.rows, backend="reference")
        assert out.dtype == torch.float64

    def test_gradients_come_back_in_the_leaves_dtype(self):
        p = LoraProblem(LoraCase([0, -1], [4], 32, [16], length=3), torch.float32)
        leaves = [each.requires_grad_() for each in (p.x, p.weights[0], p.adapters[0][0].a)]
        with torch.autocast("cpu", torch.bfloat16):
            out = batched_lora(p.x, p.weights[0], LoraPool.pack(p.adapters), p.rows)
            grads = torch.autograd.grad(out.sum(), leaves)
        for ours, exact in zip(
            grads, torch.autograd.grad(p.expected()[0].sum(), leaves), strict=True
        ):
            assert ours.dtype == torch.float32
            assert relative_error(ours, exact) < 1e-2

    @torch.no_grad()
    def test_a_compiled_model(self):
        block = Block(LoraPool.pack([adapter(4)]))
        x, ids = torch.randn(2, 5, HIDDEN), torch.tensor([0, -1])
        with torch.autocast("cpu", torch.bfloat16):
            out, eager = (
                torch.compile(block, fullgraph=True, backend="aot_eager")(x, ids),
                block(x, ids),
            )
        assert out.dtype == torch.bfloat16
        assert out.equal(eager)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0), (2, 1, 3)])
def test_route_takes_leading_axes(leading, backend):
    logits = torch.randn(*leading, 8, device=device_for(backend))
    weights, ids = route(logits, 2, backend=backend)
    expected = logits.softmax(-1).topk(2)
    assert ids.equal(expected.indices)
    torch.testing.assert_close(weights, expected.values)
    if leading:
        assert sort_by_expert(ids, 8)[1].tolist() == ids.flatten().bincount(minlength=8).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("leading", [(3, 5), (3, 1), (1, 5), (3, 2, 2)])
def test_slices_of_a_fused_output_are_adapted_in_place(leading, backend):
    device, sites = device_for(backend), adapter(4, [(8, HIDDEN), (1, HIDDEN)])
    x, fused = (torch.randn(*leading, size, device=device) for size in (HIDDEN, 24))
    pool, expected = LoraPool.pack([sites], device=device), fused.double()
    for w, columns in zip(sites, (slice(2, 10), slice(23, 24)), strict=True):
        expected[0, ..., columns] += x[0].double() @ (w.b @ w.a).to(expected).T
    rows = RowTable.from_ids([0, -1, -1][: len(x)], pool)
    batched_lora_([fused[..., 2:10], fused[..., 23:]], x, pool, rows, backend=backend)
    assert relative_error(fused, expected) < 1e-5


@pytest.mark.parametrize(
    "out",
    [
        torch.zeros(2, 4, 8)[:, 1:],
        torch.zeros(3, 2, 8).transpose(0, 1),
        torch.zeros(2, 3, 16)[..., ::2],
        torch.zeros(8).expand(2, 3, 8),
    ],
)
def test_other_views_are_refused(out):
    pool = LoraPool.pack([adapter(4, [(8, HIDDEN)])])
    with pytest.raises(ValueError, match="slice of the last axis"):
        batched_lora_(out, torch.randn(2, 3, HIDDEN), pool, RowTable.from_ids([0, 0], pool))


@pytest.mark.parametrize("mode", ["eager", "compiled", "with gradients"])
def test_packed_weights_under_autocast(mode):
    up, down = (random_packed("Q4_0", (2, n, 32), torch.float32, "cpu", n) for n in (64, 32))
    weight = random_packed("Q4_0", (32, 32), torch.float32, "cpu", 0)
    pool = LoraPool.pack([[LoraWeights(torch.randn(4, 32) / 8, torch.randn(32, 4) / 8)]])
    x = torch.randn(2, 32, requires_grad=mode == "with gradients")

    def block(x):
        hidden = batched_lora(x, weight, pool, RowTable.from_ids(torch.tensor([0, -1]), pool))
        return experts(hidden, torch.tensor([[0], [1]]), torch.ones(2, 1), up, down)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        out = compiled(x) if mode == "compiled" else block(x)
    expected = block(x)
    assert out.dtype == torch.bfloat16
    assert relative_error(out.detach(), expected.detach()) < 3e-2
    if x.requires_grad:
        gradients = (torch.autograd.grad(each.sum(), x)[0] for each in (out, expected))
        assert relative_error(*gradients) < 3e-2
