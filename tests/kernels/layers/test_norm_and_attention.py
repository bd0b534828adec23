import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DTYPES, assert_close

from ctx2lora_kernels.attention import decode
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.layers import elementwise


@pytest.mark.parametrize(
    "op", [elementwise.rms_norm_reference, ops.rms_norm.default], ids=["reference", "cpp"]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1,), (0, 8), (3, 7), (2, 40, 300)])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(op, dtype, shape, offset):
    torch.manual_seed(0)
    x = (torch.randn(shape[::-1]) * 0.1).permute(*range(len(shape))[::-1]).to(dtype)
    weight = torch.randn(shape[-1]).to(dtype)
    expected = F.rms_norm(x.double(), shape[-1:], weight.double() + offset, eps=0.01)
    assert_close(op(x, weight, offset, 0.01), expected, dtype)


@pytest.mark.parametrize(
    "op", [elementwise.swiglu_reference, ops.swiglu.default], ids=["reference", "cpp"]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 7, 13), (300, 50)])
def test_swiglu(op, dtype, shape):
    gate, up = (9 * torch.randn(*shape, 2)).to(dtype).unbind(-1)
    assert_close(op(gate, up), gate.double() * gate.double().sigmoid() * up.double(), dtype)


def attention_inputs(heads, key_heads, length, depth, dtype=torch.float32):
    torch.manual_seed(0)
    query = 3 * torch.randn(3, 1, heads, depth).to(dtype).transpose(1, 2)
    key = torch.randn(3, length, key_heads, depth).to(dtype).transpose(1, 2)
    value = torch.randn(3, key_heads, length + 5, depth + 3).to(dtype)[:, :, :length]
    mask = torch.rand(3, 1, 1, length) < torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1)
    return query, key, value, mask


@pytest.mark.parametrize(
    "op", [decode.reference, ops.decode_attention.default], ids=["reference", "cpp"]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (9, 3, 21, 64), (4, 4, 300, 13), (32, 1, 70, 24)])
def test_decode_attention(op, dtype, sizes):
    query, key, value, masks = attention_inputs(*sizes, dtype)
    for mask in (None, masks, masks[1:2]):
        wide = (each.double() for each in (query, key, value))
        expected = F.scaled_dot_product_attention(*wide, mask, scale=0.3, enable_gqa=True)
        assert_close(op(query, key, value, mask, 0.3), expected.transpose(1, 2), dtype)


def test_cpp_attention_shows_nan_and_checks_shapes():
    query, key, value, mask = attention_inputs(2, 1, 9, 8)
    key[1, 0, 3, 0] = torch.nan
    out = ops.decode_attention.default(query, key, value, None, 1.0)
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, False]
    with pytest.raises(RuntimeError, match="do not agree"):
        ops.decode_attention.default(query, key, value[:, :, 1:], None, 1.0)
    with pytest.raises(RuntimeError, match="the mask must be"):
        ops.decode_attention.default(query, key, value, mask[..., 1:], 1.0)


def test_opcheck():
    torch.library.opcheck(ops.swiglu.default, torch.randn(2, 3, 5).unbind())
    torch.library.opcheck(ops.rms_norm.default, (torch.randn(8, 3).T, torch.randn(8), 1.0, 1e-6))
    torch.library.opcheck(ops.decode_attention.default, (*attention_inputs(4, 2, 5, 8), 0.5))
