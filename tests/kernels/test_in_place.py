"""What the four in-place ops have in common: memory that overlaps, and autograd's record."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings, strategies as st
from kernel_cases import BACKENDS, device_for

from ctx2lora_kernels import (
    LoraPool,
    LoraWeights,
    RowTable,
    SlotTable,
    batched_lora_,
    lora_expand_,
    lora_shrink_,
    stacked_lora_,
)
from ctx2lora_kernels.core.overlap import overlaps

N = 8  # tokens, features and rank alike, so that any tensor can take any other's place

OPS = {
    "batched_lora_": lambda p, out, x, **o: batched_lora_(out, x, p.pool, p.rows, **o),
    "stacked_lora_": lambda p, out, x, **o: stacked_lora_(out, x, p.a, p.b, p.table, **o),
    "lora_shrink_": lambda p, out, x, **o: lora_shrink_(out[None], x, p.a, p.table, **o),
    "lora_expand_": lambda p, out, x, **o: lora_expand_(out, x[None], p.b, p.table, **o),
}


def problem(device="cpu"):
    torch.manual_seed(0)
    x, a, b = torch.randn(N, N).to(device), *torch.randn(2, 1, N, N).to(device)
    pool = LoraPool.pack([[LoraWeights(a[0], b[0]), LoraWeights(b[0], a[0])]])
    table = SlotTable(N, 1, device=device)
    table.plan([0] * N)
    rows = RowTable.from_ids([0] * N, pool)
    return SimpleNamespace(x=x, a=a, b=b, pool=pool, rows=rows, table=table)


@pytest.mark.parametrize("first_row", [0, 1, N - 1])
@pytest.mark.parametrize("op", OPS)
def test_an_output_over_the_input_is_refused(op, first_row):
    buffer = torch.ones(2 * N, N)
    with pytest.raises(ValueError, match="share memory"):
        OPS[op](problem(), buffer[first_row:][:N], buffer[:N])
    assert (buffer == 1).all()


@pytest.mark.parametrize(
    ("op", "stack"),
    [("stacked_lora_", "a"), ("stacked_lora_", "b"), ("lora_shrink_", "a"), ("lora_expand_", "b")],
)
def test_an_output_over_a_stack_is_refused(op, stack):
    p = problem()
    with pytest.raises(ValueError, match="share memory"):
        OPS[op](p, getattr(p, stack)[0], p.x)


@pytest.mark.parametrize("first_column", [0, N - 1])
def test_outputs_over_each_other_are_refused(first_column):
    p, buffer = problem(), torch.zeros(N, 2 * N)
    with pytest.raises(ValueError, match="share memory"):
        batched_lora_([buffer[:, :N], buffer[:, first_column:][:, :N]], p.x, p.pool, p.rows)


@pytest.mark.parametrize("op", OPS)
def test_a_trace_refuses_them_too(op):
    p = problem()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: OPS[op](p, x, x), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="share memory"):
        compiled(p.x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("axis", [0, 1], ids=["side by side", "rows in turn"])
def test_parts_of_one_buffer_that_share_no_element_work(axis, backend):
    p = problem(device_for(backend))
    buffer = p.x.new_zeros(N, 3, N) if axis else p.x.new_zeros(N, 3 * N)
    first, x, second = buffer.unbind(1) if axis else buffer.chunk(3, 1)
    batched_lora_([first, second], x.copy_(p.x), p.pool, p.rows, backend=backend)
    x, a, b = (each.double() for each in (p.x, p.a[0], p.b[0]))
    expected = (x @ a.T @ b.T).float(), (x @ b.T @ a.T).float()
    torch.testing.assert_close((first, second), expected, rtol=1e-4, atol=1e-4)


@st.composite
def layouts(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3))
    dtype = draw(st.sampled_from([torch.int16, torch.int32]))
    return dtype, *zip(*axes, strict=True), draw(st.integers(0, 12))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(layouts(), layouts())
def test_no_shared_byte_is_missed(first, second):
    memory = torch.zeros(128, dtype=torch.int32)
    first, second = (memory.view(dtype).as_strided(*rest) for dtype, *rest in (first, second))
    first.fill_(-1)
    assert overlaps(first, [second]) or not second.any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", OPS)
def test_autograd_notices_that_a_saved_tensor_was_written(op, backend):
    p = problem(device_for(backend))
    out = torch.ones_like(p.x)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    OPS[op](p, out, p.x, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", OPS)
def test_every_back_end_writes_to_an_inference_tensor(op, backend):
    p = problem(device_for(backend))
    with torch.inference_mode():
        out = torch.zeros_like(p.x)
    OPS[op](p, out, p.x, backend=backend)
    OPS[op](p, expected := torch.zeros_like(p.x), p.x, backend=backend)
    assert out.any()
    assert torch.equal(out, expected)
