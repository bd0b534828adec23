import pytest

from ctx2lora_kernels import dispatch, native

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


def test_the_cuda_library_loads_even_without_a_gpu():
    assert "does not load" not in native.cuda_problem()
