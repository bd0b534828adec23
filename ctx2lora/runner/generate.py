"""transformers' own `generate` loop, with the runner in the place of the model's forward."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.runner.runner import Runner, RunnerChoice, step_lora
from ctx2lora_kernels.attention.paged import keys_and_values
from ctx2lora_kernels.core.tuning import BATCH_TOKENS, BLOCK_SIZE
from ctx2lora_kernels.step.batch import Chunk, blocks_for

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
    keyword = cache_keyword(model)
    is_first = True

    @wraps(model.forward)  # `generate` looks at its signature
    def forward(*args: Any, **inputs: Any) -> Any:
        nonlocal is_first
        cache, was_first, is_first = inputs.get(keyword), is_first, False
        if isinstance(cache, _Rows):
            logits = cache.extend(inputs["input_ids"].tolist())
        elif was_first and not args and (prompts := _plain_prompts(inputs, keyword)):
            cache = _Rows(runner, batch, prompts, cache, inputs["input_ids"].shape[1])
            logits = cache.extend(prompts)
        else:
            return model(*args, **inputs)
        return CausalLMOutputWithPast(logits=logits[:, None], **{keyword: cache})

    twin = copy.copy(model)  # other threads go on using the model itself
    twin.forward = forward
    result = twin.generate(*args, **kwargs)
    if isinstance(result, Mapping) and isinstance(rows := result.get(keyword), _Rows):
        setattr(result, keyword, rows.as_transformers_cache())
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
    if mask.shape != ids.shape or positions is None or positions.dim() != 2:
        return None
    is_token = mask != 0
    places = is_token.cumsum(1) - 1
    is_plain = (
        others.keys() == _PLAIN_OPTIONS.keys()
        and all(others[name] is value for name, value in _PLAIN_OPTIONS.items())
        and is_token[:, -1].all()
        and torch.equal(is_token, places >= 0)
        and ((positions == places) | ~is_token).all()
    )
    return (
        [row[kept].tolist() for row, kept in zip(ids, is_token, strict=True)] if is_plain else None
    )


class _Rows:
    """The keys and values of a call's rows. It stands where `generate` keeps its cache."""

    def __init__(
        self,
        runner: Runner,
        batch: AdaptedBatch,
        prompts: list[list[int]],
        own: Any,
        width: int,
    ) -> None:
        pinned, slots = batch.pinned, batch.ids
        runner.check_device(pinned)
        self._runner, self._own = runner, own
        self._lora_for = lru_cache(1)(partial(step_lora, pinned))  # the same in all of decode
        self._slots = [slot for slot in slots for _ in range(len(prompts) // len(slots))]
        self._padding = width - max(map(len, prompts))  # that every row has
        self._lengths = [0] * len(prompts)
        self._tables: list[list[int]] = [[] for _ in prompts]
        self._cache = self._new_cache(sum(blocks_for(len(prompt) + 1) for prompt in prompts))
        self._free = list(range(len(self._cache)))[::-1]

    def extend(self, tokens: list[list[int]]) -> Tensor:
        steps: list[list[tuple[int, Chunk]]] = [[]]
        room = max(BATCH_TOKENS, len(tokens))
        for row, (added, table) in enumerate(zip(tokens, self._tables, strict=True)):
            self._check_tokens(row, added)
            start = self._lengths[row]
            self._lengths[row] += len(added)
            table += [self._allocate() for _ in range(blocks_for(self._lengths[row]) - len(table))]
            while added:
                if not room:
                    steps.append([])
                    room = BATCH_TOKENS
                part, added = added[:room], added[room:]
                steps[-1].append((self._slots[row], Chunk(part, start, table, not added)))
                start, room = start + len(part), room - len(part)
        logits = [
            self._runner.step(self._cache, chunks, self._lora_for(slots))
            for slots, chunks in (zip(*step, strict=True) for step in steps)
        ]
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams share their full blocks, and get a copy of the one that is being filled."""
        sources, seen = beam_idx.tolist(), set()
        self._lengths = [self._lengths[source] for source in sources]
        self._tables = [self._tables[source].copy() for source in sources]
        used = {block for table in self._tables for block in table}
        self._free = [block for block in range(len(self._cache))[::-1] if block not in used]
        for source, table, length in zip(sources, self._tables, self._lengths, strict=True):
            if source in seen and length % BLOCK_SIZE:
                shared, table[-1] = table[-1], self._allocate()
                self._cache[table[-1]] = self._cache[shared]
            seen.add(source)

    def as_transformers_cache(self) -> Any:
        """For a caller who wants it back. The padding, which the mask hides, is zeros."""
        width = self._padding + max(self._lengths)
        for layer in range(self._cache.shape[1]):
            rows = (
                keys_and_values(self._cache[table, layer], length)
                for table, length in zip(self._tables, self._lengths, strict=True)
            )
            padded = [F.pad(row, (0, 0, width - row.shape[2], 0)) for row in rows]
            self._own.update(*torch.stack(padded, 1), layer)
        return self._own

    def _check_tokens(self, row: int, tokens: list[int]) -> None:
        """A GPU's step would embed them as zeros."""
        size = len(self._runner.decoder.embedding)
        for token in (each for each in (min(tokens), max(tokens)) if not 0 <= each < size):
            raise Ctx2LoraError(
                f"row {row} has the token id {token}, "
                f"but token ids must be between 0 and {size - 1}"
            )

    def _new_cache(self, needed: int) -> Tensor:
        """With room to grow. On a GPU that takes memory, so a large cache does not double."""
        spare = min(needed, max(needed // 4, _SPARE_BLOCKS * len(self._tables)))
        return self._runner.new_cache(needed + spare)

    def _allocate(self) -> int:
        if not self._free:
            old, self._cache = self._cache, self._new_cache(len(self._cache))
            self._cache[: len(old)] = old
            self._free = list(range(len(old), len(self._cache)))[::-1]
        return self._free.pop()
