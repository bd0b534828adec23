"""Building a model with packed weights: transformers makes the modules, and we read the tensors."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.checkpoints.accounting import load_checked
from ctx2lora.checkpoints.checkpoint import FLOATS, Stored
from ctx2lora.checkpoints.destinations import KeyMap, unpackable_experts
from ctx2lora.checkpoints.devices import device_map_for, offloaded
from ctx2lora.checkpoints.experts import check_experts, find_stacks, stack_experts
from ctx2lora.checkpoints.finishing import settle
from ctx2lora.checkpoints.formats.common import QuantFormat
from ctx2lora.checkpoints.heap import returning_freed_memory
from ctx2lora.checkpoints.reading import check_dense, rounded, take_quantised
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.quant import PackedTensor

if TYPE_CHECKING:
    from ctx2lora.checkpoints.gguf.model import GgufModel


class Packing(NamedTuple):
    """How the user wants the weights held."""

    bits: int | None = None  # the bits to which a float checkpoint is quantised
    int8_activations: bool = False
    widens: bool = False  # whether a quantised checkpoint is to be held as floats


class Checkpoint(NamedTuple):
    tensors: dict[str, Stored]
    format: QuantFormat | None


class _LazyTensor(NamedTuple):
    """Stands in a state dict for a tensor. transformers reads it by indexing."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: Any) -> Tensor:  # type: ignore[override]
        return self.read()


@returning_freed_memory()
def assemble(
    empty: Any,
    source: "Checkpoint | GgufModel",
    packing: Packing,
    kwargs: Mapping[str, Any],
    is_cut: bool,
) -> Any:
    """`empty` is the model on the meta device, and `kwargs` are for `from_pretrained`."""
    key_map, config = KeyMap(empty, kwargs.get("key_mapping")), copy.deepcopy(empty.config)
    dtype = _dtype(kwargs.get("dtype") or kwargs.get("torch_dtype"), config, source)
    dense: dict[str, Stored] = {}
    if isinstance(source, Checkpoint):
        dense = source.tensors
        held = take_quantised(dense, source.format, key_map, dtype) if source.format else {}
        stack_experts(find_stacks([*dense, *held], key_map), dense, held, dtype)
        quantised = {key_map.target(name) or name for name in held}
        check_dense(dense, key_map)
        check_experts({name: tuple(each.shape) for name, each in (dense | held).items()}, key_map)
        unread: Iterable[tuple[str, Tensor]] = (
            (name, dense.pop(name).read())
            for name in list(dense)
            if packing.bits and key_map.target(name)
        )
    else:
        held, quantised = {}, source.quantised_parameters(empty)
        unread = source.tensors(empty, dtype)
    if packing.bits and quantised:
        raise Ctx2LoraError("it is quantised already, so leave out quantize")
    for name, tensor in unread:
        held[name] = rounded(name, tensor, packing.bits, key_map, dtype) if packing.bits else tensor

    targets = {n: key_map.target(n) or n for n, t in held.items() if isinstance(t, PackedTensor)}
    sizes: Counter[str] = Counter()
    for name, target in targets.items():
        sizes[target] += held[name].nbytes
    device_map = device_map_for(empty, dtype, {} if packing.widens else sizes, kwargs)
    widened = sizes.keys() if packing.widens else offloaded(device_map, sizes)

    def hand_over(name: str) -> Tensor:
        """Lets go of the tensor, so that what transformers merges or casts is not held twice."""
        tensor = held.pop(name)
        if isinstance(tensor, PackedTensor) and targets[name] in widened:
            return tensor.floats()
        return tensor

    state = {name: _LazyTensor(each.read) for name, each in dense.items()}
    state |= {name: _LazyTensor(partial(hand_over, name)) for name in held}
    options = {key: value for key, value in kwargs.items() if key != "torch_dtype"}
    options |= {"config": config, "state_dict": state, "dtype": dtype, "device_map": device_map}
    model = load_checked(type(empty), None, options, lambda: dense, is_cut)
    if packing.bits:
        quantised = set(unpackable_experts(model))
    settle(model, () if packing.widens else {*quantised, *sizes}, packing.int8_activations)
    return model


def _dtype(asked: Any, config: Any, source: "Checkpoint | GgufModel") -> torch.dtype:
    asked = asked.get("") if isinstance(asked, dict) else asked
    if asked in (None, "auto"):
        stored = source.tensors.values() if isinstance(source, Checkpoint) else ()
        largest = sorted(stored, key=lambda each: -torch.Size(each.shape).numel())
        asked = config.dtype or next((t.dtype for t in largest if t.dtype in FLOATS), torch.float32)
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise Ctx2LoraError(f"dtype must be a floating-point dtype or 'auto', not {asked!r}")
    return dtype
