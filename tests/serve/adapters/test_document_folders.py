"""The server replaces or deletes a folder only if it is exactly as the server wrote it."""

import shutil

import pytest
from tiny_models import save_adapter, tiny_model

from ctx2lora import Adapter
from ctx2lora.serve.adapters import document_folders


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return Adapter.load(save_adapter(tiny_model("llama"), tmp_path_factory.mktemp("adapter")))


def test_its_own_folder_is_replaced_and_deleted(adapter, tmp_path):
    for _ in range(2):
        assert document_folders.may_write(tmp_path / "note")
        document_folders.write(adapter, tmp_path / "note")
    assert document_folders.delete(tmp_path / "note")
    assert not any(tmp_path.iterdir())


def flip_a_bit(folder):
    data = bytearray((folder / "adapter_model.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "adapter_model.safetensors").write_bytes(data)


def link_to_it(folder):
    (folder.parent / "moved").mkdir()
    folder.symlink_to(folder.rename(folder.parent / "moved" / "note"))


@pytest.mark.parametrize(
    "change",
    [
        flip_a_bit,
        link_to_it,
        lambda folder: (folder / "chat_template.jinja").write_text("mine"),
        lambda folder: (folder / "notes").mkdir(),
        lambda folder: (folder / ".ctx2lora-document").write_text(""),
    ],
)
def test_a_changed_folder_is_left_alone(adapter, change, tmp_path):
    document_folders.write(adapter, folder := tmp_path / "note")
    change(folder)
    before = sorted(tmp_path.rglob("*"))
    assert (document_folders.may_write(folder), document_folders.delete(folder)) == (False, False)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_copy_is_left_alone(adapter, tmp_path):
    document_folders.write(adapter, tmp_path / "note")
    assert not document_folders.delete(shutil.copytree(tmp_path / "note", tmp_path / "backup"))
