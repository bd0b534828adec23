"""Sampling rules and logprobs, against PEFT's logits and transformers' processors."""

from collections import Counter

import pytest
import torch
import transformers as hf
from engine_cases import Served, prompt_of
from tiny_models import save_adapter, tiny_model, word_tokenizer

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Served(tmp_path_factory.mktemp("llama"))


@torch.no_grad()
def logits_of(served, name, ids):
    return served.oracles[name](input_ids=torch.tensor([ids]), use_cache=False).logits[0].double()


def check_logprobs(served, name, prompt, done, best):
    ids = prompt + done.token_ids
    first, *maps = done.prompt_logprobs + done.logprobs
    assert (first, len(maps)) == (None, len(ids) - 1)
    for found, row, token in zip(
        maps, logits_of(served, name, ids).log_softmax(1), ids[1:], strict=False
    ):
        expected = {each: float(row[each]) for each in [*row.topk(best).indices.tolist(), token]}
        assert (list(found), found) == (list(expected), pytest.approx(expected, abs=2e-4))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba", "bloom", "rwkv"])
def test_logprobs_with_chunks_a_cached_prefix_and_preemption(architecture, tmp_path):
    recipe = {"target_modules": ["x_proj"]} if architecture == "mamba" else {}
    served = Served(tmp_path, architecture, [recipe])
    engine = Engine(served.model, batch_size=4, batch_tokens=12, cache_tokens=80)
    prompts, names = [prompt_of(40), prompt_of(40)[:33], [5], prompt_of(7)], ["a", "a", None, "a"]
    options = {"logprobs": 3, "prompt_logprobs": 3, "max_new_tokens": 10, "ignore_eos": True}
    engine.generate(prompts, names, max_new_tokens=1)
    done = engine.generate(prompts, names, n=2, temperature=2, logit_bias={7: 3}, seed=0, **options)
    for index, each in enumerate(done):
        check_logprobs(served, names[index // 2], prompts[index // 2], each, 3)
    served.assert_nothing_is_held(engine)


def test_scoring_alone(llama):
    options = {"max_new_tokens": 0, "logprobs": 0, "prompt_logprobs": 0}
    (done,) = Engine(llama.model).generate([prompt_of(9)], ["a"], **options)
    assert (done.token_ids, done.finish_reason) == ([], "length")
    check_logprobs(llama, "a", prompt_of(9), done, 0)


def test_bias_and_penalties_apply_in_order(llama):
    prompt, bias = prompt_of(12), {7: 4.0, 9: 2.5, 11: -100}
    options = {"repetition_penalty": 1.6, "frequency_penalty": 0.3, "presence_penalty": -1.5}
    (done,) = Engine(llama.model).generate(
        [prompt], ["a"], max_new_tokens=40, logit_bias=bias, ignore_eos=True, **options
    )
    ids = list(prompt)
    for _ in range(40):
        row = logits_of(llama, "a", ids)[-1]
        row[list(bias)] += torch.tensor(list(bias.values()))
        row = hf.RepetitionPenaltyLogitsProcessor(1.6)(torch.tensor([ids]), row[None])[0]
        for token, count in Counter(ids[12:]).items():
            row[token] -= 0.3 * count - 1.5
        ids.append(int(row.argmax()))
    assert done.token_ids == ids[12:]


@pytest.mark.parametrize(
    "options", [{"top_k": 4}, {"min_p": 0.5}, {"min_p": 0.2, "top_k": 8, "top_p": 0.6}]
)
def test_draws_follow_the_distribution_that_is_left(llama, options):
    warpers = {"min_p": hf.MinPLogitsWarper, "top_k": hf.TopKLogitsWarper}
    row = logits_of(llama, "a", [5, 6])[-1:] / 0.7
    for name, value in options.items():
        row = warpers.get(name, hf.TopPLogitsWarper)(value)(None, row)
    done = Engine(llama.model).generate(
        [[5, 6]] * 16, ["a"] * 16, max_new_tokens=1, n=128, temperature=0.7,
        seed=range(0, 2048, 128), **options,
    )  # fmt: skip
    shares = torch.tensor([each.token_ids[0] for each in done]).bincount(minlength=97) / len(done)
    assert torch.equal(shares > 0, row[0].isfinite())
    assert (shares - row[0].softmax(0)).abs().max() < 0.04


def test_min_tokens_holds_off_end_tokens_and_stop_strings(llama):
    engine = Engine(llama.model, word_tokenizer())

    def answer(**options):
        return engine.generate([[5]], max_new_tokens=9, **options)[0]

    ends = {"stop_token_ids": [7], "logit_bias": {7: 100, 2: 90, 8: 50}}
    assert (answer(**ends).token_ids, answer(**ends).text) == ([7], "")
    assert answer(min_tokens=3, **ends).token_ids == [8, 8, 8, 7]
    assert answer(min_tokens=3, ignore_eos=True, **ends).token_ids == [2, 2, 2, 7]
    assert answer(min_tokens=2, stop=" w8", logit_bias={8: 50}).text == " w8 w8"


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba", "bloom"])
def test_choices_have_seeds_in_a_row_and_compute_the_prompt_once(
    architecture, tmp_path, monkeypatch
):
    served = Served(tmp_path, architecture, [])
    engine, prompt, computed = (
        Engine(served.model, batch_tokens=20, batch_size=3),
        prompt_of(49),
        [],
    )
    options = {"max_new_tokens": 4, "temperature": 1.5, "top_k": 50, "ignore_eos": True}
    alone = [Engine(served.model).generate([prompt], seed=n, **options)[0] for n in range(7, 12)]
    if paged := engine.core._paged:
        run = paged.run
        monkeypatch.setattr(
            paged, "run", lambda s, a: computed.extend(e.end - e.start for e in s) or run(s, a)
        )
    else:
        embedding = served.model.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    done = engine.generate([prompt], n=5, seed=7, **options)
    assert [each.token_ids for each in done] == [each.token_ids for each in alone]
    assert sum(computed) <= 49 + 5 * 4


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"dtype": torch.bfloat16}),
        ("gemma2", {"dtype": torch.float32}),
        ("qwen2_moe", {"dtype": torch.float16}),
        ("qwen3_moe", {"dtype": torch.bfloat16, "quantize": "int4"}),
        ("llama", {"dtype": torch.float32, "quantize": "int8", "activations": "int8"}),
    ],
    ids=str,
)
def test_a_seed_gives_the_same_bits_in_any_batch(architecture, options, tmp_path):
    """Beside others it is chunked, preempted, and finds a prefix that they have computed."""
    sizes = {"hidden_size": 128, "intermediate_size": 2080 if architecture == "llama" else 320}
    tiny_model(architecture, **sizes).save_pretrained(tmp_path)
    model = MultiLoraModel.from_pretrained(tmp_path, **options)
    recipe = {"r": 24, "target_modules": ["q_proj", "v_proj", "o_proj"]}
    model.load_adapter(
        save_adapter(tiny_model(architecture, **sizes), tmp_path / "a", **recipe), "a"
    )
    prompt, asked = prompt_of(70), {"max_new_tokens": 40, "temperature": 1, "logprobs": 2}
    (alone,) = Engine(model).generate([prompt], ["a"], seed=5, ignore_eos=True, **asked)
    for sizes in ({"batch_tokens": 45, "cache_tokens": 256}, {}):
        engine, others = Engine(model, **sizes), [prompt_of(n) for n in range(1, 30)]
        engine.generate([prompt], ["a"], max_new_tokens=1)
        prompts, seeds = [*others, prompt[:50], prompt], [None] * len(others) + [4, 5]
        done = engine.generate(prompts, ["a"] * len(prompts), seed=seeds, ignore_eos=True, **asked)
        assert done[-1].logprobs == alone.logprobs
        assert engine.path.startswith("the runner")


