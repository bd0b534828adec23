"""What a user without a C compiler or Python's headers is told."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch

from ctx2lora_kernels.core.toolchain import start_triton, toolchain_problem

triton = pytest.importorskip("triton")


@pytest.fixture(params=["no compiler", "no headers"])
def slim_container(request, tmp_path, monkeypatch):
    """Gives the words that name what is missing."""
    if request.param == "no headers":
        monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
        return "only includes Python.h"
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    # Newer releases of Triton remember the compiler that they have found.
    finder = getattr(triton.runtime.build, "_find_compiler", None)
    if finder is not None:
        finder.cache_clear()
    return "Failed to find C compiler"


def test_a_whole_toolchain_has_no_problem():
    assert toolchain_problem() == ""


def test_the_first_use_on_a_gpu_names_what_is_missing(slim_container, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    failing_driver = SimpleNamespace(get_current_target=lambda: 1 / 0)
    monkeypatch.setattr(triton.runtime.driver, "_active", failing_driver)
    with pytest.raises(OSError, match=f"needs a C compiler and Python.h.*{slim_container}"):
        start_triton()
