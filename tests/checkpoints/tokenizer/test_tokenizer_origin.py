"""A model's tokenizer comes from where the model came from."""

import copy
import pickle

import pytest
import transformers
from tiny_models import tiny_model, word_tokenizer

from ctx2lora import Engine, MultiLoraModel
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.checkpoints.origin import model_origin
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer, stored_tokenizer


def save(folder, template):
    tiny_model("llama").save_pretrained(folder)
    if template is not None:
        tokenizer = word_tokenizer()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """The options that find someone/model in a cache of the hub."""
    cache = tmp_path_factory.mktemp("cache")
    repository = cache / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    snapshots = {}
    for revision, commit in ("main", "a" * 40), ("old", "b" * 40):
        (repository / "refs" / revision).write_text(commit)
        snapshots[revision] = repository / "snapshots" / commit
    save(snapshots["main"], "w10")
    save(snapshots["main"] / "tuned", "w11")
    save(snapshots["old"], "w12")
    save(snapshots["old"] / "bare", None)
    return {"cache_dir": cache, "local_files_only": True}


@pytest.mark.parametrize(
    ("options", "token"),
    [
        ({}, 10),
        ({"subfolder": "tuned"}, 11),
        ({"revision": "old"}, 12),
        ({"revision": "old", "subfolder": "bare"}, 12),
    ],
)
def test_the_revision_subfolder_and_cache_are_the_model_s(options, token, cached):
    model = MultiLoraModel.from_pretrained("someone/model", **cached, **options)
    chat = [{"role": "user", "content": "w5"}]
    (answer,) = Engine(model).generate([chat], max_new_tokens=4, ignore_eos=True, logprobs=0)
    (direct,) = Engine(model).generate([[token]], max_new_tokens=4, ignore_eos=True, logprobs=0)
    assert answer.logprobs == direct.logprobs
    for_commands = load_tokenizer(load_model("someone/model", **cached, **options))
    assert for_commands.chat_template == f"w{token}"


def test_a_change_of_working_folder_does_not_change_the_tokenizer(tmp_path, monkeypatch):
    for name in "first", "second":
        save(tmp_path / name / "model", name)
    monkeypatch.chdir(tmp_path / "first")
    model = load_model("model")
    monkeypatch.chdir(tmp_path / "second")
    assert stored_tokenizer(model).chat_template == "first"


def test_the_access_token_reaches_the_tokenizer_and_no_pickle(cached, monkeypatch):
    model = copy.deepcopy(load_model("someone/model", token="a-secret", **cached))
    load, calls = transformers.AutoTokenizer.from_pretrained, []
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda name, **options: calls.append(options) or load(name, **options),
    )
    assert stored_tokenizer(model).chat_template == "w10"
    assert calls == [
        cached
        | {"cache_dir": str(cached["cache_dir"])}
        | {"token": "a-secret", "trust_remote_code": False}
    ]
    assert b"a-secret" not in pickle.dumps(model)
    assert "a-secret" not in repr(model_origin(model))
