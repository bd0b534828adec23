"""The candidate product that decodes in registers, against the values that the codes stand for."""

import pytest
import torch
import torch.nn.functional as F
from candidates import forcing
from kernel_cases import device_for, needs_triton

from ctx2lora.checkpoints.formats.rounding import to_nf4
from ctx2lora_kernels import batched_lora
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.tuning_table import Card
from ctx2lora_kernels.quant.linear import packed_linear_op
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.quant.weight import PARTS, Codes, Form, code_bits, pack, unpack
from ctx2lora_kernels.testing.cases import (
    EXPERT_TOLERANCE,
    TOLERANCE,
    ExpertCase,
    ExpertProblem,
    LoraCase,
    LoraProblem,
    relative_error,
)
from ctx2lora_kernels.testing.packed_cases import SCHEMES, random_codes, random_packed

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


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_nf4_costs_a_second_rounding(dtype):
    floats = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) / 50
    matrix = unpack(as_weight(to_nf4(floats, torch.float32)))
    exact = matrix.floats()
    one_rounding = relative_error(exact.to(dtype), exact)
    assert relative_error(decoded(matrix, dtype), exact) <= 1.5 * one_rounding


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


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("length", "dtype"), [(1, torch.bfloat16), (23, torch.float16)], ids=str)
def test_three_schemes_and_their_adapters_in_one_launch(length, dtype):
    device = device_for("triton")
    case = LoraCase([0, -1, 1], [4, 20], 256, [24, 140, 8], length=length, gain_and_bias=True)
    p = LoraProblem(case, dtype, device)
    p.weights = [
        random_packed(scheme, weight.shape, dtype, device)
        for scheme, weight in zip(["Q4_K", "GPTQ", "Q6_K"], p.weights, strict=True)
    ]
    with forcing("decoding in registers", "one launch", "dependent launch"):
        outs = batched_lora(p.x, p.weights, p.pool, p.rows, bias=p.biases, backend="triton")
    for out, expected in zip(outs, p.expected(), strict=True):
        assert relative_error(out, expected) <= TOLERANCE[dtype]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (ExpertCase([0, -1], 3, 2, 160, 80, ranks=[3], biased=True, scheme="GPTQ"), torch.float16),
        (
            ExpertCase([-1], 2, 2, 32, 48, length=20, activation="interleaved", scheme="MXFP4"),
            torch.bfloat16,
        ),
    ],
    ids=["few pairs", "many pairs"],
)
def test_experts(case, dtype):
    p = ExpertProblem(case, dtype, device_for("triton"))
    with forcing("decoding in registers"):
        assert relative_error(p.run("triton"), p.expected()) <= EXPERT_TOLERANCE[dtype]


@needs_triton
@pytest.mark.slow
def test_the_tile_with_longer_steps(monkeypatch):
    tiles = tuning.register_tiles
    monkeypatch.setattr(tuning, "register_tiles", lambda *sizes: tiles(*sizes)[1:])
    for scheme in ("Q4_K", "NF4", "block FP8"):
        check_random_product(scheme, 3, 70, 400, torch.bfloat16)


def test_experts_are_declined_if_their_up_projection_starts_inside_a_tile(monkeypatch):
    monkeypatch.setattr(tuning, "current_card", lambda: Card("", 4, 99 << 10, 90))
    monkeypatch.setattr(tuning, "choose", lambda _, tiles: tiles[-1])
    for width, is_offered in ((32, True), (24, False)):
        tile = tuning.expert_tile(1, 2, (4, 2 * width, 64), ["int4"], torch.float16, None)
        assert tile.in_registers == is_offered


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
    assert bool(tuning.register_tiles(1, inputs, [scheme], dtype)) == is_offered
    assert not tuning.packed_tile(1, (16, inputs), scheme, dtype).in_registers
