"""The prefix cache with recurrent states, sliding windows and LongRoPE, against PEFT."""

from functools import cache, partial

import pytest
import torch
from engine_cases import Served, prompt_of
from tiny_models import RUNNER_MODELS, tiny_model

from ctx2lora import Engine, MultiLoraModel
from ctx2lora.engine import memory
from ctx2lora.engine.executors import paged
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step import block_bytes

ON_ATTENTION = {"target_modules": r"(?!.*visual).*(attn|conv)\.\w*proj\w*"}
ONE_OF_EACH_KIND = ["qwen3_5", "lfm2", "gpt_oss", "phi3_long"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    @cache
    def make(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        return Served(folder, architecture, [ON_ATTENTION, ON_ATTENTION | {"r": 3}])

    return make


@pytest.mark.parametrize("architecture", RUNNER_MODELS)
def test_shared_prefixes_in_small_chunks_and_a_cache_too_small(architecture, served):
    s, stem = served(architecture), prompt_of(26)
    engine = Engine(s.model, cache_tokens=96, batch_tokens=11, batch_size=4)
    prompts = [stem + prompt_of(n) for n in (1, 4, 4, 5)]
    cached = s.check(engine, prompts, ["a", "a", "b", "a"], tokens=7)
    assert engine.core.scheduler.stats.preemptions > 0
    assert cached[:3] == [0, 16, 0]


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_next", "lfm2"])
def test_a_second_turn_resumes_from_a_kept_state(architecture, served):
    s, prompt = served(architecture), prompt_of(50, seed=1)
    engine, answer = Engine(s.model), s.alone(prompt, "a", 35)
    assert s.check(engine, [prompt], ["a"], 35) == [0]
    assert len(engine.core.scheduler.blocks.places.block_by_key) == 2
    # Some templates leave the reasoning out of earlier turns, with the tokens that opened it.
    turns = [[*prompt, *answer, 7, 8], [*prompt[:-4], *prompt_of(9)]]
    assert s.check(engine, turns, ["a", "a"]) == [80, 32]


def test_prompts_resume_where_they_branch_once_two_have_shown_it(served):
    s, system = served("qwen3_5"), prompt_of(70)
    prompts = [system + prompt_of(30, seed) for seed in range(4)]
    assert s.check(Engine(s.model), prompts, ["a"] * 4, 2) == [0, 0, 64, 64]


@pytest.mark.parametrize("architecture", ONE_OF_EACH_KIND)
def test_no_prefix_crosses_an_adapter_or_a_salt(architecture, served):
    s, prompt = served(architecture), prompt_of(41)
    engine = Engine(s.model)
    assert s.check(engine, [prompt] * 4, ["a", "b", None, "a"], 2) == [0, 0, 0, 32]
    salted = partial(engine.generate, [prompt], ["a"], max_new_tokens=1)
    assert [salted(cache_salt=salt)[0].cached_tokens for salt in "xyx"] == [0, 0, 32]


def test_no_prefix_crosses_a_rope_regime(served):
    s, long = served("phi3_long"), prompt_of(45)
    engine = Engine(s.model)
    assert s.check(engine, [long[:44], long, long[:40], long], ["a"] * 4, 1) == [0, 0, 32, 32]
    # These pass the limit while they answer.
    assert s.check(engine, [long[:42], prompt_of(43)], ["a", "b"], 6) == [32, 0]


@pytest.mark.parametrize("architecture", ONE_OF_EACH_KIND)
def test_n_and_prompt_logprobs(architecture, served):
    s, prompt = served(architecture), prompt_of(50)
    engine, options = Engine(s.model, batch_tokens=20, batch_size=4), {"ignore_eos": True}
    done = engine.generate([prompt], ["a"], max_new_tokens=4, n=3, prompt_logprobs=0, **options)
    with torch.no_grad():
        logprobs = s.oracles["a"](input_ids=torch.tensor([prompt])).logits[0].log_softmax(1)
    expected = logprobs[range(49), prompt[1:]].tolist()
    for each in done:
        assert each.token_ids == s.alone(prompt, "a", 4)
        found = [
            entry[token] for entry, token in zip(each.prompt_logprobs[1:], prompt[1:], strict=True)
        ]
        assert found == pytest.approx(expected, abs=1e-4)
    assert min(each.cached_tokens for each in done[1:]) >= 32
    s.assert_nothing_is_held(engine)


@pytest.mark.parametrize("failing", [{0}, {1}, {2}, {4}, {3, 9}])
@pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2"])
def test_a_failed_step_never_advances_a_state_twice(architecture, failing, served, monkeypatch):
    """The step fails after the model has run, so every state has moved."""
    s, sample, calls = served(architecture), paged.sample, iter(range(999))

    def failing_sample(logits, requests):
        if next(calls) in failing:
            raise MemoryError("no room for the batch")
        return sample(logits, requests)

    monkeypatch.setattr(paged, "sample", failing_sample)
    engine, prompts = (
        Engine(s.model, batch_tokens=24, batch_size=4),
        [prompt_of(n) for n in (5, 46, 46)],
    )
    s.check(engine, prompts, ["b", "a", "a"], 8)
    s.check(engine, prompts, ["b", "a", "a"], 8)


def test_no_state_is_kept_from_a_request_that_is_not_finite():
    model, prompt = tiny_model("qwen3_5"), prompt_of(40)
    with torch.no_grad():
        model.model.embed_tokens.weight[prompt[3]] = torch.inf
    engine = Engine(MultiLoraModel(model), cache_tokens=256)
    with pytest.warns(UserWarning, match="not finite"):
        engine.generate([prompt], max_new_tokens=2)
    assert not engine.core.scheduler.blocks.places.block_by_key


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", [*ONE_OF_EACH_KIND, "qwen3_next", "olmo3"])
def test_a_seeded_answer_does_not_depend_on_chunks_or_on_the_cache(architecture, dtype):
    model, answers = MultiLoraModel(tiny_model(architecture, dtype)), []
    options = {"max_new_tokens": 8, "temperature": 1, "seed": 3, "logprobs": 2, "ignore_eos": True}
    for batch_tokens in 3, 17, 512:
        engine = Engine(model, batch_size=2, batch_tokens=batch_tokens)
        for neighbours in [], [prompt_of(9)]:
            done = engine.generate([prompt_of(41), *neighbours], **options)[0]
            answers.append((done.token_ids, done.logprobs))
        assert done.cached_tokens == 32
    assert answers == answers[:1] * 6


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma4", "mistral"])
def test_a_window_gives_back_the_blocks_behind_it(architecture, served):
    s, prompt = served(architecture), prompt_of(300)
    engine = Engine(s.model, cache_tokens=1024, batch_size=2, batch_tokens=32)
    groups = engine.core.scheduler.blocks.layout.groups
    assert {group.num_blocks for group in groups if group.window} == {8 + 64 // 4}
    assert s.check(engine, [prompt, prompt_of(200)], ["a", "b"], 3) == [0, 0]
    turn = prompt_of(200) + s.alone(prompt_of(200), "b", 3)
    assert s.check(engine, [turn], ["b"], 2) == [192]


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma3"])
def test_the_middles_of_prompts_do_not_evict_the_windows_that_others_resume_from(architecture):
    model = MultiLoraModel(tiny_model(architecture, sliding_window=32))
    engine = Engine(model, cache_tokens=4096, batch_size=1, batch_tokens=64)

    def answer(prompt):
        return engine.generate([prompt], max_new_tokens=40, ignore_eos=True)[0]

    system = prompt_of(160)
    chats = [system + prompt_of(640, seed) for seed in range(1, 6)]
    answers = list(map(answer, chats))
    assert [each.cached_tokens for each in answers] == [0, 160, 160, 160, 160]
    turns = [chat + each.token_ids + [5] for chat, each in zip(chats, answers, strict=True)]
    assert [answer(turn).cached_tokens for turn in turns[:3]] == [832] * 3
    assert answer(chats[4] + [5, 6]).cached_tokens == 800  # a template may drop the answer's start


@pytest.mark.parametrize("architecture", ["qwen3_5", "gpt_oss"])
def test_the_default_cache_fills_its_share_of_the_memory(architecture, served, monkeypatch):
    model, free = served(architecture).model, 1 << 19
    monkeypatch.setattr(memory, "free_bytes", lambda device: free)
    engine = Engine(model, batch_size=4, batch_tokens=32)
    *keys, last = sizes = [each.nbytes for each in engine.core._paged._cache]
    assert 0.97 < sum(sizes) / (memory.CACHE_FRACTION * free) <= 1
    program = model.runner_choice.get().program
    if program.is_recurrent:
        kept = engine.core.scheduler.blocks.places.size - 4
        assert kept == min(
            keys[0] // 2 // sum(block_bytes(program)[1:]), engine.core.cache_tokens // 16
        )
    else:
        blocks, running = engine.core.cache_tokens // BLOCK_SIZE, 4 * 2 + 2 * 2
        windowed, whole = block_bytes(program)
        assert (keys[0], last) == ((running + blocks // 4) * windowed, blocks * whole)
