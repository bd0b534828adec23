"""The deltas of one MoE layer, whichever kernels compute its experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce

from ctx2lora_kernels.core import Segments, choose_backend, local_ids
from ctx2lora_kernels.lora import ANY_RANK, SlotArgs, expand_op, fused_op, pair_args, shrink_op


class ExpertDeltas(NamedTuple):
    """Adds the deltas to outputs that have a row for each pair of a token and an expert."""

    pairs: SlotArgs

    @classmethod
    def for_batch(
        cls,
        wrapper: Any,
        dispatched_slots: Tensor | None,
        adapter_enabled: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        experts: int,
    ) -> "ExpertDeltas | None":
        """Returns None for a batch with no adapter, for which vLLM captures a separate graph.

        `wrapper` is our punica wrapper, or vLLM's if the part `lora` is off.
        """
        slots = dispatched_slots
        if slots is None:
            if (mapping := getattr(wrapper, "token_mapping_meta", None)) is None:
                slots = wrapper.token_lora_indices
            elif mapping.no_lora_flag_cpu.item():
                return None
            else:
                slots = mapping.token_lora_mapping
        ranks = adapter_enabled[:-1] * getattr(wrapper, "slot_ranks", ANY_RANK)
        tokens = SlotArgs(Segments(slots), ranks, None, len(ranks))
        return cls(pair_args(tokens, local_ids(topk_ids, expert_map), experts))

    def add_up(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], is_sharded: bool
    ) -> None:
        """With fully sharded LoRA, each tensor-parallel rank holds some rows of A."""
        if is_sharded:
            shrunk = tensor_model_parallel_all_gather(self._shrunk(len(y), x, a))
            expand_op(choose_backend(y), y, shrunk, [*b], 0, self.pairs)
        else:
            fused_op(choose_backend(y), y, x, [*a], [*b], 0, self.pairs)

    def add_down(
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        shard: int | None,
        topk_weights: Tensor | None = None,
    ) -> None:
        """With fully sharded LoRA, this rank holds the `shard`-th part of B's outputs."""
        if shard is None and topk_weights is None:
            fused_op(choose_backend(y), y, x, [*a], [*b], 0, self.pairs)
            return
        shrunk = self._shrunk(len(y), x, a)
        if shard is not None:
            shrunk = tensor_model_parallel_all_reduce(shrunk)
        if topk_weights is not None:
            shrunk *= topk_weights.reshape(-1, 1)
        expand_op(choose_backend(y), y, shrunk, [*b], (shard or 0) * b[0].shape[-2], self.pairs)

    def _shrunk(self, rows: int, x: Tensor, a: Sequence[Tensor]) -> Tensor:
        shrunk = x.new_empty(len(a), rows, a[0].shape[-2], dtype=torch.float32)
        shrink_op(choose_backend(x), shrunk, x, [*a], self.pairs)
        return shrunk
