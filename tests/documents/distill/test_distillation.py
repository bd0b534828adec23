import re
from functools import partial

import pytest
import torch
from hypernetworks import words
from tiny_models import oracle, tiny_model, word_tokenizer

import ctx2lora
from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.bench import SMALL_MODEL
from ctx2lora.documents.distill import distillation, self_study
from ctx2lora.documents.recipe import Distillation
from ctx2lora.documents.sections import pieces
from ctx2lora.documents.teacher import Teacher

QUICK = {"steps": 3, "questions": 3, "rank": 2, "tokenizer": word_tokenizer()}


@pytest.fixture
def asks(monkeypatch):
    """A random model writes no question marks. Keeps what the writer was asked."""
    seen = []

    def lines(writer, texts, max_tokens, seed):
        seen.append((writer, texts))
        return [f" {words(3, number)}? And more" for number in range(len(texts))]

    monkeypatch.setattr(Teacher, "lines", lines)
    return seen


def factors(adapter):
    modules = adapter.modules.values()
    return torch.cat([tensor.flatten() for parts in modules for tensor in parts.values()])


def test_an_adapter_does_not_depend_on_its_neighbours(asks, monkeypatch):
    monkeypatch.setattr(distillation, "SECTION_TOKENS", 20)
    texts = [words(35, 0), words(12, 1), words(9, 2)]
    together = ctx2lora.distill(tiny_model("llama"), texts, batch_size=2, **QUICK)
    assert len(asks) == 4
    for text, adapter in zip(texts, together, strict=True):
        (alone,) = ctx2lora.distill(tiny_model("llama"), [text], **QUICK)
        torch.testing.assert_close(factors(adapter), factors(alone), rtol=0, atol=1e-5)
    assert (factors(together[1]) - factors(together[2])).abs().max() > 1e-3


