"""What the compilers make of the GPU kernels. Nothing here runs them."""

import re
import subprocess
from importlib.util import find_spec
from itertools import product

import pytest
import torch
import triton
import triton.language as tl
from kernel_cases import DTYPES, ROUTE_CASES
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ctx2lora_kernels import route, sort_by_expert
from ctx2lora_kernels.expert_mlp import ExpertLora, SortedPairs
from ctx2lora_kernels.pool import Entry
from ctx2lora_kernels.rows import LoraArgs
from ctx2lora_kernels.triton_kernels import expert_mlp, lora

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

# Code for sm_80 also runs on sm_86 and sm_89, which have the least.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
ON_TENSOR_CORES = {
    "lora_prefill.shrink",
    "lora_prefill.expand",
    "expert_kernels.shrink",
    "expert_kernels.project",
}
INDEX_KERNELS = {"routing.route_kernel", "sorting.sort_kernel"}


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
    if name not in INDEX_KERNELS and (narrow := narrow_loads(ptx)):
        yield f"{narrow} scalar loads"
    if name in ON_TENSOR_CORES and not re.search(
        r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx
    ):
        yield "no tensor-core instructions"


def narrow_loads(ptx):
    """Loads of one 16-bit value. Wider scalars are the tables' entries."""
    return len(re.findall(r"ld\.global(?:\.[a-zA-Z][\w:]*)*?(?<!\.v2)(?<!\.v4)\.[bu]16\b", ptx))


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
    return LoraArgs(meta(1 << 24, dtype=dtype), table, 1, ids, order, starts, rank)


# The pool has the model's dtype, or fp32 on request.
DTYPE_PAIRS = [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float32)]


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_lora(compiled, dtype, pool_dtype, tmp_path):
    groups = [[4096], [14336, 14336], [4096, 1024, 1024]]
    for (rows, length), rank, widths in product([(8, 1), (32, 16), (4, 512)], [16, 64], groups):
        outs = [meta(rows, length, width, dtype=dtype) for width in widths]
        lora.add_deltas(
            outs, meta(rows, length, 4096, dtype=dtype), adapters(rows, pool_dtype, rank)
        )
    expected = [
        "lora_decode.fused",
        "lora_decode.shrink",
        "lora_decode.expand",
        "lora_prefill.shrink",
        "lora_prefill.expand",
    ]
    assert_sound(compiled, pool_dtype, tmp_path, expected)


@pytest.mark.parametrize(("dtype", "pool_dtype"), DTYPE_PAIRS, ids=str)
def test_triton_experts(compiled, dtype, pool_dtype, tmp_path):
    for tokens, transposed, biased, adapted in product([8, 2048], *[[False, True]] * 3):
        ids, topk_weights = meta(tokens, 8, dtype=torch.int64), meta(tokens, 8, dtype=torch.float32)
        pairs = SortedPairs(ids, meta(tokens * 8, dtype=torch.int32), meta(129, dtype=torch.int32))
        pool = ExpertLora(*adapters(8, pool_dtype, 8)[:4]) if adapted else None
        weight = meta(128, 2048, 2048, dtype=dtype)
        stack = (
            weight.mT if transposed else weight,
            meta(128, 2048, dtype=dtype) if biased else None,
        )
        expert_mlp.experts_up(meta(tokens, 2048, dtype=dtype), *stack, pairs, True, pool)
        expert_mlp.experts_down(
            meta(tokens * 8, 2048, dtype=dtype), *stack, pairs, topk_weights, pool
        )
    assert_sound(
        compiled,
        pool_dtype,
        tmp_path,
        ["expert_kernels.shrink", "expert_kernels.project", "expert_kernels.weighted_sum"],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_triton_routing(compiled, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.backends._INTERPRETED", True)  # admits meta tensors
    for count, k, options in ROUTE_CASES.values():
        bias = meta(count, dtype=torch.float32) if options.get("bias") else None
        ids = route(meta(5, count, dtype=dtype), k, **options | {"bias": bias}, backend="triton")[1]
        sort_by_expert(ids, count, backend="triton")
    assert_sound(compiled, dtype, tmp_path, INDEX_KERNELS)


@pytest.mark.parametrize("compiled", [90], indirect=True)
@pytest.mark.parametrize("size", [1, 13])
def test_triton_compiles_sizes_that_it_specialises(compiled, size):
    """A size of 1 turns into a constant, which the interpreter never shows."""
    half = torch.bfloat16
    for length, rank in [(1, 8), (1, 64), (40, 8)]:
        outs = [meta(1, length, width, dtype=half) for width in (size, 16, 1)]
        lora.add_deltas(outs, meta(1, length, size, dtype=half), adapters(1, half, rank))
    ids = meta(1, 1, dtype=torch.int64)
    pairs = SortedPairs(ids, meta(1, dtype=torch.int32), meta(2, dtype=torch.int32))
    x, pool = meta(1, size, dtype=half), ExpertLora(*adapters(1, half, 8)[:4])
    expert_mlp.experts_up(x, meta(1, 2 * size, size, dtype=half), None, pairs, True, pool)
    expert_mlp.experts_down(
        x, meta(1, size, size, dtype=half), None, pairs, meta(1, 1, dtype=half), pool
    )
    assert len({name for name, _ in compiled.values()}) == 8


def test_the_checks_catch_scalar_loads_and_plain_tf32(compiled, tmp_path, monkeypatch):
    odd = torch.bfloat16
    lora.add_deltas([meta(1, 4097, dtype=odd)], meta(1, 4097, dtype=odd), adapters(1, odd, 8))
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
        assert re.search(r"LDG\.E\.128", code), code.split()[0]
        assert not re.search(r"(LDG|STG)\.E\.U16", code), code.split()[0]
