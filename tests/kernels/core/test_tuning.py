"""The reasoned defaults, and the table that overrides them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from kernel_cases import device_for, needs_triton

from ctx2lora import Ctx2LoraError
from ctx2lora.cli import main
from ctx2lora_kernels.core import tuning, tuning_table
from ctx2lora_kernels.core.tuning_table import (
    Key,
    choose,
    current_card,
    read_table,
    table_for,
    table_text,
)

CANDIDATES = ((16, "a"), (32, "b"), (64, "c"))
MEASURED = {Key("kernel", "shape", 32): (32, "b"), Key("kernel", "shape", 128): (64, "c")}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    torch.empty(1, device=device_for("triton"))  # a card has a name once it is in use
    monkeypatch.setenv("CTX2LORA_TUNING", str(path := tmp_path / "table.json"))
    path.write_text(table_text(current_card().name, {}))
    tuning_table.forget_tables()
    yield path
    tuning_table.forget_tables()


@pytest.mark.parametrize(
    ("rows", "adapters", "layout", "path"),
    [
        (32, 32, "pool with cuda", "cuda"),
        (128, 4, "pool with cuda", "two launches"),
        (32, 1, "pool with cuda", "two launches"),
        (32, 32, "pool", "two launches"),
        (32, 32, "stacks", "two launches"),
    ],
)
def test_rows_that_share_an_adapter_go_to_tensor_cores(rows, adapters, layout, path):
    assert tuning.lora_kernel(rows, adapters, 4096, 4096, 16, torch.bfloat16, layout).path == path


@pytest.mark.parametrize(
    ("shape", "tokens", "chosen"),
    [("shape", 20, 1), ("shape", 70, 2), ("shape", 256, 2), ("shape", 257, 0), ("other", 32, 0)],
)
def test_the_nearest_measurement_counts_if_it_is_near(table, shape, tokens, chosen):
    table.write_text(table_text(current_card().name, MEASURED))
    assert choose(Key("kernel", shape, tokens), CANDIDATES) == CANDIDATES[chosen]
    assert table_for(current_card().name).origin == f"2 measured choices from {table}"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"tokens": 32', '"tokens": "32"'), "damaged"),
        (lambda text: text.replace('"tokens": 32', '"tokens": 0'), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: text.replace('"card": "', '"card": "T4, '), "another card, 'T4"),
        (lambda text: text.replace('[32, "b"]', '[1000000, "b"]'), "unknown"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_ignored_with_a_warning(table, damage, cause):
    table.write_text(damage(table_text(current_card().name, MEASURED)))
    with pytest.warns(UserWarning, match=f"is ignored: .*{cause}"):
        assert choose(Key("kernel", "shape", 32), CANDIDATES) == CANDIDATES[0]


def test_without_a_card_there_is_nothing_to_tune(capsys):
    assert main(["tune", "--device", "cpu"]) == 1
    assert "tuning needs a GPU" in capsys.readouterr().err


@needs_triton
@pytest.mark.slow
def test_tune_writes_what_the_kernels_then_use_and_keeps_to_its_time(table, monkeypatch, capsys):
    """The clock moves by a second a look, and the last candidate is made the fastest."""
    from ctx2lora.bench.gpu import tune
    from ctx2lora.bench.harness.timing import Timing

    def compare(peers, *_, **__):
        return {"call": {name: Timing("", 1, 1 / (1 + n)) for n, name in enumerate(peers)}}

    seconds = iter(range(1000))
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    monkeypatch.setattr(tune, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr(tune, "compare", compare)
    table.write_text(table_text(current_card().name, MEASURED))
    assert main(["tune", "--seconds", "9", "--json"]) == 0
    choices = json.loads(capsys.readouterr().out)["choices"]
    assert [(c["kernel"], c["gain"], c["rejected"]) for c in choices] == [
        ("step", 4, {}),
        ("attention in decode", 3, {}),
    ]
    assert len(table_for(current_card().name).entries) == 4
    tokens, hidden = choices[0]["tokens"], int(choices[0]["shape"].split()[0])
    assert [*tuning.step_tile(tokens, tokens, hidden, torch.bfloat16)] == choices[0]["choice"]


@pytest.fixture
def run_tune(monkeypatch):
    """`tune` on a workload that asks for two choices, whose timing picks the last candidate."""
    from ctx2lora.bench.gpu import tune

    def result():
        for tokens in (1, 32):
            choose(Key("kernel", "shape", tokens), CANDIDATES)

    monkeypatch.setattr(tune, "select_card", lambda _: current_card().name)
    monkeypatch.setattr(tune, "_workloads", lambda *_: [lambda: tune.TunedCall(result, [])])
    monkeypatch.setattr(
        tune, "_best", lambda _, __, key, *___: tune.TuningOutcome(key, (64, "c"), 2, {})
    )
    return lambda output=None: tune.tune([None], torch.device("cpu"), torch.float32, 60, output)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "my notes", "damaged"),
        (
            lambda text: text.replace('"version": 1', '"version": 2').replace("entries", "e"),
            "newer",
        ),
        (lambda text: text.replace('"card": "', '"card": "T4, '), "another card, 'T4"),
    ],
)
def test_tune_leaves_a_file_alone_that_it_cannot_add_to(table, run_tune, damage, cause):
    table.write_text(before := damage(table_text(current_card().name, MEASURED)))
    with pytest.raises(Ctx2LoraError, match=f"{cause}.*--output"):
        next(run_tune())
    assert table.read_text() == before


def test_tune_keeps_old_entries_another_runs_and_its_own_when_stopped(table, run_tune, monkeypatch):
    card, gone = current_card().name, {Key("a kernel that is gone", "shape", 8): (1,)}
    table.write_text(table_text(card, gone))
    monkeypatch.setenv("HOME", str(table.parent))
    outcomes = run_tune(Path("~", table.name))
    first = {next(outcomes).key: (64, "c")}
    assert read_table(table, card) == gone | first
    table.write_text(table_text(card, gone | first | MEASURED))
    second = {next(outcomes).key: (64, "c")}
    assert read_table(table, card) == gone | first | MEASURED | second


def test_a_new_table_starts_from_the_one_that_it_hides(table, run_tune, monkeypatch):
    card = current_card().name
    monkeypatch.delenv("CTX2LORA_TUNING")
    monkeypatch.setenv("XDG_CACHE_HOME", str(table.parent))
    monkeypatch.setattr(tuning_table, "SHIPPED", table.parent)
    table.with_name(tuning_table.table_path(card).name).write_text(table_text(card, MEASURED))
    new = {outcome.key: outcome.choice for outcome in run_tune()}
    assert read_table(tuning_table.table_path(card), card) == MEASURED | new
