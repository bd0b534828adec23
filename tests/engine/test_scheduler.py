"""Random traffic through the scheduler and the blocks, with a cache that keeps what it gets."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from ctx2lora.adapters.pool import Lease
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.scheduler import Scheduler
from ctx2lora.runner.kv_cache import BlockManager
from ctx2lora_kernels.core.tuning import BLOCK_SIZE


def new_request(draw, capacity):
    """Few different prefixes, so that many are shared."""
    length, stem = draw.randint(1, capacity - 1), draw.randrange(2)
    tokens = [stem if draw.random() < 0.98 else 7 for _ in range(length)]
    load = draw.randrange(3)
    lease = Lease([SimpleNamespace(load_id=load)] if load else [])
    params = SamplingParams(draw.randint(1, min(40, capacity - length)))
    return Request(tokens, params, lease=lease, shares_blocks=draw.random() < 0.9)


def place_and_content(request, position):
    """A key depends on the adapter and on every token up to its own."""
    place = request.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
    return place, (request.adapter and request.adapter.load_id, request.tokens[: position + 1])


@pytest.mark.parametrize("is_fair", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_every_request_reads_its_own_keys_and_finishes(seed, is_fair):
    draw = random.Random(seed)
    blocks, batch_size, batch_tokens = draw.randint(1, 12), draw.randint(1, 6), draw.randint(1, 70)
    scheduler, cache = Scheduler(blocks, batch_size, batch_tokens, is_fair), {}
    requests = [new_request(draw, blocks * BLOCK_SIZE) for _ in range(25)]
    arriving, started = requests[::-1], []
    while arriving or scheduler.running or scheduler.waiting:
        while arriving and draw.random() < 0.3:
            scheduler.waiting.append(arriving.pop())
        if draw.random() < 0.02 and (live := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(cancelled := draw.choice(live))
            cancelled.finish_reason = "cancelled"
        oldest = next(iter([*scheduler.running, *scheduler.waiting]), None)

        step = scheduler.schedule()
        assert oldest is None or (step if is_fair else oldest in [each.request for each in step])
        assert len({each.request for each in step}) == len(step)
        assert len(step) <= batch_size
        assert sum(end - start for _, start, end in step) <= max(batch_tokens, batch_size)
        holders = Counter(block for request in scheduler.running for block in request.blocks)
        assert scheduler.blocks.free == blocks - len(holders)
        assert all(0 <= block < blocks for block in holders)
        started += [each.request for each in step if each.request not in started]
        if draw.random() < 0.002:  # the step failed
            scheduler.restart()
            continue

        for request, start, end in step:
            assert start < end
            cache.update(place_and_content(request, position) for position in range(start, end))
        for each in step:
            stored = (place_and_content(each.request, position) for position in range(each.end))
            assert all(cache[place] == content for place, content in stored)
            if each.wants_logits:
                each.request.append(draw.randrange(2))
            if each.request.finish_reason:
                scheduler.remove(each.request)
    assert is_fair or started == [request for request in requests if request in started]
    assert all(request.finish_reason for request in requests)
    assert all(request.shares_blocks or not request.cached_tokens for request in requests)
    assert scheduler.blocks.free == blocks


def waiting(scheduler, length, load=0, token=5, new=100):
    lease = Lease([SimpleNamespace(load_id=load)] if load else [])
    scheduler.waiting.append(request := Request([token] * length, SamplingParams(new), lease=lease))
    return request


def run_step(scheduler):
    for each in (step := scheduler.schedule()):
        if each.wants_logits:
            each.request.append(9)
    return {each.request: each.end - each.start for each in step}


@pytest.mark.parametrize(("blocks", "batch_size"), [(99, 4), (4, 99)], ids=["rows", "blocks"])
def test_a_busy_adapter_gives_up_half_of_a_full_batch(blocks, batch_size):
    scheduler = Scheduler(blocks, batch_size, 99, is_fair=True)
    for _ in range(9):
        waiting(scheduler, 3, load=1)
    run_step(scheduler)
    others = [waiting(scheduler, 3, load=2) for _ in range(3)]
    assert others[0] in run_step(scheduler)
    for _ in range(5):
        assert sorted(each.load_id for each in run_step(scheduler)) == [1, 1, 2, 2]
    assert scheduler.totals.preemptions == 2


def test_a_prompt_that_waits_for_room_is_passed_and_starts_no_later_for_it():
    scheduler = Scheduler(20, 8, 999, is_fair=True)
    first, *streams = (waiting(scheduler, n, load=1, token=n) for n in (100, 2, 3))
    run_step(scheduler)
    long, short = waiting(scheduler, 300, load=2), waiting(scheduler, 20, load=3)
    assert (run_step(scheduler).keys(), scheduler.totals.preemptions) == (
        {first, *streams, short},
        0,
    )
    scheduler.remove(first)
    assert run_step(scheduler).keys() == {streams[0], long}


def test_shorter_prompts_get_half_of_a_long_ones_steps():
    scheduler = Scheduler(999, 8, 64, is_fair=True)
    long, alike = waiting(scheduler, 1000), waiting(scheduler, 1001)
    assert run_step(scheduler) == {long: 64}
    medium, short = waiting(scheduler, 200, token=6), waiting(scheduler, 10, token=7)
    assert run_step(scheduler) == {short: 10, medium: 22, long: 32}
    assert run_step(scheduler) == {short: 1, medium: 31, long: 32}
    while not alike.new_tokens:
        run_step(scheduler)
    assert alike.cached_tokens == 992


def test_a_prompt_that_was_paused_does_not_count_its_own_blocks_as_cached():
    scheduler = Scheduler(20, 8, 64)
    request = waiting(scheduler, 100)
    run_step(scheduler)
    scheduler._preempt(request)
    assert (run_step(scheduler), request.cached_tokens) == ({request: 36}, 0)


def test_prefixes_go_last_and_from_their_end():
    blocks = BlockManager(4)
    old, new, unshared = blocks.take((), 2), blocks.take((), 1), blocks.take((), 1)
    for block, key in zip(old + new, [b"a", b"ab", b"c"], strict=True):
        blocks.publish(block, key)
    for each in old, new, unshared:
        blocks.release(each)
    assert blocks.take((), 2) == [*unshared, old[1]]
    assert (blocks.find([b"a", b"ab"]), blocks.find([b"x", b"c"])) == (old[:1], [])
    assert blocks.take(new, 2) is None
    assert blocks.take(new, 1) == [*new, old[0]]


def test_a_block_is_used_again_before_another_is_touched():
    blocks = BlockManager(10**9)
    blocks.release(first := blocks.take((), 3))
    assert sorted(blocks.take((), 3)) == first
