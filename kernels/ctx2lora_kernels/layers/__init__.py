"""Norms, sampling and the loss."""

from ctx2lora_kernels.layers.elementwise import (
    rms_norm_op,
    rms_norm_reference,
    swiglu_op,
)
from ctx2lora_kernels.layers.logit_rules import (
    LogitRules,
    RuledRow,
    RuleTable,
    apply_masks,
    apply_rules,
)
from ctx2lora_kernels.layers.sampling import Sampling, sample, sampled_logprobs, scratch_like
from ctx2lora_kernels.layers.with_gradients import CrossEntropyWithGradients, NormWithGradients
