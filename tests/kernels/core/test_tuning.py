"""The reasoned defaults, and the table that overrides them."""

import pytest
import torch
from kernel_cases import device_for

from ctx2lora.cli import main
from ctx2lora_kernels.core import tuning, tuning_table
from ctx2lora_kernels.core.tuning_table import (
    Key,
    choose,
    current_card,
    software,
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
    dtypes = torch.bfloat16, torch.bfloat16
    assert tuning.lora_kernel(rows, adapters, 4096, 4096, 16, *dtypes, layout).path == path


@pytest.mark.parametrize(
    ("shape", "tokens", "chosen"),
    [("shape", 16, 0), ("shape", 17, 1), ("shape", 33, 0), ("shape", 128, 2), ("other", 32, 0)],
)
def test_an_entry_serves_the_counts_that_round_up_to_its_own(table, shape, tokens, chosen):
    table.write_text(table_text(current_card().name, {software(): MEASURED}))
    assert choose(Key("kernel", shape, tokens), CANDIDATES) == CANDIDATES[chosen]
    assert table_for(current_card().name).origin == f"2 measured choices from {table}"


@pytest.mark.parametrize("upgraded", ["torch", "triton"])
def test_an_upgrade_sets_the_choices_aside(table, monkeypatch, upgraded):
    table.write_text(table_text(current_card().name, {software(): MEASURED}))
    monkeypatch.setattr(pytest.importorskip(upgraded), "__version__", "99")
    monkeypatch.setattr(tuning_table, "software", software.__wrapped__)
    assert choose(Key("kernel", "shape", 32), CANDIDATES) == CANDIDATES[0]
    assert table_for(current_card().name).origin.endswith("run `ctx2lora tune` again")


def test_an_entry_that_names_no_software_holds_until_it_is_measured_again(table):
    newer = {Key("kernel", "shape", 128): ()}
    table.write_text(table_text(current_card().name, {software(): newer, "": MEASURED}))
    chosen = [choose(Key("kernel", "shape", tokens), CANDIDATES) for tokens in (32, 128)]
    assert chosen == [CANDIDATES[1], CANDIDATES[0]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"tokens": 32', '"tokens": "32"'), "damaged"),
        (lambda text: text.replace('"tokens": 32', '"tokens": 0'), "damaged"),
        (lambda text: text.replace('[32, "b"]', '"32"'), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: text.replace('"card": "', '"card": "T4, '), "another card, 'T4"),
        (lambda text: text.replace('[32, "b"]', '[1000000, "b"]'), "unknown"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_ignored_with_a_warning(table, damage, cause):
    table.write_text(damage(table_text(current_card().name, {software(): MEASURED})))
    with pytest.warns(UserWarning, match=f"is ignored: .*{cause}"):
        assert choose(Key("kernel", "shape", 32), CANDIDATES) == CANDIDATES[0]


def test_without_a_card_there_is_nothing_to_tune(capsys):
    assert main(["tune", "--device", "cpu"]) == 1
    assert "tuning needs a GPU" in capsys.readouterr().err
