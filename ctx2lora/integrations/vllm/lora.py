"""Our punica wrapper: the LoRA of vLLM's linear layers, embeddings and logits.

On a GPU the `add_*` methods are traced once, with no guards, so they must not branch on the batch.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.platforms import current_platform

from ctx2lora.integrations.seams import check_overrides, check_parameters, check_uses
from ctx2lora.integrations.vllm import uses
from ctx2lora.integrations.vllm.expert_lora import ExpertDeltas
from ctx2lora_kernels.core import Segments, choose_backend
from ctx2lora_kernels.lora import (
    ANY_RANK,
    SlotArgs,
    SlotTable,
    expand_op,
    fused_op,
    pair_args,
    shrink_op,
)


class TokenMapping(NamedTuple):
    """What vLLM's expert code reads of its own wrapper's `token_mapping_meta`."""

    token_lora_mapping: Tensor
    no_lora_flag_cpu: Tensor


class PunicaWrapper(PunicaWrapperBase):
    def __init__(
        self,
        max_num_batched_tokens: int,
        max_batches: int,
        device: torch.device | str,
        *,
        lora_config: Any,
    ) -> None:
        super().__init__(max_num_batched_tokens, max_batches, device)
        sizes = max_num_batched_tokens, lora_config.max_loras
        self.tokens, self.logits = (SlotTable(*sizes, device=device) for _ in range(2))
        self.slot_ranks = self.tokens.ranks
        no_lora_flag = torch.ones(1, dtype=torch.bool, device="cpu")
        self.token_mapping_meta = TokenMapping(self.tokens.args.rows.ids, no_lora_flag)

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[int | None], max_loras: int, vocab_size: int
    ) -> None:
        # vLLM's layers read the base class's indices. For a prefill it would also work out segments
        # for kernels that we do not run, and wait for the GPU to do so.
        as_decode = replace(mapping, is_prefill=False)
        super().update_metadata(as_decode, lora_index_to_id, max_loras, vocab_size)
        self.is_prefill = mapping.is_prefill
        slots = {lora_id: slot for slot, lora_id in enumerate(lora_index_to_id)} | {0: -1}
        # The slots are sorted from the host's lists, so that the GPU only has to copy them.
        self.tokens.plan([slots[lora_id] for lora_id in mapping.index_mapping])
        self.logits.plan([slots[lora_id] for lora_id in mapping.prompt_mapping])
        self.no_lora = not any(mapping.index_mapping)
        self.token_mapping_meta.no_lora_flag_cpu.fill_(self.no_lora)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        *,
        buffer: object = None,
        add_inputs: bool = True,
    ) -> None:
        if not add_inputs:
            y[..., : sum(output_slices)] = 0
        arguments = _rows(y), _rows(x, scale), [*lora_a_stacked], [*lora_b_stacked]
        if torch.compiler.is_compiling():
            rows, *by_slot = self.tokens.args
            _add_unless(self.token_mapping_meta.no_lora_flag_cpu, *arguments, *rows, *by_slot)
        elif not self.no_lora:
            fused_op(choose_backend(y), *arguments, 0, self.tokens.args)

    def add_lora_grouped_linear(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor
    ) -> None:
        """From vLLM 0.36 on, MLA's decode adapts each head of `x`, [tokens, heads, in], apart.

        The heads run as experts that every token has chosen.
        """
        if not torch.compiler.is_compiling() and self.no_lora:
            return
        tokens, heads, _ = x.shape
        ids = torch.arange(heads, device=x.device).expand(tokens, heads)
        pairs = pair_args(self.tokens.args, ids, heads)
        factors = [_with_dense_matrices(lora_a_stacked)], [_with_dense_matrices(lora_b_stacked)]
        output = y.contiguous()
        fused_op(choose_backend(y), _rows(output), x.flatten(0, 1), *factors, 0, pairs)
        if output is not y:
            y.copy_(output)

    def add_shrink(
        self, y: Tensor, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float
    ) -> None:
        shrink_op(choose_backend(y), y, _rows(x, scale), [*lora_a_stacked], self.tokens.args)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        add_input: bool = True,  # vLLM's layers misspell it, and its own wrappers ignore that
    ) -> None:
        if not add_inputs:
            y[..., offset_start : offset_start + sum(output_slices)] = 0
        expand_op(choose_backend(y), _rows(y), x, [*lora_b_stacked], offset_start, self.tokens.args)

    def add_lora_embedding(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Tensor,
        add_inputs: bool = True,
        add_input: bool = True,
    ) -> None:
        self.add_expand(y, x[None], [lora_b_stacked], [lora_b_stacked.shape[-2]], 0, add_inputs)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        *,
        buffer: object = None,
    ) -> None:
        factors = [lora_a_stacked], [lora_b_stacked]
        fused_op(choose_backend(y), _rows(y), _rows(x, scale), *factors, 0, self.logits.args)

    def apply_lora_full_linear(
        self,
        y: Tensor,
        x: Tensor,
        weight_stacked: Tensor,
        bias_stacked: Tensor,
        module_enabled: Tensor,
    ) -> None:
        product = x.new_empty(1, len(x), weight_stacked.shape[-2], dtype=torch.float32)
        shrink_op(choose_backend(y), product, x, [weight_stacked], self.logits.args)
        y.copy_(self._select_full_linear_output(y, product[0], bias_stacked, module_enabled))

    # vLLM's own expert kernels call these two, and hand the first one's results to the second.

    def add_lora_w13(
        self, y: Tensor, x: Tensor, lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor], topk_ids: Tensor, topk_weights: Tensor,
        expert_map: Tensor | None, w1: Tensor, w2: Tensor, num_tokens: int, top_k_num: int,
        max_loras: int, adapter_enabled: Tensor, local_num_experts: int, top_k: int,
        num_slices: int, fully_sharded: bool, use_tuned_config: bool, add_inputs: bool = True,
        token_lora_mapping: Tensor | None = None,
    ) -> tuple[ExpertDeltas | None, None, None, None]:  # fmt: skip
        if not add_inputs:
            y.zero_()
        deltas = ExpertDeltas.for_batch(
            self, token_lora_mapping, adapter_enabled, topk_ids, expert_map, local_num_experts
        )
        if deltas is not None:
            deltas.add_up(_rows(y), _rows(x), lora_a_stacked, lora_b_stacked, fully_sharded)
        return deltas, None, None, None

    def add_lora_w2(
        self, y: Tensor, x: Tensor, lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor], topk_weights: Tensor,
        sorted_token_ids_lora: ExpertDeltas | None, expert_ids_lora: None,
        num_tokens_post_padded_lora: None, token_lora_mapping: None, num_tokens: int, w1: Tensor,
        w2: Tensor, top_k_num: int, max_loras: int, adapter_enabled: Tensor, top_k: int,
        fully_sharded: bool, tp_rank: int, use_tuned_config: bool, add_inputs: bool = True,
    ) -> None:  # fmt: skip
        if not add_inputs:
            y.zero_()
        if (deltas := sorted_token_ids_lora) is not None:
            shard, factors = tp_rank if fully_sharded else None, (lora_a_stacked, lora_b_stacked)
            deltas.add_down(_rows(y), _rows(x), *factors, shard, topk_weights)


def _rows(tensor: Tensor, scale: float = 1) -> Tensor:
    rows = tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])
    return rows if scale == 1 else rows * scale


def _with_dense_matrices(stack: Tensor) -> Tensor:
    """MLA's query side passes transposed factors, which our kernels cannot read in place."""
    is_shared_by_heads = stack.stride(1) == 0
    stack = stack[:, :1] if is_shared_by_heads else stack
    return stack if stack[0, 0].is_contiguous() else stack.contiguous()


