"""What a decode step asks of a GPU, seen from the Triton launches that it makes."""

from collections import Counter

import pytest
import torch
from kernel_cases import needs_gpu
from tiny_models import assert_same_logits, tiny_model
from torch._dynamo.utils import counters

IDS, NAMES = torch.tensor([[5], [6], [7]]), ["plain", None, "patterns"]


@pytest.fixture
def launches(monkeypatch):
    """Counts kernels by module instead of running them."""
    kernel_interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    counts = Counter()

    def launcher(kernel, grid):
        return lambda *args, **kwargs: counts.update([kernel.fn.__module__.rpartition(".")[2]])

    monkeypatch.setattr(kernel_interface, "__getitem__", launcher)
    monkeypatch.setattr("ctx2lora_kernels.backends._FORCED", "triton")
    monkeypatch.setattr("ctx2lora_kernels.backends._INTERPRETED", True)
    return counts


@pytest.mark.parametrize(("names", "per_layer"), [(NAMES, 4), ([None] * 3, 0)])
def test_lora_launches_in_a_llama_layer(served, launches, names, per_layer):
    served("llama").model(IDS, adapter_names=names)
    assert launches == Counter(lora_decode=2 * per_layer)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_decode_step_reads_nothing_back(served, launches, architecture):
    """Reading a meta tensor raises, so this fails wherever a GPU would have to wait."""
    model = served(architecture).model.to("meta")
    assert model(IDS.to("meta"), adapter_names=NAMES).logits.is_meta
    assert launches["lora_decode"] > 0
    assert (
        architecture == "llama"
        or min(launches[m] for m in ("routing", "sorting", "expert_kernels")) > 0
    )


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
