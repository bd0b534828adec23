"""Constrained answers from a random model, and reading tool calls."""

import json
import re
from typing import Annotated, Literal

import pydantic
import pytest
import torch
from tiny_models import BYTE_VOCABULARY, byte_tokenizer, tiny_model, word_tokenizer
from tokenizers import Tokenizer, decoders, models

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.engine.text.detokenizer import Spelling, make_spelling
from ctx2lora.engine.text.token_text import offsets_in, token_bytes


class Pet(pydantic.BaseModel, extra="forbid", strict=True):
    name: Annotated[str, pydantic.Field(max_length=5)]
    legs: Annotated[int, pydantic.Field(ge=0, le=8)] | None


class Owner(pydantic.BaseModel, extra="forbid", strict=True):
    mood: Literal["glad", "sad"]
    pets: Annotated[list[Pet], pydantic.Field(min_length=1, max_length=2)]


@pytest.fixture(scope="module")
def engine():
    return Engine(MultiLoraModel(tiny_model("llama", vocab_size=BYTE_VOCABULARY)), byte_tokenizer())


def texts(engine, wish, **options):
    options = {"max_new_tokens": 300, "n": 12, "temperature": 1, "seed": 0} | options
    done = engine.generate(["Hi"], structured_outputs=wish, **options)
    assert {each.finish_reason for each in done} == {"stop"}
    return [each.text for each in done]


def test_every_answer_follows_its_constraint(engine):
    for schema in (Owner.model_json_schema(), json.dumps(Owner.model_json_schema())):
        assert all(Owner.model_validate_json(each) for each in texts(engine, {"json": schema}))
    closing = {byte_tokenizer().encode("}")[0]: 8, byte_tokenizer().encode('"')[0]: 5}
    for each in texts(engine, {"json_object": True}, logit_bias=closing):
        assert isinstance(json.loads(each), dict)
    assert all(
        re.fullmatch(r" [ab]{2,4}é?", each) for each in texts(engine, {"regex": " [ab]{2,4}é?"})
    )
    choices = ['say "no"', "😀", "a\nb"]
    assert set(texts(engine, {"choice": choices}, n=30, min_tokens=20)) == set(choices)
    for grammar in ('root ::= "x" ("y" | "z")', 'start: "x" ("y" | "z")'):
        assert set(texts(engine, {"grammar": grammar}, ignore_eos=True)) == {"xy", "xz"}


def test_any_end_token_ends_an_answer_that_is_whole(engine):
    biases = {1: 100, byte_tokenizer().encode("a")[0]: 50}
    assert texts(
        engine, {"regex": "aa+", "json": None}, stop_token_ids=[1], logit_bias=biases, n=1
    ) == ["aa"]


def test_a_tokenizers_saved_padding_plays_no_part():
    tokenizer, model = byte_tokenizer(), tiny_model("llama", vocab_size=BYTE_VOCABULARY)
    tokenizer.backend_tokenizer.enable_padding(direction="left", length=32)
    assert texts(Engine(MultiLoraModel(model), tokenizer), {"choice": ["the end"]}, n=1) == [
        "the end"
    ]


def test_logprobs_are_of_the_tokens_that_are_allowed(engine):
    options = {"max_new_tokens": 5, "logprobs": 5, "structured_outputs": {"choice": ["a", "b"]}}
    (done,), ids = engine.generate([[5, 6]], **options), byte_tokenizer().encode("ab")
    logits = tiny_model("llama", vocab_size=BYTE_VOCABULARY)(torch.tensor([[5, 6]])).logits[0, -1]
    expected = dict(zip(ids, logits[ids].log_softmax(0).tolist(), strict=True))
    assert done.logprobs == [pytest.approx(expected, abs=1e-5)]


CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(4000)} | {"4000": {}}


@pytest.mark.parametrize(
    ("wish", "cause"),
    [
        ({"json": {"type": "nonsense"}}, "nonsense"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#"}}, "no text can follow"),
        ({"json": "[1"}, "not a JSON object"),
        ({"json": {"description": "x" * 300_000}}, "over the limit"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "nested too deeply"),
        ({"regex": "a{1000000}"}, "needs more than 64 MiB"),
        ({"regex": "("}, "invalid regex"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"choice": []}, "exactly one of"),
        ({"regex": "a", "json_object": True}, "exactly one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_and_the_next_works(engine, wish, cause):
    with pytest.raises(Ctx2LoraError, match=cause):
        texts(engine, wish)
    assert texts(engine, {"choice": [cause]}, n=1) == [cause]


def test_a_tokenizer_that_llguidance_cannot_use_is_named():
    with pytest.raises(Ctx2LoraError, match="needs a fast tokenizer"):
        texts(Engine(MultiLoraModel(tiny_model("llama")), word_tokenizer()), {"regex": "a"})


def test_tokens_spell_their_bytes_and_their_places():
    tokenizer, text = byte_tokenizer(), "é the</s>😀"
    spelt = [token_bytes(make_spelling(tokenizer), token) for token in [1, *tokenizer.encode(text)]]
    assert b"".join(spelt) == f"<s>{text}".encode()
    assert list(offsets_in(text, spelt)) == [0, 0, 0, 1, 5, 9, 9, 9, 9]

    pieces = Tokenizer(models.BPE({"▁a": 0, "<0xC3>": 1, "b": 2}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pieces.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert [token_bytes(Spelling(pieces, {}), n) for n in range(3)] == [b" a", b"\xc3", b"b"]
