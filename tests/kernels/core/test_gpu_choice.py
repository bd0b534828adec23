import pytest
import torch
from kernel_cases import CUDA_BACKEND

from ctx2lora_kernels.core import dispatch, native

DECODE, PREFILL = True, False  # whether the CUDA kernel is the faster


@pytest.mark.parametrize(
    ("setting", "sizes", "problem", "has_triton", "expected"),
    [
        ("gpu", DECODE, "", True, "cuda"),
        ("gpu", PREFILL, "", True, "triton"),
        ("gpu", None, "", True, "triton"),
        ("gpu", DECODE, "it does not load", True, "triton"),
        ("gpu", PREFILL, "", False, "cuda"),
        ("cuda", PREFILL, "", True, "cuda"),
        ("cuda", None, "", True, "triton"),
        ("triton", DECODE, "", True, "triton"),
    ],
)
def test_the_table_and_the_setting(monkeypatch, setting, sizes, problem, has_triton, expected):
    monkeypatch.setattr(dispatch, "cuda_problem", lambda: problem)
    monkeypatch.setattr(dispatch, "HAS_TRITON", has_triton)
    assert dispatch.choose_kernel(setting, "lora_add_", sizes) == expected


def test_falling_back_to_the_reference_is_announced(monkeypatch):
    monkeypatch.setattr(dispatch, "HAS_TRITON", False)
    with pytest.warns(UserWarning, match="needs triton"):
        assert dispatch.choose_kernel("gpu", "experts_up", None) == "reference"


@pytest.mark.skipif(not CUDA_BACKEND, reason="the CUDA library was not built")
def test_the_cuda_library_loads_even_without_a_gpu():
    native.cuda_problem()
    for op in ("cuda_lora_add_", "cuda_route", "cuda_sort_by_expert"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"ctx2lora::{op}", "CUDA"), op


def test_a_cuda_library_that_was_not_built_is_named(monkeypatch):
    monkeypatch.setattr(native, "_find_library", lambda _: None)
    assert "was not built" in native.cuda_problem.__wrapped__()
