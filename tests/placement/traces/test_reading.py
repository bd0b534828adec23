import gzip
import io
import json
import pickle
import subprocess
import sys
import tarfile
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings, strategies as st
from traces import choices, counts_of, records, steps, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import Trace, plan
from ctx2lora.placement.traces import tally

REQUESTS = records(6, first_layer=1)


def as_map(tokens):
    return {"0": None} | {layer: [step[layer] for step in tokens] for layer in tokens[0]}


def as_list(record, nested):
    decode = [as_map([step]) if nested else {"0": None} | step for step in record["decode_steps"]]
    return [as_map(record["prefill_steps"]), *decode]


def write_folder(folder, contents, encode=lambda text: text.encode()):
    for number, content in enumerate(contents):
        path = folder / "基准 mark" / "subject" / f"{number}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(json.dumps(content, indent=1)))
    (folder / "README.md").write_text("no record")
    (folder / "._0.json").write_bytes(b"\0\5\26\7")
    return folder


def write_parquet(path, column):
    keys = [f"m/x_req{n}" for n in range(len(column))]
    pq.write_table(pa.table({"json": column, "__key__": keys, "__url__": keys}), path)
    return path


def with_prefill_map(record):
    others = {"prefill_ms": 3.5, "prefill_token_ids": [4, 5], "note": "x"}
    decode = {"decode_steps": record["decode_steps"], "dataset": record["dataset"]}
    return decode | others | {"prefill_routing": as_map(record["prefill_steps"])}


