"""Where each tensor is, what each thread is doing, and which copies the host has not waited for."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")


class CardError(RuntimeError):
    """The code has broken a rule of a real card."""


class ThreadState(threading.local):
    def __init__(self):
        self.new_tensors_device = None  # where the call in progress puts tensors that it creates
        self.is_moving = False  # whether that call is a copy to the other device
        self.ignores_marks = False
        self.has_cached_memory = False  # whether it has allocated since `empty_cache`
        self.graph = None  # the one that it is capturing
        self.stream = None  # None is the default stream
        self.sync_debug_mode = 0


thread = ThreadState()
pending_copies = []  # the marks of each pinned tensor that is being copied


def require(holds, message):
    if not holds:
        raise CardError(message)


def marks_of(tensor):
    """The marks are attributes of the storage, so that views share them."""
    with torch._C.DisableTorchFunction():
        return vars(tensor.untyped_storage()) if tensor.layout == torch.strided else {}


def on_card(tensor):
    return not thread.ignores_marks and marks_of(tensor).get("on_card", False)


def mark_pinned(tensor):
    marks_of(tensor)["pinned"] = True
    return tensor


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


@contextmanager
def setting(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


@contextmanager
def as_cpu_tensors():
    """Switches the stand-in off, for code that does the device's own work."""
    with setting("ignores_marks", True), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def start_copy(host_tensor, direction):
    marks = marks_of(host_tensor)
    marks["copy"] = direction
    pending_copies.append(marks)


def wait_for_device(copies=None):
    """Finishes the given copies, or all of them."""
    require(thread.graph is None, "the host waits for the device in a capture")
    require(thread.sync_debug_mode != "error", "called a synchronizing CUDA operation")
    for marks in list(pending_copies) if copies is None else copies:
        marks.pop("copy", None)
    pending_copies[:] = [marks for marks in pending_copies if "copy" in marks]


def check_host_access(tensor, writes):
    """The host may read what the device is reading, and may do nothing else during a copy."""
    direction = marks_of(tensor).get("copy")
    is_safe = direction is None or (direction == "to the device" and not writes)
    require(is_safe, "the host touches memory that is being copied")
