"""What the compilers make of the products with packed weights."""

import re
from functools import partial
from itertools import count, product
from unittest.mock import patch

import pytest
import torch
import triton
from candidates import forcing
from compiled_code import (
    adapters,
    assert_sound,
    faults,
    meta,
    overwrites_an_operand_in_flight,
    packed_on_meta,
    product_loops,
    with_every_choice,
)

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora import triton_batched
from ctx2lora_kernels.moe import triton_expert_mlp
from ctx2lora_kernels.quant import triton_linear
from ctx2lora_kernels.quant.weight import stack

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

BF16, FP16 = torch.bfloat16, torch.float16
# The most instructions for each weight and thread in the candidate's loop, for one token on sm_90.
# The plain loop has 9 to 13.
INSTRUCTIONS = {
    "Q4_0": 3.8,
    "GPTQ": 4.2,
    "Q4_K": 4.6,
    "MXFP4": 4.6,
    "NF4": 5.1,
    "W8A8": 4.9,
    "Q8_0": 4.9,
    "Q6_K": 5.3,
    "block FP8": 5.5,
}


def run_linear(scheme, tokens, dtype):
    weight, x = packed_on_meta(scheme, 256, 2048), meta(tokens, 2048, dtype=dtype)
    triton_linear.linear(x, weight, meta(256, dtype=dtype))


def run_projections(schemes, tokens, dtype):
    weights = [packed_on_meta(scheme, 256, 2048) for scheme in schemes]
    x, biases = meta(tokens, 2048, dtype=dtype), [meta(256, dtype=dtype)] * len(schemes)
    triton_batched.try_one_launch(x, weights, biases, adapters(tokens, dtype, 16))


def run_experts(scheme, tokens, dtype):
    """Each of two experts gets about `tokens` pairs."""
    weight, ids = packed_on_meta(scheme, 256, 2048), meta(tokens, 2, dtype=torch.int64)
    experts = stack([weight._replace(table=None)] * 2)._replace(table=weight.table)
    pairs = Segments(ids, meta(2 * tokens, dtype=torch.int32), meta(3, dtype=torch.int32))
    x = meta(tokens, 2048, dtype=dtype)
    triton_expert_mlp.experts_up(x, experts, None, pairs, True, adapters(8, dtype, 8))


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [*product(["Q4_K", "NF4", "block FP8"], [BF16]), ("GPTQ", FP16), ("Q6_K", torch.float32)],
    ids=str,
)
def test_the_plain_product(compiled, scheme, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "register_tiles", lambda *_: ())
    with_every_choice(partial(run_linear, scheme, 8, dtype), "packed product")
    expected = [f"triton_linear.{name}_kernel" for name in ("matmul", "sum_splits", "dequantize")]
    expected += ["triton_linear.reorder_kernel"] if scheme == "GPTQ" else []
    if scheme in ("Q4_K", "NF4", "Q6_K"):  # which take the most registers and shared memory
        with_every_choice(partial(run_experts, scheme, 64, dtype), "expert layer")
        expected += ["triton_tile_table.tile_table_kernel", "triton_expert_lora.shrink_kernel"]
        expected += ["triton_expert_kernels.project_kernel"]
    assert_sound(compiled, dtype, tmp_path, expected)


def loop_faults(loop, scheme, tile, architecture):
    ops = [re.sub(r"^@\S+ ", "", line).split()[0] for line in loop.splitlines()]
    each = len(ops) * 32 * tile.warps / (tile.block_n * tile.block_k)
    print(f"sm_{architecture}, {scheme}, {tile[:3]}: {each:.1f} instructions a weight")
    # Other tiles have more of x to move for each weight, and other cards more products to issue.
    allowance = (tile.block_m / tile.block_n > 1 / 8) * 1.75 + (architecture != 90)
    if each > INSTRUCTIONS[scheme] + allowance:
        yield f"{each:.1f} instructions a weight"
    if {90: "HGMMA", 100: "UTCHMMA"}.get(architecture, " HMMA") not in " ".join(ops):
        yield "other tensor-core instructions"
    if any(re.match(r"LDG\b", op) for op in ops):
        yield "a load that is not pipelined"
    # Only x may be stored in shared memory, to be reordered.
    widths = [re.search(r"\.U?(8|16|64|128)\b", op) for op in ops if op.startswith("STS")]
    stored_bits = sum(int(width[1]) if width else 32 for width in widths) * 32 * tile.warps
    if stored_bits > 16 * tile.block_m * tile.block_k or re.search("STSM|LDSM", loop):
        yield "a round trip through shared memory"
    if architecture == 90 and re.findall(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", loop) != ["0x0"]:
        yield "not exactly one wait for the tensor cores"


def check_candidate(compiled, folder, run, schemes, tokens, dtype, index=0):
    """Compiles a caller with the candidate's tile of that index, and chained where it can be."""
    card, offer, offered = tuning.current_card(), tuning.register_tiles, []

    def one_tile(*sizes):
        offered.append(offer(*sizes)[index])
        return (offered[-1],)

    names = ["decoding in registers"]
    names += ["dependent launch"] if card.architecture >= 90 and run != run_experts else []
    compiled.clear()
    with patch.object(tuning, "register_tiles", one_tile), forcing(*names, card=card):
        run(schemes if run == run_projections else schemes[0], tokens, dtype)
    (tile,) = offered
    found, loops = [], []
    for name, kernel in compiled.values():
        found += faults(name, kernel, dtype, folder)
        if name.endswith(("matmul_kernel", "project_kernel")):
            loops += [loop for loop in product_loops(kernel, folder) if loop.count("PRMT") >= 32]
    for scheme, loop in zip(schemes, loops, strict=True):
        found += loop_faults(loop, scheme, tile, card.architecture)
    return [f"{run.__name__} {schemes} {tile[:3]} {dtype}: {fault}" for fault in found]


@pytest.mark.parametrize(
    ("run", "schemes", "tokens", "dtype"),
    [
        (run_linear, ["NF4"], 64, FP16),
        (run_linear, ["block FP8"], 1, BF16),
        (run_projections, ["Q4_K", "Q6_K"], 1, BF16),
        (run_experts, ["MXFP4"], 8, BF16),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_weight_stays_in_registers(compiled, run, schemes, tokens, dtype, tmp_path):
    assert not check_candidate(compiled, tmp_path, run, schemes, tokens, dtype)


@pytest.mark.parametrize(("in_flight", "is_a_race"), [(0, False), (1, True)])
def test_a_planted_race_for_an_operand_is_found(in_flight, is_a_race):
    code = [
        "LDS.64 R40, [R2]",
        "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR16], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {in_flight:#x}",
        "@P0 BRA 0x0",
        "EXIT",
    ]
    assert overwrites_an_operand_in_flight(dict(zip(count(0, 16), code))) == is_a_race


@pytest.mark.parametrize("scheme", INSTRUCTIONS)
def test_every_register_tile(compiled, scheme, tmp_path):
    """It is too slow for CI, so `make release-check` runs it."""
    cases = [(run_linear, 1, BF16), (run_linear, 32, FP16), (run_linear, 64, BF16)]
    if scheme in ("GPTQ", "Q6_K"):
        cases += [(run_projections, 1, FP16, 1), (run_projections, 64, BF16)]
        cases += [(run_experts, 8, BF16, 1), (run_experts, 64, BF16)]
    check = partial(check_candidate, compiled, tmp_path)
    found = [fault for run, *sizes in cases for fault in check(run, [scheme], *sizes)]
    assert not found, "\n".join(found)
