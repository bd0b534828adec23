import errno
import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypernetworks import authors_tensors, save_as_authors, words

from ctx2lora.adapters.sources import write_tensors
from ctx2lora.bench import SMALL_MODEL
from ctx2lora.bench.documents import needles
from ctx2lora.documents.evaluation import rouge_l


def test_a_document_answers_the_same_directly_and_from_its_folder(cli, saved, tmp_path):
    checkpoint = save_as_authors(tmp_path / "a.bin", authors_tensors(), saved.model)
    (first := tmp_path / "一 two.txt").write_bytes(f"{words(30)}\r\n".encode("utf-8-sig"))
    (second := tmp_path / "b.md").write_text(words(200, 1))
    written = cli("doc", "internalize", checkpoint, first, second, "-o", tmp_path / "out", "--json")
    assert [json.loads(line)["rank"] for line in written.out.splitlines()] == [4, 6]
    common = ("generate", saved.model, "--prompt", "w5 w6", "--max-new-tokens", 5, "--json")
    direct = cli(
        *common, "--hypernetwork", checkpoint, "--document", first, "--document", second
    ).out
    adapters = [f"--adapter={name}={tmp_path / 'out' / name}" for name in ("一 two", "b")]
    assert direct == cli(*common, *adapters).out
    bare = json.loads(cli(*common).out)["text"]
    assert [json.loads(line)["text"] != bare for line in direct.splitlines()] == [True, True]

    assert "go together" in cli(*common, "--document", first).err
    assert "exists" in cli("doc", "internalize", checkpoint, first, "-o", tmp_path / "out").err
    long = cli("doc", "internalize", checkpoint, second, "-o", tmp_path / "o", "--chunk-tokens", 9)
    assert long.err.startswith("Warning: the document has 23 chunks")


def test_after_a_failure_the_same_command_writes_all(cli, saved, tmp_path, monkeypatch):
    def full_disk(path, tensors):
        if next(writes):  # from the second on
            raise OSError(errno.ENOSPC, "No space left")
        write_tensors(path, tensors)

    checkpoint = save_as_authors(tmp_path / "a.bin", authors_tensors(), tmp_path / "moved")
    for name in "ab":
        (tmp_path / name).write_text(words(9))
    command = (
        "doc",
        "internalize",
        checkpoint,
        tmp_path / "a",
        tmp_path / "b",
        "-o",
        tmp_path / "o",
    )
    assert "moved: no such folder; if it has moved, name it with --model" in cli(*command).err
    with monkeypatch.context() as patch:
        writes = itertools.count()
        patch.setattr("ctx2lora.adapters.adapter.write_tensors", full_disk)
        assert "No space left" in cli(*command, "--model", saved.model).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "a.bin", "b"]
    assert cli(*command, "--model", saved.model).status == 0
    for name in "ab":
        config = json.loads((tmp_path / "o" / name / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(saved.model)


def test_the_demonstration_checkpoint_says_what_it_is(cli, tmp_path):
    (document := tmp_path / "report.txt").write_text("Sales rose in March.")
    done = cli("doc", "internalize", needles.CHECKPOINT, document, "-o", tmp_path)
    assert (done.status, "is a demonstration" in done.err) == (0, True)


ROWS = [
    {"context": "w5 w6 w7", "prompts": ["a", "b"], "responses": ["yes", "中文的回答"]},
    {"context": "w5", "prompts": ["c"], "responses": ["x"]},
]


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_stats(cli, saved, tmp_path, name):
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    else:
        single = {"context": "w5", "prompt": "c", "response": "x"}
        (tmp_path / name).write_text(f"{json.dumps(ROWS[0])}\r\n{json.dumps(single)}\r\n\r\n")
    options = ("--responses-above", 3, "--contexts-below", 2, "--histograms", tmp_path)
    command = ("doc", "stats", tmp_path / name, "--tokenizer", saved.model, *options)
    responses, contexts = json.loads(cli(*command, "--json").out).values()
    assert list(responses.values())[:5] == pytest.approx([3, 3, (8 / 3) ** 0.5, 1, 5])
    assert list(contexts.values())[:5] == [2, 2, 1, 1, 3]
    assert [each["text"] for each in responses["above"]] == ["中文的回答"]
    assert contexts["below"][0]["place"].endswith(" 2")
    assert "中文的回答" in cli(*command).out
    assert [path.read_bytes()[1:4] for path in tmp_path.glob("*.png")] == [b"PNG"] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "response": "b"}, "context must be text"),
        ({"context": "a", "prompts": ["a", "b"], "responses": ["c"]}, "2 prompts, but 1"),
        ({"context": "a", "prompts": "a", "responses": "c"}, "prompts must be a list"),
        ({"context": "a", "prompt": "a", "response": 7}, "response must be text"),
    ],
)
def test_a_bad_row_is_named(cli, saved, tmp_path, row, cause):
    (path := tmp_path / "data.jsonl").write_text(f"{json.dumps(ROWS[0])}\n{json.dumps(row)}")
    assert f"line 2: {cause}" in cli("doc", "stats", path, "--tokenizer", saved.model).err


def test_rouge_l():
    assert rouge_l("The cat sat, down.", "a cat lay down") == 0.5
    assert rouge_l("", "word") == 0


def test_the_shipped_hypernetwork_recalls_unseen_needles(cli, tmp_path):
    assert sum(path.stat().st_size for path in needles.CHECKPOINT.iterdir()) < 8e6
    draw = random.Random(1234)
    rows = [needles.needle_record(draw, sentences) for sentences in [8] * 14 + [42] * 6]
    (path := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli("doc", "eval", needles.CHECKPOINT, path, "--max-new-tokens", 6, "--json")
    one, four, every = json.loads(result.out)
    assert (one["chunks"], four["chunks"], every["questions"]) == (1, 4, 20)
    assert every["own adapter"]["exact"] >= 0.9
    assert max(every["no adapter"]["exact"], every["another adapter"]["exact"]) <= 0.1
    assert (
        json.loads((needles.CHECKPOINT / "hypernetwork.json").read_text())["base_model"]
        == SMALL_MODEL
    )


def test_stats_of_data_without_responses(cli, saved, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"context": "w5 w6", "prompt": "a"}')
    shown = json.loads(cli("doc", "stats", data, "--tokenizer", saved.model, "--json").out)
    assert {name: each["mean"] for name, each in shown.items()} == {"context_tokens": 2}
