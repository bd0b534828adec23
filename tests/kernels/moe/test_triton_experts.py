"""What is particular to the experts in Triton: the tile table, and the expand's extra steps."""

from dataclasses import replace

import pytest
import torch
from candidates import forcing
from kernel_cases import DTYPES, EXPERT_CASES, device_for

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable
from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.lora.row_table import LoraArgs, checked_lora_args, sort_rows
from ctx2lora_kernels.quant.weight import Weight
from ctx2lora_kernels.testing.cases import (
    EXPERT_TOLERANCE,
    TOLERANCE,
    ExpertCase,
    ExpertProblem,
    relative_error,
)

pytest.importorskip("triton")
from ctx2lora_kernels.moe.triton_expert_mlp import experts_up
from ctx2lora_kernels.moe.triton_tile_table import tile_pairs

pytestmark = pytest.mark.slow
DEVICE = device_for("triton")


def listed_tiles(ids, experts, lora=None):
    """Each tile that is not spare, as its expert and its pairs."""
    stack = Weight(torch.empty(experts, 1, 1, device="meta"))
    table = tile_pairs(ids.to(DEVICE), [stack], torch.float16, lora)
    rows = zip(table.headers.tolist(), table.pairs.tolist(), strict=True)
    return table, [(expert, pairs[:count]) for (expert, count), pairs in rows if count]


@pytest.mark.parametrize(
    ("tokens", "k", "used", "experts"), [(1, 3, 20, 20), (40, 2, 1, 6), (1100, 4, 3, 3)]
)
def test_tiles_hold_each_pair_once_and_are_as_few_as_can_be(tokens, k, used, experts):
    ids = torch.randint(used, (tokens, k), generator=torch.Generator().manual_seed(0))
    ids[1::9, 0], ids[2::9, 1] = -1, 2**32
    table, tiles = listed_tiles(ids, experts)
    keys = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten()
    assert len(table.pairs) <= tokens * k
    assert tiles == [
        (expert, pairs.tolist())
        for expert in keys.unique().tolist()
        for pairs in torch.where(keys == expert)[0].split(table.tile.block_m)
    ]


def rows_with(slots):
    pool = torch.empty(0, dtype=torch.float16)
    return LoraArgs(pool, pool, 0, sort_rows(slots, 3, torch.device(DEVICE)), 16)


