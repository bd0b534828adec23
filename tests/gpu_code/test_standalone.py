"""The CUDA sources in emulation and the CPU kernels, on the shared cases, under sanitizers."""

import shutil
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import (
    DTYPES,
    ISAS as HOST_ISAS,
    LORA_CASES,
    ROUTE_CASES,
    SORT_CASES,
    assert_close,
    route_problem,
    sort_problem,
    with_non_finite_values,
)
from standalone import CSRC, EMULATOR, HARNESS, TOOLCHAIN, Crash, Program, build

from ctx2lora_kernels import LoraPool, LoraWeights, route, sort_by_expert
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.weight import pack
from ctx2lora_kernels.testing.cases import LoraProblem
from ctx2lora_kernels.testing.packed_cases import SCHEMES, random_codes

ISAS = ["portable"] if EMULATOR else HOST_ISAS


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    sources = [path for path in CSRC.glob("cpu/**/*.cpp") if path.parent.name != "bindings"]
    cpu = build(tmp_path_factory.mktemp("cpu"), [*sources, HARNESS / "cpu_main.cpp"])
    programs = {isa: Program(cpu, isa=isa) for isa in ISAS}
    if TOOLCHAIN != "gcc":  # the rest emulates hardware, which one compiler is enough for
        return programs
    cuda = build(tmp_path_factory.mktemp("cuda"), [HARNESS / "cuda_main.cpp"])
    wide = build(
        cpu.parent,
        [CSRC / "cpu/simd/isa/isa_portable.cpp"],
        defines=["-DCTX2LORA_LANES=16"],
        name="wide",
    )
    programs["16 lanes"] = Program(wide, isa="portable")
    return programs | {"cuda": Program(cuda), "cuda backwards": Program(cuda, backwards=True)}


def check_lora(program, case, dtype=torch.float32, zero_base=False, **options):
    problem = LoraProblem(LORA_CASES[case], dtype, zero_base=zero_base)
    outs, launches = program.lora(problem, **options)
    for out, expected in zip(outs, problem.expected(), strict=True):
        assert_close(out, expected, dtype)
    return launches


def check_route(program, case, dtype=torch.float32):
    logits, k, options = route_problem(case, 8, dtype, "cpp")
    weights, ids = program.route(logits, k, **options)
    expected = route(logits.double(), k, **options, backend="reference")
    assert torch.equal(ids, expected[1])
    torch.testing.assert_close(weights.double(), expected[0], rtol=1e-5, atol=0)


def check_sort(program, case):
    ids, experts = sort_problem(case, "cpp")
    for ours, expected in zip(
        program.sort(ids, experts), sort_by_expert(ids, experts, backend="reference"), strict=True
    ):
        assert torch.equal(ours, expected)


@pytest.mark.parametrize("case", LORA_CASES)
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "split-K"])
def test_cuda_lora(programs, case, fused):
    for dtype in DTYPES:
        assert check_lora(programs["cuda"], case, dtype, fused=fused) == (1 if fused else 2)
    # A hint that is too low is what a graph replays with after a higher rank is loaded.
    check_lora(programs["cuda backwards"], case, zero_base=True, fused=fused, rank_hint=1)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "split-K"])
@pytest.mark.parametrize("damage", ["table", "rows"])
def test_cuda_lora_with_a_damaged_table_touches_nothing(programs, damage, fused):
    p = LoraProblem(LORA_CASES["aligned group"], torch.float32, zero_base=True)
    (p.pool.table[..., 1:5] if damage == "table" else p.rows.segments.ids).fill_(2**30)
    assert not any(out.any() for out in programs["cuda"].lora(p, fused)[0])


@pytest.mark.parametrize("case", LORA_CASES)
@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
def test_cpu_lora(programs, case, isa):
    for dtype in DTYPES:
        check_lora(programs[isa], case, dtype)


@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
@pytest.mark.parametrize(("rank", "max_rank"), [(1, 1), (13, 13), (5, 16), (16, 16), (70, 70)])
def test_cpu_stacked(programs, isa, rank, max_rank):
    torch.manual_seed(0)
    for dtype, (rows, inputs, width) in product(DTYPES, [(1, 13, 7), (3, 64, 48), (41, 130, 69)]):
        a, b = torch.randn(2, max_rank, inputs).to(dtype), torch.randn(2, width, max_rank).to(dtype)
        x = torch.randn(rows, inputs).to(dtype)
        out = programs[isa].run(
            "stacked", dtype, x=x, a=a, b=b, rows=rows, inputs=inputs, width=width, rank=rank,
            max_rank=max_rank, order=torch.randperm(rows).int(), out=x.new_zeros(rows, width),
            shrunk=torch.zeros(rows, max_rank),
        )["out"]  # fmt: skip
        assert_close(
            out, x.double() @ a[1, :rank].double().T @ b[1, :, :rank].double().T / 2, dtype
        )


