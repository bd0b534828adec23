"""An adapter's own tokenizer, chat template and end tokens."""

import json
import shutil

import pytest
import torch
from tiny_models import VOCABULARY, oracle, save_adapter, tiny_model, word_tokenizer
from transformers import AutoTokenizer

from ctx2lora import Adapter, Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora.cli import main

BASE = "{% for m in messages %}w4 {{ m.content }} {% endfor %}w5"
OWN = "{% for m in messages %}w6 {{ m.content }} {% endfor %}w7"
CHAT, STEPS = [{"role": "user", "content": "w30 w31"}], 8


def tokenizer(template=BASE, **settings):
    made = word_tokenizer()
    for name, value in {"chat_template": template, **settings}.items():
        setattr(made, name, value)
    return made


def write(name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    return lambda folder: (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")


def peft_tokens(folder, prompt, model=None):
    ids, model = torch.tensor([prompt]), oracle(model or tiny_model("llama"), folder)
    return model.generate(ids, max_new_tokens=STEPS, do_sample=False)[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_adapter(tiny_model("llama"), tmp_path_factory.mktemp("plain"))


@pytest.fixture
def own(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "own")


def answers(own, plain, prompt, **options):
    model = MultiLoraModel(tiny_model("llama"))
    model.register_adapter(own, "own")
    Adapter.load(own).save(own.with_name("copy"))
    model.load_adapter(Adapter.load(own.with_name("copy")), "copy")
    model.load_adapter(plain, "plain")
    names = ["own", "copy", "plain"]
    done = Engine(model, tokenizer()).generate([prompt] * 3, names, max_new_tokens=STEPS, **options)
    assert done[0] == done[1]
    return done[0], done[2]


@pytest.mark.parametrize(
    "save",
    [
        tokenizer(OWN).save_pretrained,
        write("chat_template.jinja", OWN),
        write("tokenizer_config.json", {"chat_template": OWN}),
        write("tokenizer_config.json", {"chat_template": [{"name": "default", "template": OWN}]}),
    ],
)
def test_a_chat_takes_the_adapters_template(own, plain, save):
    save(own)
    mine, other = answers(own, plain, CHAT)
    assert mine.token_ids == peft_tokens(plain, [6, 30, 31, 7])
    assert other.token_ids == peft_tokens(plain, [4, 30, 31, 5]) != mine.token_ids


def test_a_tokenizer_with_no_template_leaves_the_models(own, plain):
    tokenizer(None).save_pretrained(own)
    mine, other = answers(own, plain, CHAT)
    assert mine == other


@pytest.mark.parametrize(
    "saver",
    [
        lambda end: tokenizer(eos_token=f"w{end}").save_pretrained,
        lambda end: write("tokenizer_config.json", {"eos_token": f"w{end}"}),
        lambda end: write("generation_config.json", {"eos_token_id": end}),
        lambda end: write("generation_config.json", {"eos_token_id": [2, end], "top_k": 3}),
        lambda end: write("generation_config.json", {"stop_strings": [f" w{end}"]}),
    ],
)
def test_an_answer_ends_where_the_adapter_says(own, plain, saver):
    tokens = peft_tokens(plain, [30, 31])
    at = next(at for at in range(2, STEPS) if tokens[at] > 9 and tokens[at] not in tokens[:at])
    saver(tokens[at])(own)
    mine, other = answers(own, plain, [30, 31])
    assert (mine.token_ids, mine.finish_reason) == (tokens[: at + 1], "stop")
    assert mine.text == "".join(f" w{token}" for token in tokens[:at])
    assert (other.token_ids, other.finish_reason) == (tokens, "length")
    assert answers(own, plain, [30, 31], ignore_eos=True)[0].token_ids == tokens


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (write("tokenizer.json", "{"), "cannot load its tokenizer.*take tokenizer.json out"),
        (write("generation_config.json", {"eos_token_id": "</s>"}), "eos_token_id must be"),
        (write("generation_config.json", "{"), "generation_config.json, line 1: not JSON"),
    ],
)
def test_damaged_files_are_named(own, plain, save, cause):
    save(own)
    with pytest.raises(Ctx2LoraError, match=f"the adapter 'own': .*{cause}"):
        answers(own, plain, CHAT)


def test_a_prompt_never_meets_an_adapter_that_would_read_it_otherwise(own, plain, monkeypatch):
    write("chat_template.jinja", OWN)(own)
    model = MultiLoraModel(tiny_model("llama"))
    model.load_adapter(plain, "a")
    engine = Engine(model, tokenizer())
    monkeypatch.setattr(engine.core, "refresh", lambda: model.load_adapter(own, "a"))
    with pytest.warns(UserWarning, match="replaced by one that reads text differently"):
        assert not engine.generate([CHAT], ["a"], max_new_tokens=1)[0].token_ids


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_the_command_reads_and_writes_the_adapters_tokens(architecture, tmp_path, capsys):
    def grown():
        model = tiny_model(architecture)
        model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
        return model

    tiny_model(architecture).save_pretrained(tmp_path / "model")
    tokenizer(None).save_pretrained(tmp_path / "model")
    tables = ["embed_tokens", "lm_head"] if architecture == "llama" else ["shared", "q"]
    folder = save_adapter(grown(), tmp_path / "a", target_modules=tables, saves_tables=True)
    (mine := tokenizer(OWN)).add_tokens(["<city>"])
    mine.save_pretrained(folder)
    prompt = [6, 30, VOCABULARY, 7]
    tokens = oracle(grown(), folder).generate(input_ids=torch.tensor([prompt]), max_new_tokens=5)
    arguments = ["generate", str(tmp_path / "model"), f"--adapter=a={folder}", "--json"]
    capsys.readouterr()
    assert main([*arguments, "--prompt=w30 <city>", "--max-new-tokens=5"]) == 0
    new = tokens[0, len(prompt) if architecture == "llama" else 1 :]
    assert json.loads(capsys.readouterr().out)["text"] == mine.decode(new, skip_special_tokens=True)


def test_the_models_config_has_a_say_in_the_adapters_tokenizer(own, plain, monkeypatch):
    tokenizer().save_pretrained(own)
    load, configs = AutoTokenizer.from_pretrained, []
    monkeypatch.setattr(
        AutoTokenizer,
        "from_pretrained",
        lambda *a, **k: configs.append(k["config"]) or load(*a, **k),
    )
    answers(own, plain, CHAT)
    assert [config.model_type for config in configs] == ["llama"]  # equal files load once


def test_a_chat_with_tools_takes_the_adapters_template_for_them(own, plain):
    tokenizer({"default": BASE, "tool_use": OWN}).save_pretrained(own)
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    mine, other = answers(own, plain, CHAT, chat_template_kwargs=tools)
    assert mine.token_ids == peft_tokens(plain, [6, 30, 31, 7]) != other.token_ids
    assert answers(own, plain, CHAT)[0] == other  # which also saves over the copy