def test_pairs_are_sorted_by_expert_and_then_by_adapter():
    slots = torch.tensor([2, 0, -1, 1, 0, 2] * 4)
    ids = torch.randint(2, (48, 2), generator=torch.Generator().manual_seed(0))
    order = [pair for _, pairs in listed_tiles(ids, 2, rows_with(slots))[1] for pair in pairs]
    keys = [(int(ids.flatten()[pair]), int(slots[pair // 4]) % 4) for pair in order]
    assert (sorted(order), keys) == (list(range(96)), sorted(keys))


def test_a_damaged_order_of_rows_stays_within_the_table():
    lora = rows_with(torch.zeros(4, dtype=torch.int64))
    lora.rows.order.copy_(torch.tensor([0, 0, 2**30, -5]))
    assert listed_tiles(torch.tensor([[0], [1], [1], [1]]), 2, lora)[1] == [(0, [0])]


LARGE_CASES = {
    "plain": ExpertCase([-1], 2, 2, 70, 130, length=70, biased=True, placeholders=True),
    "mixed ranks": ExpertCase([2, 0, -1, 1, 0], 1, 1, 70, 130, length=27, ranks=[16, 3, 40]),
    "gpt-oss": replace(EXPERT_CASES["adapters, gpt-oss"], experts=2, length=35, biased=True),
}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("case", LARGE_CASES)
def test_the_large_tile_with_dependent_launch(case, dtype):
    p = ExpertProblem(LARGE_CASES[case], dtype, DEVICE)
    with forcing("dependent launch"):
        sizes = len(p.ids), p.ids.numel(), p.up.shape
        assert tuning.expert_tile(*sizes, ["float"], dtype, p.pool and dtype).block_m == 128
        out = p.run("triton")
    assert relative_error(out, p.expected()) <= EXPERT_TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("dtype", "pool_dtype"), [(x, pool) for x in DTYPES for pool in DTYPES if x != pool], ids=str
)
def test_a_pool_of_another_dtype(dtype, pool_dtype):
    p = ExpertProblem(ExpertCase([1, -1, 0], 1, 1, 24, 9, ranks=[20, 1]), dtype, DEVICE)
    p.adapters = [
        [replace(w, a=w.a.to(pool_dtype), b=w.b.to(pool_dtype)) for w in sites]
        for sites in p.adapters
    ]
    p.pool = LoraPool.pack(p.adapters)
    assert relative_error(p.run("triton"), p.expected()) <= EXPERT_TOLERANCE[dtype]


class Deltas:
    """One expert with a base of zero, whose projection is therefore each token's delta."""

    def __init__(self, adapters, slots, dtype):
        self.adapters, self.slots = adapters, slots
        pool = LoraPool.pack([[each] for each in adapters], dtype=dtype, device=DEVICE)
        self.base = pool.factors.new_zeros(pool.shapes.by_site[0])
        self.x = normal(len(slots), self.base.shape[2]).to(DEVICE, dtype)
        rows = RowTable.from_ids(slots, pool)
        self.lora = checked_lora_args(self.x, pool.shapes.by_site, pool, rows, 0)

    def run(self, location=None):
        """The pairs come without a table, as they do from a compiled graph."""
        pairs = Segments(torch.zeros(len(self.x), 1, dtype=torch.int64, device=DEVICE))
        return experts_up(self.x, Weight(self.base), None, pairs, False, self.lora, location)

    def error(self, out, row):
        w, dtype = self.adapters[self.slots[row]], self.x.dtype
        a, b = (factor[0].to(dtype).double() for factor in (w.a, w.b))
        return relative_error(out[row], w.scale * b @ (a @ self.x[row].double().cpu()))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def adapter(rank, scale=1.0):
    return LoraWeights(normal(1, rank, 32), normal(1, 24, rank), scale)


def test_the_highest_rank_beside_the_lowest():
    p = Deltas([adapter(512), adapter(1), adapter(0)], [0, 2, 1, -1], torch.bfloat16)
    out = p.run()
    assert max(p.error(out, 0), p.error(out, 2)) <= TOLERANCE[torch.bfloat16]
    assert not out[1::2].any()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_shrunk_values_are_not_rounded_to_the_dtype(dtype):
    """The two ranks almost cancel, so an error in their shrunk values counts 32 times."""
    a, b = normal(1, 1, 32), normal(1, 24, 1)
    weights = LoraWeights(torch.cat([a, a * (1 + 2**-5)], 1), torch.cat([b, -b], 2))
    p = Deltas([weights], [0] * 4, dtype)
    out = p.run()
    assert max(p.error(out, row) for row in range(4)) <= TOLERANCE[dtype]


def test_shrunk_values_may_leave_the_range_of_fp16():
    large, small, uneven = adapter(3, 2.0**16), adapter(3, 2.0**-24), adapter(32)
    large.b.mul_(2.0**-12), small.b.mul_(2.0**14)
    uneven.a[:, 16:].mul_(2.0**13), uneven.b[:, :, 16:].mul_(2.0**-13)
    p = Deltas([large, small, uneven], [0, 1, 2], torch.float16)
    out = p.run()
    assert max(p.error(out, row) for row in range(3)) <= TOLERANCE[torch.float16]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("factor", "value"), [("b", "inf"), ("b", "nan"), ("a", "inf")])
def test_a_broken_adapter_spoils_its_own_rows_and_no_bit_of_the_others(factor, value, dtype):
    adapters, slots = [adapter(20), adapter(18), adapter(2)], [2, 1, -1, 0]
    sound = Deltas(adapters, slots, dtype).run()
    getattr(adapters[1], factor)[0, 17, 17] = float(value)
    out = Deltas(adapters, slots, dtype).run()
    assert torch.equal(out[[0, 2, 3]], sound[[0, 2, 3]])
    assert not out[1, 17].isfinite()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_kernels_follow_a_pool_that_has_moved(dtype):
    p = Deltas([adapter(20), adapter(2)], [1, 0], dtype)
    moved = p.lora.factors.clone()
    p.lora.factors.zero_()
    out = p.run(torch.tensor([len(moved), moved.data_ptr()], device=DEVICE))
    assert max(p.error(out, 0), p.error(out, 1)) <= TOLERANCE[dtype]


def test_slots_and_entries_out_of_range_read_as_no_adapter():
    p = Deltas([adapter(2), adapter(2), adapter(2)], [0, 1, 2, 2, 2], torch.float16)
    p.lora.table[1, 0, 2] = len(p.lora.factors)  # B's offset
    p.lora.rows.ids[2:4] = torch.tensor([3, 2**31 - 1])
    out = p.run()
    assert max(p.error(out, 0), p.error(out, 4)) <= TOLERANCE[torch.float16]
    assert not out[1:4].any()
