"""The engine against each request alone, in one process."""

import asyncio
import queue
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from tiny_models import oracle, save_adapter, tiny_model, word_tokenizer
from transformers import AutoTokenizer

from ctx2lora import Ctx2LoraError, MultiLoraModel
from ctx2lora.bench import SMALL_MODEL
from ctx2lora.model.patch import decoder
from ctx2lora.model.wrapper import runtime_of
from ctx2lora.serve import paged
from ctx2lora.serve.admission import Admission
from ctx2lora.serve.engine import Engine, Job
from ctx2lora.serve.metrics import Metrics
from ctx2lora.serve.protocol import ApiError
from ctx2lora.serve.sampling import Sampling, choose
from ctx2lora.serve.service import Service
from ctx2lora.serve.settings import Limits
from ctx2lora.serve.transcript import Transcript

GREEDY = Sampling(0, 1, torch.Generator())


class Silent:
    is_stopped = False

    def add(self, token, is_last):
        return ""


def engine_for(model, **sizes):
    sizes = {"cache_tokens": 2048, "batch_tokens": 48, "batch_size": 6} | sizes
    return closing(Engine(model, paged.PagedBatches(model.model, **sizes), Metrics()))


def answers(engine, model, requests, tokens=6):
    """Each request's tokens, or its error."""
    jobs = []
    for name, prompt in requests:
        updates, adapter = queue.SimpleQueue(), name and runtime_of(model).pool.acquire([name])[0]
        jobs.append((Job(prompt, tokens, (), GREEDY, Silent(), updates.put, adapter), updates))
    engine.between_steps(lambda: [engine.submit(job) for job, _ in jobs])
    results = []
    for _, updates in jobs:
        got = [updates.get(timeout=60)]
        while got[-1].finish is None:
            got.append(updates.get(timeout=60))
        results.append(got[-1].text if got[-1].finish == "error" else [u.token for u in got])
    return results


def prompt_of(length):
    return torch.randint(3, 97, (length,), generator=torch.Generator().manual_seed(length)).tolist()


@torch.no_grad()
def alone(model, prompt, tokens=6):
    ids = torch.tensor([prompt])
    for _ in range(tokens):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
    return ids[0, len(prompt) :].tolist()


EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj"]}
RECIPES = {
    "llama": [
        {"use_dora": True},
        {"target_modules": ["lm_head", "embed_tokens"]},
        {"modules_to_save": ["norm", "lm_head"]},
    ],
    "qwen3": [{}, {"modules_to_save": ["q_norm"]}],
    "gemma2": [{}, {"trainable_token_indices": list(range(3, 90))}],
    "qwen3_moe": [EXPERTS, {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}],
    "deepseek_v3": [{"target_modules": ["kv_b_proj"]}, {"target_modules": ["kv_b_proj", "o_proj"]}],
    "granitemoe": [EXPERTS, {"target_modules": ["v_proj"]}],
}


@pytest.mark.parametrize("architecture", RECIPES)
def test_each_request_gets_what_peft_gives_it_alone(architecture, tmp_path):
    """Prompts are longer than a page and than a step, and the same for all adapters."""
    make = partial(
        tiny_model, architecture, **{"sliding_window": 40} if architecture == "gemma2" else {}
    )
    model, folders = MultiLoraModel(make()), {None: None}
    for seed, recipe in enumerate(RECIPES[architecture]):
        folders[str(seed)] = save_adapter(make(), tmp_path / str(seed), seed, **recipe)
        model.load_adapter(folders[str(seed)], str(seed))
    requests = [(name, prompt_of(n)) for n in (2 * paged.PAGE_TOKENS + 9, 1, 4) for name in folders]
    oracles = {name: oracle(make(), folder) for name, folder in folders.items()}
    expected = [alone(oracles[name], prompt) for name, prompt in requests]
    with engine_for(model) as engine:
        assert answers(engine, model, requests) == expected
        model.load_adapter(folders["1"], "0")  # no page of the first load may be used again
        assert answers(engine, model, [("0", requests[2][1])]) == [expected[2]]
    assert not any(block.readers for block in runtime_of(model).pool._arenas[0]._blocks)


def test_a_step_runs_all_layers_in_one_call(monkeypatch):
    model, lengths, run = MultiLoraModel(tiny_model("llama")), [], decoder.paged_decoder_layers_

    def counted(*arguments):
        outs = run(*arguments)
        lengths.append(len(outs))
        return outs

    monkeypatch.setattr(decoder, "paged_decoder_layers_", counted)
    with engine_for(model) as engine:
        answers(engine, model, [(None, prompt_of(60))], 3)
    assert lengths == [2] * 4


