"""PyTorch's rules for two devices, applied to every call and every op on the marked tensors."""

from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stand_in import state, streams
from stand_in.state import CPU, CUDA, marks_of, on_card, require, setting, tensors_in, thread

# These take indices from the host.
INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs a value from the device to finish these.
WAITING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal"}


class Generator(torch.Generator):
    on_card: ClassVar = set()  # of C++ addresses, since an op gets a new Python object

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_card.discard(self._cdata)
        if torch.device(device).type == "cuda":
            self.on_card.add(self._cdata)

    @property
    def device(self):
        return CUDA if self._cdata in self.on_card else CPU


class CallMode(TorchFunctionMode):
    """Takes "cuda" out of a call's arguments, and tells `OpMode` where the results belong."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "device", "_parse_to") or thread.ignores_marks:
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], Tensor):
            return _move(name, *args, **kwargs)
        if name in ("numpy", "__array__", "tolist", "pin_memory"):
            _check_read_by_host(name, args[0])
        if name == "pin_memory":
            return state.mark_pinned(args[0].clone())

        is_pinned = kwargs.pop("pin_memory", False)
        is_on_card = any(map(on_card, tensors_in(args, kwargs)))
        if kwargs.get("device") is not None:
            is_on_card = torch.device(kwargs["device"]).type == "cuda"
            if is_on_card:
                kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor", "new_tensor", "asarray") and is_on_card:
            with _creating_on(CPU), state.as_cpu_tensors():
                made = function(*args, **kwargs)
            return _move("cuda", made)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return _move("cpu", function(*args, **kwargs))
        with _creating_on(CUDA if is_on_card else CPU):
            if name in ("backward", "grad") and hasattr(function, "__code__"):
                with self:  # so that the backward functions written in Python stay in this mode
                    result = torch.overrides.redispatch_function(function, types, args, kwargs)
            else:
                result = function(*args, **kwargs)
        return state.mark_pinned(result) if is_pinned else result


@contextmanager
def _creating_on(device, is_moving=False):
    with setting("new_tensors_device", device), setting("is_moving", is_moving):
        yield


def _check_read_by_host(name, tensor):
    if on_card(tensor):
        require(name == "tolist", f"{name} of a device tensor")
        state.wait_for_device()
    else:
        state.check_host_access(tensor, writes=False)


def _move(method, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking = CUDA if method == "cuda" else CPU, None, False
    if method in ("to", "type_as"):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = args[0].device
    device = device or tensor.device
    options = {"dtype": dtype, "memory_format": kwargs.get("memory_format")}
    is_moving = device.type not in (tensor.device.type, "meta")
    with _creating_on(CUDA if device.type == "cuda" else CPU, is_moving):
        if is_moving:
            return torch.ops.aten._to_copy(tensor, non_blocking=non_blocking, **options)
        place = device if device.type == "meta" else None
        return torch._C.TensorBase.to(tensor, device=place, copy=copy, **options)


class OpMode(TorchDispatchMode):
    """Checks the devices of an op's arguments, runs or captures it, and marks its results."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        if types:  # a tensor subclass, such as a packed weight, must see the real destination
            if name == "_to_copy" and thread.is_moving:
                kwargs["device"] = thread.new_tensors_device
            with self, torch._C._EnableTorchFunction(), CallMode():
                return types[0].__torch_dispatch__(op, types, args, kwargs)
        if op.namespace == "aten" and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)

        tensors = tensors_in(args, kwargs)
        reads_no_values = not tensors or name.endswith("_like") or name.startswith("new_")
        is_on_card = any(map(on_card, tensors))
        if thread.new_tensors_device and (
            reads_no_values or (name == "_to_copy" and thread.is_moving)
        ):
            is_on_card = thread.new_tensors_device == CUDA

        if op.namespace == "ctx2lora":
            op, args = _cpu_twin(op, name, args, tensors)
        elif is_on_card and not reads_no_values and name not in ("copy_", "_to_copy"):
            _check_device_op(op, name, args, kwargs, tensors)
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, torch._C.Generator):
                is_same = (each._cdata in Generator.on_card) == is_on_card
                require(is_same, f"{op} is given a generator of the other device")
        if not op.is_view and not reads_no_values:
            for each in tensors:
                state.check_host_access(each, writes=op._schema.is_mutable and each is args[0])

        result = _run_or_capture(op, name, args, kwargs, is_on_card)
        if not op.is_view and not op._schema.is_mutable:
            _mark_new_tensors(result, tensors, is_on_card)
        if name == "copy_":
            _check_copy(result, args[1], kwargs.get("non_blocking") or any(args[2:]), is_new=False)
        if name == "_to_copy":
            _check_copy(result, args[0], kwargs.get("non_blocking"), is_new=True)
        return result if op._schema.returns else None


def _cpu_twin(op, name, args, tensors):
    """A CUDA op takes the arguments of the CPU's op, and then options of its own."""
    if not name.startswith("cuda_"):
        require(not any(map(on_card, tensors)), f"a device tensor is given to the CPU's {name}")
        return op, args
    require(all(map(on_card, tensors)), f"a host tensor is given to {name}")
    twin = getattr(torch.ops.ctx2lora, name.removeprefix("cuda_")).default
    return twin, args[: len(twin._schema.arguments)]


def _check_device_op(op, name, args, kwargs, tensors):
    indices = tensors_in(args[1]) if name in INDEXING_OPS and on_card(args[0]) else []
    for each in tensors:
        may_be_elsewhere = (
            (each.dim() == 0 and not (op._schema.is_mutable and each is args[0]))
            or each.is_meta
            or any(each is index for index in indices)
            or (name == "cat" and each.shape == (0,))
        )
        require(on_card(each) or may_be_elsewhere, f"{op} has tensors on cuda:0 and on the CPU")
    if (
        name in WAITING_OPS
        or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        or any(index.dtype == torch.bool for index in indices)
    ):
        state.wait_for_device()


def _run_or_capture(op, name, args, kwargs, is_on_card):
    run = partial(op, *args, **kwargs)
    is_captured = thread.graph is not None and is_on_card
    is_write = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
    if is_captured and (is_write or not op._schema.returns):
        streams.launch(run)
        return kwargs.get("out", args[0])
    # A capture needs the results' tensors, which each replay then overwrites.
    with setting("ignores_marks", True):
        result = run()
    if is_captured and not op.is_view and "empty" not in name:
        streams.launch(partial(_run_into, result, run))
    return result


def _run_into(result, run):
    for kept, fresh in zip(tensors_in(result), tensors_in(run()), strict=True):
        kept.copy_(fresh)


def _mark_new_tensors(result, inputs, is_on_card):
    for each in tensors_in(result):
        if not each.is_meta and not any(marks_of(each) is marks_of(given) for given in inputs):
            marks_of(each)["on_card"] = is_on_card
            thread.has_cached_memory |= is_on_card


def _check_copy(target, source, non_blocking, is_new):
    if not isinstance(source, Tensor) or on_card(target) == on_card(source) or target.is_meta:
        return
    is_upload = on_card(target)
    host = source if is_upload else target
    if non_blocking and is_new and not is_upload:  # PyTorch pins the result of such a copy
        state.mark_pinned(host)
    if non_blocking and host.is_pinned():
        state.start_copy(host, "to the device" if is_upload else "to the host")
    elif non_blocking and is_upload:
        require(thread.graph is None, "a copy from pageable memory in a capture")
    elif host.dim() or not is_upload or is_new:  # copying a number from the host is a fill
        state.wait_for_device()
