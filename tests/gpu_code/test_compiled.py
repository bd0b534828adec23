"""What the compilers make of the GPU kernels. Nothing here runs them."""

import math
import re
import subprocess
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product

import pytest
import torch
import triton
import triton.language as tl
from kernel_cases import DTYPES, ROUTE_CASES
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ctx2lora_kernels import SlotTable, route, sort_by_expert
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.checksum import checksums_op
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.tuning_table import Card, trying
from ctx2lora_kernels.layers import triton_sampling
from ctx2lora_kernels.layers.sampling import Sampling
from ctx2lora_kernels.lora import triton_batched, triton_stacked
from ctx2lora_kernels.lora.pool import Entry
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.weight import PARTS, Weight, pack, stack
from ctx2lora_kernels.step import gpu
from ctx2lora_kernels.testing.packed_cases import SCHEMES, random_codes
from ctx2lora_kernels.testing.step_cases import StepCase, StepProblem

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

# The most for one block on an A100, an RTX 4090, an H100, a B200 and an RTX 5090.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
ON_TENSOR_CORES = {
    "triton_prefill.shrink_kernel",
    "triton_prefill.expand_kernel",
    "triton_prefill.fused_kernel",
    "triton_paged.paged_attention_kernel",
    "triton_expert_kernels.shrink_kernel",
    "triton_expert_kernels.project_kernel",
    "triton_linear.matmul_kernel",
    "triton_stacked.shrink_kernel",
    "triton_stacked.expand_kernel",
}
INDEX_KERNELS = {"triton_routing.route_kernel", "triton_sorting.sort_kernel"}


class NoDevice:
    """A driver that gives Triton's own launch path a target to specialise and compile for."""

    def __init__(self, architecture):
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """The kernels that the test's calls would have launched. Meta tensors count as aligned."""
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = (
            f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}",
            kernel,
        )

    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.runtime.driver, "_active", NoDevice(request.param))
    monkeypatch.setattr(tuning, "current_card", lambda: Card("", 132, SHARED_MEMORY[request.param]))
    monkeypatch.setattr("ctx2lora_kernels.core.backends._INTERPRETED", True)  # admits meta tensors
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    return kernels


def cuobjdump(*arguments):
    return subprocess.run(
        [triton.knobs.nvidia.cuobjdump.path, *arguments], capture_output=True, text=True, check=True
    ).stdout


def faults(name, kernel, dtype, folder):
    ptx = kernel.asm["ptx"]
    if kernel.metadata.shared > SHARED_MEMORY[kernel.metadata.target.arch]:
        yield f"{kernel.metadata.shared} bytes of shared memory"
    if re.search(r"inputPrecision = tf32 : tensor<[\dx]+xf32>", kernel.asm["ttir"]):
        yield "plain TF32"
    if dtype == torch.float32:
        return
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = cuobjdump("-res-usage", folder / "kernel.cubin")
    if "STACK:0 " not in usage:
        yield f"spills: {usage.split()[-7:]}"
    is_gather = name in INDEX_KERNELS or name == "triton_linear.reorder_kernel"
    if not is_gather and (narrow := narrow_loads(ptx)) > short_loads(kernel):
        yield f"{narrow} scalar loads"
    if name in ON_TENSOR_CORES and not re.search(
        r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx
    ):
        yield "no tensor-core instructions"


def narrow_loads(ptx):
    """Loads of one 16-bit value. Wider scalars are the tables' entries."""
    return len(re.findall(r"ld\.global(?:\.[a-zA-Z][\w:]*)*?(?<!\.v2)(?<!\.v4)\.[bu]16\b", ptx))


def short_loads(kernel):
    """Those with at most 16 bits for each thread, which cannot be wider."""
    loads = re.findall(
        r"tt\.load .*: tensor<([\dx]+)x!tt\.ptr<(?:b?f|i)(16|8)>", kernel.asm["ttgir"]
    )
    most = 16 * 32 * kernel.metadata.num_warps
    return sum(math.prod(map(int, shape.split("x"))) * int(bits) <= most for shape, bits in loads)


