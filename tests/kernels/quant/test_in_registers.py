"""The candidate product that decodes in registers, against the values that the codes stand for."""

import pytest
import torch
import torch.nn.functional as F
from candidates import forcing
from kernel_cases import device_for, needs_triton

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.tuning_table import Card
from ctx2lora_kernels.quant.linear import packed_linear_op
from ctx2lora_kernels.quant.weight import PARTS, Codes, Form, code_bits, pack
from ctx2lora_kernels.testing.cases import TOLERANCE, relative_error
from ctx2lora_kernels.testing.packed_cases import SCHEMES, random_codes

HALVES = [torch.bfloat16, torch.float16]


def product(x, codes, bias=None, *other_candidates):
    device = device_for("triton")
    weight = pack(codes).map(lambda part: part.to(device), PARTS)
    bias = None if bias is None else bias.to(device)
    with forcing("decoding in registers", *other_candidates):
        return packed_linear_op("triton", x.to(device), weight, bias).cpu()


def decoded(codes, dtype):
    """The weights that reach the tensor cores."""
    return product(torch.eye(codes.codes.shape[1], dtype=dtype), codes).T


def every_code(form):
    """128 columns, each of which has every code in some row."""
    count = 1 << code_bits(form)
    codes = ((torch.arange(count)[:, None] + 7 * torch.arange(128)) % count).to(torch.uint8)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0) if form == Form.FLOAT8 else codes


def random_scales(rows, groups, dtype):
    generator = torch.Generator().manual_seed(0)
    scales = (0.02 + torch.rand(rows, groups, generator=generator) / 10).to(dtype)
    return scales * torch.randint(-1, 2, scales.shape, generator=generator)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("form", [Form.INT4, Form.TABLE4, Form.INT8, Form.FLOAT8], ids=str)
def test_every_code_is_its_value_rounded_once(form, dtype):
    codes, table = every_code(form), None
    if form == Form.TABLE4:  # in 16 bits, a product's second term would be rounded too
        table = torch.randn(16).to(dtype).float()
    scales = random_scales(len(codes), 4, dtype if form == Form.TABLE4 else torch.float16)
    matrix = Codes(form, codes, 32, scales, table=table)
    assert torch.equal(decoded(matrix, dtype), matrix.floats().to(dtype))


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_zero_point_of_gptq_is_exact(dtype):
    scales = random_scales(16, 16, torch.float16)
    matrix = Codes(Form.INT4, every_code(Form.INT4), 8, scales, -torch.arange(16.0) * scales)
    assert torch.equal(decoded(matrix, dtype), matrix.floats().to(dtype))


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_any_scale_and_offset_cost_little_more_than_one_rounding(dtype):
    """Some scales are 0, and some groups' values all lie on one side of zero."""
    scales = random_scales(16, 16, torch.float32)
    offsets = torch.linspace(-1.3, 0.2, 256).view(16, 16) * torch.where(scales < 0, -1, 1)
    matrix = Codes(Form.INT4, every_code(Form.INT4), 8, scales, offsets)
    exact = matrix.floats()
    one_rounding = relative_error(exact.to(dtype), exact)
    assert relative_error(decoded(matrix, dtype), exact) <= 1.25 * one_rounding


def check_random_product(scheme, tokens, rows, inputs, dtype, *other_candidates):
    inputs = -(-inputs // 256) * 256 if SCHEMES[scheme].scales == torch.int8 else inputs
    codes = random_codes(SCHEMES[scheme], rows, inputs, 0)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, inputs, generator=generator).to(dtype)
    bias = torch.randn(rows, generator=generator).to(dtype)
    out = product(x, codes, bias, *other_candidates)
    for floats in (codes.floats(), codes.floats().to(dtype)):
        expected = F.linear(x.double(), floats.double(), bias.double())
        assert relative_error(out, expected) <= TOLERANCE[dtype]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_random_weights(scheme):
    """With splits and a short last step, and then with several tiles of tokens and of rows."""
    check_random_product(scheme, 3, 70, 1040, torch.bfloat16, "dependent launch")
    check_random_product(scheme, 70, 137, 48, torch.float16)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("run", [4, 8, 32])
def test_the_orders_of_other_architectures(run, monkeypatch):
    monkeypatch.setattr(tuning, "operand_run", lambda _: run)
    for scheme in ("Q4_K", "Q6_K"):
        check_random_product(scheme, 3, 40, 256, torch.bfloat16)


@pytest.mark.parametrize(
    ("architecture", "inputs", "scheme", "dtype", "is_offered"),
    [
        (80, 48, "int4/32 float16", torch.float16, True),
        (75, 48, "int4/32 float16", torch.float16, False),
        (0, 48, "int4/32 float16", torch.float16, False),
        (90, 40, "int4/32 float16", torch.float16, False),
        (90, 48, "int4/32 float16", torch.float32, False),
        (90, 48, "float", torch.float16, False),
    ],
)
def test_what_is_declined(architecture, inputs, scheme, dtype, is_offered, monkeypatch):
    monkeypatch.setattr(tuning, "current_card", lambda: Card("", 4, 99 << 10, architecture))
    assert bool(tuning.register_tiles(1, (16, inputs), scheme, dtype)) == is_offered
    assert not tuning.packed_tile(1, (16, inputs), scheme, dtype).in_registers
