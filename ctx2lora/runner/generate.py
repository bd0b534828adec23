"""`MultiLoraModel.generate` on the runner.

The loop stays transformers' own, with its logits processors, beams and streamers. Only the model's
forward and `top_p` are replaced. A call that needs more than the next token's logits for prompts
that are padded on the left, such as hidden states or assisted decoding, runs on the patched layers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.patch.overrides import shallow_copy
from ctx2lora.runner.choice import RunnerChoice
from ctx2lora.runner.kv_cache import BlockManager, CacheLayout, PagedGroup, Prefix
from ctx2lora.runner.runner import Runner, step_lora
from ctx2lora.runner.sequence import BlockTable, PagedSequence, fill_step
from ctx2lora.runner.top_p import with_fast_top_p
from ctx2lora_kernels.core import BATCH_TOKENS, BLOCK_SIZE
from ctx2lora_kernels.step import blocks_for

# With any of these, `generate` does more with the cache than to extend and reorder it.
_SETTINGS_THAT_NEED_A_CACHE = (
    "assistant_early_exit",
    "assistant_model",
    "cache",
    "cache_implementation",
    "custom_generate",
    "dola_layers",
    "is_assistant",
    "past_key_values",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_PLAIN_OPTIONS = {"use_cache": True, "return_dict": True, "logits_to_keep": 1}
_SPARE_BLOCKS = 16  # for each row's answer


def try_on_runner(
    choice: RunnerChoice,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    setting: Callable[[str], Any],
    model: Any,
    batch: AdaptedBatch,
) -> Any:
    """Returns `model.generate(*args, **kwargs)`, or None if the call cannot use the runner.

    `setting` looks an option up in the keywords and then in the generation configs.
    """

    def is_set(name: str) -> bool:
        if setting(name) == "hybrid":  # Gemma's checkpoints name that cache; transformers drops it
            return False
        return kwargs.get(name) is not None or bool(setting(name))  # an empty cache is false

    if len(args) > 2 or any(map(is_set, _SETTINGS_THAT_NEED_A_CACHE)):
        return None
    if not isinstance(runner := choice.get(), Runner):
        return None
    if runner.program.is_recurrent and setting("return_dict_in_generate"):
        return None  # the result has transformers' cache, into which only keys are copied
    keyword = cache_keyword(model)
    is_first = True

    @wraps(model.forward)  # `generate` looks at its signature
    def forward(*args: Any, **inputs: Any) -> Any:
        nonlocal is_first
        cache, was_first, is_first = inputs.get(keyword), is_first, False
        if isinstance(cache, _PagedCache):
            logits = cache.extend(inputs["input_ids"].tolist())
        elif was_first and not args and (prompts := _plain_prompts(inputs, keyword)):
            cache = _PagedCache(runner, batch, prompts, cache, inputs["input_ids"].shape[1])
            logits = cache.extend(prompts)
        else:  # the first forward asked for more than the runner gives
            return model(*args, **inputs)
        return CausalLMOutputWithPast(logits=logits[:, None], **{keyword: cache})

    @wraps(model.prepare_inputs_for_generation)
    def prepare(*args: Any, **inputs: Any) -> Any:
        """Phi-3's own would drop our cache at LongRoPE's limit, which `extend` takes care of."""
        if isinstance(inputs.get(keyword), _PagedCache):
            return GenerationMixin.prepare_inputs_for_generation(twin, *args, **inputs)
        return model.prepare_inputs_for_generation(*args, **inputs)

    twin = shallow_copy(model, forward=forward)
    if runner.program.rope_limit is not None:
        twin.prepare_inputs_for_generation = prepare
    twin._get_logits_processor = with_fast_top_p(model._get_logits_processor)
    result = twin.generate(*args, **kwargs)
    if isinstance(result, Mapping) and isinstance(cache := result.get(keyword), _PagedCache):
        setattr(result, keyword, cache.as_transformers_cache())
    return result


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, dict) and not value)


def _plain_prompts(inputs: Mapping[str, Any], keyword: str) -> list[list[int]] | None:
    """Each row's tokens, if they are padded on the left and only the next logits are wanted."""
    others = {name: value for name, value in inputs.items() if not _is_unset(value)}
    ids, cache = others.pop("input_ids", None), others.pop(keyword, None)
    if ids is None or type(cache) is not DynamicCache or not ids.numel():
        return None
    mask = others.pop("attention_mask", torch.ones_like(ids))
    positions = others.pop("position_ids", None)
    if mask.shape != ids.shape or positions is None or positions.dim() not in (2, 3):
        return None  # a model for images has positions on several axes, which agree for text
    is_token = mask != 0
    expected = is_token.cumsum(1) - 1
    is_plain = (
        others.keys() == _PLAIN_OPTIONS.keys()
        and all(others[name] is value for name, value in _PLAIN_OPTIONS.items())
        and is_token[:, -1].all()
        and torch.equal(is_token, expected >= 0)
        and ((positions == expected) | ~is_token).all()
    )
    return (
        [row[kept].tolist() for row, kept in zip(ids, is_token, strict=True)] if is_plain else None
    )


@dataclass(eq=False)
class _AdaptedSequence(PagedSequence):
    slot: int  # of its adapter, or -1


