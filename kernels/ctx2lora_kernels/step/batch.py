"""From sequences and their blocks to the tensors of a step."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step.decoder import Step
from ctx2lora_kernels.step.decoder_records import Decoder


class Chunk(NamedTuple):
    """The tokens that a step adds to one sequence."""

    token_ids: Sequence[int]
    start: int  # the tokens before them
    blocks: Sequence[int]
    wants_logits: bool = True  # of the last token
    scored: int = 0  # how many more tokens at its end get logits


def is_decode(chunks: Sequence[Chunk]) -> bool:
    return all(len(each.token_ids) == 1 and each.wants_logits for each in chunks)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def new_cache(decoder: Decoder, blocks: int, head_dim: int, is_by_layer: bool = False) -> Tensor:
    """For a CPU a block is contiguous, and takes no memory until it is first written. For a GPU a
    layer is, so that its attention touches few pages.
    """
    heads = len(decoder.layers[0].attention.k.weight) // head_dim
    new, layers, block = (
        decoder.embedding.new_empty,
        len(decoder.layers),
        (heads, 2, BLOCK_SIZE, head_dim),
    )
    with torch.inference_mode(False):
        if is_by_layer:
            return new(layers, blocks, *block).transpose(0, 1)
        return new(blocks, layers, *block)


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU goes on without the host only if it starts from pinned memory."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


def packed(chunks: Sequence[Chunk], device: torch.device | None = None) -> Step:
    """All parts are views of one tensor, since making one costs as much as filling it."""
    spans = [range(chunk.start, chunk.start + len(chunk.token_ids)) for chunk in chunks]
    cu_seqlens = [0, *accumulate(map(len, spans))]
    width = max(len(chunk.blocks) for chunk in chunks)
    parts = (
        [*chain.from_iterable(chunk.token_ids for chunk in chunks)],
        [*chain.from_iterable(spans)],
        [
            chunk.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for chunk, span in zip(chunks, spans, strict=True)
            for position in span
        ],
        cu_seqlens,
        [span.stop for span in spans],
        [*chain.from_iterable([*c.blocks, *[0] * (width - len(c.blocks))] for c in chunks)],
        [
            index
            for end, chunk in zip(cu_seqlens[1:], chunks, strict=True)
            for index in range(end - chunk.wants_logits - chunk.scored, end)
        ],
    )
    joined = torch.frombuffer(array("i", [*chain.from_iterable(parts)]), dtype=torch.int32)
    joined = joined if device is None else uploaded(joined, device)
    step = Step(*joined.split_with_sizes([*map(len, parts)]))
    return step._replace(block_table=step.block_table.view(len(chunks), width))
