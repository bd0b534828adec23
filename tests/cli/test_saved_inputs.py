"""Every reader of text takes a file however it was saved, and names the place of anything else."""

import json
import re
from functools import partial

import pytest
from hypothesis import given, settings, strategies as st
from tiny_models import save_adapter, tiny_model

from ctx2lora import Adapter, Ctx2LoraError, MultiLoraModel
from ctx2lora.bench.documents.needles import CHECKPOINT
from ctx2lora.documents.datasets import read_documents
from ctx2lora.documents.hypernet.checkpoints import read_architecture
from ctx2lora.io.prompts import read_prompts
from ctx2lora.placement import Trace
from ctx2lora.placement.traces.prompt_sets import read_prompt_set

seeded = partial(settings, derandomize=True, deadline=None, database=None)
TEXT = st.text(min_size=1)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.just(10**400)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def savers(draw):
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    gap, first, last = (ending * draw(st.integers(least, 2)) for least in (1, 0, 0))
    return lambda lines: (first + gap.join(lines) + last).encode(encoding)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_adapter(tiny_model("llama"), tmp_path_factory.mktemp("Мои 文件 a"))


# The row for a text, and the texts that a file of such rows is read as.
LINE_READERS = {
    "prompts": (
        lambda text: {"prompt": text, "adapter": None},
        lambda path: [prompt.text for prompt in read_prompts(path, ["a"])],
    ),
    "prompt set": (
        lambda text: {"prompt": text, "label": text},
        lambda path: [prompt.content for prompt in read_prompt_set(path)],
    ),
    "documents": (
        lambda text: {"context": text, "prompts": [text], "responses": [text]},
        lambda path: [each.context for each in read_documents(path, need_responses=True)],
    ),
}


@seeded(max_examples=60)
@pytest.mark.parametrize("reader", LINE_READERS)
@given(texts=st.lists(TEXT, min_size=1, max_size=3), save=savers(), escaped=st.booleans())
def test_json_lines_however_saved(folder, reader, texts, save, escaped):
    row, read = LINE_READERS[reader]
    path = folder / "my данные.jsonl"
    path.write_bytes(save(json.dumps(row(text), ensure_ascii=escaped) for text in texts))
    assert read(path) == texts


@seeded(max_examples=100)
@pytest.mark.parametrize("reader", LINE_READERS)
@given(key=st.integers(0, 2), value=VALUES, junk=st.none() | st.binary(min_size=1, max_size=9))
def test_a_bad_line_is_named(folder, reader, key, value, junk):
    row, read = LINE_READERS[reader]
    good, path = row("fine"), folder / "my данные.jsonl"
    changed = good | {list(good)[key % len(good)]: value}
    path.write_bytes(json.dumps(good).encode() + b"\n" + (junk or json.dumps(changed).encode()))
    try:
        outcome = read(path)[0] == "fine"
    except Ctx2LoraError as error:
        outcome = re.match(rf"{re.escape(str(path))}, line [2-9]: \S", str(error))
    assert outcome


@seeded(max_examples=40)
@given(label=TEXT, save=savers())
def test_json_files_however_saved(folder, label, save):
    def write(name, fields):
        (folder / name).write_bytes(
            save(json.dumps(fields, indent=1, ensure_ascii=False).split("\n"))
        )
        return folder / name

    trace = Trace.load(write("a trace.json", {"dataset": label, "decode_steps": [{"0": [1]}]}))
    assert trace.labels == (label,)
    fields = Adapter.load(folder).config.fields | {"base_model_name_or_path": label}
    write("adapter_config.json", fields)
    assert Adapter.load(folder).config.fields == fields
    fields = json.loads((CHECKPOINT / "hypernetwork.json").read_text()) | {"base_model": label}
    assert read_architecture(write("hypernetwork.json", fields)).base_model == label


@pytest.fixture(scope="module")
def loadable(tmp_path_factory):
    path = save_adapter(tiny_model("llama"), tmp_path_factory.mktemp("a")) / "adapter_config.json"
    return MultiLoraModel(tiny_model("llama")), path, json.loads(path.read_text())


@seeded(max_examples=400)
@given(data=st.data(), value=VALUES)
def test_any_value_in_an_adapters_config_loads_or_is_refused(loadable, data, value):
    model, path, fields = loadable
    path.write_text(json.dumps(fields | {data.draw(st.sampled_from(sorted(fields))): value}))
    try:
        model.load_adapter(path.parent, "a")
        outcome = model.loaded_adapters == ("a",)
    except Ctx2LoraError as error:
        outcome = str(error).startswith("cannot load the adapter 'a': ")
    assert outcome
