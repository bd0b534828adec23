"""The engine's table of adapters, against the one that the pool builds from scratch."""

import random

import pytest
import torch
from engine_cases import Served

from ctx2lora.adapters.pool import Lease
from ctx2lora.runner.adapter_table import AdapterTable


@pytest.fixture
def pool_and_table(tmp_path):
    model = Served(tmp_path, recipes=[{"r": n} for n in range(1, 6)], num_hidden_layers=1).model
    pool = model.runtime.pool
    return pool, AdapterTable(model.runner_choice.get(), pool, 6)


def leased(pool, name):
    pool.acquire([name] if name else [], lease := Lease())
    return lease


def assert_is_current(pool, table, leases):
    pinned, slots = pool.view_by_row(leases)
    assert {*table.slots, -1} == {*slots, -1}
    for ours, expected in zip(table.slots, slots, strict=True):
        assert ours == expected == -1 or torch.equal(
            table.lora().table[ours], pinned.table[expected]
        )


def test_only_the_rows_that_change_are_written(pool_and_table, monkeypatch):
    (pool, table), leases, draw, written = pool_and_table, [], random.Random(0), []
    write = table._write
    monkeypatch.setattr(table, "_write", lambda *args: written.extend(args[0]) or write(*args))
    for _ in range(200):
        if len(leases) > draw.randrange(6):
            pool.release(leases.pop(draw.randrange(len(leases))))
        else:
            leases.append(leased(pool, draw.choice([*"abcde", None])))
        written.clear()
        table.assign(leases.copy())
        assert_is_current(pool, table, leases)
        assert len(written) <= 1


def test_an_adapter_that_moved_between_two_leases_is_found(pool_and_table):
    pool, table = pool_and_table
    table.assign([first := leased(pool, "a")])
    pool.release(first)
    first.residents[0].blocks[0].start += 64
    table.assign(leases := [leased(pool, "a")])
    assert_is_current(pool, table, leases)