class _PagedCache:
    """A call's sequences and their paged keys and values, where `generate` expects its cache."""

    def __init__(
        self,
        runner: Runner,
        batch: AdaptedBatch,
        prompts: list[list[int]],
        transformers_cache: Any,
        width: int,
    ) -> None:
        runner.check_device(batch.pinned)
        self._runner, self._transformers_cache = runner, transformers_cache
        # Every decode step has the same slots, so one entry is enough.
        self._lora_for = lru_cache(1)(partial(step_lora, batch.pinned))
        self._shared_padding = width - max(map(len, prompts))
        self._rows = [
            _AdaptedSequence([], slot)
            for slot in batch.ids
            for _ in range(len(prompts) // len(batch.ids))  # beams or samples
        ]
        program, blocks = runner.program, sum(blocks_for(len(each) + 1) for each in prompts)
        blocks, self._num_paged = self._with_room_to_grow(blocks), len(program.windows)
        # The caller may ask for the whole cache afterwards, so a window gives back no blocks.
        groups, places = [PagedGroup(blocks)] * self._num_paged, program.is_recurrent * len(prompts)
        layout = CacheLayout(groups, places, rope_limit=program.rope_limit)
        self._blocks, self._caches = BlockManager(layout), runner.new_cache(layout)
        for row in self._rows:
            self._blocks.allocate(row, self._blocks.find_prefix([]))

    def extend(self, new_tokens: list[list[int]]) -> Tensor:
        """Appends tokens to each row, and returns the logits of each row's last."""
        for index, (row, tokens) in enumerate(zip(self._rows, new_tokens, strict=True)):
            self._check_tokens(index, tokens)
            row.tokens += tokens
            self._reserve_blocks(row)
            if row.info is not None and row.info.is_long != self._blocks.is_long(row):
                row.info, row.num_computed = row.info._replace(is_long=True), 0
        logits, budget = [], max(BATCH_TOKENS, len(self._rows))
        while unfinished := [row for row in self._rows if row.num_computed < row.length]:
            step = list(fill_step(iter(unfinished), budget))
            chunks = [row.chunk(start, end) for row, start, end in step]
            lora = self._lora_for(tuple(row.slot for row, _, _ in step))
            logits.append(self._runner.step(self._caches, chunks, lora))
            budget = BATCH_TOKENS
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def get_seq_length(self) -> int:
        """With the padding, as in transformers' caches."""
        return self._shared_padding + max(row.length for row in self._rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beam search calls this: row i continues from row `beam_idx[i]`."""
        sources = [self._rows[index] for index in beam_idx.tolist()]
        unclaimed = set(sources)
        for row in self._rows:
            if row not in unclaimed:
                self._blocks.release(row)
        for index, source in enumerate(sources):
            self._rows[index] = source if source in unclaimed else self._fork(source)
            unclaimed.discard(source)

    def as_transformers_cache(self) -> Any:
        """Copies the keys and values out for the caller. The padding, which is masked, is zeros."""
        width = self.get_seq_length()
        rows = (
            self._runner.keys_and_values(self._caches, row.block_tables, row.length)
            for row in self._rows
        )
        for layer, states in enumerate(zip(*rows, strict=True)):
            padded = [F.pad(each, (0, 0, width - each.shape[2], 0)) for each in states]
            self._transformers_cache.update(*torch.stack(padded, 1), layer)
        return self._transformers_cache

    def _fork(self, source: _AdaptedSequence) -> _AdaptedSequence:
        """The new beam shares the full blocks, and gets a copy of the last and of the states."""
        num_full = source.length // BLOCK_SIZE
        shared = [BlockTable.of(table[:num_full]) for table in source.block_tables]
        beam = _AdaptedSequence([], source.slot)
        self._blocks.allocate(beam, Prefix(source.length, shared))
        beam.tokens += source.tokens
        self._reserve_blocks(beam)
        for cache, new, old in zip(self._caches, shared, source.block_tables, strict=False):
            if len(old) > num_full:
                cache[new[-1]] = cache[old[-1]]
        if beam.info is not None and source.info is not None:
            beam.info = beam.info._replace(is_long=source.info.is_long)
            for states in self._caches[self._num_paged :]:
                states[beam.info.place] = states[source.info.place]
        return beam

    def _reserve_blocks(self, row: _AdaptedSequence) -> None:
        """Grows the cache if it is full, since `generate` cannot preempt a row."""
        while not self._blocks.extend(row):
            size, smaller = self._with_room_to_grow(len(self._caches[0])), self._caches
            larger = self._blocks.layout._replace(groups=[PagedGroup(size)] * self._num_paged)
            self._caches = self._runner.new_cache(larger)
            for new, old in zip(self._caches, smaller, strict=True):
                new[: len(old)] = old
            for pool in self._blocks.pools:
                pool.size = size

    def _with_room_to_grow(self, num_blocks: int) -> int:
        """On a GPU that room takes memory at once, so a large cache gets less."""
        return num_blocks + min(num_blocks, max(num_blocks // 4, _SPARE_BLOCKS * len(self._rows)))

    def _check_tokens(self, row: int, tokens: list[int]) -> None:
        """A GPU's step would silently embed an unknown token as zeros."""
        size, lowest, highest = self._runner.program.vocabulary, min(tokens), max(tokens)
        if lowest < 0 or highest >= size:
            raise Ctx2LoraError(
                f"row {row} has the token id {highest if 0 <= lowest < size else lowest}, "
                f"but token ids must be between 0 and {size - 1}"
            )
