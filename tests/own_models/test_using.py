"""`with model.using(...)`, against PEFT with each adapter alone."""

import asyncio
import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers as hf
from multimodal_models import CLIP, multimodal_inputs, multimodal_model
from served_models import adapter_folders, served  # noqa: F401
from tiny_models import (
    DECODER,
    VOCABULARY,
    assert_same_logits,
    forward_inputs,
    op_counts,
    oracle,
    save_adapter,
    tiny_model,
    word_tokenizer,
)
from torch import nn

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel, unpatch

NAMES = ["plain", None, "rslora"]
INPUTS = forward_inputs("llama", 3)


@pytest.fixture
def s(served):  # noqa: F811
    s = served("llama")
    s.inner = s.model.model
    s.check = lambda names, call=s.inner: assert_same_logits(
        call(**INPUTS).logits, s.expected(names, INPUTS)
    )
    return s


def test_the_model_its_forward_and_the_wrapper_all_get_the_adapters(s):
    with s.model.using(NAMES):
        for call in (s.inner, s.inner.forward, s.model):
            s.check(NAMES, call)
        s.check(NAMES[::-1], partial(s.model, adapter_names=NAMES[::-1]))
    s.check([None] * 3)


def test_one_name_or_mixture_serves_any_batch(s):
    with s.model.using("subset"):
        s.check(["subset"] * 3)
        first = {name: each[:1] for name, each in INPUTS.items()}
        assert_same_logits(s.inner(**first).logits, s.expected(["subset"], first))
    mixture = {"plain": 0.5, "subset": 1.0}
    with s.model.using(mixture):
        logits = s.inner(**INPUTS).logits
    assert logits.equal(s.model(**INPUTS, adapter_names=[mixture] * 3).logits)


@pytest.mark.parametrize("names", [["plain"], ["plain"] * 6, [None, None], []])
def test_a_list_of_another_length_is_refused(s, names):
    with s.model.using(names):
        for call in (s.inner, s.model, partial(s.inner.generate, max_new_tokens=1)):
            with pytest.raises(Ctx2LoraError, match=f"{len(names)} names.* 3 rows"):
                call(**INPUTS)


@pytest.mark.parametrize("names", ["missing", "", 3, {"plain"}, ["plain", 3], iter(["plain"])])
def test_bad_names_are_refused_on_entry(s, names):
    with pytest.raises(Ctx2LoraError, match=r"no adapter is named|must list"), s.model.using(names):
        pass
    assert s.model.runtime.patch.current.batch is None


def test_blocks_nest_and_end_with_an_error(s):
    with s.model.using("plain"):
        with s.model.using(NAMES):
            with s.model.using(None):
                s.check([None] * 3)
            s.check(NAMES)
        with pytest.raises(KeyboardInterrupt), s.model.using("subset"):
            raise KeyboardInterrupt
        s.check(["plain"] * 3)
    assert not any(block.leases for block in s.model.runtime.pool._arenas[0]._blocks)


def test_a_block_keeps_its_adapters(s):
    with s.model.using(NAMES):
        s.model.delete_adapter("plain")
        s.model.load_adapter(s.folders["patterns"], "rslora")
        s.check(NAMES)
        s.check(NAMES, s.model)
    with s.model.using("rslora"):
        s.check(["patterns"] * 3)


def test_each_thread_has_its_own(s):
    def in_a_block(name):
        with s.model.using(name):
            return [s.inner(**INPUTS).logits for _ in range(5)]

    with ThreadPoolExecutor(2) as threads, s.model.using(NAMES):
        bare = threads.submit(s.inner, **INPUTS).result().logits
        results = list(threads.map(in_a_block, ["plain", "subset"]))
    assert_same_logits(bare, s.expected([None] * 3, INPUTS))
    for name, logits in zip(["plain", "subset"], results, strict=True):
        assert_same_logits(
            torch.stack(logits), s.expected([name] * 3, INPUTS).expand(5, -1, -1, -1)
        )


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_a_name_for_each_prompt_and_keeps_the_runner(s, beams):
    options = INPUTS | {"max_new_tokens": 4, "num_beams": beams, "do_sample": False}
    expected = s.model.generate(**options, adapter_names=NAMES)
    with s.model.using(NAMES):
        assert s.inner.generate(**options).equal(expected)
        assert op_counts(lambda: s.inner.generate(**options))["decoder_step_"]
    assert not s.inner.generate(**options).equal(expected)


def test_the_engine_takes_the_names(s):
    prompts, engine = [[5, 6, 7]] * 3, Engine(s.model)
    expected = engine.generate(prompts, NAMES, max_new_tokens=4)
    with s.model.using(NAMES):
        answers = Engine(s.model).generate(prompts, max_new_tokens=4)
        bare = engine.generate(prompts, [None] * 3, max_new_tokens=4)
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]
    assert [each.token_ids for each in bare] == [expected[1].token_ids] * 3