def test_a_salt_keeps_prefixes_apart(llama):
    engine = Engine(llama.model)
    cached = [
        engine.generate([prompt_of(40)], max_new_tokens=1, cache_salt=salt)[0].cached_tokens
        for salt in ("", "x", "y", "x", "")
    ]
    assert cached == [0, 0, 0, 32, 32]


def test_the_prefix_cache_can_be_reset(llama):
    engine, cached = Engine(llama.model), []
    for _ in range(2):
        for _ in range(2):
            cached.append(engine.generate([prompt_of(40)], max_new_tokens=1)[0].cached_tokens)
        engine.reset_prefix_cache()
    assert cached == [0, 32, 0, 32]
    llama.assert_nothing_is_held(engine)


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 0}, []),
        ({"temperature": 0.7}, [hf.TemperatureLogitsWarper(0.7)]),
        ({"temperature": 1, "top_k": 2}, [hf.TopKLogitsWarper(2)]),
        (
            {"temperature": 1.5, "min_p": 0.1, "top_p": 0.7},
            [hf.TemperatureLogitsWarper(1.5), hf.MinPLogitsWarper(0.1), hf.TopPLogitsWarper(0.7)],
        ),
    ],
)
def test_processed_logprobs_are_those_that_were_drawn_from(llama, options, warpers):
    prompts, names = [prompt_of(9), prompt_of(4)], ["a", None]
    options = options | {"repetition_penalty": 1.3, "logprobs": 3, "logprobs_mode": "processed"}
    done = Engine(llama.model).generate(prompts, names, max_new_tokens=8, seed=0, **options)
    steps = hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(1.3), *warpers])
    for prompt, name, each in zip(prompts, names, done, strict=True):
        ids = list(prompt)
        for token, found in zip(each.token_ids, each.logprobs, strict=True):
            row = steps(torch.tensor([ids]), logits_of(llama, name, ids)[-1:])[0].log_softmax(0)
            assert found == pytest.approx({n: float(row[n]) for n in [*found, token]}, abs=5e-4)
            assert max(found.values()) == pytest.approx(float(row.max()), abs=5e-4)
            ids.append(token)


def test_scoring_in_one_piece_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("ctx2lora.engine.core.MAX_LOGITS", 97 * 8)
    engine = Engine(Served(tmp_path, "mamba", []).model)
    with pytest.raises(Ctx2LoraError, match="up to 8 tokens"):
        engine.generate([prompt_of(9)], max_new_tokens=0, prompt_logprobs=0)


def test_a_prompt_that_overflows_fails_alone_when_scored(tmp_path):
    served = Served(tmp_path, recipes=[{}, {"lora_alpha": 1e39}])
    options = {"max_new_tokens": 2, "logprobs": 1, "prompt_logprobs": 1, "ignore_eos": True}
    with pytest.warns(UserWarning, match="not finite"):
        fine, broken = Engine(served.model).generate([prompt_of(9)] * 2, ["a", "b"], **options)
    assert (broken.finish_reason, broken.prompt_logprobs) == ("error", None)
    check_logprobs(served, "a", prompt_of(9), fine, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 129},
        {"logprobs": 21},
        {"prompt_logprobs": True},
        {"top_k": -2},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"min_tokens": 5},
        {"logit_bias": {97: 1}},
        {"logit_bias": {"5": 1}},
        {"logit_bias": [5]},
        {"stop_token_ids": 5},
        {"cache_salt": 5},
        {"max_new_tokens": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(llama, options):
    with pytest.raises(Ctx2LoraError, match=next(iter(options))):
        Engine(llama.model).generate([[5]], **{"max_new_tokens": 4} | options)
