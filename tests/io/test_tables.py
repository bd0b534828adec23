import json
import os
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest

from ctx2lora import Ctx2LoraError
from ctx2lora.documents.datasets import read_documents
from ctx2lora.io.prompts import Prompt, read_prompts
from ctx2lora.placement.traces.prompt_sets import read_prompt_set

TEXTS = ['Say "é", twice;\nthen stop', "007"]
CLEAN = 'prompt,adapter\n"Say ""é"", twice;\nthen stop",a\n007,\n'
QUOTED = '"Say ""é"", twice;\nthen stop"'
FORMS = {
    "clean.csv": CLEAN.encode(),
    "excel.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": f"sep=;\nprompt;adapter\n{QUOTED};a\n007;\n".encode(),
    "titled.csv": f"My prompts,,\n\nid,Prompt ,ADAPTER\n1,{QUOTED},a\n,,\n\n2,007\n".encode(),
    "padded.csv": f"adapter, prompt,\na , {QUOTED},\n , 007 ,\n".encode(),
    "joined.csv": CLEAN.replace("007", "prompt,adapter\n007").encode(),
    "no suffix": CLEAN.encode(),
    "quoted header.csv": CLEAN.replace("adapter", 'adapter,"a, b"').encode(),
    "tabs.tsv": f"prompt\tadapter\n{QUOTED}\ta\n007\t".encode(),
    "unicode text.txt": f"prompt\tadapter\r\n{QUOTED}\ta\r\n007\t\r\n".encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(name, tmp_path):
    (path := tmp_path / name).write_bytes(FORMS[name])
    assert read_prompts(path, ["a"]) == [Prompt(TEXTS[0], "a"), Prompt(TEXTS[1], "__base__")]
    assert [prompt.content for prompt in read_prompt_set(path)] == TEXTS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Hello\nWhy\n", "no header with a column 'prompt' or 'text'"),
        (
            b"prompt\nfine\nHello, you\n",
            "line 3: 2 cells under 1 columns; put a text that holds ','",
        ),
        (b'prompt,label\n"a\nb",x\n"open,y\nc,z\n', "line 4: unexpected end"),
        (b"Hello,code\nWhy,text\nSo,math\n", "no header"),
        (b"prompt,Prompt\na,b\n", "two columns 'prompt'"),
        (b"prompt,label\n,x\n", "line 2: the prompt must be text"),
        (b"prompt\na\ncaf\xe9\n", "line 3: not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(data, cause, tmp_path):
    (path := tmp_path / "p.csv").write_bytes(data)
    with pytest.raises(Ctx2LoraError, match=cause):
        list(read_prompt_set(path))


def test_between_tabs_quotes_may_be_text(tmp_path):
    (path := tmp_path / "p.tsv").write_text('prompt\tlabel\n"Hamlet" is by whom?\ta\nText\tb\n')
    assert [each[1:] for each in read_prompt_set(path)] == [
        ('"Hamlet" is by whom?', "a"),
        ("Text", "b"),
    ]


def test_a_cell_may_hold_a_whole_document(tmp_path):
    (path := tmp_path / "d.csv").write_text(f"context,prompt,response\n{'x' * 200_000},Why?,42\n")
    (document,) = read_documents(path, need_responses=True)
    assert document[1:] == ("x" * 200_000, ["Why?"], ["42"])


@pytest.mark.parametrize("name", ["p.txt", "p.csv", "p.jsonl"])
def test_memory_follows_the_rows_that_are_read(name, tmp_path):
    line = json.dumps({"prompt": "word " * 99}) if name == "p.jsonl" else "word " * 99
    (path := tmp_path / name).write_text("prompt\n" * (name == "p.csv") + f"{line}\n" * 8000)
    tracemalloc.start()
    prompts = list(islice(read_prompt_set(path), 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [prompt.content.split() for prompt in prompts] == [["word"] * 99] * 2
    assert peak < path.stat().st_size / 10


def test_prompts_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b'{"prompt": "Hello"}\n')
    os.close(writing)
    assert read_prompts(Path(f"/dev/fd/{reading}"), []) == [Prompt("Hello", "__base__")]
    os.close(reading)
