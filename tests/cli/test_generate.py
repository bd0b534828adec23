import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import oracle, tiny_model

RECORDS = [
    {"prompt": "w5 w6 w7 w8", "adapter": "b"},
    {"prompt": "w9", "adapter": None, "note": "ignored"},
    {"prompt": "w10 灯台\u2028w11", "adapter": "a"},
]


@pytest.fixture
def generate(cli, saved):
    adapters = [f"--adapter={name}={folder}" for name, folder in saved.adapters.items()]
    return lambda *more: cli(
        "generate", saved.model, *adapters, "--max-new-tokens=5", "--device=cpu", *more
    )


def answered_by_peft(saved, prompt, adapter):
    ids = saved.tokenizer(prompt, return_tensors="pt").input_ids
    out = oracle(tiny_model("llama"), saved.adapters.get(adapter)).generate(
        input_ids=ids, max_new_tokens=5
    )
    text = saved.tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True)
    return {"prompt": prompt, "adapter": adapter, "text": text}


def records(result):
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.mark.parametrize(
    ("encoding", "separator"), [("utf-8", "\n"), ("utf-8-sig", "\r\n \r\n"), ("utf-16", "\r\n")]
)
def test_prompts_from_a_file(generate, saved, tmp_path, encoding, separator):
    path = tmp_path / "my prompts.jsonl"
    path.write_bytes(
        separator.join(json.dumps(r, ensure_ascii=False) for r in RECORDS).encode(encoding)
    )
    expected = [answered_by_peft(saved, r["prompt"], r["adapter"]) for r in RECORDS]
    assert records(generate("--prompts", path, "--batch-size=2", "--json")) == expected


@pytest.mark.parametrize(
    ("use", "names"), [([], ["a", "b"]), (["--use=__base__", "--use=b"], [None, "b"])]
)
def test_prompts_from_the_command_line(generate, saved, use, names):
    expected = [answered_by_peft(saved, p, name) for p in ("w5 w6", "w7") for name in names]
    assert records(generate("--prompt=w5 w6", "--prompt=w7", *use, "--json")) == expected


def test_sampling_follows_the_seed(generate):
    runs = [generate("--prompt=w5", "--temperature=1", f"--seed={seed}").out for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_a_seed_gives_the_same_answers_at_any_batch_size(generate):
    options = "--prompt=w5", "--prompt=w6 w7", "--temperature=1", "--seed=1", "--json"
    alone, together = (records(generate(*options, f"--batch-size={n}")) for n in (1, 4))
    assert alone == together
    assert len({each["text"] for each in alone}) == 4


def test_text_stays_text(generate):
    assert "[a] w5 \\x1b[2J [bold]" in generate("--prompt=w5 \x1b[2J [bold]").out


def assert_one_line(result, message):
    assert (result.status > 0, result.out, result.err.count("\n")) == (True, "", 1)
    assert message in result.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "w5", "adapter": "a"}\n\n{"prompt"', "line 3: not JSON"),
        (b'{"prompt": "w5", "adapter": "c"}', "line 1: no adapter is named 'c'"),
        (b'{"prompt": "w5", "adaptor": "a"}', 'line 1: the key or column "adapter" is missing'),
        (b'{"text": "w5"}', 'the key "prompt" is missing'),
        (b'{"prompt": 5, "adapter": "a"}', "must be text"),
        (b'{"prompt": "\\ud800", "adapter": "a"}', "not valid Unicode"),
        (b'["w5"]', "expected a JSON object"),
        (b'\n{"prompt": "caf\xe9"}', "line 2: not UTF-8"),
        (b"\n", "holds no prompts"),
    ],
)
def test_bad_files(generate, tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    assert_one_line(generate("--prompts", tmp_path / "p.jsonl"), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --prompt"),
        (["--prompts=missing.jsonl"], "cannot read missing.jsonl"),
        (["--prompt=w5", "--adapter=c"], "NAME=SOURCE"),
        (["--prompt=w5", "--adapter=a=x"], "twice"),
        (["--prompt=w5", "--adapter=c=./missing"], "no such folder"),
        (["--prompt=w5", "--use=c"], "no adapter is named 'c'"),
        (["--prompt=w5", "--device=abacus"], "cannot use the device"),
        (["--prompt=w5", "--batch-size=0"], "--batch-size"),
        (["--prompt=w5", "--top-p=0.5"], "needs a --temperature"),
        (["--prompt=w5", "--prompt=" + "w5 " * 125], "prompt 3 has 125 tokens"),
        (["--promt=w5"], "--promt"),
    ],
)
def test_bad_arguments(generate, arguments, message):
    assert_one_line(generate(*arguments), message)


def test_help_imports_nothing_heavy():
    code = "import sys; from ctx2lora.cli import main; main(['--help'])"
    code += "; sys.exit(bool({'torch', 'numpy', 'huggingface_hub'} & sys.modules.keys()))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, "generate" in result.stdout) == (0, True)


def test_a_clone_in_the_working_folder_finds_the_installed_benchmarks(tmp_path):
    clone, installed = Path(__file__).parents[2], tmp_path / "ctx2lora"
    shutil.copytree(clone / "benchmarks", installed / "bench")
    shutil.copy(clone / "ctx2lora" / "__init__.py", installed)
    code = "import ctx2lora.bench; print(ctx2lora.bench.__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    # Without site-packages, where an editable install would supply them.
    result = subprocess.run(
        [sys.executable, "-S", "-c", code],
        cwd=clone,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(str(installed)), result.stderr


def test_an_ascii_terminal_gets_escapes(generate, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert generate("--prompt=w5 ö").status == 0
    assert b"w5 \\xf6" in terminal.buffer.getvalue()


def test_the_models_own_decoding_settings_do_not_apply(cli, saved, tmp_path):
    model = tiny_model("llama")
    model.generation_config.update(num_beams=4, repetition_penalty=9.0, no_repeat_ngram_size=1)
    model.save_pretrained(tmp_path)
    saved.tokenizer.save_pretrained(tmp_path)
    for options in [], ["--temperature=1e-45"]:
        result = cli(
            "generate", tmp_path, "--prompt=w5 w6", "--max-new-tokens=5", "--json", *options
        )
        assert records(result) == [answered_by_peft(saved, "w5 w6", None)]


def test_a_device_that_holds_no_values_is_refused(cli, saved):
    assert "cannot use" in cli("generate", saved.model, "--prompt=w5", "--device=meta").err
