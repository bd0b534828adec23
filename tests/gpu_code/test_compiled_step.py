"""What the compilers make of a whole step's kernels."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
import triton
from candidates import forcing
from compiled_code import assert_sound, meta, with_every_choice

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.step import gpu
from ctx2lora_kernels.testing.step_cases import StepCase, StepProblem

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="run `make test-gpu-code`")


LLAMA = StepCase(
    32, 8, 128, 4096, 14336, layers=1, vocabulary=128_256, ranks=[16] * 4, is_plain=True
)
GEMMA = StepCase(8, 4, 256, 2560, 10240, 1024, 50.0, layers=1, vocabulary=256_000, ranks=[16] * 4)
STEPS = {
    "llama": (LLAMA, torch.bfloat16),
    "gemma": (GEMMA, torch.bfloat16),
    "qwen, in fp16": (
        replace(LLAMA, heads=14, key_heads=2, head_dim=64, hidden=896),
        torch.float16,
    ),
    "llama, in fp32": (LLAMA, torch.float32),
}
STEP_KERNELS = [
    "triton_fused.embed_norm_kernel",
    "triton_fused.add_norm_kernel",
    "triton_fused.rope_and_store_kernel",
]
STEP_KERNELS += [
    "triton_fused.gated_activation_kernel",
    "triton_paged.paged_attention_kernel",
    "triton_plan.plan_attention_kernel",
]
STEP_KERNELS += [
    "triton_sorting.sort_kernel",
    *(f"triton_adapters.{name}_kernel" for name in ("shrink", "expand")),
]


@pytest.mark.parametrize("model", STEPS)
def test_triton_step(compiled, model, tmp_path):
    case, dtype = STEPS[model]
    problem, sampled = StepProblem(case, dtype, "meta"), meta(64, dtype=torch.int64)
    for spans, has_adapters in product([[(40, 1)] * 16, [(0, 1024)] * 4], [True, False]):
        cache, step, pool = problem.arguments(spans)
        is_decode = spans[0][1] == 1
        options = gpu.Options(is_decode, sampled, sampled[:2] if is_decode else None)
        lora = pool if has_adapters else None
        call = partial(gpu.GpuProgram(problem.program).run, cache, step, lora, options)
        if dtype == torch.bfloat16:
            with_every_choice(call, "attention")
        call()
    assert_sound(compiled, dtype, tmp_path, STEP_KERNELS)


@pytest.mark.parametrize("compiled", [90, 100, 120], indirect=True, ids="sm_{}".format)
def test_the_nine_launches_of_a_chained_layer(compiled, tmp_path):
    problem = StepProblem(LLAMA, torch.bfloat16, "meta")
    options = gpu.Options(True, pool_location=meta(2, dtype=torch.int64))
    with forcing("one launch", "dependent launch", card=tuning.current_card()):
        gpu.GpuProgram(problem.program).run(*problem.arguments([(40, 1)] * 32), options)
    names = ["triton_project.project_kernel", "triton_paged.paged_attention_kernel"]
    names += [
        f"triton_fused.{n}_kernel" for n in ("add_norm", "rope_and_store", "gated_activation")
    ]
    chained = {key: each for key, each in compiled.items() if each[1].metadata.launch_pdl}
    assert_sound(chained, torch.bfloat16, tmp_path, [*names, "triton_planes.finish_kernel"])


@pytest.mark.parametrize("compiled", [90], indirect=True)
@pytest.mark.parametrize("options", [{"is_fused": True, "rotated": 96}, {"rotated": 64}], ids=str)
def test_views_and_a_partial_rotary_keep_wide_loads(compiled, options, tmp_path):
    """These are Phi-4-mini's heads, and GLM-4.5's, which have norms."""
    case = replace(LLAMA, is_plain="is_fused" in options, **options)
    problem = StepProblem(case, torch.bfloat16, "meta")
    gpu.GpuProgram(problem.program).run(*problem.arguments([(40, 1)] * 16), gpu.Options(True))
    names = ["triton_fused.rope_and_store_kernel", "triton_fused.gated_activation_kernel"]
    readers = {key: each for key, each in compiled.items() if each[0] in names}
    assert_sound(readers, torch.bfloat16, tmp_path, names)


NEWER = {  # each has the kernels that only it needs, at its own sizes
    "qwen3.5": (
        replace(
            LLAMA,
            heads=8,
            key_heads=2,
            head_dim=256,
            rotated=64,
            layers=2,
            delta=(16, 32, 128, 128),
        ),
        ["triton_recurrent.short_conv_kernel", "triton_recurrent.gated_delta_kernel"],
    ),
    "qwen3-next": (
        replace(LLAMA, layers=2, is_fused=True, delta=(16, 32, 128, 128)),
        ["triton_recurrent.gated_delta_kernel", "triton_fused.gated_activation_kernel"],
    ),
    "gpt-oss": (
        StepCase(64, 8, 64, 2880, 0, 128, 0, 32, 2880, 4, layers=1, ranks=[16], is_gpt_oss=True),
        ["triton_fused.clamped_gate_kernel", "triton_paged.paged_attention_kernel"],
    ),
    "olmo 2": (
        replace(LLAMA, is_plain=False, is_post_norm=True),
        ["triton_fused.gated_activation_kernel", "triton_fused.add_norm_kernel"],
    ),
    "glm-4": (
        replace(LLAMA, rotated=64, has_special_tokens=True),
        ["triton_fused.embed_norm_kernel", "triton_fused.rope_and_store_kernel"],
    ),
    "gemma 4": (
        replace(GEMMA, heads=32, head_dim=512, window=0, softcap=0),
        ["triton_fused.rope_and_store_kernel", "triton_paged.paged_attention_kernel"],
    ),
}


@pytest.mark.parametrize("model", NEWER)
def test_the_kernels_of_newer_families(compiled, model, tmp_path):
    case, names = NEWER[model]
    problem = StepProblem(case, torch.bfloat16, "meta")
    for spans in [(40, 1)] * 16, [(0, 1024)] * 4:
        gpu.GpuProgram(problem.program).run(
            *problem.arguments(spans), gpu.Options(spans[0][1] == 1)
        )
    own = {key: each for key, each in compiled.items() if each[0] in names}
    assert_sound(own, torch.bfloat16, tmp_path, names)
