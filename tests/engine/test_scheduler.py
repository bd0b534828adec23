"""Random traffic through the scheduler and the blocks, with a cache that keeps what it gets."""

import random
from types import SimpleNamespace

import pytest

from ctx2lora.adapters.pool import Lease
from ctx2lora.engine.fair_scheduler import FairScheduler
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.scheduler import Scheduler
from ctx2lora.runner.kv_cache import CacheLayout, PagedGroup
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step import blocks_for


def new_request(draw, capacity):
    """Few different prefixes, so that many are shared."""
    length, stem = draw.randint(1, capacity - 1), draw.randrange(2)
    tokens = [stem if draw.random() < 0.98 else 7 for _ in range(length)]
    load = draw.randrange(3)
    lease = Lease([SimpleNamespace(load_id=load)] if load else [])
    params = SamplingParams(draw.randint(1, min(40, capacity - length)))
    return Request(tokens, params, lease=lease, is_paged=draw.random() < 0.9)


def content(request, length):
    """What keys and states depend on: the adapter, the RoPE regime, and all tokens so far."""
    return request.load_id, request.info and request.info.is_long, request.tokens[:length]


def entries(request, start, end, windows):
    """Each token's cache index and content. A group's window hides the tokens before it."""
    for group, (table, window) in enumerate(zip(request.block_tables, windows, strict=True)):
        for position in range(max(start + 1 - window, 0) if window else 0, end):
            index = group, table[position // BLOCK_SIZE], position % BLOCK_SIZE
            yield position, index, content(request, position + 1)


def move_states(step, states):
    """As the kernels do, which may take the sequences in any order."""
    infos = [each.request.info for each in step]
    written = [place for info in infos for place in (info.place, info.kept) if place >= 0]
    assert len(set(written)) == len(written)
    for (request, start, end), info in zip(step, infos, strict=True):
        assert info.source == info.place or info.source not in written
        assert start == 0 or states[info.source] == content(request, start)
        if info.kept >= 0:
            assert start <= info.kept_position < end
            assert info.kept_position % BLOCK_SIZE == 0
            states[info.kept] = content(request, info.kept_position)
        states[info.place] = content(request, end)


def random_layout(draw, kind, blocks, batch_size, batch_tokens):
    """Its windows and places are scarcer than the engine's, down to what one request needs."""
    groups = [PagedGroup(blocks)] * draw.randint(kind != "windows", 2)
    if kind == "windows":
        window = draw.randint(1, 40)
        least = blocks_for(window) + blocks_for(batch_tokens) + 1
        groups.append(PagedGroup(min(least + draw.randrange(5), blocks), window))
    places = draw.randint(2, batch_size + 4) if kind == "states" else 0
    return CacheLayout(groups, places, batch_tokens, 60 if kind == "regimes" else None)


@pytest.mark.parametrize("is_fair", [False, True])
@pytest.mark.parametrize("kind", ["plain", "windows", "states", "regimes"])
@pytest.mark.parametrize("seed", range(20))
def test_every_request_reads_its_own_keys_and_finishes(seed, kind, is_fair):
    draw = random.Random(seed)
    blocks, batch_size, batch_tokens = draw.randint(1, 16), draw.randint(1, 6), draw.randint(1, 70)
    scheduler = (FairScheduler if is_fair else Scheduler)(blocks, batch_size, batch_tokens)
    scheduler.restart(
        layout := random_layout(draw, kind, blocks, batch_size, scheduler.batch_tokens)
    )
    windows, cache, states = [group.window for group in layout.groups], {}, {}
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
        is_in_order = not is_fair and kind != "regimes"
        assert oldest is None or (
            oldest in [each.request for each in step] if is_in_order else step
        )
        assert len({each.request for each in step}) == len(step)
        assert len(step) <= batch_size
        assert sum(end - start for _, start, end in step) <= max(batch_tokens, batch_size)
        for group, pool in enumerate(scheduler.blocks.pools):
            held = {block for each in scheduler.running for block in each.block_tables[group].held}
            assert pool.num_free == pool.size - len(held)
            assert all(0 <= block < pool.size for block in held)
        started += [each.request for each in step if each.request not in started]
        if draw.random() < 0.002:  # the step failed
            scheduler.restart()
            continue

        for request, start, end in step:
            assert start < end
            assert kind != "regimes" or request.info.is_long == (request.length > 60)
            touched = entries(request, start, end, windows)
            cache.update((index, value) for position, index, value in touched if position >= start)
        if kind == "states":
            move_states(step, states)
        scheduler.settle(has_succeeded=True)
        for each in step:
            assert all(cache[index] == value for _, index, value in entries(*each, windows))
            if each.wants_logits:
                each.request.append(draw.randrange(2))
            if each.request.finish_reason:
                scheduler.remove(each.request)
    assert is_fair or started == [request for request in requests if request in started]
    assert all(request.finish_reason for request in requests)
    assert all(request.is_paged or not request.cached_tokens for request in requests)
    assert (scheduler.blocks.usage, scheduler.blocks.places.ref_counts) == (0, {})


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
