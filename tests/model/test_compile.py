from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tiny_models import assert_same_logits, forward_inputs, tiny_inputs
from torch._dynamo.testing import CompileCounterWithBackend

BATCHES = [["plain", None, "subset"], ["subset"] * 3, [None] * 3, ["later", "patterns", "rslora"]]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(served, architecture):
    s, counter = served(architecture, pool_bytes=1 << 22), CompileCounterWithBackend("aot_eager")
    s.model.compile(backend=lambda graph, inputs: counter(graph, inputs))
    return s, counter


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss"])
def test_one_graph_serves_every_mix_of_adapters(served, architecture):
    (s, counter), inputs = compiled(served, architecture), forward_inputs(architecture, 3)
    for names in BATCHES:
        if "later" in names:
            s.model.load_adapter(s.folders["plain"], "later")
        logits = s.model(**inputs, adapter_names=names, use_cache=False).logits
        assert_same_logits(
            logits, s.expected([n and n.replace("later", "plain") for n in names], inputs)
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_one_graph_serves_every_decode_step(served, architecture):
    (s, counter), eager = compiled(served, architecture), served(architecture).model
    inputs = tiny_inputs(architecture, 3) | {"min_new_tokens": 5, "max_new_tokens": 5}
    for names in BATCHES:
        if "later" in names:
            for model in (s.model, eager):
                model.load_adapter(s.folders["plain"], "later")
        expected = eager.generate(**inputs, adapter_names=names)
        assert torch.equal(s.model.generate(**inputs, adapter_names=names), expected)
    assert counter.frame_count == 1


def test_inductor_with_the_in_place_op_that_a_gpu_uses(served, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.tuning._TORCH_LIMITS", {torch.float32: (1, 0)})
    s, inputs = served("llama", pool_bytes=1 << 22), forward_inputs("llama", 3)
    s.model.compile()
    for names in BATCHES[:2]:
        logits = s.model(**inputs, adapter_names=names, use_cache=False).logits
        assert_same_logits(logits, s.expected(names, inputs))


def test_another_thread_gets_its_own_adapters_from_the_same_graph(served):
    (s, _), inputs = compiled(served, "llama"), forward_inputs("llama", 3)
    call = partial(s.model, **inputs, use_cache=False)
    call(adapter_names=BATCHES[0])
    with ThreadPoolExecutor(1) as thread:
        logits = thread.submit(call, adapter_names=BATCHES[1]).result().logits
    assert_same_logits(logits, s.expected(BATCHES[1], inputs))
