"""Attention on a paged cache, and on transformers' own."""

from ctx2lora_kernels.attention.decode import decode_op
from ctx2lora_kernels.attention.paged import keys_and_values
