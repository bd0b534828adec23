"""Streams, events and graphs, with CUDA's rules for a capture."""

import time

import torch

from stand_in import state
from stand_in.state import require, thread


class Event:
    def __init__(self, **_):
        self._time, self._copies = 0.0, []

    def record(self, stream=None):
        self._time, self._copies = time.perf_counter(), list(state.pending_copies)
        return self

    def synchronize(self):
        state.wait_for_device(self._copies)

    def elapsed_time(self, end):
        return 1e3 * (end._time - self._time)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.cuda_stream = state.CUDA, 0

    def wait_stream(self, other):
        """A stream joins a capture by waiting for one that is in it."""
        if graph := thread.graph:
            require(other in graph.streams, "a capture waits for a stream outside it")
            graph.streams.add(self)
            graph.unjoined.discard(other)

    def record_event(self):
        return Event().record()

    def synchronize(self):
        state.wait_for_device()


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(current_stream() is not DEFAULT_STREAM, "a capture on the default stream")
        # The allocator can give nothing back during a capture, so on a card memory would run out.
        require(not thread.has_cached_memory, "a capture begins with memory in the cache")
        self.launches = []
        self.streams = {current_stream()}
        self.unjoined = set()  # the streams with work that no other stream has waited for
        thread.graph = self

    def capture_end(self):
        thread.graph = None
        require(self.unjoined <= {current_stream()}, "a stream has not joined the capture again")

    def replay(self):
        with state.as_cpu_tensors(), torch.inference_mode():
            for run in self.launches:
                run()


DEFAULT_STREAM = Stream()


def current_stream(device=None):
    return thread.stream or DEFAULT_STREAM


def launch(run):
    """Runs the device's work at once, or keeps it for the replays during a capture."""
    if (graph := thread.graph) is None:
        run()
        return
    require(current_stream() in graph.streams, "a launch on a stream outside the capture")
    graph.launches.append(run)
    graph.unjoined.add(current_stream())
