"""Attention, RMSNorm and cross-entropy for training, against PyTorch's autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DTYPES, assert_close

from ctx2lora_kernels.attention.with_gradients import attention_op, gradients_op
from ctx2lora_kernels.layers.with_gradients import (
    cross_entropy_gradient_op,
    cross_entropy_op,
    rms_norm_gradient_op,
)


@pytest.fixture(params=["reference", "cpp"])
def backend(request):
    return request.param


def leaves(*tensors):
    return [each.double().requires_grad_() for each in tensors]


def attention_inputs(heads, key_heads, tokens, width, dtype=torch.float32):
    torch.manual_seed(0)
    query = torch.randn(3, tokens, heads, width).to(dtype).transpose(1, 2)
    key = torch.randn(3, key_heads, tokens + 2, width).to(dtype)[:, :, 2:]
    value = torch.randn(3, key_heads, tokens, width + 3).to(dtype)
    return torch.randn(3, tokens, heads, width + 3).to(dtype), query, key, value


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(1, 1, 2, 1), (6, 2, 70, 20), (2, 2, 150, 64)], ids=str)
def test_attention(backend, dtype, sizes):
    grad, *inputs = attention_inputs(*sizes, dtype)
    places = torch.arange(sizes[2])
    window = (places[:, None] >= places) & (places[:, None] < places + 30)
    # A query in the padding on the left sees no key.
    padded = window & (places >= torch.tensor([0, 67, 200]).view(3, 1, 1, 1))
    holes = torch.rand(3, 1, sizes[2], sizes[2]).mT < 0.7
    rules = (
        (None, True),
        (None, False),
        (window[None, None], False),
        (padded, False),
        (holes, False),
    )
    for mask, is_causal in rules:
        wide = leaves(*inputs)
        expected = F.scaled_dot_product_attention(
            *wide, mask, is_causal=is_causal, scale=0.3, enable_gqa=True
        ).transpose(1, 2)
        assert_close(attention_op(backend, *inputs, mask, is_causal, 0.3), expected, dtype)
        ours = gradients_op(backend, grad, *inputs, mask, is_causal, 0.3)
        for found, each in zip(ours, torch.autograd.grad(expected, wide, grad), strict=True):
            assert_close(found.transpose(1, 2), each, dtype)


def test_a_row_that_is_not_finite_spoils_no_other(backend):
    grad, query, key, value = attention_inputs(2, 1, 21, 5)
    for each in (grad, query, key, value):
        each[0] = torch.nan
    found = gradients_op(backend, grad, query, key, value, None, True, 1.0)
    for each in (*found, attention_op(backend, query, key, value, None, True, 1.0)):
        assert (each[0].isnan().all(), each[1:].isfinite().all()) == (True, True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 8), (3, 7), (2, 40, 300)])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(backend, dtype, shape, offset):
    torch.manual_seed(0)
    grad, x = (0.1 * torch.randn(*shape, 2)).to(dtype).unbind(-1)
    weight, (wide,) = torch.randn(shape[-1]).to(dtype), leaves(x)
    F.rms_norm(wide, shape[-1:], weight.double() + offset, eps=0.01).backward(grad.double())
    assert_close(rms_norm_gradient_op(backend, grad, x, weight, offset, 0.01), wide.grad, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [3, 1003, 150_000])
def test_cross_entropy(backend, dtype, width):
    torch.manual_seed(0)
    logits, grad = (5 * torch.randn(2, 4, width)).to(dtype)[:, 1:], torch.randn(2, 3)
    logits[0, 0, 1] = -torch.inf
    targets, (wide,) = torch.tensor([[0, -1, width - 1], [1, 2, -1]]), leaves(logits)
    expected = F.cross_entropy(wide.mT, targets, ignore_index=-1, reduction="none")
    expected.backward(grad.double())
    assert_close(cross_entropy_op(backend, logits, targets), expected, torch.float32)
    assert_close(cross_entropy_gradient_op(backend, grad, logits, targets), wide.grad, dtype)
    with pytest.raises(RuntimeError, match=str(width)):
        cross_entropy_op(backend, logits, targets + 1)


def test_opcheck():
    grad, *inputs = attention_inputs(4, 2, 9, 8)
    x, targets = torch.randn(3, 7), torch.tensor([1, -1, 6])
    for op, arguments in (
        (attention_op, (*inputs, None, True, 0.5)),
        (gradients_op, (grad, *inputs, None, True, 0.5)),
        (rms_norm_gradient_op, (x, x + 1, x[0], 0.0, 0.1)),
        (cross_entropy_op, (x, targets)),
        (cross_entropy_gradient_op, (x[:, 0], x, targets)),
    ):
        torch.library.opcheck(op.registered, arguments)
