import pytest
import triton
from compiled_code import SHARED_MEMORY
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.tuning_table import Card


class NoDevice:
    """A driver that gives Triton's own launch path a target to specialise and compile for."""

    def __init__(self, architecture):
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """The kernels that the test's calls would have launched. Meta tensors count as aligned."""
    kernels, run = {}, JITFunction.run
    card = Card("", 132, SHARED_MEMORY[request.param], request.param)

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = (
            f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}",
            kernel,
        )

    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.runtime.driver, "_active", NoDevice(request.param))
    monkeypatch.setattr(tuning, "current_card", lambda: card)
    monkeypatch.setattr("ctx2lora_kernels.core.backends._INTERPRETED", True)  # admits meta tensors
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    return kernels
