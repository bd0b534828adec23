"""A pool whose slots are stored and cleared one by one, against the definition in float64."""

import copy
import pickle
import random

import pytest
import torch
from kernel_cases import BACKENDS, device_for

from ctx2lora_kernels import LoraPool, LoraWeights, RowTable, batched_lora

INPUTS, OUTPUTS = 16, 32
RANK_BYTES = 4 * (INPUTS + OUTPUTS)  # of one rank at one site


def lora(rank, outputs=OUTPUTS, **options):
    return LoraWeights(torch.randn(rank, INPUTS), torch.randn(outputs, rank), 0.5, **options)


def assert_holds(pool, adapters, backend=None):
    """`adapters` has the sites of each slot that is not empty."""
    device, slots = pool.factors.device, range(pool.num_slots)
    x, zeros = torch.randn(pool.num_slots, 2, INPUTS), torch.zeros(OUTPUTS, INPUTS, device=device)
    rows = RowTable.from_ids(slots, pool)
    for site in range(pool.table.shape[1]):
        out = batched_lora(x.to(device), zeros, pool, rows, site=site, backend=backend).cpu()
        for slot in slots:
            expected = torch.zeros(2, OUTPUTS).double()
            if slot in adapters and (w := adapters[slot][site]) is not None:
                expected = w.scale * x[slot].double() @ w.a.double().T @ w.b.double().T
                expected = expected if w.gain is None else expected * w.gain + w.bias
            torch.testing.assert_close(out[slot].double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_pool_adapts_nothing_until_a_slot_is_stored(backend):
    pool = LoraPool.reserve(3, 2, 64 * RANK_BYTES, device=device_for(backend))
    pool.factors.fill_(torch.nan)
    assert_holds(pool, {}, backend)
    adapters = {
        2: [lora(4), None],
        0: [lora(3, gain=torch.rand(32), bias=torch.rand(32)), lora(20)],
    }
    for slot, sites in adapters.items():
        pool.store(slot, sites)
    assert_holds(pool, adapters, backend)


def test_any_adapters_that_add_up_to_its_size_fit_and_its_tensors_stay():
    pool, held, draw = LoraPool.reserve(6, 2, 40 * RANK_BYTES), {}, random.Random(0)
    addresses, refusals = (pool.factors.data_ptr(), pool.table.data_ptr()), 0
    for _ in range(150):
        slot, sites = (
            draw.randrange(6),
            [draw.choice([None, lora(draw.randint(1, 12))]) for _ in "ab"],
        )
        wanted = held | {slot: sites}
        if draw.random() < 0.2:
            pool.clear(slot)
            held.pop(slot, None)
        elif sum(w.rank for each in wanted.values() for w in filter(None, each)) <= 40:
            pool.store(slot, sites)
            held = wanted
        else:
            refusals += 1
            with pytest.raises(ValueError, match=r"the pool is full.* of 7,680 are free"):
                pool.store(slot, sites)
        assert_holds(pool, held)
    assert refusals
    assert addresses == (pool.factors.data_ptr(), pool.table.data_ptr())


def test_storing_writes_only_its_own_block_and_row():
    pool = LoraPool.reserve(50, 1, 250 * RANK_BYTES)
    pool.factors.zero_()
    for slot in range(50):
        pool.store(slot, [lora(4)])
    factors, table = pool.factors.clone(), pool.table.clone()
    pool.store(7, [lora(8)])
    assert (pool.factors != factors).sum() == 8 * (INPUTS + OUTPUTS)
    assert (pool.table != table).flatten(1).any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(
    ("slot", "sites", "message"),
    [
        (2, [lora(1)], "out of range"),
        (-1, [lora(1)], "out of range"),
        (0.0, [lora(1)], "whole number"),
        (0, [lora(1), None], "2 sites for a pool of 1"),
        (0, {"q_proj": lora(1)}, "a list with a LoraWeights"),
        (0, [lora(1, outputs=8)], r"site 0 is for a weight of \(32, 16\)"),
        (0, [LoraWeights(torch.full((1, 16), 1e6), torch.ones(32, 1))], "overflows"),
        (0, [LoraWeights(torch.ones(1, 16, device="meta"), torch.ones(32, 1))], "meta"),
    ],
)
def test_a_refused_adapter_leaves_the_slot_as_it_was(slot, sites, message):
    pool = LoraPool.reserve(2, 1, 8 * RANK_BYTES, dtype=torch.float16)
    kept = [LoraWeights(torch.ones(2, INPUTS), torch.ones(OUTPUTS, 2))]
    pool.store(0, kept)
    with pytest.raises(ValueError, match=message):
        pool.store(slot, sites)
    assert_holds(pool, {0: kept})


def test_a_packed_pool_reuses_its_own_room():
    adapters = {0: [lora(4), None], 1: [None, None], 2: [lora(2), None]}
    pool = LoraPool.pack([*adapters.values()])
    with pytest.raises(ValueError, match="the pool is full"):
        pool.store(1, [lora(1), None])
    pool.clear(0)
    with pytest.raises(ValueError, match="no adapter had site 1"):
        pool.store(1, [None, lora(1)])
    pool.store(1, sites := [lora(3), None])
    assert_holds(pool, {1: sites, 2: adapters[2]})


def test_a_pool_with_gradients_cannot_change():
    pool = LoraPool.pack([[LoraWeights(torch.ones(1, 16, requires_grad=True), torch.ones(32, 1))]])
    with pytest.raises(ValueError, match="gradients"):
        pool.clear(0)


def test_it_works_in_and_out_of_inference_mode_and_keeps_no_gradient():
    with torch.inference_mode():
        pool = LoraPool.reserve(2, 1, 8 * RANK_BYTES)
        pool.store(0, first := [lora(2)])
    pool.store(1, second := [lora(2)])
    assert_holds(pool, {0: first, 1: second})
    pool.store(1, [LoraWeights(second[0].a.clone().requires_grad_(), second[0].b)])
    x = torch.randn(1, INPUTS, requires_grad=True)
    out = batched_lora(x, torch.zeros(OUTPUTS, INPUTS), pool, RowTable.from_ids([1], pool))
    pool.store(1, first)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda pool: pickle.loads(pickle.dumps(pool))])
def test_a_copy_shares_nothing(copied):
    pool = LoraPool.reserve(2, 1, 8 * RANK_BYTES)
    pool.store(0, first := [lora(2)])
    twin = copied(pool)
    twin.store(1, second := [lora(5)])
    assert_holds(pool, {0: first})
    assert_holds(twin, {0: first, 1: second})


@pytest.mark.parametrize("sizes", [(0, 1, 64), (1, 0, 64), (1, 1, 0), (1, 1, 64.0)])
def test_bad_sizes(sizes):
    with pytest.raises(ValueError, match=r"needs slots|whole number"):
        LoraPool.reserve(*sizes)


@pytest.mark.parametrize("change", [LoraPool.clear, lambda pool, slot: pool.store(slot, [lora(2)])])
def test_a_change_before_the_backward_pass_is_noticed(change):
    pool, x = LoraPool.reserve(1, 1, 8 * RANK_BYTES), torch.randn(1, INPUTS, requires_grad=True)
    pool.store(0, [lora(4)])
    out = batched_lora(x, torch.zeros(OUTPUTS, INPUTS), pool, RowTable.from_ids([0], pool))
    change(pool, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
