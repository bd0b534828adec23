"""Finding and reading an adapter's files."""

import zipfile

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from ctx2lora import Ctx2LoraError
from ctx2lora.adapters.sources import read_tensors
from ctx2lora.io.locations import Location


def test_a_pickle_cannot_stand_for_far_more_than_its_size(tmp_path):
    path, plain = tmp_path / "adapter_model.bin", tmp_path / "plain.bin"
    torch.save(dict.fromkeys("ab", torch.zeros(1 << 16)), plain)
    assert read_tensors(plain)["b"].shape == (1 << 16,)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(Ctx2LoraError, match="unpacks to over 8 times its size"):
        read_tensors(path)
    torch.save({"a": torch.zeros(1).expand(1 << 20, 1 << 20)}, path)
    with pytest.raises(Ctx2LoraError, match="unpacks to over 8 times its size"):
        read_tensors(path)


def test_a_file_is_absent_only_if_the_hub_has_said_so(tmp_path, monkeypatch, caplog):
    def unreachable(*_, **__):
        raise LocalEntryNotFoundError("no connection")

    repository, commit = tmp_path / "models--someone--adapter", "a" * 40
    for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / ".no_exist" / commit / "tokenizer.json").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("ctx2lora.io.locations.hf_hub_download", unreachable)
    location = Location.of("someone/adapter")
    assert (location.optional("tokenizer.json"), caplog.text) == (None, "")
    with pytest.raises(Ctx2LoraError, match=r"out of reach.*chat_template\.jinja"):
        location.optional("chat_template.jinja")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert location.optional("chat_template.jinja") is None
    assert "chat_template.jinja" in caplog.text
