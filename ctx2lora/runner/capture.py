"""Capturing a call as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

Replay = Callable[[], object]


class CudaCapture:
    """Its graphs share their working memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, call: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            call()  # This compiles the kernels, which must not happen in a capture.
            self._stream.synchronize()
            with _undisturbed():
                # The allocator releases nothing during a capture. It would otherwise keep the
                # blocks of every earlier warm-up, and the memory of every graph that is gone.
                torch.cuda.empty_cache()
                # Other threads may go on loading adapters.
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    call()
                finally:
                    graph.capture_end()
        return partial(_replay, graph, call)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting an old graph would break the capture. And cuBLAS must take a new workspace, in the
    graphs' memory, since `torch.compile` frees any other.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()


def _replay(graph: torch.cuda.CUDAGraph, _keeps_its_tensors_alive: Replay) -> None:
    graph.replay()
