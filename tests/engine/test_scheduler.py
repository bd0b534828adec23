"""Random traffic through the scheduler and the blocks, with a cache that keeps what it gets."""

import random
from types import SimpleNamespace

import pytest

from ctx2lora.adapters.pool import Lease
from ctx2lora.engine.fair_scheduler import FairScheduler
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.scheduler import Scheduler
from ctx2lora_kernels.core.tuning import BLOCK_SIZE


def new_request(draw, capacity):
    """Few different prefixes, so that many are shared."""
    length, stem = draw.randint(1, capacity - 1), draw.randrange(2)
    tokens = [stem if draw.random() < 0.98 else 7 for _ in range(length)]
    load = draw.randrange(3)
    lease = Lease([SimpleNamespace(load_id=load)] if load else [])
    params = SamplingParams(draw.randint(1, min(40, capacity - length)))
    return Request(tokens, params, lease=lease, is_paged=draw.random() < 0.9)


def entries(request, start, end):
    """Each token's cache index and content, which depends on the adapter and all tokens so far."""
    for position in range(start, end):
        content = request.adapter and request.adapter.load_id, request.tokens[: position + 1]
        for group, table in enumerate(request.block_tables):
            yield (group, table[position // BLOCK_SIZE], position % BLOCK_SIZE), content


@pytest.mark.parametrize("is_fair", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_every_request_reads_its_own_keys_and_finishes(seed, is_fair):
    draw = random.Random(seed)
    blocks, batch_size, batch_tokens = draw.randint(1, 12), draw.randint(1, 6), draw.randint(1, 70)
    scheduler = (FairScheduler if is_fair else Scheduler)(blocks, batch_size, batch_tokens)
    num_groups, cache = 1 + seed % 2, {}
    scheduler.restart(num_groups)
    requests = [new_request(draw, blocks * BLOCK_SIZE) for _ in range(25)]
    arriving, started = requests[::-1], []
    while arriving or scheduler.running or scheduler.waiting:
        while arriving and draw.random() < 0.3:
            scheduler.waiting.append(arriving.pop())
        if draw.random() < 0.02 and (active := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(cancelled := draw.choice(active))
            cancelled.finish_reason = "cancelled"
        oldest = next(iter([*scheduler.running, *scheduler.waiting]), None)

        step = scheduler.schedule()
        assert oldest is None or (step if is_fair else oldest in [each.request for each in step])
        assert len({each.request for each in step}) == len(step)
        assert len(step) <= batch_size
        assert sum(end - start for _, start, end in step) <= max(batch_tokens, batch_size)
        for group in range(num_groups):
            held = {block for each in scheduler.running for block in each.block_tables[group]}
            assert scheduler.blocks.num_free == blocks - len(held)
            assert all(0 <= block < blocks for block in held)
        started += [each.request for each in step if each.request not in started]
        if draw.random() < 0.002:  # the step failed
            scheduler.restart()
            continue

        for request, start, end in step:
            assert start < end
            cache.update(entries(request, start, end))
        for each in step:
            stored = entries(each.request, 0, each.end)
            assert all(cache[index] == content for index, content in stored)
            if each.wants_logits:
                each.request.append(draw.randrange(2))
            if each.request.finish_reason:
                scheduler.remove(each.request)
    assert is_fair or started == [request for request in requests if request in started]
    assert all(request.finish_reason for request in requests)
    assert all(request.is_paged or not request.cached_tokens for request in requests)
    assert scheduler.blocks.num_free == blocks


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
    scheduler = FairScheduler(blocks, batch_size, 99)
    for _ in range(9):
        waiting(scheduler, 3, load=1)
    run_step(scheduler)
    others = [waiting(scheduler, 3, load=2) for _ in range(3)]
    assert others[0] in run_step(scheduler)
    for _ in range(5):
        assert sorted(each.load_id for each in run_step(scheduler)) == [1, 1, 2, 2]
    assert scheduler.stats.preemptions == 2


def test_a_prompt_that_waits_for_room_is_passed_and_starts_no_later_for_it():
    scheduler = FairScheduler(20, 8, 999)
    first, *streams = (waiting(scheduler, n, load=1, token=n) for n in (100, 2, 3))
    run_step(scheduler)
    long, short = waiting(scheduler, 300, load=2), waiting(scheduler, 20, load=3)
    assert (run_step(scheduler).keys(), scheduler.stats.preemptions) == (
        {first, *streams, short},
        0,
    )
    scheduler.remove(first)
    assert run_step(scheduler).keys() == {streams[0], long}


def test_shorter_prompts_get_half_of_a_long_ones_steps():
    scheduler = FairScheduler(999, 8, 64)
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
