"""Counts are never read as tokens, and no row or file is dropped in silence."""

import gzip
import io
import json
import tarfile
from itertools import product

import numpy as np
import pytest
from engine_traces import write_lines
from traces import choices, counts_of, steps, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import Trace
from ctx2lora.placement.traces.formats import token_tables

# [steps, layers, experts]. No row repeats a number, so each could pass for a token's experts.
ROWS = np.array([[90, 3, 41, 17, 8, 25, 60, 12], [2, 70, 9, 33, 51, 5, 22, 64]])
COUNTS = ROWS + np.arange(6)[:, None, None]
CELLS = [(*place, count) for place, count in np.ndenumerate(COUNTS)]
BY_LAYER = [(s, at, COUNTS[s, at].tolist()) for s, at in product(range(6), range(2))]
BUSIEST = [(s, at, e, n) for s, at, e, n in CELLS if ROWS[at, e] > 20]
WIDE = ",".join(f"expert_{number}" for number in range(8))


def csv(header, rows):
    return [header, *(",".join(map(str, row)) for row in rows)]


TABLES_OF_COUNTS = {
    "long.csv": csv("step,layer,expert,n", CELLS),
    "unnamed.csv": csv("step,layer,expert,", CELLS),
    "shares.csv": csv("step,layer,expert,weight", [(*at, n / 256) for *at, n in CELLS]),
    "from one.csv": csv("batch,layer,expert,n", [(s, at, e + 1, n) for s, at, e, n in CELLS]),
    "by position.csv": csv("position,layer,expert,n", CELLS),
    "by slot.csv": csv("step,layer,slot,expert,n", [(s, at, e, e, n) for s, at, e, n in CELLS]),
    "total.csv": csv("layer,expert,n", [cell[1:] for cell in CELLS[:16]]),
    "by time.csv": csv("time,layer,expert,n", CELLS),
    "by rank.csv": csv("rank,step,layer,expert,n", [(r, *cell) for cell in CELLS for r in (0, 1)]),
    "copies.csv": csv(
        "step,layer,expert,n",
        sorted(CELLS + [cell for cell in CELLS if cell[2] < 2], key=lambda cell: cell[:2]),
    ),
    "busiest.csv": csv("step,layer,expert,n", [c for c in BUSIEST if c[1:3] != (1, 6)]),
    "long.jsonl": [
        dict(zip(("step", "layer", "expert", "n"), map(int, c), strict=True)) for c in CELLS
    ],
    "wide.csv": csv(f"step,layer,{WIDE}", [(s, at, *row) for s, at, row in BY_LAYER]),
    "wide total.csv": csv(f"layer,{WIDE}", [(0, *ROWS[0]), (1, *ROWS[1] + 1)]),
    "narrow.csv": csv("layer,e0,e1,e2", [(0, 30, 10, 5), (1, 25, 15, 4)]),
    "lists.jsonl": [{"step": s, "layer": at, "experts": row} for s, at, row in BY_LAYER],
    "two lists.jsonl": [
        {"step": s, "layer": at, "expert_ids": [*range(8)], "n": row} for s, at, row in BY_LAYER
    ],
    "steps.json": [steps(COUNTS)],
}


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_k": 2, "experts": 8}], ids=str)
@pytest.mark.parametrize("name", TABLES_OF_COUNTS)
def test_a_table_of_counts_is_refused(name, options, tmp_path):
    path = write_lines(tmp_path / name, TABLES_OF_COUNTS[name])
    cause = "counts|--top-k" if not options else "counts|experts a token, not 2|too high"
    with pytest.raises(Ctx2LoraError, match=cause):
        Trace.load(path, **options)
    with pytest.raises(Ctx2LoraError, match=cause):
        Trace.load(tmp_path, **options, skip_damaged=True)


@pytest.mark.parametrize("name", ["long.csv", "by rank.csv", "by time.csv", "copies.csv"])
def test_so_is_one_that_is_too_long_to_be_judged_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr(token_tables, "WAITING_ROWS", 69)
    with pytest.raises(Ctx2LoraError, match="table of counts"):
        Trace.load(write_lines(tmp_path / name, TABLES_OF_COUNTS[name]), top_k=2)


def test_so_is_an_array_of_counts(tmp_path):
    np.save(tmp_path / "counts.npy", COUNTS)
    with pytest.raises(Ctx2LoraError, match=r"equal totals.*give --top-k"):
        Trace.load(tmp_path)


IDS = choices(0, tokens=12, k=4)
EXPECTED = counts_of([{"decode_steps": steps(IDS)}])
CHOICES = [(token, layer, expert) for (token, layer, _), expert in np.ndenumerate(IDS)]
LISTS = [(token, layer, *IDS[token, layer]) for token, layer in product(range(12), range(2))]