def assert_sound(kernels, dtype, folder, expected):
    assert {name for name, _ in kernels.values()} == set(expected)
    found = [
        f"{name} {kernel.src.constants}: {fault}"
        for name, kernel in kernels.values()
        for fault in faults(name, kernel, dtype, folder)
    ]
    assert not found, "\n".join(found)


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def adapters(rows, dtype, rank):
    table = meta(rows, 7, len(Entry._fields), dtype=torch.int64)
    ids, order, starts = (meta(size, dtype=torch.int32) for size in (rows, rows, rows + 1))
    return LoraArgs(meta(1 << 24, dtype=dtype), table, 1, Segments(ids, order, starts), rank)


def with_every_choice(call):
    """Once for each candidate that `ctx2lora tune` could pick."""
    with trying({}) as trial:
        call()
    for key, candidates in trial.asked.items():
        for candidate in candidates[1:]:
            with trying({key: candidate}):
                call()


# The pool has the model's dtype, or fp32 on request.
DTYPE_PAIRS = [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float32)]


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_lora(compiled, dtype, pool_dtype, tmp_path):
    groups = [[4096, 1024, 1024], [4096], [14336, 14336]]
    for rank, widths in product([16, 64], groups if pool_dtype == torch.bfloat16 else groups[:1]):
        x, *outs = (meta(4, 16, width, dtype=dtype) for width in (4096, *widths))
        with_every_choice(
            partial(triton_batched.add_deltas, outs, x, adapters(4, pool_dtype, rank))
        )
    expected = [
        f"triton_{path}.{part}_kernel"
        for path in ("decode", "prefill")
        for part in ("shrink", "expand")
    ]
    assert_sound(compiled, pool_dtype, tmp_path, ["triton_decode.fused_kernel", *expected])


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_experts(compiled, dtype, pool_dtype, tmp_path):
    """Transposed weights come with a bias, as in gpt-oss."""
    ids, topk_weights = meta(64, 8, dtype=torch.int64), meta(64, 8, dtype=torch.float32)
    pairs = Segments(ids, meta(512, dtype=torch.int32), meta(129, dtype=torch.int32))
    weight, x = meta(128, 2048, 2048, dtype=dtype), meta(512, 2048, dtype=dtype)
    stacks = [(Weight(weight), None), (Weight(weight.mT), meta(128, 2048, dtype=dtype))]
    pools = [adapters(8, pool_dtype, 8), *[None] * (dtype == pool_dtype)]
    for layer, pool in product(stacks, pools):
        with_every_choice(partial(triton_expert_mlp.experts_up, x[:64], *layer, pairs, True, pool))
        with_every_choice(
            partial(triton_expert_mlp.experts_down, x, *layer, pairs, topk_weights, pool)
        )
    expected = [
        f"triton_expert_kernels.{name}_kernel" for name in ("shrink", "project", "weighted_sum")
    ]
    assert_sound(compiled, pool_dtype, tmp_path, expected)


def run_stacked(tokens, rank, inputs, widths, dtype):
    slots = SlotTable(tokens, 8, device="meta").args
    a = [meta(8, 1, rank, inputs, dtype=dtype) for _ in widths]
    b = [meta(8, 1, width, rank, dtype=dtype) for width in widths]
    out, x = meta(tokens, sum(widths), dtype=dtype), meta(tokens, inputs, dtype=dtype)
    triton_stacked.shrink_and_expand(out, x, a, b, 0, slots)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_stacked(compiled, dtype, tmp_path):
    for tokens, rank in product([4, 4096], [16, 64] if dtype == torch.bfloat16 else [16]):
        with_every_choice(partial(run_stacked, tokens, rank, 4096, [4096, 1024, 1024], dtype))
    assert_sound(
        compiled, dtype, tmp_path, ["triton_stacked.shrink_kernel", "triton_stacked.expand_kernel"]
    )


def packed_on_meta(scheme, rows, inputs):
    return pack(random_codes(SCHEMES[scheme], rows, inputs, 0)).map(lambda t: t.to("meta"), PARTS)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        *product(["Q4_K", "NF4", "block FP8"], [torch.bfloat16]),
        ("GPTQ", torch.float16),
        ("Q6_K", torch.float32),
    ],
    ids=str,
)
def test_triton_packed(compiled, scheme, dtype, tmp_path):
    weight, x = packed_on_meta(scheme, 1024, 2048), meta(512, 2048, dtype=dtype)
    with_every_choice(partial(triton_linear.linear, x[:8], weight, meta(1024, dtype=dtype)))
    ids, pool = meta(64, 8, dtype=torch.int64), adapters(8, dtype, 8)
    pairs = Segments(ids, meta(512, dtype=torch.int32), meta(3, dtype=torch.int32))
    experts = stack([weight._replace(table=None)] * 2)._replace(table=weight.table)
    with_every_choice(
        partial(triton_expert_mlp.experts_up, x[:64], experts, None, pairs, True, pool)
    )
    expected = [f"triton_linear.{name}_kernel" for name in ("matmul", "sum_splits", "dequantize")]
    expected += [] if weight.order is None else ["triton_linear.reorder_kernel"]
    assert_sound(
        compiled,
        dtype,
        tmp_path,
        [*expected, "triton_expert_kernels.shrink_kernel", "triton_expert_kernels.project_kernel"],
    )