@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
@pytest.mark.parametrize("sizes", [(1, 13, 7, 1), (70, 200, 69, 17)], ids=str)
def test_cpu_factor_gradients(programs, isa, sizes):
    tokens, inputs, width, rank = sizes
    shapes = (tokens, inputs), (tokens, width), (rank, inputs), (width, rank)
    x, grad, a, b = (torch.randn(shape).bfloat16().double() for shape in shapes)
    pool, size = LoraPool.pack([[LoraWeights(a, b)]], dtype=torch.bfloat16), a.numel() + b.numel()
    result = programs[isa].run(
        "factor_gradients", torch.bfloat16, x=x.bfloat16(), grad=grad.bfloat16(), tokens=tokens,
        inputs=inputs, width=width, factors=pool.factors, pool_size=len(pool.factors),
        table=pool.table, result=torch.zeros(size), size=size,
    )["result"]  # fmt: skip
    expected = torch.cat([((grad @ b).T @ x).flatten(), (grad.T @ x @ a.T).flatten()])
    assert_close(result, expected, torch.float32)


@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
@pytest.mark.parametrize(("tokens", "width"), [(2, 1), (67, 20), (131, 48)])
def test_cpu_row_attention(programs, isa, tokens, width):
    q, k, v, grad = (torch.randn(1, heads, tokens, width) for heads in (2, 1, 1, 2))
    mask = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(-40)
    outs = {"out": 0 * q, "dq": 0 * q, "dk": 0 * k, "dv": 0 * v}
    found = programs[isa].run(
        "row_attention", tokens=tokens, width=width, q=q, k=k, v=v, grad=grad, mask=mask, **outs
    )
    wide = [each.double().requires_grad_() for each in (q, k, v)]
    out = F.scaled_dot_product_attention(*wide, mask, scale=0.25, enable_gqa=True)
    for name, expected in zip(outs, (out, *torch.autograd.grad(out, wide, grad)), strict=True):
        assert_close(found[name], expected, torch.float32)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("isa", ISAS)
def test_cpu_packed(programs, scheme, isa):
    inputs = 256 if SCHEMES[scheme].scales == torch.int8 else 269
    codes = random_codes(SCHEMES[scheme], 83, inputs, 0)
    kind = DTYPES.index(codes.scales.dtype) if codes.units is None else 0
    for tokens, rounds in product((1, 6, 13, 35), {False, pack(codes).supports_int8_activations}):
        x, weight = (
            torch.randn(tokens, inputs).bfloat16(),
            pack(codes)._replace(int8_activations=rounds),
        )
        done = programs[isa].run(
            "packed", x.dtype, **weight._asdict(), scale_dtype=kind, x=x, tokens=tokens,
            out=x.new_zeros(tokens, 83), last_row=torch.zeros(inputs),
        )  # fmt: skip
        assert_close(done["out"], reference_product(x.double(), weight, None), x.dtype)
        torch.testing.assert_close(done["last_row"], codes.floats()[-1])


@pytest.mark.parametrize("case", ROUTE_CASES)
@pytest.mark.parametrize("name", ["cuda", "cuda backwards", "16 lanes", *ISAS])
def test_route(programs, case, name):
    for dtype in DTYPES:
        check_route(programs[name], case, dtype)
    logits, k, options = with_non_finite_values(*route_problem(case, 6, torch.float32, "cpp"))
    expected = route(logits, k, **options, backend="reference")
    torch.testing.assert_close(programs[name].route(logits, k, **options), expected, equal_nan=True)


@pytest.mark.parametrize("case", SORT_CASES)
@pytest.mark.parametrize("name", ["cuda", "cuda backwards", "portable"])
def test_sort(programs, case, name):
    check_sort(programs[name], case)