FORMS = {
    "archive": lambda d: write_archive(d / "a.tar.gz", REQUESTS),
    "reversed archive without gzip": lambda d: write_archive(d / "a.bin", REQUESTS[::-1]),
    "folder": lambda d: write_folder(d, REQUESTS),
    "byte-order mark and CRLF": lambda d: write_folder(
        d, REQUESTS, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "UTF-16": lambda d: write_folder(d, REQUESTS, lambda text: text.encode("utf-16")),
    "prefill as a map": lambda d: write_folder(d, map(with_prefill_map, REQUESTS)),
    "lists, flat": lambda d: write_folder(d, [as_list(r, False) for r in REQUESTS]),
    "lists, nested": lambda d: write_folder(d, [as_list(r, True) for r in REQUESTS]),
    "parquet of structs": lambda d: write_parquet(d / "a.parquet", REQUESTS),
    "parquet of maps": lambda d: write_parquet(d / "a", list(map(with_prefill_map, REQUESTS))),
    "parquet of text": lambda d: write_parquet(d / "a.parquet", list(map(json.dumps, REQUESTS))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_trace(form, tmp_path, tmp_path_factory):
    trace = Trace.load(FORMS[form](tmp_path), experts=12)
    assert (trace.layers, trace.model_layers, trace.top_k, trace.requests) == ((1, 2), 3, 3, 6)
    assert trace.labels == (("基准 mark/subject",) if form.startswith("lists") else ("a", "b"))
    for phase in ("prefill", "decode"):
        np.testing.assert_array_equal(trace.counts(phase), counts_of(REQUESTS, phase))
    clean = Trace.load(FORMS["archive"](tmp_path_factory.mktemp("clean")), experts=12)
    for ours, theirs in zip(trace.sample["decode"], clean.sample["decode"], strict=True):
        np.testing.assert_array_equal(ours.values, theirs.values)


def test_the_number_of_experts_is_inferred_aloud_or_set(tmp_path):
    path = tmp_path / "one.json.gz"
    path.write_bytes(gzip.compress(b'{"decode_steps": [{"0": [300, 1], "1": [0, 5]}]}'))
    assert Trace.load(path).experts == 301
    assert "301" in Trace.load(path).notes[0]
    assert Trace.load(path, experts=384).counts().shape == (2, 384)
    with pytest.raises(Ctx2LoraError, match="id 300 is too high for 256"):
        Trace.load(path, experts=256)


@pytest.mark.parametrize(("dtype", "dense"), [(np.uint8, 0), (np.uint16, 0), (np.int32, -1)])
def test_vllm_arrays(dtype, dense, tmp_path):
    ids = choices(0)
    np.save(tmp_path / "r.npy", np.insert(ids, 0, dense, axis=1).astype(dtype))
    trace = Trace.load(tmp_path, experts=12)
    assert (trace.layers, trace.model_layers) == ((1, 2), 3)
    np.testing.assert_array_equal(trace.counts(), counts_of([{"decode_steps": steps(ids)}]))


def test_vllm_arrays_with_one_expert_a_token_tell_dense_layers_from_expert_0(tmp_path):
    for name, token in (("a", [0, 3, 0, 0]), ("b", [0, 0, 0, 2])):
        np.save(tmp_path / name, np.array(token, np.uint8).reshape(1, 4, 1))
    trace = Trace.load(tmp_path)
    assert (trace.layers, trace.model_layers) == ((1, 3), 4)
    assert trace.counts().tolist() == [[1, 0, 0, 1], [1, 0, 1, 0]]
    assert sorted(p.values.ravel().tolist() for p in trace.sample["decode"]) == [[0, 2], [3, 0]]


def test_prompt_token_ids_are_not_taken_for_choices(tmp_path):
    (tmp_path / "a.json").write_text('{"prefill_token_ids": [4], "decode_steps": [{"0": [1, 2]}]}')
    assert Trace.load(tmp_path).phases == ("decode",)


@pytest.mark.parametrize("suffix", [".json", ".pt"])
def test_sglang_dumps_drop_unused_steps_and_dense_layers(suffix, tmp_path):
    counts = np.random.default_rng(0).integers(1, 9, (5, 4, 8))
    counts[3:], counts[:, 0] = 0, 0
    path = tmp_path / f"dump{suffix}"
    if suffix == ".pt":
        torch.save({"rank": 0, "logical_count": torch.tensor(counts).int()}, path)
    else:
        path.write_text(json.dumps({"logical_count": counts.tolist()}))
    trace = Trace.load(path)
    assert (trace.layers, trace.top_k, trace.requests) == ((1, 2, 3), None, 3)
    np.testing.assert_array_equal(trace.counts(), counts.sum(0)[1:])
    assert Trace.load(path, first_layer=3).layers == (3, 4, 5)


def test_pickled_objects_are_not_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "a.pt").write_bytes(pickle.dumps({"logical_count": Touch()}, 2))
    np.save(tmp_path / "a.npy", np.array([Touch()]))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(Ctx2LoraError, match=name):
            Trace.load(tmp_path / name)
    assert not (tmp_path / "touched").exists()


GOOD = {"1": [0, 1, 2], "2": [3, 4, 5]}
DAMAGE = {
    b'{"decode_steps": [\n{"1": [1, 2': "line 2: not JSON",
    b"{}": "neither a record",
    b'{"decode_steps": []}': "no tokens",
    b'{"logical_count": [[1, 2]]}': "cannot be mixed",
    **{
        json.dumps({"decode_steps": [GOOD, GOOD | change]}).encode(): cause
        for change, cause in [
            ({"2": [3, 4]}, "varies"),
            ({"2": [3, 4, 4]}, "token 1 has one expert twice in layer 2"),
            ({"2": [3, 4, 5.5]}, "whole numbers"),
            ({"2": [3, 4, "5"]}, "whole numbers"),
            ({"2": [3, 4, -1]}, "id -1"),
            ({"2": [3, 4, 70000]}, "id 70000"),
            ({"2": None}, "layers differ"),
            ({"3": [3, 4, 5]}, "layers differ"),
            ({"x": [3, 4, 5]}, "not a layer number"),
        ]
    },
    json.dumps({"decode_steps": [{"5": [1, 2, 3]}]}).encode(): "earlier records",
}


@pytest.mark.parametrize(("damaged", "cause"), DAMAGE.items(), ids=range(len(DAMAGE)))
def test_a_damaged_record_is_named_and_skipped_only_on_request(damaged, cause, tmp_path):
    first, last = (json.dumps(record).encode() for record in REQUESTS[:2])
    path = write_archive(
        tmp_path / "a.tar.gz", {"a.json": first, "b.json": damaged, "c.json": last}
    )
    with pytest.raises(Ctx2LoraError, match=f"b.json.*{cause}"):
        Trace.load(path)
    trace = Trace.load(path, skip_damaged=True, experts=12)
    assert "b.json" in trace.notes[0]
    np.testing.assert_array_equal(trace.counts(), counts_of(REQUESTS[:2]))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_an_archive_cut_or_damaged_anywhere_is_noticed(name, tmp_path):
    path = write_archive(tmp_path / name, REQUESTS)
    whole = path.read_bytes()
    end = len(whole.rstrip(b"\0")) if name == "a.tar" else len(whole)
    damaged = [whole[:cut] for cut in range(512, end, 128)]
    if name == "a.tar":
        damaged.append(whole.replace(b"req00003", b"req0000x"))
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(Ctx2LoraError, match=name):
            Trace.load(path)


def test_a_member_that_cannot_be_streamed_is_not_passed_over(tmp_path):
    members = {"a.json": json.dumps(REQUESTS[0]).encode(), "b.parquet": b""}
    with pytest.raises(Ctx2LoraError, match=r"b\.parquet: an archive must hold"):
        Trace.load(write_archive(tmp_path / "a.tar", members))


def samples():
    array, table = io.BytesIO(), io.BytesIO()
    np.save(array, choices(0).astype(np.uint8))
    write_parquet(table, REQUESTS[:1])
    texts = (REQUESTS[0], as_list(REQUESTS[0], True), {"logical_count": [[1, 2], [3, 4]]})
    return [array.getvalue(), table.getvalue(), *(json.dumps(text).encode() for text in texts)]


JSON = st.recursive(
    st.none() | st.integers(-2, 2**70) | st.integers(0, 5) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["0", "1", "decode_steps", "prefill", "logical_count", "num_experts"]),
            inner,
        )
    ),
)
MUTATED = st.builds(
    lambda data, at, new: data[: at % len(data)] + new + data[at % len(data) + 1 :],
    st.sampled_from(samples()),
    st.integers(0, 9999),
    st.binary(max_size=2),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(MUTATED | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_file_is_read_or_named(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "any file"
    path.write_bytes(data)
    try:
        outcome = Trace.load(path).counts().sum() > 0
    except Ctx2LoraError as error:
        outcome = "any file" in str(error)
    assert outcome


def test_memory_stays_flat_and_counts_exact_past_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "SAMPLE_TOKENS", 500)
    monkeypatch.setattr(tally, "KEPT_KEYS", 16)
    peaks = []
    for count in (40, 400):
        requests = records(count, tokens=150)
        path = write_archive(tmp_path / "a.tar.gz", requests)
        Trace.load(path)  # fills the interpreter's free lists
        tracemalloc.start()
        trace = Trace.load(path, experts=12)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
    assert 350 < sum(len(piece.values) for piece in trace.sample["decode"]) <= 500
    np.testing.assert_array_equal(trace.counts(), counts_of(requests))
    backwards = Trace.load(write_archive(path, requests[::-1]), experts=12)
    np.testing.assert_array_equal(plan(trace, 2).layout, plan(backwards, 2).layout)


def test_planning_does_not_load_torch(tmp_path):
    write_archive(tmp_path / "a.tar.gz", REQUESTS)
    code = (
        "import sys; from ctx2lora.cli import main;"
        "assert main('experts report a.tar.gz --gpus 2 --batch-size 4 -o a.html'.split()) == 0;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "a.html").exists()


@pytest.mark.parametrize("name", ["counts.json", "counts.json.gz", "cut.tar"])
def test_memory_follows_the_file(name, tmp_path):
    data, member = b'{"logical_count": [[1, 2], [3, 4]]}', tarfile.TarInfo("a.json")
    member.size = 900 << 20  # only its header says so
    forms = {".json": data, ".gz": gzip.compress(data), ".tar": member.tobuf() + data}
    (path := tmp_path / name).write_bytes(forms[path.suffix])
    tracemalloc.start()
    with pytest.raises(Ctx2LoraError, match="cut short") if "cut" in name else nullcontext():
        assert Trace.load(path).counts().tolist() == [[1, 2], [3, 4]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