LLAMA = StepCase(
    32, 8, 128, 4096, 14336, layers=1, vocabulary=128_256, ranks=[16] * 4, is_plain=True
)
GEMMA = StepCase(8, 4, 256, 2560, 10240, 1024, 50.0, layers=1, vocabulary=256_000, ranks=[16] * 4)
STEPS = {
    "llama": (LLAMA, torch.bfloat16),
    "gemma": (GEMMA, torch.bfloat16),
    "qwen, in fp16": (
        replace(LLAMA, heads=14, key_heads=2, head_dim=64, hidden=896),
        torch.float16,
    ),
    "llama, in fp32": (LLAMA, torch.float32),
}
STEP_KERNELS = [
    "triton_fused.embed_norm_kernel",
    "triton_fused.add_norm_kernel",
    "triton_fused.rope_and_store_kernel",
]
STEP_KERNELS += [
    "triton_fused.gated_activation_kernel",
    "triton_paged.paged_attention_kernel",
    "triton_sampling.sample_kernel",
]
STEP_KERNELS += [
    "triton_sorting.sort_kernel",
    *(f"triton_prefill.{n}_kernel" for n in ("shrink", "expand", "fused")),
]


@pytest.mark.parametrize("model", STEPS)
def test_triton_step(compiled, model, tmp_path):
    case, dtype = STEPS[model]
    problem, sampled = StepProblem(case, dtype, "meta"), meta(64, dtype=torch.int64)
    for spans, has_adapters in product([[(40, 1)] * 16, [(0, 1024)] * 4], [True, False]):
        cache, step, pool = problem.arguments(spans)
        is_decode = spans[0][1] == 1
        options = gpu.Options(is_decode, sampled, sampled[:2] if is_decode else None)
        lora = pool if has_adapters else None
        call = partial(gpu.GpuProgram(problem.program).run, cache, step, lora, options)
        if dtype == torch.bfloat16:
            with_every_choice(call)
        logits = call()
        triton_sampling.sample(logits, Sampling(*meta(3, len(logits), dtype=torch.float64)))
    assert_sound(compiled, dtype, tmp_path, STEP_KERNELS)


@pytest.mark.parametrize("compiled", [90], indirect=True)
@pytest.mark.parametrize("options", [{"is_fused": True, "rotated": 96}, {"rotated": 64}], ids=str)
def test_views_and_a_partial_rotary_keep_wide_loads(compiled, options, tmp_path):
    """These are Phi-4-mini's heads, and GLM-4.5's, which have norms."""
    case = replace(LLAMA, is_plain="is_fused" in options, **options)
    problem = StepProblem(case, torch.bfloat16, "meta")
    gpu.GpuProgram(problem.program).run(*problem.arguments([(40, 1)] * 16), gpu.Options(True))
    names = ["triton_fused.rope_and_store_kernel", "triton_fused.gated_activation_kernel"]
    readers = {key: each for key, each in compiled.items() if each[0] in names}
    assert_sound(readers, torch.bfloat16, tmp_path, names)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_routing(compiled, dtype, tmp_path):
    for count, k, options in ROUTE_CASES.values():
        bias = meta(count, dtype=torch.float32) if options.get("bias") else None
        ids = route(meta(5, count, dtype=dtype), k, **options | {"bias": bias}, backend="triton")[1]
        sort_by_expert(ids, count, backend="triton")
    assert_sound(compiled, dtype, tmp_path, INDEX_KERNELS)


def test_triton_checksums(compiled, tmp_path):
    checksums_op("triton", [meta(4096, 4096, dtype=torch.bfloat16)], [8128])
    assert_sound(compiled, torch.bfloat16, tmp_path, ["triton_checksum.checksum_kernel"])