def test_hooks_run_once(s):
    calls = []
    s.inner.register_forward_pre_hook(lambda *_: calls.append(1))
    s.model.compile(backend="eager")
    with s.model.using(NAMES):
        s.check(NAMES)
    assert calls == [1]


@pytest.mark.parametrize("by_the_user", [False, True])
def test_compiled_models(s, by_the_user):
    call = torch.compile(s.inner, backend="eager") if by_the_user else s.inner
    if not by_the_user:
        s.model.compile(backend="eager")
    for names in (NAMES, NAMES[::-1]):
        with s.model.using(names):
            s.check(names, call)
    with torch.no_grad():
        s.check([None] * 3, call)


def test_the_model_keeps_its_signature_and_can_be_copied_and_unpatched(s):
    signature = inspect.signature(s.inner.forward)
    with s.model.using("plain"):
        assert inspect.signature(s.inner.forward) == signature
        twins = copy.deepcopy(s.model), pickle.loads(pickle.dumps(s.model))
        for twin in twins:
            s.check([None] * 3, twin.model)
            with twin.using(NAMES):
                s.check(NAMES, twin.model)
    unpatch(s.inner)
    assert not any({"forward", "generate"} & vars(each).keys() for each in s.inner.modules())


@pytest.mark.parametrize("architecture", ["t5", "qwen3_moe"])
def test_models_with_passes_or_experts(served, architecture):  # noqa: F811
    s, inputs = served(architecture), forward_inputs(architecture, 3)
    with s.model.using(NAMES):
        assert_same_logits(s.model.model(**inputs).logits, s.expected(NAMES, inputs))


def with_two_adapters(base, folder, **recipe):
    """The wrapper, and a function for each row of a call from PEFT with its adapter alone."""
    make = partial(copy.deepcopy, base.eval())
    folders = {name: save_adapter(make(), folder / name, ord(name), **recipe) for name in "ab"}
    model = MultiLoraModel(make())
    for name, path in folders.items():
        model.load_adapter(path, name)

    @torch.no_grad()
    def expected(names, call):
        alone = (oracle(make(), folders.get(name)) for name in names)
        inner = (each.get_base_model() if hasattr(each, "peft_config") else each for each in alone)
        return torch.stack([call(each)[row] for row, each in enumerate(inner)])

    return model, expected


IMAGES, IDS = torch.randn(3, 3, CLIP["image_size"], CLIP["image_size"]), INPUTS["input_ids"]
CLIP_CALLS = {
    "image features": lambda clip: clip.get_image_features(pixel_values=IMAGES).pooler_output,
    "text features": lambda clip: clip.get_text_features(IDS).pooler_output,
    "a tower": lambda clip: clip.vision_model(IMAGES).last_hidden_state,
}


@pytest.mark.parametrize("call", CLIP_CALLS.values(), ids=CLIP_CALLS)
def test_clips_methods_take_one_pass(call, tmp_path, caplog):
    text = DECODER | {"vocab_size": VOCABULARY}
    clip = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=CLIP))
    model, expected = with_two_adapters(clip, tmp_path)
    for names, rows in (("a", "aaa"), (["b", None, "a"], ["b", None, "a"])):
        with model.using(names):
            assert_same_logits(call(model.model), expected(rows, call))
    assert "once for each" not in caplog.text


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.convolution = nn.Linear(8, 8), nn.Conv1d(3, 3, 1)

    def forward(self, x):
        return self.convolution(self.layer(x))

    def encode(self, x):
        return self.score(x)

    def score(self, x):
        """Time comes first, and is as long as the batch."""
        return self.convolution(self.layer(x.transpose(0, 1)).transpose(0, 1))


def test_a_method_of_ones_own(tmp_path):
    x, names = torch.randn(3, 3, 8), ["a", None, "b"]
    model, expected = with_two_adapters(HandWritten(), tmp_path, target_modules=["layer"])
    with model.using(names):
        assert_same_logits(model.model.encode(x), expected(names, lambda each: each.encode(x)))
        with pytest.raises(Ctx2LoraError, match="layer was not called through the model's forward"):
            model.model.score(x)
    with model.using("b"):
        assert_same_logits(model.model.score(x), expected("bbb", lambda each: each.score(x)))


