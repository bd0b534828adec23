"""The engine against PEFT with each request alone."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from queue import SimpleQueue
from unittest.mock import Mock

import pytest
import torch
from engine_cases import Served, at_step, prompt_of
from tiny_models import (
    ARCHITECTURES,
    RUNNER_MODELS,
    tiny_model,
    word_tokenizer,
)

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.engine.background import BackgroundEngine
from ctx2lora.engine.executors.patched import PatchedExecutor
from ctx2lora.engine.params import SamplingParams
from ctx2lora.engine.request import Request
from ctx2lora.engine.text.detokenizer import Detokenizer

ONE_ADAPTER = 20_000  # bytes


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Served(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("architecture", RUNNER_MODELS)
def test_on_the_runner(architecture, tmp_path):
    """The first adapter is on every linear layer of the decoder, and the last on its experts."""
    recipes = [
        {"target_modules": r"(?!.*visual).*(_proj(_\w+)?|_linear|\.w\d)|lm_head"},
        {"use_dora": True, "target_modules": ["q_proj", "qkv_proj", "o_proj"]},
    ]
    if "experts_implementation" in ARCHITECTURES[architecture][1]:
        parameters = ["experts.gate_up_proj", "experts.down_proj", "gate.weight", "router.weight"]
        recipes.append({"target_modules": ["v_proj"], "target_parameters": parameters})
    served = Served(tmp_path, architecture, recipes, tie_word_embeddings=False)
    assert served.check_ragged().startswith("the runner on cpp")


EXTRAS = {
    "llama": [
        {},
        {"target_modules": ["lm_head", "embed_tokens"]},
        {"modules_to_save": ["norm", "lm_head"]},
    ],
    "qwen3": [{"modules_to_save": ["q_norm"]}],
    "qwen3_next": [{"target_modules": ["q_proj"], "modules_to_save": ["q_norm"]}],
    "phi3_long": [{"target_modules": ["embed_tokens"]}],
    "gemma2": [{"trainable_token_indices": list(range(3, 90))}],
    "qwen3_moe": [{"target_modules": ["q_proj"], "modules_to_save": ["gate"]}],
}


@pytest.mark.parametrize("architecture", EXTRAS)
def test_adapters_that_the_runner_cannot_take_run_beside_it(architecture, tmp_path, caplog):
    Served(tmp_path, architecture, EXTRAS[architecture]).check_ragged()
    assert caplog.text.count("run on the patched layers") == 1


SHARE, ALONE, UNCACHED = "requests share forward passes;", "one request a forward pass;", "no cache"
OTHERS = {
    "deepseek_v3": (["kv_b_proj", "o_proj"], SHARE),
    "llama4": (["q_proj"], SHARE),
    "gpt2": (["c_attn"], SHARE),
    "opt": (["fc1"], SHARE),
    "mamba": (["in_proj", "x_proj"], SHARE),
    "granite4_h": (["in_proj", "q_proj"], SHARE),
    "gemma3n": (["q_proj", "down_proj"], "forward pass"),  # which, depends on the version
    "bloom": (["query_key_value"], ALONE),
    "rwkv": (["key", "value"], UNCACHED),
}


@pytest.mark.parametrize("architecture", OTHERS)
def test_on_the_patched_layers(architecture, tmp_path):
    targets, mode = OTHERS[architecture]
    served = Served(tmp_path, architecture, [{"target_modules": targets}])
    assert mode in served.check_ragged(cache_tokens=64)


@pytest.mark.parametrize("activation", ["silu", "relu"], ids=["runner", "patched"])
def test_longrope_does_not_depend_on_the_neighbours(activation, tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 32.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 8, "rope_theta": 1e4}
    Served(tmp_path, rope_parameters=rope | factors, hidden_act=activation).check_ragged()


def test_a_cache_too_small_for_them_all(llama):
    prompts = [prompt_of(n) for n in range(26, 32)]
    llama.check(Engine(llama.model, cache_tokens=96), prompts, ["a", None, "b"] * 2, 25)


def test_a_prefix_is_shared_within_one_load_of_one_adapter(tmp_path):
    s = Served(tmp_path)
    engine, prefix = Engine(s.model), prompt_of(48)
    prompts = [[*prefix, 5], [*prefix[:40], 6, 7], prefix, prefix, prefix, [9, *prefix[1:]]]
    assert s.check(engine, prompts, ["a", "a", "a", "b", None, "a"]) == [0, 32, 32, 0, 0, 0]
    second_turn = [*prefix, *s.alone(prefix, "b", 20), 8]
    s.check(engine, [prefix], ["b"], 20)
    assert s.check(engine, [second_turn], ["b"]) == [64]
    s.model.load_adapter(s.folders["b"], "a")
    s.oracles["a"] = s.oracles["b"]
    assert s.check(engine, [prefix, prefix], ["a", "b"]) == [0, 32]


def test_a_changed_model_forgets_its_prefixes(tmp_path):
    s, prompts = Served(tmp_path, recipes=[]), [prompt_of(40)]
    engine = Engine(s.model)
    assert [s.check(engine, prompts, [None]) for _ in range(2)] == [[0], [32]]
    for model in s.model.model, s.oracles[None]:
        torch.nn.init.eye_(model.model.layers[0].self_attn.v_proj.weight)
    assert s.check(engine, prompts, [None]) == [0]
    for model in s.model.model, s.oracles[None]:
        model.model.norm.register_forward_hook(lambda *call: -call[-1])
    s.check(engine, prompts, [None])
    assert "model.norm has a hook" in engine.path


def test_a_call_keeps_the_adapters_that_it_started_with(tmp_path, monkeypatch):
    s = Served(tmp_path)
    engine = Engine(s.model, batch_size=1)
    at_step(
        engine,
        2,
        lambda: (s.model.load_adapter(s.folders["b"], "a"), s.model.delete_adapter("b")),
        monkeypatch,
    )
    s.check(engine, [prompt_of(20)] * 3, ["a", "b", "a"])
    s.oracles["a"] = s.oracles["b"]
    assert s.check(engine, [prompt_of(20)], ["a"]) == [0]


def test_more_adapters_than_the_pool_holds(tmp_path):
    s = Served(tmp_path, recipes=[{}] * 3, pool_bytes=ONE_ADAPTER)
    engine, names = Engine(s.model), ["a", "b", None, "c", "a"]
    s.check(engine, [prompt_of(20)] * 5, names)
    assert s.check(engine, [prompt_of(20)] * 5, names) == [16] * 5  # an eviction is no new load


def test_threads_take_turns(llama):
    engine, prompts = Engine(llama.model), [prompt_of(n) for n in range(15, 23)]
    with ThreadPoolExecutor(4) as threads:
        done = threads.map(
            lambda p: engine.generate([p], ["a"], max_new_tokens=5, ignore_eos=True), prompts
        )
    assert [each.token_ids for (each,) in done] == [llama.alone(p, "a", 5) for p in prompts]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_request_fails_alone(architecture, tmp_path):
    s, prompt = Served(tmp_path, architecture, [{}, {"lora_alpha": 1e39}, {}]), prompt_of(20)
    (s.folders["c"] / "adapter_model.safetensors").write_bytes(b"damaged")
    engine = Engine(s.model)
    with pytest.warns(UserWarning, match=r"2 of the prompts failed; prompts\[0\]: .* not finite"):
        overflows, fine, unread = engine.generate(
            [prompt] * 3, ["b", "a", "c"], max_new_tokens=6, ignore_eos=True
        )
    assert (overflows.finish_reason, unread.finish_reason) == ("error", "error")
    assert "cannot load the adapter 'c'" in unread.error
    assert (fine.token_ids, fine.error) == (s.alone(prompt, "a", 6), None)
    s.assert_nothing_is_held(engine)


def test_a_request_that_raises_fails_alone(tmp_path):
    s, prompts = Served(tmp_path), [[5, 6, 7], [5, 6, 0], [8, 9, 10]]
    s.model.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: (1 / int(ids[0].min()), None)[1]
    )
    with pytest.warns(UserWarning, match="division by zero"):
        done = Engine(s.model).generate(prompts, ["a"] * 3, max_new_tokens=4, ignore_eos=True)
    assert [each.token_ids for each in done] == [
        s.alone(prompts[0], "a", 4),
        [],
        s.alone(prompts[2], "a", 4),
    ]


def test_blocks_that_a_failed_request_did_not_fill_are_not_used(llama, monkeypatch):
    engine, prefix = Engine(llama.model), prompt_of(40)
    run = engine.core._paged.run
    monkeypatch.setattr(
        engine.core._paged, "run", lambda s, accept: 1 / s[0].request.tokens[-1] and run(s, accept)
    )
    with pytest.warns(UserWarning, match="division by zero"):
        _, done = engine.generate([[*prefix, 0], prefix], max_new_tokens=1)
    assert (done.token_ids, done.cached_tokens) == (llama.alone(prefix, None, 1), 0)


def test_a_step_that_fails_only_as_a_batch_is_reported_once(llama, monkeypatch, caplog):
    engine = Engine(llama.model)
    run = engine.core._paged.run
    monkeypatch.setattr(engine.core._paged, "run", lambda s, a: 1 / (len(s) - 2) and run(s, a))
    llama.check(engine, [[5, 6], [7]], ["a", None])
    assert caplog.text.count("its requests ran one at a time: division by zero") == 1


def test_a_request_whose_text_cannot_be_made_fails_alone(llama, monkeypatch):
    engine, step = Engine(llama.model, word_tokenizer()), Detokenizer._step
    first, second = (llama.alone([token], None, 1)[0] for token in (5, 6))
    monkeypatch.setattr(Detokenizer, "_step", lambda self, t: 1 / (t - first) and step(self, t))
    with pytest.warns(UserWarning, match=f"cannot decode token {first}"):
        done = engine.generate([[5], [6]], max_new_tokens=1)
    assert (done[0].finish_reason, done[1].text) == ("error", f" w{second}")


def test_an_adapter_for_which_the_patched_layers_cannot_start_fails_alone(tmp_path, monkeypatch):
    s, ended = Served(tmp_path, recipes=[{"modules_to_save": ["norm"]}]), SimpleQueue()
    engine = Engine(s.model)
    monkeypatch.setattr(PatchedExecutor, "_trial", lambda _: 1 / 0)
    with pytest.warns(UserWarning, match="division by zero"):
        done = engine.generate([[5], [5]], ["a", None], max_new_tokens=1)
    assert [each.token_ids for each in done] == [[], s.alone([5], None, 1)]

    requests = [Request([5], SamplingParams(1)) for _ in range(2)]
    s.model.runtime.pool.acquire(["a"], requests[0].lease)
    with closing(BackgroundEngine(engine.core, lambda got, _: ended.put(got))) as background:
        background.submit(requests)
        assert [ended.get(timeout=60)[0].finish_reason for _ in requests] == ["error", "length"]
    s.assert_nothing_is_held(engine)


def test_a_panic_in_the_engines_thread_ends_every_request(tmp_path, monkeypatch):
    class Panic(BaseException):
        """As PyO3 raises it."""

    s, ended = Served(tmp_path, recipes=[{}]), SimpleQueue()
    core = (engine := Engine(s.model)).core
    monkeypatch.setattr(core, "step", Mock(side_effect=Panic("in Rust")))
    with closing(BackgroundEngine(core, lambda got, _: ended.put(got))) as background:
        for request in (Request([5], SamplingParams(1)) for _ in range(2)):
            s.model.runtime.pool.acquire(["a"], request.lease)
            background.submit([request])
            assert ended.get(timeout=60) == [request]
            assert request.finish_reason == "error"
        assert "in Rust" in background.failure
    s.assert_nothing_is_held(engine)


def test_a_model_that_is_moved_without_its_adapters_is_refused(tmp_path):
    s = Served(tmp_path, recipes=[{}])
    s.model.model.to("meta")
    with pytest.raises(Ctx2LoraError, match="on meta, but its adapters are on cpu; move the Multi"):
        s.model(torch.tensor([[5]], device="meta"), adapter_names=["a"])


def test_a_tokenizer_that_does_not_load_is_named(tmp_path, recwarn):
    tiny_model("llama").save_pretrained(tmp_path)
    model = MultiLoraModel.from_pretrained(tmp_path)
    Engine(model)
    assert not [each for each in recwarn if "tokenizer" in str(each.message)]
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.warns(UserWarning, match="cannot load the tokenizer of"):
        Engine(model)


def test_an_interrupt_anywhere_leaves_nothing_held(llama):
    engine, prompts, names = Engine(llama.model), [prompt_of(20)] * 2, ["a", "b"]
    llama.check(engine, prompts, names, 2)
    for moment in count(0, 7):
        lines = count()

        def interrupt(frame, event, _, moment=moment, lines=lines):
            is_ours = frame.f_globals["__name__"].startswith(
                ("ctx2lora.engine", "ctx2lora.adapters")
            )
            # Python never delivers one between a `with` block and its exit, or in `finally` itself.
            if event == "call" and is_ours and next(lines) == moment:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            engine.generate(prompts, names, max_new_tokens=2)
            break
        except KeyboardInterrupt:
            llama.assert_nothing_is_held(engine)
        finally:
            sys.settrace(None)
    assert moment > 50
    llama.check(engine, prompts, names)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (
            [[5], [5] * 60],
            {},
            r"prompts\[1\] has 60 tokens; .* the cache's 64 tokens; raise cache_tokens",
        ),
        ([[5], [5, 97]], {}, r"prompts\[1\] has the token id 97"),
        ([[-1]], {}, "token id -1"),
        ([[5.0]], {}, "token id 5.0"),
        ([[]], {}, "no tokens"),
        ([5, 6], {}, "must be a text, a chat or token ids"),
        ("w5", {}, r"pass \[prompt\]"),
        (["w5"], {}, "no tokenizer"),
        ([[5], [6]], {"adapter_names": ["a", "nobody"]}, "no adapter is named 'nobody'"),
        ([[5], [6]], {"adapter_names": ["a"]}, "1 adapter_names"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[5]], {"temperature": float("nan")}, "temperature"),
        ([[5]], {"top_p": 2}, "top_p"),
        ([[5]], {"seed": [1, 2]}, "2 seeds"),
        ([[5]], {"stop": "w5"}, "need a tokenizer"),
    ],
)
def test_bad_input_is_refused_before_any_work(llama, prompts, options, cause, monkeypatch):
    engine = Engine(llama.model, cache_tokens=64)
    monkeypatch.setattr(engine.core, "step", None)
    with pytest.raises(Ctx2LoraError, match=cause):
        engine.generate(prompts, **{"max_new_tokens": 5} | options)
    llama.assert_nothing_is_held(engine)


def test_what_is_no_causal_model_is_refused():
    for model in (
        tiny_model("llama"),
        MultiLoraModel(tiny_model("t5")),
        MultiLoraModel(tiny_model("vit")),
    ):
        with pytest.raises(Ctx2LoraError, match="the engine"):
            Engine(model)


def test_texts_chats_and_ends(llama, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}w4 {{ m.content }} {% endfor %}w5"
    tokenizer.save_pretrained(tmp_path)
    tokens = llama.alone([4, 30, 5], None, 6)
    words, model = [f"w{token}" for token in tokens], tiny_model("llama")
    model.generation_config.eos_token_id = tokens[4]
    model.save_pretrained(tmp_path)
    generate = partial(Engine(MultiLoraModel.from_pretrained(tmp_path)).generate, max_new_tokens=6)

    prompts = ["w4 w30 w5", torch.tensor([4, 30, 5]), [{"role": "user", "content": "w30"}]]
    text = " ".join(words[:4])
    assert [(d.text, d.token_ids, d.finish_reason) for d in generate(prompts)] == [
        (each, tokens[:5], "stop") for each in (f" {text}", f" {text}", text)
    ]
    assert generate(prompts[:1], ignore_eos=True)[0].finish_reason == "length"
    assert generate(prompts[2:], stop=f" {words[2]} ")[0].text == " ".join(words[:2])
    assert generate([]) == []
    tokenizer.chat_template = "w4 {{ messages[0].content }}"
    chat, options = [{"role": "user", "content": "w30 w5"}], {"continue_final_message": True}
    engine = Engine(llama.model, tokenizer)
    [done] = engine.generate([chat], max_new_tokens=4, chat_template_kwargs=options)
    assert done.text == f" {text}"


def test_a_seed_does_not_depend_on_the_neighbours(llama):
    def draw(seed, **sizes):
        done = Engine(llama.model, **sizes).generate(
            [[5]] * len(seed), max_new_tokens=20, temperature=1.5, top_p=0.9, seed=seed
        )
        return [each.token_ids for each in done]

    first, second, again = draw([1, 2, 1], cache_tokens=48)
    assert first == again == draw([1])[0] != second


def test_it_needs_none_of_the_servers_packages():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'prometheus_client', 'uvicorn']))"
    )
    subprocess.run([sys.executable, "-c", f"{code}; from ctx2lora import Engine"], check=True)
