import pytest
import torch

from ctx2lora_kernels.core import tuning_table

pytest.importorskip("triton")


class InProcess:
    """Stands in for the worker where a test is about something else, and saves its imports."""

    is_running = True

    def __init__(self, make):
        self._judge = make()

    def call(self, method, *arguments):
        with torch.no_grad():
            return getattr(self._judge, method)(*arguments)

    def close(self):
        pass


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("CTX2LORA_TUNING", str(path := tmp_path / "table.json"))
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    monkeypatch.setattr("ctx2lora_kernels.core.backends._INTERPRETED", True)
    tuning_table.forget_tables()
    yield path
    tuning_table.forget_tables()


@pytest.fixture
def in_process(monkeypatch):
    from ctx2lora.bench.harness import samplers

    monkeypatch.setattr("ctx2lora.bench.gpu.tune.run.Worker", InProcess)
    monkeypatch.setattr(samplers, "cold_seconds", samplers.cold_seconds)  # which tests replace