@torch.library.custom_op("ctx2lora_vllm::add_unless", mutates_args=["y"])
def _add_unless(
    no_lora_flag: Tensor, y: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], groups: Tensor,
    order: Tensor | None, starts: Tensor | None, ranks: Tensor | None, scales: Tensor | None,
    num_slots: int, experts: int,
) -> None:  # fmt: skip
    """Hides a branch from the trace: vLLM captures batches with no adapter in their own graphs."""
    if not no_lora_flag.item():
        slots = SlotArgs(Segments(groups, order, starts), ranks, scales, num_slots, experts)
        fused_op(choose_backend(y), y, x, a, b, 0, slots)


def _record_ranks(manager: Any, lora_id: int) -> None:
    """Tells the wrappers an adapter's true rank. vLLM pads it to the largest, and does not say."""
    adapter, ranks = manager.get_adapter(lora_id), {}
    for name, weights in adapter.loras.items():
        slices = weights.lora_a if isinstance(weights.lora_a, list) else [weights.lora_a]
        ranks[name] = max((a.shape[-2] for a in slices if a is not None), default=0)
    rank = max(adapter.rank, *ranks.values(), 0)
    has_head = manager.is_pooling_model or any("lm_head" in name for name in ranks)
    if adapter.modules_to_save:  # a saved classifier runs as a shrink, with a rank for each label
        rank, has_head = ANY_RANK, True
    slot = manager.lora_index_to_id.index(lora_id)
    for wrapper in manager.punica_wrapper_mapping.values():
        wrapper.tokens.ranks[slot], wrapper.logits.ranks[slot] = rank, rank * has_head


def install() -> str:
    check_uses(uses.LORA)
    check_overrides(PunicaWrapper, optional=["add_lora_grouped_linear"])
    check_parameters(current_platform.get_punica_wrapper, [])
    check_parameters(activate := LoRAModelManager.activate_adapter, ["lora_id"])

    @wraps(activate)
    def activate_adapter(manager: Any, lora_id: int) -> bool:
        is_new: bool = activate(manager, lora_id)
        if is_new:
            _record_ranks(manager, lora_id)
        return is_new

    LoRAModelManager.activate_adapter = activate_adapter
    name = f"{__name__}.{PunicaWrapper.__name__}"
    type(current_platform).get_punica_wrapper = classmethod(lambda _: name)
    return "our kernels run the LoRA layers"
