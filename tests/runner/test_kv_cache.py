"""The block allocator, with one group and with two."""

import torch
from tiny_models import tiny_model

from ctx2lora import MultiLoraModel
from ctx2lora.runner.kv_cache import BlockManager
from ctx2lora_kernels.core.tuning import BLOCK_SIZE


def allocate(blocks, count, prefix=None):
    return blocks.allocate(count * BLOCK_SIZE, prefix or blocks.find_prefix([]))


def listed(tables):
    return list(map(list, tables))


def test_prefixes_are_evicted_last_and_from_their_end():
    blocks = BlockManager(4, num_groups=1)
    old, new, unpublished = allocate(blocks, 2), allocate(blocks, 1), allocate(blocks, 1)
    blocks.publish(old, 0, [b"a", b"ab"])
    blocks.publish(new, 0, [b"c"])
    for tables in old, new, unpublished:
        blocks.release(tables)
    assert listed(allocate(blocks, 2)) == [[unpublished[0][0], old[0][1]]]
    assert blocks.find_prefix([b"a", b"ab"]) == [old[0][:1]]
    assert listed(blocks.find_prefix([b"x", b"c"])) == [[]]
    assert allocate(blocks, 3, prefix=new) is None
    assert listed(allocate(blocks, 2, prefix=new)) == [[new[0][0], old[0][0]]]


def test_a_block_is_used_again_before_another_is_touched():
    blocks = BlockManager(10**9, num_groups=1)
    blocks.release(first := allocate(blocks, 3))
    assert sorted(allocate(blocks, 3)[0]) == list(first[0])


def test_a_shared_block_is_free_once_its_last_holder_lets_go():
    blocks = BlockManager(3, num_groups=2)
    first = allocate(blocks, 2)
    second = blocks.share([table[:1] for table in first])
    assert blocks.can_allocate(3 * BLOCK_SIZE, [[], []], released=[first, second])
    assert not blocks.can_allocate(3 * BLOCK_SIZE, [[], []], released=[first])
    blocks.release(first)
    assert blocks.num_free == 2
    blocks.release(second)
    assert blocks.num_free == 3


def test_a_prefix_matches_only_as_far_as_every_group_has_it():
    blocks, keys = BlockManager(3, num_groups=2), [b"a", b"ab", b"abc"]
    tables = allocate(blocks, 3)
    blocks.publish(tables, 0, keys)
    assert blocks.find_prefix(keys) == tables
    blocks.unpublish([[], tables[1]], 1)
    assert blocks.find_prefix(keys) == [table[:1] for table in tables]


def test_no_group_gives_a_block_unless_all_can():
    blocks = BlockManager(3, num_groups=2)
    tables, other = allocate(blocks, 1), allocate(blocks, 2)
    blocks.release([other[0], []])  # so that only the second group is full
    assert not blocks.extend(tables, 2 * BLOCK_SIZE)
    assert allocate(blocks, 2, prefix=tables) is None
    assert listed(tables) == [[0], [0]]
    blocks.num_blocks = 4
    assert blocks.extend(tables, 2 * BLOCK_SIZE)
    assert listed(tables) == [[0, 1], [0, 3]]
    blocks.release(tables)
    blocks.release([[], other[1]])
    assert blocks.num_free == 4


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