def test_requests_that_outgrow_the_cache_are_paused_and_finish(tmp_path):
    model = MultiLoraModel(tiny_model("llama"))
    model.load_adapter(save_adapter(tiny_model("llama"), tmp_path), "a")
    requests = [("a" if n % 2 else None, prompt_of(n)) for n in range(50, 55)]
    expected = [
        alone(oracle(tiny_model("llama"), name and tmp_path), p, 30) for name, p in requests
    ]
    with engine_for(model, cache_tokens=4 * paged.PAGE_TOKENS) as engine:
        assert answers(engine, model, requests, 30) == expected


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_failure_takes_no_more_than_it_must(attention, tmp_path):
    model, prompt = MultiLoraModel(tiny_model("llama", attn_implementation=attention)), prompt_of(5)
    model.load_adapter(save_adapter(tiny_model("llama"), tmp_path, lora_alpha=1e39), "overflows")
    expected = alone(tiny_model("llama"), prompt)
    with engine_for(model) as engine:
        results = answers(engine, model, [("overflows", prompt), (None, prompt)])
        assert results == ["the model's output is not finite", expected]
        hook = model.model.lm_head.register_forward_hook(lambda *_: 1 / 0)
        assert answers(engine, model, [(None, prompt)]) == ["division by zero"]
        hook.remove()
        assert answers(engine, model, [(None, prompt)]) == [expected]


def test_a_transformers_without_the_private_names_is_named(monkeypatch):
    monkeypatch.delattr(
        "transformers.generation.continuous_batching.continuous_api.ContinuousBatchProcessor.update_batch"
    )
    with pytest.raises(Ctx2LoraError, match=f"transformers {paged.SUPPORTED}.*update_batch"):
        engine_for(MultiLoraModel(tiny_model("llama")))
    with pytest.raises(Ctx2LoraError, match="cannot serve this model"):
        engine_for(MultiLoraModel(tiny_model("opt")))


def test_requests_get_a_short_pool_in_order_and_may_hang_up(tmp_path):
    model = MultiLoraModel(tiny_model("llama"), pool_bytes=20_000)  # room for one adapter
    for name in "ab":
        model.register_adapter(save_adapter(tiny_model("llama"), tmp_path / name), name)

    async def scenario():
        admission, stays, leaves = (
            Admission(runtime_of(model).pool),
            asyncio.Future(),
            asyncio.Future(),
        )
        running, waiting = await admission.adapter("a", stays), []
        for name, gone in (("b", leaves), ("b", stays), ("a", stays)):
            waiting.append(asyncio.ensure_future(admission.adapter(name, gone)))
            await asyncio.sleep(0.3)
        leaves.set_result(None)
        with pytest.raises(ApiError, match="gone"):
            await waiting[0]
        for turn in (1, 2):
            assert not any(each.done() for each in waiting[turn:])
            runtime_of(model).pool.release([running])
            running = await asyncio.wait_for(waiting[turn], 30)

    asyncio.run(scenario())


def test_longrope_is_served_only_where_neighbours_cannot_change_it():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 32.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, "rope_theta": 1e4}
    model = MultiLoraModel(tiny_model("llama", rope_parameters=rope | factors))
    generator = SimpleNamespace(model=model, tokenizer=word_tokenizer())
    with closing(Service(generator, "base", Limits())) as service:
        assert service.max_length == 64


@pytest.mark.parametrize("nucleus", [2, 512])
@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [1, 4, 2, 3]),
        (0.5, 1, [1, 16, 4, 9]),
        (1, 0.75, [0, 4, 2, 3]),
        (1e-300, 1, [0, 1, 0, 0]),
        (1, 0, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(temperature, top_p, weights, nucleus, monkeypatch):
    monkeypatch.setattr("ctx2lora.serve.sampling.LIKELY_NUCLEUS", nucleus)
    sampling = Sampling(temperature, top_p, torch.Generator().manual_seed(0))
    drawn = choose(torch.tensor([1.0, 4, 2, 3]).log().expand(2000, 4), [sampling] * 2000)
    shares = torch.tensor(drawn).bincount(minlength=4) / 2000
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ([], "Héllo 世界 🙂 and so on"),
        (["界 🙂 x", "nd s"], "Héllo 世界 🙂 a"),
        (["on!"], "Héllo 世界 🙂 and so on"),
    ],
)
def test_text_comes_in_whole_characters_and_never_past_a_stop(stops, expected):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    ids, transcript, pieces = (
        tokenizer.encode("Héllo 世界 🙂 and so on"),
        Transcript(tokenizer, stops, [28]),
        [],
    )
    for count, token in enumerate(ids, 1):
        if not transcript.is_stopped:
            pieces.append(transcript.add(token, count == len(ids)))
    assert "".join(pieces) == expected
