"""Norms, rotary embeddings, gated activations and sampling."""

from ctx2lora_kernels.layers.logit_rules import (
    LogitRules,
    RuledRow,
    RuleTable,
    apply_masks,
    apply_rules,
)
from ctx2lora_kernels.layers.norm_rope import (
    rms_norm_op,
    rms_norm_reference,
    rotary_op,
    rotary_reference,
    swiglu_op,
    swiglu_reference,
)
from ctx2lora_kernels.layers.sampling import Sampling, sample, scratch_like
