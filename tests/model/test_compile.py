from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tiny_models import (
    assert_same_logits,
    forward_inputs,
    oracle,
    save_adapter,
    tiny_inputs,
    tiny_model,
)
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from transformers import StaticCache

from ctx2lora import MultiLoraModel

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
    monkeypatch.setattr("ctx2lora.model.patch.linear.choose_backend", lambda _: "gpu")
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


def test_batch_sizes_and_a_growing_pool_need_a_few_graphs_in_all(tmp_path, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.lora.arena.MIN_GROWN_BYTES", 0)
    make = partial(tiny_model, "llama", num_hidden_layers=1)
    model, folder, counter = (
        MultiLoraModel(make()),
        save_adapter(make(), tmp_path),
        CompileCounter(),
    )
    model.compile(backend=lambda graph, inputs: counter(graph, inputs))
    for number in range(24):
        model.load_adapter(folder, str(number))
        rows = 2 + number // 2
        inputs = tiny_inputs("llama", rows) | {"max_new_tokens": 2}
        tokens = model.generate(**inputs, adapter_names=[str(number)] * rows)
    assert torch.equal(tokens, oracle(make(), folder).generate(**inputs))
    assert counter.frame_count <= 4


@torch.compiler.set_stance("force_eager")
def test_calls_of_one_size_share_a_static_cache(served, monkeypatch):
    s, made, init = served("llama"), [], StaticCache.__init__
    monkeypatch.setattr(StaticCache, "__init__", lambda *a, **k: made.append(init(*a, **k)))
    calls = [tiny_inputs("llama", 3, length) | {"max_new_tokens": 2} for length in (9, 5, 7)]
    expected = [s.model.generate(**call, adapter_names=BATCHES[0]) for call in calls]
    s.model.compile()
    for call, tokens in zip(calls, expected, strict=True):
        assert torch.equal(s.model.generate(**call, adapter_names=BATCHES[0]), tokens)
    assert len(made) == 1


def test_a_hook_on_a_projection_is_compiled_with_it(served):
    (s, _), inputs = compiled(served, "llama"), forward_inputs("llama", 3)
    projection = s.model.model.model.layers[0].self_attn.q_proj
    handle = projection.register_forward_hook(lambda module, args, out: out)
    logits = s.model(**inputs, adapter_names=BATCHES[0], use_cache=False).logits
    handle.remove()
    assert_same_logits(logits, s.expected(BATCHES[0], inputs))
