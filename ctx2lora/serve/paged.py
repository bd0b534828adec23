"""transformers' scheduler and paged cache, one step at a time.

Every use of its private names is in this module. We run the loop ourselves: transformers' own has
no place for each token's adapter or for mixing greedy and sampled requests, and ends at the first
error.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import transformers

from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.model.patch.attention import Pages, can_use_spans, mark_packed

SUPPORTED = "5.27"
PAGE_TOKENS = 64

_NEEDED = {
    "manager": ("add_request", "cancel_request", "output_router.output_queue"),
    "processor": (
        "prepare_next_batch",
        "update_batch",
        "handle_batch_error",
        "cache.update",
        "cache.layer_to_allocator",
        "cache.max_single_request_tokens",
        "inputs_and_outputs.requests_in_batch",
        "inputs_and_outputs.get_model_kwargs",
        "inputs_and_outputs.output_ids",
    ),
    "scheduled": ("state", "query_length", "has_new_token"),
    "state": ("current_len",),
}


class Scheduled(NamedTuple):
    request: str
    tokens: int
    length: int  # with those in the cache
    wants_token: bool  # not so for a prompt that has more chunks to come


class PagedBatches:
    def __init__(
        self, model: Any, *, cache_tokens: int, batch_tokens: int, batch_size: int
    ) -> None:
        self._model, self._own_attention = model, model.config._attn_implementation
        with _checking_names():
            from transformers.generation.continuous_batching.requests import (
                FutureRequestState,
                RequestState,
            )

            config = transformers.ContinuousBatchingConfig(
                page_size=PAGE_TOKENS,
                num_blocks=-(-cache_tokens // PAGE_TOKENS),
                max_batch_tokens=max(batch_tokens, batch_size),
                max_requests_per_batch=batch_size,
                # Pages are shared by their tokens alone, so another adapter's would be reused.
                allow_block_sharing=False,
                use_async_batching=False,
                use_cuda_graph=False,
                auto_switch_to_flash=False,  # which may fetch code from the hub
            )
            self._manager = model.init_continuous_batching(
                transformers.GenerationConfig(do_sample=False, eos_token_id=-1), config
            )
            make_processor = self._manager._get_batch_processor
            attrgetter(*_NEEDED["manager"])(self._manager)
            attrgetter(*_NEEDED["scheduled"])(FutureRequestState)
            attrgetter(*_NEEDED["state"])(RequestState)
            self._can_keep_logits = model._supports_logits_to_keep()
        try:
            self._processor = make_processor()
        except Exception as error:  # it runs the model, which may not know a paged cache
            raise Ctx2LoraError(f"cannot serve this model: {first_line(error)}") from error
        with _checking_names():
            attrgetter(*_NEEDED["processor"])(self._processor)
            self._pages = _full_attention_pages(self._processor.cache)
        self._overflowed: torch.Tensor | None = None
        if model.config._attn_implementation != "sdpa" or not can_use_spans(model):
            self._isolate_overflows(self._processor.cache)
        self._io = self._processor.inputs_and_outputs
        self.max_request_tokens = int(self._processor.cache.max_single_request_tokens)

    def add(self, request: str, prompt: Sequence[int], max_tokens: int) -> None:
        """It ends after `max_tokens`, or when it is cancelled."""
        self._manager.add_request(list(prompt), request, max_new_tokens=max_tokens)

    def cancel(self, request: str) -> None:
        self._manager.cancel_request(request)

    def schedule(self) -> list[Scheduled]:
        """The next step's requests, in the order of their tokens."""
        if not self._processor.prepare_next_batch():
            return []
        return [
            Scheduled(
                each.state.request_id,
                each.query_length,
                each.state.current_len(),
                each.has_new_token,
            )
            for each in self._io.requests_in_batch
        ]

    def forward(self, positions: Sequence[int]) -> torch.Tensor:
        """The logits at those places among the step's tokens."""
        inputs, self._overflowed = self._io.get_model_kwargs(), None
        masks, pages = inputs["attention_mask"], None
        if self._pages:
            (writes,), (reads,) = inputs["write_index"], inputs["read_index"]
            # When no request has a past, transformers lists nothing to read.
            pages = Pages(self._pages, writes, reads if len(reads) else writes)
        for mask in masks.values() if isinstance(masks, dict) else [masks]:
            mark_packed(mask, inputs.keys(), pages)
        kept = torch.tensor(positions, device=self._model.device)
        options = {"logits_to_keep": kept} if self._can_keep_logits else {}
        logits: torch.Tensor = self._model(**inputs, **options).logits[0]
        return logits if options else logits[kept]

    def overflowed(self) -> list[int]:
        """The places among the step's tokens whose keys or values had to be cleared."""
        return [] if self._overflowed is None else self._overflowed.nonzero()[:, 0].tolist()

    def _isolate_overflows(self, cache: Any) -> None:
        """A mask does not keep one request's NaN from the others, since 0 times NaN is NaN."""
        update = cache.update

        def cleaned_update(keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
            is_bad = ~(keys.isfinite().all((0, 1, 3)) & values.isfinite().all((0, 1, 3)))
            self._overflowed = is_bad if self._overflowed is None else self._overflowed | is_bad
            return update(keys.nan_to_num(0, 0, 0), values.nan_to_num(0, 0, 0), *args, **kwargs)

        cache.update = cleaned_update

    def commit(self, tokens: Sequence[int]) -> None:
        """One for each request that wanted one."""
        self._io.output_ids[0, : len(tokens)] = torch.tensor(tokens, dtype=torch.int32)
        self._processor.update_batch()

    def abandon(self, error: Exception) -> None:
        """Drops the step's requests."""
        self._processor.handle_batch_error(error)

    def failures(self) -> Iterator[tuple[str, str]]:
        """The requests that transformers has given up on, with its reasons."""
        outputs = self._manager.output_router.output_queue
        while not outputs.empty():
            if (output := outputs.get()).error is not None:
                yield output.request_id, output.error

    @contextmanager
    def unpaged(self) -> Iterator[None]:
        """For an ordinary call of the model: eager attention has been replaced with a paged one."""
        paged = self._model.config._attn_implementation
        if paged != self._own_attention:
            self._model.set_attn_implementation(self._own_attention)
        try:
            yield
        finally:
            if paged != self._own_attention:
                self._model.set_attn_implementation(paged)


def _full_attention_pages(cache: Any) -> dict[int, list[torch.Tensor]]:
    """Each layer's keys and values as [1, heads, places, features], if all see every token."""
    from transformers.generation.continuous_batching.cache_allocators.full_attention import (
        FullAttentionCacheAllocator,
    )

    allocators = cache.layer_to_allocator
    kinds = [type(each) for each in set(allocators.values())]
    if kinds != [FullAttentionCacheAllocator]:
        return {}
    return {
        layer: [
            pages.view(1, -1, *pages.shape[2:]).transpose(1, 2)
            for pages in allocator.get_cache_for_block_table(layer)
        ]
        for layer, allocator in allocators.items()
    }


@contextmanager
def _checking_names() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise Ctx2LoraError(
            f"serving needs the continuous batching of transformers {SUPPORTED}, and that of "
            f"{transformers.__version__} differs: {first_line(error)}"
        ) from error
    except ValueError as error:
        raise Ctx2LoraError(f"cannot serve this model: {first_line(error)}") from error
