"""Checks of what the compilers make of the GPU kernels. Nothing here runs a kernel."""

import math
import re
import subprocess

import torch
import triton
from kernel_cases import DTYPES

from ctx2lora_kernels import SlotTable
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.core.tuning_table import trying
from ctx2lora_kernels.lora import triton_stacked
from ctx2lora_kernels.lora.entries import Entry
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.weight import PARTS, pack
from ctx2lora_kernels.testing.packed_cases import SCHEMES, random_codes

# The most for one block on an A100, an RTX 4090, an H100, a B200 and an RTX 5090.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
ON_TENSOR_CORES = {
    "triton_adapters.shrink_kernel",
    "triton_adapters.expand_kernel",
    "triton_project.project_kernel",
    "triton_paged.paged_attention_kernel",
    "triton_expert_lora.shrink_kernel",
    "triton_expert_kernels.project_kernel",
    "triton_linear.matmul_kernel",
}
INDEX_KERNELS = {
    "triton_routing.route_kernel",
    "triton_sorting.sort_kernel",
    "triton_tile_table.tile_table_kernel",
}


def cuobjdump(*arguments):
    return subprocess.run(
        [triton.knobs.nvidia.cuobjdump.path, *arguments], capture_output=True, text=True, check=True
    ).stdout


def faults(name, kernel, dtype, folder):
    ptx = kernel.asm["ptx"]
    if kernel.metadata.shared > SHARED_MEMORY[kernel.metadata.target.arch]:
        yield f"{kernel.metadata.shared} bytes of shared memory"
    if (kernel.metadata.tmem_size or 0) > 512:  # ptxas then compiles the kernel to a trap
        yield f"{kernel.metadata.tmem_size} columns of tensor memory"
    if re.search(r"inputPrecision = tf32 : tensor<[\dx]+xf32>", kernel.asm["ttir"]):
        yield "plain TF32"
    if dtype == torch.float32:
        return
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = cuobjdump("-res-usage", folder / "kernel.cubin")
    if "STACK:0 " not in usage:
        yield f"spills: {usage.split()[-8:-6]}"
    is_gather = name in INDEX_KERNELS or name == "triton_linear.reorder_kernel"
    if not is_gather and (narrow := narrow_loads(ptx)) > short_loads(kernel) + gates(kernel):
        yield f"{narrow} scalar loads"
    if name in ON_TENSOR_CORES and not re.search(
        r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx
    ):
        yield "no tensor-core instructions"
    if kernel.metadata.launch_pdl and touches_memory_before_its_wait(sass(kernel, folder)):
        yield "a load or a store before the wait"
    has_register_operand = re.search(r"wgmma\.mma_async\S* {[^}]*}, {", ptx)
    if has_register_operand and overwrites_an_operand_in_flight(sass(kernel, folder)):
        yield "a register is overwritten while wgmma may still read it"


def sass(kernel, folder):
    """The kernel's instructions, by their addresses."""
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    text = cuobjdump("-sass", folder / "kernel.cubin")
    return {int(at, 16): op for at, op in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", text)}


def successors(code, at):
    """The addresses that can follow an instruction."""
    is_conditional, op = code[at].startswith("@"), unconditional(code[at])
    if op.startswith("BRA"):
        yield int(op.split()[-1], 16)
        is_conditional |= "," in op
    if is_conditional or not op.startswith(("BRA", "EXIT")):
        yield at + 16


def unconditional(op):
    return re.sub(r"^@\S+ ", "", op)


def touches_memory_before_its_wait(code):
    """Follows every path from the kernel's start to its `griddepcontrol.wait`."""
    seen, pending = set(), [0]
    while pending:
        if (at := pending.pop()) in seen or code[at].startswith("ACQBULK"):
            continue
        seen.add(at)
        if re.match(r"LDG|STG|ATOMG|REDG?\.", unconditional(code[at])):
            return True
        pending += successors(code, at)
    return False


def overwrites_an_operand_in_flight(code):
    """CUDA 12's ptxas may reuse the registers of wgmma's left operand before its group is awaited.

    This follows every path, with the registers of each group in flight. The last group is open.
    """
    seen, pending = set(), [(0, (frozenset(),))]
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        at, groups = state
        op = unconditional(code[at])
        if op.startswith("HGMMA"):
            if operand := re.match(r"\S+ R\d+, R(\d+)", op):
                groups = (*groups[:-1], groups[-1] | {int(operand[1]) + i for i in range(4)})
            groups += (frozenset(),) if "gsb0" in op else ()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", op):
            groups = groups[-1 - int(wait[1], 16) :]
        elif write := re.match(r"(\S+) (?:P\w, )?R(\d+)", op):
            count = 4 if re.search(r"\.(128|4)\b", write[1]) else 1 + ("64" in write[1])
            count += "WIDE" in write[1]
            if any(int(write[2]) + i in group for group in groups for i in range(count)):
                return True
        pending += ((each, groups) for each in successors(code, at))
    return False


def product_loops(kernel, folder):
    """The SASS of each loop that is pipelined: it copies asynchronously, and holds no other."""
    code, loops = sass(kernel, folder), []
    for end, text in code.items():
        if (target := re.search(r"\bBRA\b.* 0x([\da-f]+)", text)) and int(target[1], 16) < end:
            body = "\n".join(code[at] for at in code if int(target[1], 16) <= at <= end)
            if "LDGSTS" in body and "EXIT" not in body and not any(each in body for each in loops):
                loops.append(body)
    return loops


def narrow_loads(ptx):
    """Loads of one 16-bit value. Wider scalars are the tables' entries."""
    return len(re.findall(r"ld\.global(?:\.[a-zA-Z][\w:]*)*?(?<!\.v2)(?<!\.v4)\.[bu]16\b", ptx))


def gates(kernel):
    """The loads of what has one value for each head or token: sinks, and the delta rule's gates."""
    if kernel.name == "gated_delta_kernel":
        return 16
    return 2 * str(kernel.src.signature.get("sinks_ptr")).startswith("*")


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
        f"{name}: {fault}, with {kernel.src.constants}"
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


def with_every_choice(call, kernel=""):
    """Once for each choice that `ctx2lora tune` could pick, for kernels with that in their name."""
    with trying({}) as trial:
        call()
    for key, candidates in trial.asked.items():
        for candidate in candidates[1:] if kernel in key.kernel else ():
            with trying({key: candidate}):
                call()


# The pool has the model's dtype, or fp32 on request.
DTYPE_PAIRS = [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float32)]


def run_stacked(tokens, rank, inputs, widths, dtype):
    slots = SlotTable(tokens, 8, device="meta").args
    a = [meta(8, 1, rank, inputs, dtype=dtype) for _ in widths]
    b = [meta(8, 1, width, rank, dtype=dtype) for width in widths]
    out, x = meta(tokens, sum(widths), dtype=dtype), meta(tokens, inputs, dtype=dtype)
    triton_stacked.shrink_and_expand(out, x, a, b, 0, slots)


def packed_on_meta(scheme, rows, inputs):
    return pack(random_codes(SCHEMES[scheme], rows, inputs, 0)).map(lambda t: t.to("meta"), PARTS)
