"""The block allocator, with one group and with two."""

import torch
from tiny_models import tiny_model

from ctx2lora import MultiLoraModel
from ctx2lora.runner.kv_cache import BlockManager, CacheLayout, PagedGroup
from ctx2lora.runner.sequence import PagedSequence
from ctx2lora_kernels.core.tuning import BLOCK_SIZE

KEYS = [b"a", b"ab", b"abc", b"abcd", b"abcde"]


def manager(*groups, **options):
    return BlockManager(CacheLayout([PagedGroup(*each) for each in groups], **options))


def allocate(blocks, count, keys=()):
    sequence, prefix = PagedSequence([0] * count * BLOCK_SIZE), blocks.find_prefix(keys)
    if not blocks.can_allocate(sequence.length, prefix):
        return None
    blocks.allocate(sequence, prefix)
    return sequence


def listed(holder):
    return [list(table.held) for table in getattr(holder, "tables", None) or holder.block_tables]


def test_prefixes_are_evicted_last_and_from_their_end():
    blocks = manager([4])
    old, new, unpublished = allocate(blocks, 2), allocate(blocks, 1), allocate(blocks, 1)
    assert [listed(each) for each in (old, new, unpublished)] == [[[0, 1]], [[2]], [[3]]]
    blocks.publish(old.block_tables, 0, KEYS[:2])
    blocks.publish(new.block_tables, 0, [b"c"])
    for sequence in old, new, unpublished:
        blocks.release(sequence)
    assert listed(allocate(blocks, 2)) == [[3, 1]]
    assert listed(blocks.find_prefix(KEYS)) == [[0]]
    assert listed(blocks.find_prefix([b"x", b"c"])) == [[]]
    assert allocate(blocks, 3, [b"c"]) is None
    assert listed(allocate(blocks, 2, [b"c"])) == [[2, 0]]


def test_a_block_is_used_again_before_another_is_touched():
    blocks = manager([10**9])
    blocks.release(allocate(blocks, 3))
    assert sorted(listed(allocate(blocks, 3))[0]) == [0, 1, 2]


def test_a_shared_block_is_free_once_its_last_holder_lets_go():
    blocks = manager([3], [3])
    first, nothing = allocate(blocks, 2), blocks.find_prefix([])
    blocks.publish(first.block_tables, 0, KEYS[:1])
    second = allocate(blocks, 1, KEYS)
    assert blocks.can_allocate(3 * BLOCK_SIZE, nothing, released=[first, second])
    assert not blocks.can_allocate(3 * BLOCK_SIZE, nothing, released=[first])
    blocks.release(first)
    assert blocks.usage == 1 / 3
    blocks.release(second)
    assert blocks.usage == 0


def test_a_prefix_matches_only_as_far_as_every_group_can_resume():
    blocks = manager([5], [5, BLOCK_SIZE + 2], max_chunk=99)
    blocks.publish(allocate(blocks, 5).block_tables, 0, KEYS)
    assert listed(blocks.find_prefix(KEYS)) == [[0, 1, 2, 3, 4], [3, 4]]
    blocks.pools[1].unpublish(KEYS[0])  # which the window no longer sees
    blocks.pools[0].unpublish(KEYS[4])
    assert listed(blocks.find_prefix(KEYS)) == [[0, 1, 2, 3], [2, 3]]
    blocks.pools[1].unpublish(KEYS[3])
    assert listed(blocks.find_prefix(KEYS)) == [[0, 1, 2], [1, 2]]
    blocks.pools[1].unpublish(KEYS[1])
    assert blocks.find_prefix(KEYS).num_tokens == 0


def test_a_prefix_ends_at_a_kept_state():
    blocks = manager([5], num_places=3)
    blocks.publish(allocate(blocks, 5).block_tables, 0, KEYS)
    blocks.places.publish(kept := blocks.places.take(), KEYS[1])
    prefix = blocks.find_prefix(KEYS)
    assert (prefix.num_tokens, prefix.state, prefix.num_seen) == (
        2 * BLOCK_SIZE,
        kept,
        5 * BLOCK_SIZE,
    )


def test_no_group_gives_a_block_unless_all_can():
    blocks = manager([3], [2])
    sequence, other = allocate(blocks, 1), allocate(blocks, 1)
    sequence.tokens.append(0)
    assert not blocks.extend(sequence)
    assert listed(sequence) == [[0], [0]]
    blocks.release(other)
    assert blocks.extend(sequence)
    assert listed(sequence) == [[0, 1], [0, 1]]


def test_beams_fork_and_outgrow_the_cache_of_a_model_with_two_kinds_of_layer():
    stock, ours = tiny_model("gemma3"), MultiLoraModel(tiny_model("gemma3"))
    assert not isinstance(ours.runner_choice.get(), str)
    prompt = torch.arange(3, 15)[None]
    options = {"num_beams": 3, "num_return_sequences": 3, "do_sample": True, "temperature": 5.0}
    sequences = []
    for model in stock, ours:
        torch.manual_seed(0)  # sampled beams diverge early, and so need more blocks
        sequences.append(model.generate(prompt, min_new_tokens=90, max_new_tokens=90, **options))
    assert torch.equal(*sequences)
