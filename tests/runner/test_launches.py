"""What a decode step asks of a GPU, seen from the Triton launches that it makes."""

from collections import Counter

import pytest
import torch
from candidates import forcing
from kernel_cases import needs_gpu
from tiny_models import assert_same_logits, tiny_model
from torch._dynamo.utils import counters

from ctx2lora_kernels.testing.step_cases import StepCase, StepProblem

IDS, NAMES = torch.tensor([[5], [6], [7]]), ["plain", None, "patterns"]


@pytest.fixture
def launches(monkeypatch):
    """Counts kernels by module instead of running them."""
    kernel_interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    counts = Counter()

    def launcher(kernel, grid):
        return lambda *args, **kwargs: counts.update([kernel.fn.__module__.rpartition(".")[2]])

    monkeypatch.setattr(kernel_interface, "__getitem__", launcher)
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    monkeypatch.setattr("ctx2lora_kernels.core.backends._INTERPRETED", True)
    return counts


@pytest.mark.parametrize(("names", "per_layer"), [(NAMES, 8), ([None] * 3, 0)])
def test_lora_launches_in_a_llama_layer(served, launches, names, per_layer):
    served("llama").model(IDS, adapter_names=names)
    assert launches == Counter(triton_adapters=2 * per_layer)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_decode_step_reads_nothing_back(served, architecture, request):
    """Reading a meta tensor raises, so this fails wherever a GPU would have to wait."""
    model = served(architecture).model
    model(IDS, adapter_names=NAMES)  # the first call probes the model, which needs values
    model, launches = model.to("meta"), request.getfixturevalue("launches")
    assert model(IDS.to("meta"), adapter_names=NAMES).logits.is_meta
    assert launches["triton_adapters"] > 0
    assert (
        architecture == "llama"
        or min(launches[m] for m in ("triton_routing", "triton_tile_table", "triton_expert_lora"))
        > 0
    )


def step_launches(spans, has_adapters=True, **changes):
    """Of the runner's step on Llama-8B's shapes. A meta tensor cannot be read back."""
    from graph_replay import Graph

    from ctx2lora_kernels.step import gpu

    case = {"width": 14336, "ranks": [16] * 32, "is_plain": True} | changes
    p = StepProblem(StepCase(32, 8, 128, 4096, **case), torch.bfloat16, "meta")
    cache, step, lora = p.arguments(spans)
    options = gpu.Options(is_decode=spans[0][1] == 1)

    def call():
        gpu.GpuProgram(p.program).run(cache, step, lora if has_adapters else None, options)

    return Counter(Graph(call).launches)


STEPS = {"decode": [(64, 1)] * 32, "shared": [(64, 1)] * 256, "prefill": [(0, 2048)] * 4}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("has_adapters", "count"), [(True, 20), (False, 12)])
def test_launches_in_a_dense_layer_of_the_step(launches, step, has_adapters, count):
    one, two = (step_launches(STEPS[step], has_adapters, layers=n) for n in (1, 2))
    count += step == "prefill"  # attention has a launch for the prompts
    assert ((two - one).total(), (two - one)["mm.default"]) == (count, 7)
    assert has_adapters == any(name.startswith("triton_adapters") for name in two)


@pytest.mark.parametrize("has_adapters", [True, False])
@pytest.mark.parametrize("options", [{}, {"is_fused": True}, {"is_plain": False}], ids=str)
def test_the_candidate_layer_takes_nine_launches(launches, has_adapters, options):
    with forcing("one launch"):
        one, two = (
            step_launches(STEPS["decode"], has_adapters, layers=n, **options) for n in (1, 2)
        )
    assert ((two - one).total(), (two - one)["triton_project.project_kernel"]) == (9, 4)


@pytest.mark.parametrize("step", STEPS)
def test_a_step_with_experts_reads_nothing_back(launches, step):
    counts = step_launches(STEPS[step], experts=128, top_k=8, expert_width=768, is_plain=False)
    assert counts["triton_tile_table.tile_table_kernel"] == 2
    assert counts["triton_expert_kernels.project_kernel"] == 4
    assert counts["triton_expert_lora.shrink_kernel"] == 4


@needs_gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_no_synchronisation_on_gpu(served, architecture):
    s, ids = served(architecture, tiny_model(architecture).cuda()), IDS.cuda()
    s.model(ids, adapter_names=NAMES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = s.model(ids, adapter_names=NAMES).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_logits(logits.cpu(), s.expected(NAMES, {"input_ids": IDS}))


@needs_gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_graph_replay_with_more_and_fewer_adapters_on_gpu(served, architecture):
    s = served(architecture, tiny_model(architecture).cuda(), pool_bytes=1 << 22)
    s.model.compile(mode="reduce-overhead")
    counters.clear()

    def check(names):
        logits = s.model(IDS.cuda(), adapter_names=names, use_cache=False).logits.cpu()
        assert_same_logits(logits, s.expected(names, {"input_ids": IDS}))

    for _ in range(3):  # warm-up, capture, replay
        check(["plain", None, "plain"])
    with torch.compiler.set_stance("fail_on_recompile"):
        check(["rslora", "subset", "patterns"])
        check([None] * 3)
    assert counters["inductor"]["cudagraph_skips"] == 0
