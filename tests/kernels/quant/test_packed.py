"""Packed weights against float64 products with the values that their codes stand for."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import BACKENDS, DTYPES, TRITON, device_for

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora
from ctx2lora_kernels.core.native import ops
from ctx2lora_kernels.quant.linear import packed_linear_op, packed_rows_op, reference_product
from ctx2lora_kernels.quant.packed_tensor import PackedTensor, as_weight
from ctx2lora_kernels.quant.weight import PARTS, Codes, Form, pack
from ctx2lora_kernels.testing.cases import TOLERANCE, relative_error
from ctx2lora_kernels.testing.packed_cases import SCHEMES, random_codes, random_packed

ROUNDED = [
    name
    for name in SCHEMES
    if pack(random_codes(SCHEMES[name], 1, 256, 0)).supports_int8_activations
]


def problem(scheme, tokens, rows, inputs, dtype=torch.float32, device="cpu"):
    inputs = -(-inputs // 256) * 256 if SCHEMES[scheme].scales == torch.int8 else inputs
    codes = random_codes(SCHEMES[scheme], rows, inputs, 0)
    x, bias = torch.randn(tokens, inputs).to(device, dtype), torch.randn(rows).to(device, dtype)
    return x, pack(codes).map(lambda part: part.to(device), PARTS), bias, codes.floats().to(device)


def test_the_definition():
    codes = torch.tensor([[0, 15, 8, 1]], dtype=torch.uint8)
    scales, offsets = torch.tensor([[0.5, 2.0]]), torch.tensor([[1.0, -3.0]])
    assert Codes(Form.INT4, codes, 3, scales).floats().tolist() == [[-4, 3.5, 0, -14]]
    assert Codes(Form.INT4, codes, 2, scales, offsets).floats().tolist() == [[1, 8.5, 13, -1]]
    shuffled = Codes(Form.INT8, codes, 2, scales, order=torch.tensor([2, 0, 3, 1]))
    assert shuffled.floats().tolist() == [[-56.5, -254, -64, -240]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_are_the_values_that_were_packed(scheme, backend):
    _, weight, _, floats = problem(scheme, 1, 37, 300, device=device_for(backend))
    ids = torch.tensor([36, 0, 0, *range(37), 17], device=floats.device)
    rows = packed_rows_op(backend, ids, weight, torch.float32)
    torch.testing.assert_close(rows, floats[ids], rtol=0, atol=1e-7 * float(floats.abs().max()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_cpp_product(scheme, dtype):
    for sizes in [
        (1, 1, 1),
        (1, 211, 520),
        (2, 130, 75),
        (3, 17, 33),
        (7, 70, 300),
        (9, 97, 700),
        (35, 40, 2200),
        (131, 50, 264),
        (131, 20, 2900),  # x is too large for one pass
    ]:
        x, weight, bias, floats = problem(scheme, *sizes, dtype)
        expected = F.linear(x.double(), floats.double(), bias.double())
        assert (
            relative_error(packed_linear_op("cpp", x, weight, bias), expected) <= TOLERANCE[dtype]
        )


@pytest.mark.parametrize("scheme", ["NF4", "NF4, blocks cross rows"])
def test_cpp_nf4_in_bf16_is_the_dequantised_weight(scheme):
    codes = random_codes(SCHEMES[scheme], 70, 300, 0)
    codes.scales.uniform_()  # so many values that some lie next to a tie
    found = packed_linear_op("cpp", torch.eye(300, dtype=torch.bfloat16), pack(codes), None)
    assert torch.equal(found.T, codes.floats().bfloat16())


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_triton_product(scheme, backend):
    """With splits, with a tall tile, and unpacked for cuBLAS."""
    for *sizes, dtype in zip((3, 20, 256), (70, 17, 9), (520, 75, 40), DTYPES, strict=True):
        x, weight, bias, floats = problem(scheme, *sizes, dtype, device_for(backend))
        expected = F.linear(x.double(), floats.to(dtype).double(), bias.double())
        out = packed_linear_op(backend, x, weight, bias)
        assert relative_error(out, expected) <= TOLERANCE[dtype]


@pytest.mark.parametrize("backend", ["reference", "cpp"])
@pytest.mark.parametrize("scheme", ROUNDED)
def test_rounded_product(scheme, backend):
    for sizes in [(1, 211, 520), (3, 17, 33), (9, 97, 700), (131, 50, 2200)]:
        x, weight, bias, floats = problem(scheme, *sizes)
        # Each block is whole steps, and noise that rounding takes away again.
        blocks = -(-x.shape[1] // 32)
        steps = torch.randint(-126, 127, (len(x), blocks, 32)).float()
        noise = 0.9 * torch.rand_like(steps) - 0.45
        steps[:, :, 0], noise[:, :, 0] = 127 * steps[:, :, 0].sign().add(0.5).sign(), 0
        sizes = torch.rand(len(x), blocks, 1) * (torch.arange(blocks)[:, None] != 1)
        rounded, x = ((v * sizes).flatten(1)[:, : x.shape[1]] for v in (steps, steps + noise))
        if weight.order is not None:
            rounded, x = (each[:, weight.order.argsort()] for each in (rounded, x))
        out = packed_linear_op(backend, x, weight._replace(int8_activations=True), bias)
        assert (
            relative_error(out, F.linear(rounded.double(), floats.double(), bias.double())) < 1e-5
        )


@pytest.mark.parametrize("scheme", ROUNDED)
def test_cpp_rounds_a_bf16_input_in_a_batch_of_any_size(scheme):
    for sizes in [(3, 17, 33), (27, 97, 700), (131, 50, 2200)]:
        x, weight, bias, _ = problem(scheme, *sizes, torch.bfloat16)
        weight = weight._replace(int8_activations=True)
        expected = packed_linear_op("reference", x.float(), weight, bias.float())
        assert (
            relative_error(packed_linear_op("cpp", x, weight, bias), expected) <= TOLERANCE[x.dtype]
        )


@pytest.mark.parametrize("scheme", ["Q4_0", "Q4_K", "Q6_K"])
def test_cpp_rounded_row_has_the_same_bits_in_any_batch(scheme):
    x, weight, bias, _ = problem(scheme, 127, 40, 2304)
    weight = weight._replace(int8_activations=True)
    whole = packed_linear_op("cpp", x, weight, bias)
    for rows in (slice(5, 6), slice(122, 127)):
        assert torch.equal(packed_linear_op("cpp", x[rows], weight, bias), whole[rows])


def test_cpp_offsets_may_have_another_dtype_than_scales():
    x, weight, _, floats = problem("GPTQ", 5, 40, 256)
    weight = weight._replace(offsets=weight.offsets.float())
    expected = F.linear(x.double(), floats.double())
    assert relative_error(packed_linear_op("cpp", x, weight, None), expected) <= TOLERANCE[x.dtype]


@pytest.mark.parametrize("form", [Form.INT4, Form.INT8])
def test_cpp_sums_the_largest_integer_products_without_overflow(form):
    top = 15 if form == Form.INT4 else 255
    codes = Codes(form, torch.full((16, 64), top, dtype=torch.uint8), 32, torch.ones(16, 2))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    out = packed_linear_op("cpp", x, pack(codes)._replace(int8_activations=True), None)
    assert torch.equal(out, x @ codes.floats().T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("tokens", "dtype"), [(2, torch.float32), (40, torch.bfloat16)])
def test_cpp_rounding_does_not_hide_a_broken_input(tokens, dtype, value):
    x, weight, _, _ = problem("Q4_0", tokens, 16, 64, dtype)
    x[1, 40] = value
    out = packed_linear_op("cpp", x, weight._replace(int8_activations=True), None)
    assert out[0].isfinite().all()
    assert not out[1].isfinite().any()


@pytest.mark.parametrize("scheme", [None, "Q4_K", "GPTQ"])
def test_the_reference_widens_a_large_weight_in_pieces(scheme, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.quant.linear.MAX_WIDENED", 7 * 256)
    x, bias, floats = torch.randn(3, 256), torch.randn(40), torch.randn(40, 256)
    weight = as_weight(floats)
    if scheme:
        codes = random_codes(SCHEMES[scheme], 40, 256, 0)
        weight, floats = pack(codes), codes.floats()
    expected = F.linear(x.double(), floats.double(), bias.double())
    assert relative_error(reference_product(x, weight, bias), expected) <= TOLERANCE[x.dtype]


def test_adapters_read_the_unrounded_input():
    x, weight, _, _ = problem("Q4_0", 2, 16, 64)
    base = PackedTensor(weight._replace(int8_activations=True), x.dtype)
    a, b = torch.randn(4, 64), torch.randn(16, 4)
    pool = LoraPool.pack([[LoraWeights(a, b, 1.0)]])
    out = batched_lora(x, base, pool, RowTable.from_ids([0, 0], pool))
    assert relative_error(out - F.linear(x, base), x.double() @ (b @ a).double().T) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 33}, "codes"),
        ({"group": 16}, "scales"),
        ({"group": 4}, "out of range"),
        ({"form": 9}, "unknown form"),
        ({"form": Form.TABLE4.value}, "table"),
        ({"units": torch.zeros(2).half()}, "units"),
        ({"order": torch.zeros(3).int()}, "columns"),
        (
            {"form": Form.TABLE4.value, "table": torch.zeros(16), "int8_activations": True},
            "rounded",
        ),
    ],
)
def test_cpp_checks_the_record(change, message):
    x, weight, _, _ = problem("Q4_0", 2, 20, 64)
    with pytest.raises(RuntimeError, match=message):
        packed_linear_op("cpp", x, weight._replace(**change), None)


def test_cpp_checks_the_ids():
    for wrong in (-1, 20):
        with pytest.raises(RuntimeError, match="out of range"):
            F.embedding(
                torch.tensor([wrong]), random_packed("Q4_0", (20, 64), torch.float32, "cpu")
            )


def test_opcheck():
    x, weight, bias, _ = problem("GPTQ", 3, 20, 200)
    torch.library.opcheck(ops.packed_linear.default, (x, *weight, bias))
    torch.library.opcheck(ops.packed_rows.default, (torch.tensor([3, 1]), *weight, torch.half))


STAY_PACKED = {
    "cast": lambda w: w.double(),
    "transpose": lambda w: w.mT.contiguous(),
    "permute": lambda w: w.permute(0, 2, 1),
    "expert": lambda w: w[-1],
    "rows": lambda w: w[:, 3:19:2],
    "columns of the transpose": lambda w: w.mT[..., 5:],
    "stack": lambda w: torch.stack([w[1], w[0], w[1]]),
    "join": lambda w: torch.cat([w, w[:, :16], w], 1),
    "join whole tiles": lambda w: torch.cat([w[0, :16], w[0]]),
    "copy": lambda w: pickle.loads(pickle.dumps(copy.deepcopy(torch.nn.Parameter(w)))),
}
GIVE_FLOATS = {
    "lookup": lambda w: F.embedding(torch.tensor([[3, 0]]), w[0]),
    "index": lambda w: w[0][torch.tensor([-1, 2])],
    "index experts": lambda w: w[torch.tensor([1])],
    "columns": lambda w: w[..., 5:],
    "no rows": lambda w: w[:, :0],
    "split": lambda w: w.split(7, 1)[1],
    "join columns": lambda w: torch.cat([w, w], 2),
    "join other orders": lambda w: torch.cat([w[0], w[1]]),
    "join floats": lambda w: torch.cat([w[0], torch.ones(1, 256)]),
    "product": lambda w: F.linear(torch.ones(2, 3, 256), w[0], torch.ones(21)),
    "product the other way": lambda w: torch.ones(2, 21) @ w[0],
    "scaled product": lambda w: torch.addmm(torch.ones(21), torch.ones(2, 256), w[0].T, alpha=2),
    "zeros": lambda w: w.new_zeros(2),
    "sum": lambda w: w.sum(1),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", STAY_PACKED | GIVE_FLOATS)
def test_a_packed_tensor_reads_as_its_floats(name, mode):
    function = (STAY_PACKED | GIVE_FLOATS)[name]
    packed = random_packed("GPTQ", (2, 21, 256), torch.float32, "cpu")
    floats = torch.stack([random_codes(SCHEMES["GPTQ"], 21, 256, n).floats() for n in range(2)])
    with mode():
        result, expected = function(packed), function(floats)
    assert isinstance(result, PackedTensor) == (name in STAY_PACKED)
    torch.testing.assert_close(result + 0, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.zero_(),
        lambda w: w.data.add_(1),
        lambda w: w.__setitem__((0, 0), 1),
        lambda w: torch.zeros(16, 32, out=w),
        lambda w: setattr(w, "data", torch.zeros(16, 32)),
        lambda w: w[:, :8].zero_(),
        lambda w: w[:4].zero_(),
        lambda w: w[3].data.mul_(2),
        lambda w: w.view(-1).__setitem__(5, 1),
        lambda w: w.reshape(2, -1).T[1:].detach().fill_(1),
        lambda w: w.chunk(2, dim=1)[1].copy_(torch.ones(16)),
        lambda w: torch.nn.init.normal_(w.diagonal()),
        lambda w: torch._foreach_add_(w.unbind(), 1),
        lambda w: torch.zeros(32, out=w[0]),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_packed_tensor_is_read_only(change, mode):
    weight = random_packed("Q4_0", (16, 32), torch.float32, "cpu")
    with mode(), pytest.raises(RuntimeError, match="cannot be changed"):
        change(weight)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_view_of_a_packed_tensor_reads_as_floats_and_its_copies_can_be_written(mode):
    weight = random_packed("Q4_0", (16, 32), torch.float32, "cpu")
    expected = weight.floats()[:, 3:9]
    with mode():
        view = weight[:, 3:9]
        assert view.tolist() == view.numpy().tolist() == expected.tolist()
        assert f"{view[0, 0]:.3f}" == f"{expected[0, 0]:.3f}"
        assert not view.numpy().flags.writeable
        copies = view.clone(), view.contiguous(), view * 1, view.double(), copy.deepcopy(view)
        for each in (*copies, view.reshape(-1).view(16, 6), pickle.loads(pickle.dumps(view))):
            assert torch.equal(each.neg_().float(), -expected)


def test_packed_data_takes_the_place_of_a_packed_tensors_own():
    weight = torch.nn.Parameter(random_packed("Q5_1", (16, 32), torch.float32, "cpu"), False)
    weight.data = other = random_packed("NF4", (20, 64), torch.bfloat16, "cpu")
    assert (weight.shape, weight.dtype) == ((20, 64), torch.bfloat16)
    assert torch.equal(weight.floats(), other.floats())


def test_gradients_pass_through_a_packed_weight():
    x, weight, _, floats = problem("NF4", 2, 20, 64)
    pool = LoraPool.pack([[LoraWeights(torch.randn(4, 64), torch.randn(20, 4), 1.0)]])
    rows = RowTable.from_ids([0, -1], pool)
    ours, expected = (
        torch.autograd.grad(batched_lora(x.requires_grad_(), w, pool, rows).square().sum(), x)[0]
        for w in (PackedTensor(weight, x.dtype), floats)
    )
    assert relative_error(ours, expected) < 1e-5
