"""What the compilers make of the sampling kernels."""

import re

import pytest
import torch
import triton
from compiled_code import assert_sound, meta

from ctx2lora.engine.sampling import compile_sampling
from ctx2lora_kernels import layers
from ctx2lora_kernels.layers import LogitRules, RuledRow, RuleTable, Sampling

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")

KERNELS = [f"triton_sampling.{n}_kernel" for n in ("summarise", "pivots", "band", "draw")]
KERNELS += [f"triton_logit_rules.{n}_kernel" for n in ("mask", "rules")]
# A greedy batch has two kernels of its own, and a batch with no cutoff has one.
NUM_COMPILED = len(KERNELS) + 3


def run_every_kernel(rows, vocabulary):
    logits, sampled = meta(rows, vocabulary, dtype=torch.float32), meta(rows, dtype=torch.int64)
    layers.apply_masks("triton", logits, {0: b"\1"})
    ruled = [RuledRow(0, RuleTable(LogitRules(), [], [], logits), 0, 0)]
    layers.apply_rules("triton", logits, ruled, sampled)
    for settings in (Sampling(), Sampling(0.5), Sampling(1.0, top_k=20)):
        layers.sample("triton", logits, [settings] * rows, [0.5] * rows, sampled)


def test_triton_sampling(compiled, tmp_path):
    """After the engine's start-up, no batch compiles anything more."""
    compile_sampling(151_936, meta(8, dtype=torch.int64))
    assert len(compiled) == NUM_COMPILED
    for rows in (1, 16, 17):
        run_every_kernel(rows, 151_936)
    assert len(compiled) == NUM_COMPILED
    assert_sound(compiled, torch.bfloat16, tmp_path, KERNELS)
    for name, kernel in compiled.values():
        assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", kernel.asm["ptx"]), name


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_triton_sampling_with_a_size_that_it_specialises(compiled):
    run_every_kernel(1, 1)
    assert {name for name, _ in compiled.values()} == set(KERNELS)
