"""An adapter's tokenizer is read from its own files, and cannot hold up a server."""

import json

import pytest
from tiny_models import byte_tokenizer, tiny_model

from ctx2lora import Ctx2LoraError
from ctx2lora.adapters.text_files import shared_blob
from ctx2lora.engine.text.rules import RuleBook

SECRET = "hunter2"


@pytest.fixture(scope="module")
def book():
    return RuleBook(tiny_model("llama"), byte_tokenizer(), is_shared=True)


def tokenizer_of(book, files):
    texts = {name: t if isinstance(t, str) else json.dumps(t) for name, t in files.items()}
    return book.rules_for(
        {name: shared_blob(text.encode()) for name, text in texts.items()}
    ).tokenizer


def described(**changes):
    return json.loads(byte_tokenizer().backend_tokenizer.to_str()) | changes


def splitting_by(pattern):
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = {"type": "Sequence", "pretokenizers": [split, described()["pre_tokenizer"]]}
    return {"tokenizer.json": described(pre_tokenizer=steps)}


BERT = {"tokenizer_class": "BertTokenizer"}


@pytest.mark.parametrize(
    "files_with",
    [
        lambda path: {"tokenizer_config.json": BERT | {"vocab": path}},
        lambda path: {"tokenizer_config.json": BERT | {"vocab": "private"}},
        lambda path: {"tokenizer_config.json": BERT | {"init_inputs": [path]}},
        lambda path: {"tokenizer_config.json": BERT, "special_tokens_map.json": {"vocab": path}},
        lambda path: {
            "tokenizer_config.json": BERT,
            "tokenizer.json": described(model={"type": "WordPiece", "vocab": path}),
        },
        lambda path: {"tokenizer_config.json": BERT | {"fast_tokenizer_files": [path]}},
    ],
)
def test_no_setting_opens_a_file(book, files_with, tmp_path, monkeypatch):
    (tmp_path / "private").write_text(f"[UNK]\n{SECRET}\n")
    monkeypatch.chdir(tmp_path)
    files = {"vocab.txt": "[UNK]\nword\n"} | files_with(str(tmp_path / "private"))
    with pytest.raises(Ctx2LoraError, match=r"names? a file") as caught:
        tokenizer_of(book, files)
    assert SECRET not in str(caught.value)


def test_an_old_config_that_records_the_trainers_paths_loads(book):
    settings = {"name_or_path": "/home/x/run", "tokenizer_file": "/home/x/run/tokenizer.json"}
    settings |= {"special_tokens_map_file": "/home/x/map.json", "sp_model_kwargs": {}}
    settings |= {"eos_token": "<pad>", "padding_side": "left"}
    tokenizer = tokenizer_of(book, {"tokenizer_config.json": settings})
    assert (tokenizer.eos_token_id, tokenizer.padding_side) == (0, "left")
    assert tokenizer.encode("the é") == byte_tokenizer().encode("the é")


LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED = r"[^\r\n\p{L}\p{N}]?+[\p{Lu}\p{M}]*[\p{Ll}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[()+*]+"


@pytest.mark.parametrize("pattern", [LLAMA_3, CASED])
def test_the_usual_patterns_are_taken(book, pattern):
    tokenizer = tokenizer_of(book, splitting_by(pattern))
    assert tokenizer.decode(tokenizer.encode("It's 12")) == "It's 12"


GROWING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aaaaa"}
HUGE = {"start_anchor_pattern": "x{99999999}", "fields": {"content": {}}}
RESPONSE = {"start_anchor": "x", "fields": {"content": {"close_pattern": "(a|a)*b"}}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (splitting_by("(a+)+b"), "too long"),
        (splitting_by("a?" * 30 + "a" * 30), "too long"),
        (splitting_by(".*" * 9 + "b"), "too long"),
        (splitting_by(r"(a\g<1>?)b"), "too long"),
        ({"tokenizer_config.json": {"response_template": RESPONSE}}, "too long"),
        ({"tokenizer_config.json": {"response_template": HUGE}}, "repeats too often"),
        (
            {
                "tokenizer.json": described(
                    normalizer={"type": "Sequence", "normalizers": [GROWING] * 9}
                )
            },
            "times as long",
        ),
        ({"added_tokens.json": {"far": 4_000_000_000}}, "token id 4000000000"),
    ],
)
def test_what_could_run_without_end_is_refused(book, files, cause):
    with pytest.raises(Ctx2LoraError, match=cause):
        tokenizer_of(book, files)


def test_the_models_own_pattern_is_taken_whatever_its_shape(book):
    files = splitting_by(r"\d{1,3}(?=(?:\d{3})*\b)")
    trusting = RuleBook(tiny_model("llama"), byte_tokenizer())
    own = tokenizer_of(trusting, files)
    shared = RuleBook(tiny_model("llama"), own, is_shared=True)
    assert tokenizer_of(shared, files).encode("12345") == own.encode("12345")