def test_the_callers_model_is_left_as_it_was(asks):
    wrapped = MultiLoraModel(model := tiny_model("gpt2").train())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with torch.no_grad():
        first, second = (ctx2lora.distill(wrapped, [words(9)], **QUICK)[0] for _ in range(2))
    assert torch.equal(factors(first), factors(second))  # so no dropout ran
    assert model.training
    assert all(each.requires_grad and each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    wrapped.load_adapter(first, "document")


@pytest.mark.parametrize(("architecture", "bits"), [("llama", "int4"), ("granitemoe", "int8")])
def test_a_quantised_base_learns_the_text(architecture, bits, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    tiny_model(architecture, **sizes).save_pretrained(tmp_path)
    model, text = MultiLoraModel.from_pretrained(tmp_path, quantize=bits), words(5)
    with pytest.warns(UserWarning, match=r"texts\[0\]: the model wrote no question"):
        (adapter,) = ctx2lora.distill(
            model, [text], **QUICK | {"steps": 30, "rank": 16, "learning_rate": 0.02}
        )
    model.load_adapter(adapter, "document")
    engine = Engine(model, word_tokenizer())
    bare, own = engine.generate(["Repeat the text."] * 2, [None, "document"], max_new_tokens=9)
    assert bare.text.strip() != own.text.strip() == text


def test_the_teacher_writes_the_questions_and_the_model_answers(asks, saved_llama, monkeypatch):
    answering, answers = [], Teacher.answers
    monkeypatch.setattr(Teacher, "answers", lambda *a: answering.append(a) or answers(*a))
    model, text = tiny_model("qwen3"), f"{words(6)}. {words(5, 1)}."
    ctx2lora.distill(model, [text], teacher=saved_llama, **QUICK)
    ((writer, requests),) = asks
    assert writer._model.config.model_type == "llama"
    assert all(text in request for request in requests)
    assert f"Passage: {words(5, 1)}." in requests[-1]
    (teacher, context, questions, _), general = answering
    assert (teacher._model.model, context, general[1]) == (model, text, None)
    assert [question.split(maxsplit=1)[-1][-1] for question in questions] == ["?"] * 3


def test_a_model_that_can_think_is_asked_not_to(asks, tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = (
        "{{ messages[0].content }} {{ 'w7' if enable_thinking is false else 'w8' }}"
    )
    distiller = distillation.Distiller(tiny_model("llama"), tokenizer, None, Distillation(), str)
    answers = [answer for kind in distiller.lessons("a", [words(9)]) for answer in kind]
    assert {int(answer.ids[-len(answer.top_ids)]) for answer in answers} == {7}
    (adapter,) = ctx2lora.distill(
        tiny_model("llama"), [words(9)], tokenizer=tokenizer, questions=2, steps=1
    )
    adapter.save(tmp_path)
    ask = partial(
        tokenizer.apply_chat_template,
        [{"role": "user", "content": "w5"}],
        chat_template=(tmp_path / "chat_template.jinja").read_text(),
        tokenize=False,
    )
    assert (ask(), ask(enable_thinking=True)) == ("w5 w7", "w5 w8")


def test_each_kind_of_example_gets_its_share():
    def kind(size, count):
        ids = [torch.tensor([1] + [10 * size + n] * size) for n in range(count)]
        return [self_study.Answer(each, torch.zeros(2, 1), None, None) for each in ids]

    steps = self_study.step_batches(self_study.Lessons(kind(40, 9), kind(120, 1), kind(15, 5)), 0)
    sizes = [[len(answer.ids) - 1 for answer in next(steps)] for _ in range(100)]
    assert max(map(sum, sizes)) <= self_study.STEP_TOKENS
    totals = torch.tensor([size * sum(s.count(size) for s in sizes) for size in (40, 120, 15)])
    assert (totals / totals.sum()).tolist() == pytest.approx(self_study.SHARES, abs=0.02)


@pytest.mark.parametrize(
    "text",
    ["One two. " * 40, "x" * 333, "这是一句话。" * 30, "no ends here " * 30, "A\n\n\n" * 50 + "b"],
)
def test_pieces_lose_nothing_and_keep_their_limit(text):
    made = pieces(text, 50, len)
    assert "".join("".join(made).split()) == "".join(text.split())
    assert all(0 < len(piece) <= 50 for piece in made)
    assert len(made) <= len(text) / 20
    assert text[-2] != "." or all(piece.endswith("two.") for piece in made)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ("one text", {}, "pass [text]"),
        (["w5", " \n"], {}, "texts[1]: the document"),
        (["w5\0"], {}, "texts[0]: the document is binary"),
        (["w5 " * 33_000], {}, "limit of 32,768 tokens"),
        (["w5"], {"rank": 513}, "rank must be at most"),
        (["w5"], {"learning_rate": float("nan")}, "learning_rate"),
        (["w5"], {"tokenizer": None}, "no tokenizer"),
    ],
)
def test_bad_input_is_refused_before_any_work(asks, texts, options, cause):
    with pytest.raises(Ctx2LoraError, match=re.escape(cause)):
        ctx2lora.distill(tiny_model("llama"), texts, **QUICK | options)
    assert not asks


@pytest.mark.slow
def test_a_real_model_learns_a_fact_that_peft_then_knows(tmp_path):
    text = "The lighthouse of Varnholm was built in 1873 by Edda Quist. Its lamp burns green."
    model = MultiLoraModel.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    ctx2lora.distill(model, [text], questions=24, steps=20)[0].save(tmp_path)
    ctx2lora.unpatch(model.model)
    peer, tokenizer = oracle(model.model, tmp_path), distillation.stored_tokenizer(model.model)

    def answer(question):
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        return tokenizer.decode(peer.generate(**inputs, max_new_tokens=24)[0])

    assert "1873" in answer("In which year was Varnholm's lighthouse built?")
    assert "Rome" in answer("What is the capital of Italy?")
