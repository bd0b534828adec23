"""What needs no engine."""

import subprocess
import sys
from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest

from ctx2lora import Ctx2LoraError
from ctx2lora.integrations import sglang, vllm
from ctx2lora.integrations.activation import VARIABLE, chosen_parts
from ctx2lora.integrations.seams import check_overrides, check_uses

GROUPS = {"vllm.general_plugins": vllm.register, "sglang.srt.plugins": sglang.register}


@pytest.mark.parametrize("group", GROUPS)
def test_nothing_heavy_is_imported_without_the_variable(group, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert entry_points(group=group)["ctx2lora"].load() is GROUPS[group]
    script = f"""
import sys
from importlib.metadata import entry_points
entry_points(group={group!r})["ctx2lora"].load()()
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "transformers", "ctx2lora_kernels"} & set(modules)


@pytest.mark.parametrize("typed", ["lora,experts", " experts, lora, ", "lora experts lora\n"])
def test_the_variable_as_people_type_it(typed, monkeypatch):
    monkeypatch.setenv(VARIABLE, typed)
    assert chosen_parts() == ["lora", "experts"]


# SGLang logs an exception and goes on.
@pytest.mark.parametrize(("engine", "stop"), [(vllm, Ctx2LoraError), (sglang, SystemExit)])
def test_an_unknown_name_stops_the_start(engine, stop, monkeypatch):
    monkeypatch.setenv(VARIABLE, "lora,expert")
    with pytest.raises(stop, match="names 'expert'; the parts are lora, experts, placement"):
        engine.register()


def test_an_engine_without_the_seam_stops_the_start(monkeypatch):
    monkeypatch.setenv(VARIABLE, "placement")
    envs = SimpleNamespace(environment_variables={})
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.9", envs=envs))
    with pytest.raises(Ctx2LoraError, match=r"placement part .* vllm 0\.9 .*vllm\.distributed"):
        vllm.register()


class Theirs(ABC):
    size: int

    def __init__(self):
        self._slots = []

    def _update(self, mapping, count, stream=None):
        return mapping

    @abstractmethod
    def add(self, y, x, **kwargs): ...


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "also asks for add"),
        ({"add": lambda self, y: None}, r"Theirs.add takes \(y, x\), not \(y\)"),
        ({"add": lambda self, x, y: None}, r"not \(x, y\)"),
        ({"add": lambda self, y, x: None, "plan": lambda self: None}, "no longer has plan"),
        ({"add": lambda self, y, x: None, "_plan": lambda self: None}, "no longer has _plan"),
    ],
)
def test_a_seam_that_differs_is_named(methods, message):
    check_overrides(type("Fits", (Theirs,), {"add": lambda self, y, x, stream=None: None}))
    with pytest.raises(Ctx2LoraError, match=message):
        check_overrides(type("Ours", (Theirs,), methods))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("_ranks", "Theirs no longer has _ranks"),
        ("_update(mapping)", r"_update takes \(mapping, count, stream\), not \(mapping\)"),
        ("_update(count, mapping)", r"not \(count, mapping\)"),
        ("_update(mapping, count, stream, vocab_size)", "vocab_size"),
    ],
)
def test_a_name_that_we_use_is_checked(use, message):
    check_uses({f"{__name__}.Theirs": ["size", "_slots", "_update(mapping, count)"]})
    with pytest.raises(Ctx2LoraError, match=message):
        check_uses({f"{__name__}.Theirs": [use]})
