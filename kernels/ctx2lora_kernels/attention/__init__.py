"""Attention on a paged cache, and on transformers' own."""

from ctx2lora_kernels.attention.decode import decode_op
from ctx2lora_kernels.attention.paged import beats_sdpa_on_cpu, causal_attention, keys_and_values
from ctx2lora_kernels.attention.with_gradients import AttentionWithGradients
