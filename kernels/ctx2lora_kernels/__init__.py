"""Kernels on bare tensors. Only the names in `__all__` are public."""

from ctx2lora_kernels.expert_mlp import experts
from ctx2lora_kernels.lora import batched_lora, batched_lora_
from ctx2lora_kernels.pool import LoraPool, LoraWeights
from ctx2lora_kernels.routing import route
from ctx2lora_kernels.rows import RowTable
from ctx2lora_kernels.slots import SlotTable
from ctx2lora_kernels.sorting import sort_by_expert
from ctx2lora_kernels.stacked import lora_expand_, lora_shrink_, stacked_lora_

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
