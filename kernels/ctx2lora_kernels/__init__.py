"""Kernels on bare tensors. Only the names in `__all__` are public."""

from ctx2lora_kernels.lora import batched_lora, batched_lora_
from ctx2lora_kernels.pool import LoraPool, LoraWeights
from ctx2lora_kernels.rows import RowTable

__all__ = ["LoraPool", "LoraWeights", "RowTable", "batched_lora", "batched_lora_"]
