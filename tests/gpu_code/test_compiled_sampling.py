"""What the compilers make of the sampling kernels."""

import re

import pytest
import torch
import triton
from compiled_code import assert_sound, meta

from ctx2lora_kernels import layers
from ctx2lora_kernels.layers import LogitRules, RuledRow, RuleTable, Sampling

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

KERNELS = [f"triton_sampling.{n}_kernel" for n in ("summarise", "pivots", "band", "draw")]
KERNELS += [f"triton_logit_rules.{n}_kernel" for n in ("mask", "rules")]


def run_every_kernel(rows, vocabulary, dtype):
    logits = meta(rows, vocabulary, dtype=dtype)
    layers.apply_masks("triton", logits, {0: b"\1"})
    ruled = [RuledRow(0, RuleTable(LogitRules(), [], [], logits), 0, 0)]
    layers.apply_rules("triton", layers.in_fp32(logits), ruled, meta(rows, dtype=torch.int64))
    for settings in (Sampling(), Sampling(1.0, top_p=0.9)):
        layers.sample("triton", logits, [settings] * rows, [0.5] * rows)


def test_triton_sampling(compiled, tmp_path):
    """A batch of another size compiles nothing more."""
    for rows in (1, 17):
        run_every_kernel(rows, 151_936, torch.bfloat16)
    assert len(compiled) == len(KERNELS) + 2  # the greedy batch has two of its own
    assert_sound(compiled, torch.bfloat16, tmp_path, KERNELS)
    for name, kernel in compiled.values():
        assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", kernel.asm["ptx"]), name


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_triton_sampling_in_fp32_with_a_size_that_it_specialises(compiled):
    run_every_kernel(1, 1, torch.float32)
    assert {name for name, _ in compiled.values()} == set(KERNELS)
