"""An adapter that follows one of the same layout is fitted without a `Binder`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_logits,
    expected_logits,
    forward_inputs,
    save_adapter,
    tiny_model,
)

from ctx2lora import Ctx2LoraError, MultiLoraModel
from ctx2lora.model.bind.binding import Binder


def edit(folder, change=lambda tensor: tensor, **fields):
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors = {key: change(tensor) for key, tensor in load_file(weights).items()}
    save_file(tensors, weights, metadata={"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))


@pytest.mark.parametrize(
    ("options", "changed_fields", "binds"),
    [({}, {}, 1), ({}, {"lora_alpha": 3}, 2), ({"use_dora": True}, {}, 2)],
)
def test_each_keeps_its_own_values_and_scale(options, changed_fields, binds, tmp_path, monkeypatch):
    folders = {name: tmp_path / name for name in "ab"}
    for folder in folders.values():
        save_adapter(tiny_model("llama"), folder, **options)
    edit(folders["b"], lambda tensor: tensor.flip(0), **changed_fields)
    calls, bind = [], Binder.bind
    monkeypatch.setattr(Binder, "bind", lambda self: calls.append(1) or bind(self))
    model, inputs = MultiLoraModel(tiny_model("llama")), forward_inputs("llama", 2)
    for name, folder in folders.items():
        model.load_adapter(folder, name)
    assert len(calls) == binds
    expected = expected_logits(lambda: tiny_model("llama"), folders, ["b", "a"], inputs)
    assert_same_logits(model(**inputs, adapter_names=["b", "a"]).logits, expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda tensor: tensor * torch.inf, "holds NaN"), (lambda tensor: tensor[1:], "call for")],
)
def test_a_bad_one_is_still_refused(change, cause, tmp_path):
    save_adapter(tiny_model("llama"), tmp_path)
    model = MultiLoraModel(tiny_model("llama"))
    model.load_adapter(tmp_path, "good")
    edit(tmp_path, change)
    with pytest.raises(Ctx2LoraError, match=f"_proj: .*{cause}"):
        model.load_adapter(tmp_path, "bad")


@pytest.mark.parametrize("change", [lambda data: data[:-4], lambda data: data + bytes(4)])
def test_a_file_of_another_length_is_still_refused(change, tmp_path):
    save_adapter(tiny_model("llama"), tmp_path)
    model, weights = MultiLoraModel(tiny_model("llama")), tmp_path / "adapter_model.safetensors"
    model.load_adapter(tmp_path, "good")
    weights.write_bytes(change(weights.read_bytes()))
    with pytest.raises(Ctx2LoraError, match="is damaged"):
        model.load_adapter(tmp_path, "bad")
