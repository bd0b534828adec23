from types import SimpleNamespace

import pytest
from tiny_models import save_adapter, tiny_model, word_tokenizer

from ctx2lora.cli import main


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A tiny model whose words are w0, w1 ..., and two adapters for it."""
    root = tmp_path_factory.mktemp("saved models")
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(root / "model")
    tiny_model("llama", max_position_embeddings=128).save_pretrained(root / "model")
    adapters = {
        name: save_adapter(tiny_model("llama"), root / name, seed) for seed, name in enumerate("ab")
    }
    return SimpleNamespace(model=root / "model", tokenizer=tokenizer, adapters=adapters)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def quick_timing(monkeypatch):
    """Few copies and single calls, for tests that do not look at the times."""
    monkeypatch.setattr("ctx2lora.bench.harness.samplers.UNCACHED_BYTES", 30_000)
    monkeypatch.setattr("ctx2lora.bench.harness.samplers.SAMPLE_SECONDS", 0)
    monkeypatch.setattr("ctx2lora.bench.harness.machine._fastest", lambda *_: 0.01)
