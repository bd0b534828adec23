"""Our LoRA back end. Its base, SGLang's Triton one, describes batches and looks up embeddings."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.arg_groups.choices import LORA_BACKEND_CHOICES
from sglang.srt.lora.backend.lora_registry import LORA_SUPPORTED_BACKENDS
from sglang.srt.lora.backend.triton_backend import TritonLoRABackend
from torch import Tensor

from ctx2lora.integrations.activation import refusal
from ctx2lora.integrations.seams import check_overrides, check_uses
from ctx2lora.integrations.sglang import uses
from ctx2lora_kernels import SlotTable, lora_expand_, lora_shrink_, stacked_lora_

NAME = "ctx2lora"
REPLACED = (NAME, "csgmv", "triton")  # SGLang's default is csgmv
INTERNAL = "uno_cublas"  # SGLang's back end for speculative decoding, which we leave alone


class LoraBackend(TritonLoRABackend):
    """A is [slots, slices * rank, in], and B is [slots, all outputs, rank]."""

    name = NAME
    uses_max_rank_spaced_lora_layout = True

    def prepare_lora_batch(
        self,
        forward_batch: Any,
        weight_indices: list[int],
        lora_ranks: list[int],
        scalings: list[float],
        use_cuda_graph: bool,
        use_prefill_cuda_graph: bool = False,
    ) -> None:
        graphs = use_cuda_graph, use_prefill_cuda_graph
        super().prepare_lora_batch(forward_batch, weight_indices, lora_ranks, scalings, *graphs)
        self._plan_for_replay(self.batch_info)

    def prepare_global_lora_batch(self, forward_batch: Any) -> None:
        super().prepare_global_lora_batch(forward_batch)
        self._plan_for_replay(self.global_batch_info)

    def forward_with_base(
        self, layer: Any, x: Tensor, base_fn: Callable[[], Tensor], lora_a: Tensor, lora_b: Tensor,
        output_offset: Tensor, offsets: Sequence[int], *,
        all_reduce: Callable[[Tensor], Tensor] | None = None, kind: str = "linear",
        pruned_batch_info: Any = None,
    ) -> Tensor:  # fmt: skip
        if kind not in ("linear", "lm_head"):  # the layer then calls the methods below
            adapted: Tensor = layer.apply_lora(base_fn(), x)
            return adapted
        if all_reduce is None:
            return self._add(base_fn(), x, lora_a, lora_b, offsets, pruned_batch_info)
        output = all_reduce(base_fn())
        return self.run_lora_b_sgemm(all_reduce(self.run_lora_a_sgemm(x, lora_a)), lora_b, output)

    def run_lora_a_sgemm(
        self, x: Tensor, weights: Tensor, pruned_batch_info: Any = None, stack_num: int = 1
    ) -> Tensor:
        a = weights.chunk(stack_num, 1)
        shrunk = x.new_empty(stack_num, len(x), a[0].shape[1], dtype=torch.float32)
        lora_shrink_(shrunk, x, a, self._table(pruned_batch_info, len(x)))
        return shrunk.transpose(0, 1).flatten(1).to(x.dtype)

    def run_lora_b_sgemm(
        self,
        x: Tensor,
        weights: Tensor,
        base_output: Tensor | None = None,
        pruned_batch_info: Any = None,
        output_offset: object = None,
        output_offset_cpu: object = None,
    ) -> Tensor:
        output = x.new_zeros(len(x), weights.shape[1]) if base_output is None else base_output
        lora_expand_(output, x[None], weights, self._table(pruned_batch_info, len(x)))
        return output

    def run_qkv_lora(
        self, x: Tensor, qkv_lora_a: Tensor, qkv_lora_b: Tensor, output_offset: Tensor,
        max_qkv_out_dim: int, base_output: Tensor | None = None, n_slices: int = 3,
        *, output_offset_cpu: Tensor,
    ) -> Tensor:  # fmt: skip
        return self._add(base_output, x, qkv_lora_a, qkv_lora_b, output_offset_cpu.tolist())

    def run_gate_up_lora(
        self, x: Tensor, gate_up_lora_a: Tensor, gate_up_lora_b: Tensor,
        base_output: Tensor | None = None, output_offset: object = None,
        output_offset_cpu: object = None,
    ) -> Tensor:  # fmt: skip
        half = gate_up_lora_b.shape[1] // 2
        return self._add(base_output, x, gate_up_lora_a, gate_up_lora_b, (0, half, 2 * half))

    def _add(
        self,
        output: Tensor | None,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        offsets: Sequence[int],
        batch: Any = None,
    ) -> Tensor:
        output = x.new_zeros(len(x), b.shape[1]) if output is None else output
        slices = [b[:, start:end] for start, end in pairwise(offsets)]
        stacked_lora_(output, x, a.chunk(len(slices), 1), slices, self._table(batch, len(x)))
        return output

    def _table(self, batch: Any, tokens: int) -> SlotTable:
        """The batch's table. Outside graphs each step has a new `batch`, and so plans a new one."""
        batch = batch or self.get_batch_info()
        if not hasattr(batch, "slot_table"):
            batch.slot_table = SlotTable(tokens or 1, self.max_device_loras, device=self.device)
            _plan(batch, tokens)
        table: SlotTable = batch.slot_table
        return table

    def _plan_for_replay(self, batch: Any) -> None:
        if batch is None or not batch.use_cuda_graph:
            return
        if not hasattr(batch, "slot_table"):
            is_prefill = batch is self.prefill_cuda_graph_batch_info
            max_tokens = (
                self.prefill_cuda_graph_max_tokens if is_prefill else int(batch.seg_indptr[-1])
            )
            batch.slot_table = SlotTable(max_tokens, self.max_device_loras, device=self.device)
        _plan(batch, batch.expected_tokens)


def _plan(batch: Any, tokens: int) -> None:
    """Turns SGLang's segments into a slot for each token.

    SGLang gives the requests that have no adapter a slot of rank 0.
    """
    count, table = batch.num_segments, batch.slot_table
    ends = batch.seg_indptr[1 : count + 1]
    positions = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
    slots = torch.nn.functional.pad(batch.weight_indices[:count], (0, 1), value=-1)
    table.plan(slots[torch.searchsorted(ends, positions, right=True)])
    table.ranks.copy_(batch.lora_ranks)
    table.scales.copy_(batch.scalings)


def _refusing(name: str) -> Callable[[], type]:
    def refuse() -> type:
        raise refusal("lora", f"--lora-backend asks for {name}")

    return refuse


def install() -> str:
    check_uses(uses.LORA)
    check_overrides(LoraBackend, optional=["_add", "_plan_for_replay", "_table"])
    for name in {*LORA_SUPPORTED_BACKENDS, NAME} - {INTERNAL}:
        LORA_SUPPORTED_BACKENDS[name] = (
            (lambda: LoraBackend) if name in REPLACED else _refusing(name)
        )
    LORA_BACKEND_CHOICES.append(NAME)
    return "our kernels run the LoRA layers"