@pytest.mark.parametrize(
    ("lines", "is_ambiguous"),
    [
        (csv("step,layer,expert,weight", [(*each, 0.25) for each in CHOICES]), False),
        (csv(",step,layer,expert", [(n, *each) for n, each in enumerate(CHOICES)]), False),
        (csv("position,layer,expert,gpu", [(*each, each[2] // 4) for each in CHOICES]), False),
        (csv("step,layer,expert,time", [(*each, 1700 + 9 * each[0]) for each in CHOICES]), False),
        (csv("step,layer,expert,rank", [(*c, n % 4) for n, c in enumerate(CHOICES)]), False),
        (csv("token,layer,e0,e1,e2,e3", LISTS), False),
        (csv("step,layer,top1,top2,top3,top4", LISTS), False),
        (csv("step,layer,e0,e1,e2,e3", LISTS), True),
        (csv("step,layer,expert,gpu", [(*each, each[2] // 4) for each in CHOICES]), True),
        (csv("layer,expert,weight", [(*each[1:], 0.25) for each in CHOICES]), True),
    ],
)
def test_a_table_of_tokens_is_read_or_names_the_option(lines, is_ambiguous, tmp_path):
    path = write_lines(tmp_path / "a.csv", lines)
    if is_ambiguous:
        with pytest.raises(Ctx2LoraError, match="give --top-k"):
            Trace.load(path)
    trace = Trace.load(path, top_k=4 if is_ambiguous else None)
    np.testing.assert_array_equal(trace.counts(), EXPECTED[:, : trace.experts])


def test_every_numbered_column_is_read(tmp_path):
    header = "token,layer," + ",".join(f"expert_{number}" for number in range(40))
    trace = Trace.load(write_lines(tmp_path / "a.csv", csv(header, [(0, 0, *range(1, 41))])))
    assert trace.counts().tolist() == [[0] + [1] * 40]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_row_that_starts_with_a_hash_is_no_comment(delimiter, tmp_path):
    words = ["#include", "##ing", "#", '"# a"', " #x", '"\n# b"', '"#\n"', *"abcde"]
    rows = [(words[token], token, layer, " ".join(map(str, ids))) for token, layer, *ids in LISTS]
    lines = [delimiter.join(map(str, row)) for row in [("token", "pos", "layer", "experts"), *rows]]
    lines[3:3] = ["# n_expert=12", f"# a{delimiter}b{delimiter}c{delimiter}d{delimiter}e", "#"]
    trace = Trace.load(write_lines(tmp_path / "a.csv", ["# by our logger, v2", *lines]))
    np.testing.assert_array_equal(trace.counts(), EXPECTED)


def test_rows_that_are_not_counted_are_named(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["0,1 2", "", "layer,experts", "0,3,4", "0,", "0,5 6"])
    with pytest.raises(Ctx2LoraError, match="line 1: a row stands above the header"):
        Trace.load(path)
    trace = Trace.load(path, skip_damaged=True, experts=7)
    assert trace.counts().tolist() == [[0, 0, 0, 0, 0, 1, 1]]
    assert "line 4: 3 cells under 2 columns" in trace.notes[1]
    assert trace.notes[2] == "Left out rows with no experts, in layers that have them: 1."


def as_npy(*arrays):
    file = io.BytesIO()
    for each in arrays:
        np.save(file, each)
    return file.getvalue()


JSON_LINES = "".join(
    json.dumps({"pos": token, "layer": layer, "experts": [*map(int, ids)]}) + "\n"
    for token, layer, *ids in LISTS
).encode()
TSV = "\n".join(csv("token,layer,e0,e1,e2,e3", LISTS)).replace(",", "\t").encode()


@pytest.fixture(params=["folder", "archive"])
def load(request, tmp_path):
    """Loads these files from a folder with a hidden name, or from a tar archive of it."""

    def load(files, **options):
        for name, data in files.items():
            (path := tmp_path / ".logs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.add(tmp_path / ".logs", "home/.logs")
        source = tmp_path / (".logs" if request.param == "folder" else "a.tar")
        return Trace.load(source, experts=12, **options)

    return load


def test_every_file_is_read_once_or_named(load):
    plain = {"a.jsonl": JSON_LINES, "b.ndjson": JSON_LINES, "c.tsv": TSV, "d.npy": as_npy(IDS, IDS)}
    files = plain | {f"old/{name}.gz": gzip.compress(data) for name, data in plain.items()}
    others = {"README.md": b"", ".ipynb_checkpoints/a.jsonl": JSON_LINES, "e.log": JSON_LINES}
    trace = load(files | others | {"prompts.jsonl": b'{"prompt": "a"}\n' * 2})
    np.testing.assert_array_equal(trace.counts(), 10 * EXPECTED)
    named = [name for name in (*others, "prompts.jsonl") if name in " ".join(trace.notes)]
    assert named == ["e.log", "prompts.jsonl"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("b.jsonl.1", JSON_LINES, "unpack or rename it"),
        ("b.jsonl.2.gz", gzip.compress(JSON_LINES), "unpack or rename it"),
        ("b.csv.zst", b"", "unpack or rename it"),
        ("b.jsonl.gz", gzip.compress(JSON_LINES)[:-30], "cut short"),
        ("b.jsonl", b'{"run": 7}\n' + JSON_LINES, "line 1: its keys are neither"),
        ("b.csv", b"layer,experts,Experts\n", "two columns"),
        ("b.npy", as_npy(IDS, IDS)[:-1], "not readable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_of_the_trace_that_cannot_be_read_is_an_error(load, name, data, cause):
    with pytest.raises(Ctx2LoraError, match=f"{name}.*{cause}"):
        load({"a.jsonl": JSON_LINES, name: data})


def test_a_link_in_an_archive_is_an_error(tmp_path):
    path, link = (
        write_archive(tmp_path / "a.tar", {"a.jsonl": JSON_LINES}),
        tarfile.TarInfo("b.csv"),
    )
    link.type, link.linkname = tarfile.LNKTYPE, "a.jsonl"
    with tarfile.open(path, "a") as archive:
        archive.addfile(link)
    with pytest.raises(Ctx2LoraError, match=r"b\.csv: an archive must hold"):
        Trace.load(path)