@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim", "block_size", "position", "tokens", "window"),
    [
        (1, 1, 1, 1, 0, 1, 0),
        (7, 1, 26, 16, 1103, 1, 0),
        (6, 2, 20, 5, 33, 77, 19),
        (2, 2, 64, 16, 0, 16, 0),
    ],
)
def test_cpu_paged_attention(
    programs, isa, heads, key_heads, head_dim, block_size, position, tokens, window
):
    torch.manual_seed(0)
    length, dtype = position + tokens, torch.bfloat16
    table = torch.randperm(-(-length // block_size))
    cache = torch.randn(len(table), key_heads, 2, block_size, head_dim).to(dtype)
    queries = torch.randn(tokens, heads, head_dim).to(dtype)
    out = programs[isa].run(
        "attention", dtype, heads=heads, key_heads=key_heads, head_dim=head_dim,
        block_size=block_size, position=position, tokens=tokens, window=window,
        cache=cache, block_table=table.int(), queries=queries, out=torch.zeros_like(queries),
    )["out"]  # fmt: skip
    keys, values = cache[table].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].double()
    distance = torch.arange(position, length)[:, None] - torch.arange(length)
    mask = (distance >= 0) & (distance < (window or length))
    expected = F.scaled_dot_product_attention(
        queries.transpose(0, 1).double(), keys, values, mask, scale=0.25, enable_gqa=True
    )
    assert_close(out, expected.transpose(0, 1), dtype)


@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
@pytest.mark.parametrize(
    ("heads", "key", "value", "taps", "tokens", "kept"),
    [(1, 7, 5, 2, 1, 0), (3, 20, 70, 4, 37, 16), (2, 128, 128, 4, 2, 1)],
)
def test_cpu_recurrent_layers(programs, isa, heads, key, value, taps, tokens, kept):
    columns = 2 * key + heads * value
    x, weight = torch.randn(tokens, columns), torch.randn(columns, taps)
    history, states = torch.randn(3, taps - 1, columns), torch.randn(3, heads, key, value)
    (beta, dt), (a_log, dt_bias) = torch.randn(2, tokens, heads), torch.randn(2, heads)
    found = programs[isa].run(
        "recurrent", heads=heads, key_width=key, value_width=value, taps=taps, tokens=tokens,
        kept=kept, x=x, weight=weight, history=history, mixed=torch.zeros_like(x), beta=beta, dt=dt,
        a_log=a_log, dt_bias=dt_bias, states=states, out=torch.zeros(tokens, heads, value),
    )  # fmt: skip
    inputs = torch.cat([history[0], x])
    assert torch.equal(found["history"][1], inputs[tokens:])
    assert torch.equal(found["history"][2], inputs[kept : kept + taps - 1])
    mixed = F.silu((inputs.double().unfold(0, taps, 1) * weight).sum(-1))
    queries, keys, values = mixed.split([key, key, heads * value], 1)
    decays = (-a_log.double().exp() * F.softplus(dt.double() + dt_bias)).exp()
    state, close = states[0].double(), partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    for token in range(tokens):
        if token == kept:
            close(found["states"][2].double(), state)
        q, k = (
            each[token] / (each[token].square().sum() + 1e-6).sqrt() for each in (queries, keys)
        )
        state = state * decays[token, :, None, None]
        error = (values[token].view(heads, value) - k @ state) * beta[token, :, None].sigmoid()
        state = state + k[:, None] * error[:, None]
        close(found["out"][token].double(), q @ state / key**0.5)
    close(found["states"][1].double(), state)


@pytest.mark.parametrize("isa", [*ISAS, "16 lanes"])
def test_cpu_sampling(programs, isa):
    """Each cutoff is at its tightest, so that it leaves only the likeliest token."""
    for count, cutoff in product((1, 16, 1003), ({"min_p": 1}, {"top_k": 1}, {"top_p": 0})):
        logits, settings = torch.randn(count), {"min_p": 0, "top_k": 0, "top_p": 1} | cutoff
        found = programs[isa].run("sample", logits=logits, count=count, id=-1, **settings)
        assert found["id"] == logits.argmax()


def planted(folder, file, old, new):
    csrc = shutil.copytree(CSRC, folder / "csrc")
    text = (csrc / "cuda" / file).read_text()
    assert old in text
    (csrc / "cuda" / file).write_text(text.replace(old, new, 1))
    return Program(build(folder, [HARNESS / "cuda_main.cpp"], csrc))


def test_a_planted_out_of_bounds_access_is_caught(tmp_path):
    program = planted(tmp_path, "lora.cuh", "first < p_.num_inputs;", "first <= p_.num_inputs;")
    with pytest.raises(Crash, match="heap-buffer-overflow"):
        check_lora(program, "odd sizes")


@pytest.mark.parametrize(
    ("file", "barrier", "check", "case"),
    [
        ("lora.cuh", "__syncthreads();", check_lora, "low ranks"),
        ("route.cuh", "__syncwarp();\n  if", check_route, "deepseek-v3"),
    ],
    ids=["block", "warp"],
)
def test_a_removed_barrier_is_caught(tmp_path, file, barrier, check, case):
    program = planted(tmp_path, file, barrier, barrier.partition(";")[2])
    with pytest.raises(AssertionError):
        check(program, case)