def test_a_gradient_past_the_entry_points_includes_the_adapter(tmp_path):
    base, x = HandWritten(), torch.randn(3, 3, 8, requires_grad=True)
    model, _ = with_two_adapters(base, tmp_path, target_modules=["layer", "convolution"])
    with model.using("a"):
        (ours,) = torch.autograd.grad(model.model.score(x).square().sum(), x)
    (pefts,) = torch.autograd.grad(oracle(base, tmp_path / "a").score(x).square().sum(), x)
    assert_same_logits(ours, pefts)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_classification_pipeline(is_wrapped, tmp_path):
    model, expected = with_two_adapters(tiny_model("roberta"), tmp_path, task_type="SEQ_CLS")
    tokenizer, texts = word_tokenizer(), ["w5 w6 w7", "w9 w8 w4"]
    tokenizer.pad_token = "w0"
    classify = hf.pipeline(
        "text-classification", model if is_wrapped else model.model, tokenizer=tokenizer
    )
    inputs = tokenizer(texts, return_tensors="pt")
    for names, rows, batch_size in (("a", "aa", 1), (["b", "a"], "ba", 2)):
        with model.using(names):
            scores = torch.tensor(
                [each["score"] for each in classify(texts, batch_size=batch_size)]
            )
        assert_same_logits(
            scores, expected(rows, lambda m: m(**inputs).logits).softmax(-1).amax(-1)
        )
    with model.using(["b", "a"]), pytest.raises(Ctx2LoraError, match=r"2 names.* 1 rows"):
        classify(texts)


class WritesIntoItsInput(HandWritten):
    def __init__(self, keeps_rows):
        super().__init__()
        self.keeps_rows = keeps_rows

    def forward(self, features):
        x = features["x"]
        x += self.layer(x) if self.keeps_rows else self.score(x)
        features["y"] = 2 * x
        return features


@pytest.mark.parametrize("keeps_rows", [True, False])
@pytest.mark.parametrize("mapping", [dict, hf.BatchEncoding])
def test_a_model_that_takes_a_mapping_and_writes_into_it(mapping, keeps_rows, tmp_path, caplog):
    x, names = torch.randn(3, 3, 8), ["a", "b", None]
    base = WritesIntoItsInput(keeps_rows)
    model, expected = with_two_adapters(base, tmp_path, target_modules=["layer"])

    def call(each):
        return each(mapping({"x": x.clone()}))["y"]

    with model.using(names):
        assert_same_logits(call(model.model), expected(names, call))
    assert ("once for each" in caplog.text) != keeps_rows
    with model.using(names[:2]), pytest.raises(Ctx2LoraError, match=r"2 names.* 3 rows"):
        call(model.model)


def test_a_list_is_refused_if_the_rows_cannot_be_counted(tmp_path):
    base = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8))
    model, _ = with_two_adapters(base, tmp_path, target_modules=["1"])
    with model.using(["a", "b"]), pytest.raises(Ctx2LoraError, match="cannot be counted"):
        model.model(torch.arange(4))


def test_a_block_never_serves_another_asyncio_task(s):
    async def holds_a_block(may_go_on):
        with s.model.using("plain"):
            await may_go_on.wait()
            s.check(["plain"] * 3)

    async def comes_between(may_go_on):
        with pytest.raises(Ctx2LoraError, match="another task"), s.model.using("rslora"):
            pass
        with pytest.raises(Ctx2LoraError, match="another task"):
            s.inner(**INPUTS)
        s.check(NAMES, partial(s.model, adapter_names=NAMES))
        may_go_on.set()

    async def both():
        may_go_on = asyncio.Event()
        await asyncio.gather(holds_a_block(may_go_on), comes_between(may_go_on))

    asyncio.run(both())
    s.check([None] * 3)


def test_blocks_may_end_in_any_order(s):
    first, second = s.model.using("plain"), s.model.using("rslora")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    s.check(["rslora"] * 3)
    second.__exit__(None, None, None)
    s.check([None] * 3)


@torch.inference_mode()
def test_a_layer_that_is_called_directly_sees_its_input_as_it_is_now(s):
    attention = s.inner.model.layers[0].self_attn
    x = torch.randn(1, 3, attention.q_proj.in_features)
    with s.model.using("plain"):
        expected = attention.v_proj(2 * x)
        attention.q_proj(x)
        assert attention.v_proj(x.mul_(2)).equal(expected)


def test_each_image_gets_its_adapter_in_the_tower_of_a_chat_model(tmp_path, caplog):
    names, images = ["a", None, "b"], multimodal_inputs("llava", [1, 1, 1])["pixel_values"]
    base = multimodal_model("llava")
    model, expected = with_two_adapters(base, tmp_path, target_modules=["q_proj", "linear_1"])

    def call(each):
        return torch.stack([*each.get_image_features(images).pooler_output])

    with model.using(names):
        assert_same_logits(call(model.model), expected(names, call))
    assert "once for each" not in caplog.text
