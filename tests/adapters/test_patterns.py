"""The regular expressions of an adapter's config mean what they do in PEFT, and always end."""

import re

import pytest

from ctx2lora import Ctx2LoraError
from ctx2lora.adapters import patterns
from ctx2lora.adapters.config import LoraConfig

PATH, ENDLESS = "model.layers.10.self_attn.q_proj.of_some_length", r"(.|.)*(.|.)*\d{5}"


def config(**fields):
    return LoraConfig({"peft_type": "LORA"} | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": ENDLESS},
        {"exclude_modules": ENDLESS},
        {"rank_pattern": {ENDLESS: 2}},
        {"alpha_pattern": {ENDLESS: 2}},
        {"target_modules": ["x"], "layers_to_transform": [0], "layers_pattern": ENDLESS},
        {"rank_pattern": {rf"(.|.){{,12}}\d{{5}}|{number}x": 2 for number in range(999)}},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_a_pattern_that_would_not_end_is_refused(fields, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    slow = config(**fields)
    with pytest.raises(Ctx2LoraError, match=f"{list(fields)[-1]} .* too long to match"):
        slow.targets(PATH), slow.scale(PATH)


@pytest.mark.parametrize(
    "pattern",
    ["((a{999}){999}){999}", "(" * 9999 + ")" * 9999, "a{1" + "0" * 9999 + "}"],
    ids=["repeats", "depth", "digits"],
)
def test_a_pattern_that_would_not_compile_is_refused(pattern):
    with pytest.raises(Ctx2LoraError, match="target_modules holds a broken"):
        config(target_modules=pattern)


def test_plain_and_other_keys_apply_in_their_order_as_with_re():
    keys = ["k.proj", r"^(?!.*vision).*\.1\d\..*proj", "^model.q_proj", "q_proj", r"(v|o)_proj"]
    ranks = config(r=99, rank_pattern={key: rank for rank, key in enumerate(keys, 1)})
    stems = ["model", "model.layers.12", "model.layers.2", "vision.layers.12"]
    for path in (f"{stem}.{name}_proj" for stem in stems for name in ("q", "k", "o", "xq")):
        matches = (re.match(rf"(.*\.)?({key})$", path) for key in keys)
        assert ranks.rank(path) == next((n for n, found in enumerate(matches, 1) if found), 99)