@pytest.mark.parametrize("compiled", [90], indirect=True)
@pytest.mark.parametrize("size", [1, 13])
def test_triton_compiles_sizes_that_it_specialises(compiled, size):
    """A size of 1 turns into a constant, which the interpreter never shows."""
    half = torch.bfloat16
    for length, rank in [(1, 8), (1, 64), (40, 8)]:
        outs = [meta(1, length, width, dtype=half) for width in (size, 16, 1)]
        triton_batched.add_deltas(outs, meta(1, length, size, dtype=half), adapters(1, half, rank))
    run_stacked(size, size, size, [size, 16, 1], half)
    ids = meta(1, 1, dtype=torch.int64)
    pairs = Segments(ids, meta(1, dtype=torch.int32), meta(2, dtype=torch.int32))
    x, pool = meta(1, size, dtype=half), adapters(1, half, 8)
    triton_expert_mlp.experts_up(
        x, Weight(meta(1, 2 * size, size, dtype=half)), None, pairs, True, pool
    )
    triton_expert_mlp.experts_down(
        x, Weight(meta(1, size, size, dtype=half)), None, pairs, meta(1, 1, dtype=half), pool
    )
    triton_linear.linear(x, packed_on_meta("W8A8", size, size), meta(size, dtype=half))
    triton_linear.rows(ids[0], packed_on_meta("GPTQ", size, size), half)
    case = StepCase(
        1, 1, 2 * size, size, size, 1, 3.0, 1, size, layers=1, vocabulary=size, ranks=[1]
    )
    problem = StepProblem(case, half, "meta")
    cache, step, pool = problem.arguments([(0, 1)])
    logits = gpu.GpuProgram(problem.program).run(cache, step, pool, gpu.Options(size == 1))
    triton_sampling.sample(logits, Sampling(*meta(3, 1, dtype=torch.float64)))
    assert len({name for name, _ in compiled.values()}) == 20


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_counts_cause_no_second_compilation(compiled):
    """Triton specialises an int inside a record, whatever `do_not_specialize` says."""
    half, tile = torch.bfloat16, tuning.FUSED_TILE
    for count in (1, 3, 16):  # of rows, of tokens in each and of slots, and the site
        lora, x = adapters(count, half, 16)._replace(site=count), meta(count**2, 64, dtype=half)
        tiled = triton_batched.TiledLora(x, (64,), lora, tile)
        tiled.shrink()
        tiled.expand((x,))
    assert len(compiled) == 2


def test_the_checks_catch_scalar_loads_and_plain_tf32(compiled, tmp_path, monkeypatch):
    odd = torch.bfloat16
    triton_batched.add_deltas(
        [meta(1, 4097, dtype=odd)], meta(1, 4097, dtype=odd), adapters(1, odd, 8)
    )
    plain_dot[(1,)](meta(256, dtype=torch.float32))
    found = [
        fault for name, kernel in compiled.values() for fault in faults(name, kernel, odd, tmp_path)
    ]
    assert any("scalar loads" in fault for fault in found)
    assert "plain TF32" in found


@triton.jit
def plain_dot(data):
    square = data + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(square, tl.dot(tl.load(square), tl.load(square)))


def loads_in_flight(code):
    """The most 16-byte loads with no arithmetic or branch between them."""
    return max(part.count("LDG.E.128") for part in re.split(r"\b(?:FFMA|BRA)\b", code))


@pytest.mark.parametrize("architecture", SHARED_MEMORY, ids="sm_{}".format)
def test_cuda_kernels(architecture):
    library = find_spec("ctx2lora_kernels._cuda")
    assert library, "the CUDA library was not built; is nvcc installed?"
    options = ("-arch", f"sm_{architecture}", library.origin)
    usage = re.findall(
        r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)", cuobjdump("-res-usage", *options)
    )
    assert (
        len(usage) == 3 * 2 * 3 + 3 + 1
    )  # LoRA by dtype and alignment, routing by dtype, the sort
    assert [name for name, stack, shared in usage if int(stack) or int(shared) > 48 * 1024] == []
    functions = cuobjdump("-sass", *options).split("Function : ")[1:]
    aligned = [code for code in functions if re.match(r"\S*lora_\S*Li[48]E", code)]
    assert len(aligned) == 3 * 3
    for code in aligned:
        assert loads_in_flight(code) >= 8, code.split()[0]
        assert not re.search(r"(LDG|STG)\.E\.U16", code), code.split()[0]
