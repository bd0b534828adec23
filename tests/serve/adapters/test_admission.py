import asyncio
from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch
from tiny_models import save_adapter, tiny_model

from ctx2lora import MultiLoraModel
from ctx2lora.adapters.pool import Lease
from ctx2lora.serve.adapters.admission import Admission
from ctx2lora.serve.api.protocol import ApiError
from ctx2lora.serve.queue_limits import QueueLimiter
from ctx2lora.serve.server import for_device
from ctx2lora.serve.settings import Limits


def test_requests_get_a_short_pool_in_order_and_may_hang_up(tmp_path):
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=20_000)  # room for one adapter
    for name in "ab":
        model.register_adapter(save_adapter(tiny_model("llama"), tmp_path / name), name)

    async def scenario():
        admission, stays, leaves = (
            Admission(model.runtime.pool),
            asyncio.Future(),
            asyncio.Future(),
        )
        await admission.lease_adapter("a", running := Lease(), stays)
        waiting, leases = [], []
        for name, gone in (("b", leaves), ("b", stays), ("a", stays)):
            leases.append(Lease())
            waiting.append(asyncio.ensure_future(admission.lease_adapter(name, leases[-1], gone)))
            await asyncio.sleep(0.3)
        leaves.set_result(None)
        await waiting[0]
        assert not leases[0].residents
        for turn in (1, 2):
            assert not any(each.done() for each in waiting[turn:])
            model.runtime.pool.release(running)
            await asyncio.wait_for(waiting[turn], 30)
            running = leases[turn]

    asyncio.run(scenario())


def test_adapters_take_turns_and_only_those_in_the_way_wait(tmp_path):
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=36_000)  # room for two
    pool, folder = model.runtime.pool, save_adapter(tiny_model("llama"), tmp_path)
    for name in "abcd":
        model.register_adapter(folder, name)

    async def scenario():
        admission, stays, order = Admission(pool), asyncio.Future(), []

        async def request(name):
            await admission.lease_adapter(name, lease := Lease(), stays)
            order.append(name)
            pool.release(lease)

        for name, lease in (running := {"a": Lease(), "b": Lease()}).items():
            await admission.lease_adapter(name, lease, stays)
        waiting = [asyncio.ensure_future(request(name)) for name in "ccdc"]
        while not admission._in_the_way:
            await asyncio.sleep(0.01)
        waiting.append(asyncio.ensure_future(request("a")))
        await request("b")
        pool.release(running["a"])
        await asyncio.gather(*waiting)
        return "".join(order), pool.misses

    assert asyncio.run(asyncio.wait_for(scenario(), 60)) == ("bcccda", 5)


def is_taken(limiter, model, answers=1):
    try:
        return limiter.take(model, answers)
    except ApiError:
        return None


def test_a_busy_model_cannot_take_every_place():
    limiter = QueueLimiter(Limits(batch_size=2, queue=8))
    assert all(is_taken(limiter, "busy") for _ in range(10))
    found = [bool(is_taken(limiter, model)) for model in ("busy", "x", "y", "z")]
    assert found == [False, True, True, False]


def test_no_request_takes_the_reserve_however_many_answers_it_asks_for():
    limiter = QueueLimiter(Limits())
    tickets = [is_taken(limiter, "early", 100), is_taken(limiter, "busy", 155)]
    tickets += [is_taken(limiter, model, 256) for model in ("busy", "second")]
    assert not is_taken(limiter, "busy")
    tickets += [is_taken(limiter, "quiet") for _ in range(24)]
    assert all(tickets)
    assert not is_taken(limiter, "quiet")
    for ticket in tickets:
        for _ in range(ticket.answers):
            limiter.leave(ticket)
    assert (limiter.requests, limiter.answers) == (0, 0)
    assert [bool(is_taken(limiter, "one", 128)) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("device", "gibibytes", "unset", "expected"),
    [
        (
            "cpu",
            60,
            ["batch_size", "batch_tokens", "cache_tokens", "pool_mb"],
            (64, 512, 16_384, 1),
        ),
        (
            "cuda",
            60,
            ["batch_size", "batch_tokens", "cache_tokens", "pool_mb"],
            (256, 8192, None, 9),
        ),
        ("cuda", 20, ["batch_tokens", "pool_mb", "port"], (64, 2048, 16_384, 3)),
        ("cuda", 60, [], (64, 512, 16_384, 1)),
    ],
)
def test_limits_that_are_not_given_follow_the_card(device, gibibytes, unset, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gibibytes << 30, 80 << 30))
    found = for_device(Limits(), SimpleNamespace(device=torch.device(device)), unset)
    assert (*astuple(found)[:3], found.pool_mb / 1024) == expected
