"""A stand-in for one CUDA device, so that the host's code for a GPU runs on a CPU.

    PYTHONPATH=tests/helpers python -m stand_in doctor    # or any other ctx2lora command

Every tensor stays a CPU tensor. One whose storage carries a mark reports "cuda:0", and its results
inherit the mark. Triton's kernels run in its interpreter, and the CUDA ops run their CPU twins. A
graph replays the launches of its capture, on the same tensors and with no Python between them.

The stand-in raises where a card would: at an op on tensors of both devices, NumPy on a device
tensor, a generator of the other device, or a host tensor given to a kernel. In a capture it raises
at a wait for the device, a copy from pageable memory, or a stream that has not joined. It also
raises where a card would go wrong in silence or later: when the host touches pinned memory whose
copy it has not waited for, and when a capture begins before the allocator's cache was emptied.

Work runs at once and in order, so the stand-in shows no race between streams or within a kernel. It
knows one device and no `torch.compile`, and its times mean nothing. PyTorch's C++ sees CPU tensors,
so it picks the CPU's attention and dtypes.
"""

import sys
import threading
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from torch import Tensor

from stand_in import state, streams
from stand_in.modes import CallMode, Generator, OpMode
from stand_in.state import CUDA, on_card, require, thread

MEMORY = 2 << 30
# An RTX 4090's architecture, with few multiprocessors because the interpreter pays for each split.
CARD = SimpleNamespace(
    name="stand-in",
    major=8,
    minor=9,
    total_memory=MEMORY,
    multi_processor_count=4,
    shared_memory_per_block=99 << 10,
)
BATCH_TOKENS = 16  # the engine's default here, since the interpreter runs each graph's padding too
MAX_GRID = 65_535  # in the second and third dimension


def install():
    """This lasts for the process. TRITON_INTERPRET must have been 1 when triton was imported."""
    # Libraries that found a card while they are imported would go on to ask its driver.
    import_module("transformers.modeling_utils")
    import_module("ctx2lora.engine.memory").BATCH_TOKENS = BATCH_TOKENS
    import_module("ctx2lora.bench.harness.samplers").UNCACHED_BYTES = 1  # it has no L2 cache
    # The tuner's worker is a process of its own, and needs the stand-in too.
    command = import_module("ctx2lora.bench.gpu.tune.worker").COMMAND
    command[-1] = f"import interpreter as i, stand_in as s; i.install(); s.install(); {command[-1]}"
    _replace_kernels()
    card_check = import_module("ctx2lora.runner.card_check")
    card_check.ROWS_ON_A_CARD = card_check.ROWS_IN_THE_INTERPRETER
    _replace_tensor_properties()
    _replace_cuda_module()
    _enter_modes()


def _replace_kernels():
    from triton.runtime.interpreter import InterpretedFunction

    import_module("ctx2lora_kernels")
    for name, module in list(sys.modules.items()):
        if name.startswith("ctx2lora") and "cuda_problem" in vars(module):
            module.cuda_problem = lambda: ""

    run, lock = InterpretedFunction.run, threading.RLock()  # the interpreter has global state

    def launch(kernel, *args, grid, **kwargs):
        tensors = state.tensors_in(args, kwargs)
        require(all(map(on_card, tensors)), f"a host tensor is given to {kernel.fn.__name__}")
        require(all(size <= MAX_GRID for size in grid[1:]), f"the grid {grid} is too large")

        def interpret():
            with lock, state.as_cpu_tensors():
                run(kernel, *args, grid=grid, **kwargs)

        streams.launch(interpret)

    InterpretedFunction.run = launch


def _replace_tensor_properties():
    base = torch._C.TensorBase

    def make_wrapper_subclass(*args, device, **kwargs):
        with state.as_cpu_tensors():
            place = "cpu" if device == CUDA else device
            made = base._make_wrapper_subclass(*args, device=place, **kwargs)
        state.marks_of(made)["on_card"] = device == CUDA
        return made

    Tensor.device = property(lambda self: CUDA if on_card(self) else base.device.__get__(self))
    Tensor.is_cuda = property(on_card)
    Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    Tensor.is_pinned = lambda self: "pinned" in state.marks_of(self)
    Tensor._make_wrapper_subclass = staticmethod(make_wrapper_subclass)


def _replace_cuda_module():
    results = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "device": nullcontext(),
        "get_device_name": CARD.name,
        "get_device_properties": CARD,
        "get_device_capability": (CARD.major, CARD.minor),
        "mem_get_info": (MEMORY, MEMORY),
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "reset_peak_memory_stats": None,
        "graph_pool_handle": None,
        "_lazy_init": None,
        "_sleep": None,
        "set_device": None,
        "manual_seed_all": None,
        "get_rng_state": None,
        "set_rng_state": None,
    }
    for name, result in results.items():
        setattr(torch.cuda, name, lambda *_, result=result, **__: result)
    vars(torch.cuda).update(
        Stream=streams.Stream,
        Event=streams.Event,
        CUDAGraph=streams.CUDAGraph,
        current_stream=streams.current_stream,
        default_stream=lambda device=None: streams.DEFAULT_STREAM,
        stream=partial(state.setting, "stream"),
        synchronize=lambda device=None: state.wait_for_device(),
        empty_cache=lambda: setattr(thread, "has_cached_memory", False),
        is_current_stream_capturing=lambda: thread.graph is not None,
        get_sync_debug_mode=lambda: thread.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(thread, "sync_debug_mode", mode),
    )
    torch.Generator = Generator
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.accelerator.current_accelerator = lambda check_available=False: None


def _enter_modes():
    """PyTorch keeps its modes for each thread, so every new thread enters them too."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_in_modes(self):
        with CallMode(), OpMode():
            bootstrap(self)

    threading.Thread._bootstrap_inner = bootstrap_in_modes
    CallMode().__enter__()
    OpMode().__enter__()
