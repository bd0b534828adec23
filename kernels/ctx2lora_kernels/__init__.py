"""Kernels on bare tensors. Only the names in `__all__` are public."""

from ctx2lora_kernels.core.sorting import sort_by_expert
from ctx2lora_kernels.lora.batched import batched_lora, batched_lora_
from ctx2lora_kernels.lora.entries import LoraWeights
from ctx2lora_kernels.lora.pool import LoraPool
from ctx2lora_kernels.lora.row_table import RowTable
from ctx2lora_kernels.lora.slot_table import SlotTable
from ctx2lora_kernels.lora.stacked import lora_expand_, lora_shrink_, stacked_lora_
from ctx2lora_kernels.moe.expert_mlp import experts
from ctx2lora_kernels.moe.routing import route

__all__ = [
    "LoraPool",
    "LoraWeights",
    "RowTable",
    "SlotTable",
    "batched_lora",
    "batched_lora_",
    "experts",
    "lora_expand_",
    "lora_shrink_",
    "route",
    "sort_by_expert",
    "stacked_lora_",
]
