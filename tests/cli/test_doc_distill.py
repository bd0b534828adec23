import json
import os
import shutil

import pytest
from hypernetworks import authors_tensors, save_as_authors, words
from tiny_models import oracle, tiny_model

from ctx2lora import Adapter
from ctx2lora.documents.distill import distillation, distilled
from ctx2lora.documents.evaluation import recall
from ctx2lora.documents.teacher import with_document

QUICK = ("--steps=2", "--questions=2", "--rank=2")


@pytest.fixture
def files(tmp_path):
    (first := tmp_path / "一 two.txt").write_bytes(f"{words(9)}\r\n".encode("utf-8-sig"))
    (second := tmp_path / "b.md").write_text(words(50, 1))
    (third := tmp_path / "c.v2.txt").write_text(words(7, 2))
    return [first, second, third]


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_the_same_command_goes_on_after_an_interruption(cli, saved, files, tmp_path, monkeypatch):
    command = ("doc", "distill", saved.model, *files, "-o", out := tmp_path / "out", *QUICK)
    write, lessons, studied = distilled.write_distilled, distillation.Distiller.lessons, []

    def write_one(folder, *rest):
        if any(out.iterdir()):
            raise KeyboardInterrupt
        write(folder, *rest)

    with monkeypatch.context() as broken:
        broken.setattr(distilled, "write_distilled", write_one)
        assert cli(*command).status != 0
    assert [each.name for each in out.iterdir()] == ["一 two"]
    monkeypatch.setattr(
        distillation.Distiller, "lessons", lambda *a: studied.append(a[1]) or lessons(*a)
    )
    lines = list(map(json.loads, cli(*command, "--json").out.splitlines()))
    assert studied == list(map(str, files[1:]))
    assert [line["done_before"] for line in lines] == [True, False, False]
    assert sorted(each.name for each in out.iterdir()) == ["b", "c.v2", "一 two"]
    assert distilled.read_origin(out / "b")["sections"] == 2
    assert oracle(tiny_model("llama"), out / "b").peft_config["default"].r == 2

    files[0].write_text(words(9).replace(" ", "\n"))
    assert cli(*command).out.count("done before") == 3
    assert "made with --steps 2;" in cli(*command, "--steps=3").err
    files[0].write_text(words(8))
    assert "made with another document" in cli(*command).err
    assert len(studied) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b" \r\n", "is empty"),
        ("image.png", b"\x89PNG\r\n\x1a\n", "not UTF-8"),
        ("zeros.bin", b"a\0\0\0", "is binary"),
        ("paper.pdf", b"%PDF-1.4\n", "is binary"),
        ("huge.txt", b"w5 " * 400_000, "over the limit"),
        ("long.txt", b"w5 " * 40_000, "over the limit of 32,768 tokens"),
        ("B.txt", b"w5", "would share a folder"),
        ("...txt", b"w5", "has no name"),
        ("missing.txt", None, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_before_any_work(
    cli, saved, files, tmp_path, monkeypatch, name, content, cause
):
    monkeypatch.delattr("ctx2lora.documents.hypernet.hypernetwork.load_model")
    if content is not None:
        (tmp_path / name).write_bytes(content)
    ran = cli("doc", "distill", saved.model, *files, tmp_path / name, "-o", tmp_path / "out")
    assert (ran.status, name in ran.err, cause in ran.err) == (1, True, True), ran.err
    assert not (tmp_path / "out").exists()


def test_a_folder_of_someone_elses_is_left_alone(cli, saved, files, tmp_path):
    (tmp_path / "out" / "b").mkdir(parents=True)
    (tmp_path / "out" / "b" / "notes").write_text("mine")
    assert (
        "b exists already" in cli("doc", "distill", saved.model, *files, "-o", tmp_path / "out").err
    )


def test_an_adapter_is_done_only_if_whole_and_for_these_weights(cli, saved, files, tmp_path):
    model, out = shutil.copytree(saved.model, tmp_path / "model"), tmp_path / "out"
    command = ("doc", "distill", model, files[2], "-o", out, *QUICK)
    assert cli(*command).status == 0
    os.utime(model / "model.safetensors")
    assert "done before" in cli(*command).out

    def with_last_byte_changed(path, *command):
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        ran = cli(*command)
        path.write_bytes(whole)
        assert ran.status == 1
        return ran.err

    assert "other weights" in with_last_byte_changed(model / "model.safetensors", *command)
    data = write_rows(
        tmp_path / "d.jsonl", [{"context": words(7, 2), "prompt": "w5", "response": "w6"}]
    )
    scoring = ("doc", "eval", out, data)
    assert "other weights" in with_last_byte_changed(model / "model.safetensors", *scoring)
    assert "damaged" in with_last_byte_changed(out / "c.v2/adapter_model.safetensors", *command)


def test_a_kill_at_any_rename_into_an_empty_folder_is_made_good(saved, tmp_path, monkeypatch):
    """A copy of the folder, taken before each rename, is what a kill would leave."""
    adapter, replace, left = Adapter.load(saved.adapters["a"]), os.replace, []
    origin = {"document": distilled.text_digest("text"), "model": "m", "sections": 1}
    (folder := tmp_path / "folder").mkdir()

    def copy_and_replace(*paths):
        left.append(shutil.copytree(folder, tmp_path / str(len(left))))
        replace(*paths)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", copy_and_replace)
        distilled.write_distilled(folder, adapter, origin)
    assert any((each / "adapter_model.safetensors").exists() for each in left)
    for each in left:
        assert not distilled.is_done(each, "text", origin)
        distilled.write_distilled(each, adapter, origin)
        assert distilled.is_done(each, "text", origin)
        assert sorted(os.listdir(each)) == sorted(os.listdir(folder))


def test_eval_finds_each_adapter_by_its_text(cli, saved, files, tmp_path):
    cli("doc", "distill", saved.model, *files, "-o", out := tmp_path / "out", *QUICK)
    tokenizer, question = saved.tokenizer, words(3, 9)

    def answer(folder, prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = oracle(tiny_model("llama"), folder).generate(ids, max_new_tokens=6)
        return tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)

    texts = {"b": words(50, 1), "一 two": words(9)}
    rows = [
        {"context": text, "prompt": question, "response": answer(out / name, question)}
        for name, text in texts.items()
    ]
    data = write_rows(tmp_path / "data.jsonl", [*rows, rows[0] | {"context": "w8"}])
    ran = cli("doc", "eval", out, data, "--max-new-tokens=6", "--json")
    assert "that have no adapter: 1." in ran.err
    one, two, every = json.loads(ran.out)
    assert (one["chunks"], two["chunks"], every["questions"]) == (1, 2, 2)
    assert every["own adapter"]["exact"] == 1
    read = [
        recall(answer(None, with_document(r["context"], question)), r["response"]) for r in rows
    ]
    assert every["in the prompt"]["recall"] == pytest.approx(sum(read) / 2)

    assert "is one adapter" in cli("doc", "eval", out / "b", data).err
    assert (
        "none of the"
        in cli("doc", "eval", out, write_rows(data, [rows[0] | {"context": "w8"}])).err
    )


def test_eval_goes_on_where_a_document_does_not_fit_the_prompt(cli, saved, tmp_path):
    checkpoint = save_as_authors(tmp_path / "a.bin", authors_tensors(), saved.model)
    rows = [{"context": words(size), "prompt": "w5", "response": "w6"} for size in (9, 200)]
    data = write_rows(tmp_path / "data.jsonl", rows)
    short, long, every = json.loads(cli("doc", "eval", checkpoint, data, "--json").out)
    assert [row["in the prompt"] is None for row in (short, long, every)] == [False, True, True]
    assert "too long" in cli("doc", "eval", checkpoint, data).out


def test_recall_counts_the_expected_words():
    assert recall("It was in MARCH, 2007.", "8 March 2007") == pytest.approx(2 / 3)


@pytest.mark.slow
def test_bench_distill(cli, saved, tmp_path):
    rows = [{"context": words(9, n), "prompt": "w5", "response": words(20, n)} for n in range(4)]
    options = ("--model", saved.model, "--documents=2", "--rounds=1", "--json")
    ran = cli("bench", "distill", write_rows(tmp_path / "data.jsonl", rows), *options)
    figures = {each["name"]: each["measured"] for each in json.loads(ran.out)["targets"]}
    assert figures["questions"] == 2
    assert figures["PEFT's time for 8 adapters, over ours"] > 0
