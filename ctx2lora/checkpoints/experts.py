"""Experts that a checkpoint holds one by one, where the model has a stack of them.

GPTQModel and llm-compressor give each expert linear layers of its own. transformers stacks those
only for the families whose float checkpoints were once saved in that way.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.checkpoints.checkpoint import FLOATS, Stored
from ctx2lora.checkpoints.destinations import KeyMap
from ctx2lora.checkpoints.modules import has_stacked_experts
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.quant import PackedTensor

_NUMBERED = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>\d+)\.(?P<part>\w+\.(weight|bias))")
_TWICE = "is there both as a stack and expert by expert"
# For each stacked weight, the names that its per-expert layers have in different families.
_LAYERS_OF: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
    "up_proj": [("up_proj",)],  # experts that have no gate
}


class ExpertStack(NamedTuple):
    name: str  # in the checkpoint's spelling, which transformers may still rename
    keys: list[list[str]]  # for each expert, its gate and up, or its one tensor
    part_shape: tuple[int, ...]  # [out, in], or [out] for a bias
    is_transposed: bool  # the model wants [experts, in, out]
    is_interleaved: bool  # the rows of gate and up alternate

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (self.part_shape[0] * len(self.keys[0]), *self.part_shape[1:])
        return len(self.keys), *(shape[::-1] if self.is_transposed else shape)


def find_stacks(keys: Iterable[str], key_map: KeyMap) -> list[ExpertStack]:
    """The stacks that we must build from these keys, because transformers would not."""
    parts: dict[str, set[str]] = defaultdict(set)
    for key in keys:
        if (found := _NUMBERED.fullmatch(key)) and key_map.target(key) is None:
            parts[found["experts"]].add(found["part"])
    stacks = []
    for experts, present in parts.items():
        for parameter, spellings in _LAYERS_OF.items():
            for kind, name in (("weight", parameter), ("bias", f"{parameter}_bias")):
                spelled = ([f"{layer}.{kind}" for layer in each] for each in spellings)
                if found_parts := next(filter(present.intersection, spelled), None):
                    stacks.append(_stack(experts, name, found_parts, key_map))
    return [each for each in stacks if each is not None]


def _stack(experts: str, parameter: str, parts: list[str], key_map: KeyMap) -> ExpertStack | None:
    if (target := key_map.target(name := f"{experts}.{parameter}")) is None:
        return None
    module: Any = key_map.holder(target)[0]
    if has_stacked_experts(module):
        is_transposed, is_interleaved = module.is_transposed, not module.is_concatenated
    elif type(module).__name__ == "Llama4TextExperts":  # it does not say how it is laid out
        is_transposed, is_interleaved = True, False
    else:
        return None
    count, *shape = module.get_parameter(parameter).shape
    rows, *columns = reversed(shape) if is_transposed else shape
    keys = [[f"{experts}.{number}.{part}" for part in parts] for number in range(count)]
    return ExpertStack(name, keys, (rows // len(parts), *columns), is_transposed, is_interleaved)


def stack_experts(
    stacks: list[ExpertStack], dense: dict[str, Stored], held: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """Replaces the per-expert tensors by their stacks. A stack of floats is still read lazily."""
    for stack in stacks:
        if stack.name in dense or stack.name in held:
            raise Ctx2LoraError(f"{stack.name} {_TWICE}")
        keys = [key for expert in stack.keys for key in expert]
        is_quantised = any(key in held for key in keys)
        parts = {key: _take(key, stack, dense, held) for key in keys}
        if is_quantised:
            held[stack.name] = _joined(stack, parts, dtype)
        else:
            dense[stack.name] = Stored(stack.shape, dtype, partial(_joined, stack, parts, dtype))


def check_experts(shapes: Mapping[str, tuple[int, ...]], key_map: KeyMap) -> None:
    """Checks the experts that transformers stacks by itself.

    It stacks those that it finds in their order, whatever their numbers, and its error for a wrong
    shape names no tensor.
    """
    groups: dict[tuple[str, str], dict[int, tuple[int, ...]]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    whole = {key_map.target(key) for key in shapes if not _NUMBERED.fullmatch(key)}
    for key, shape in shapes.items():
        if (found := _NUMBERED.fullmatch(key)) and key_map.is_merged(key):
            (group := groups[found["experts"], found["part"]])[int(found["number"])] = shape
            counts[found["experts"]] = max(counts[found["experts"]], len(group))
            if (stack := key_map.renamed(key)) in whole:
                raise Ctx2LoraError(f"{stack} {_TWICE}")
    for (experts, part), group in groups.items():
        usual = Counter(group.values()).most_common(1)[0][0]
        for number in range(counts[experts]):
            key = f"{experts}.{number}.{part}"
            if number not in group:
                raise Ctx2LoraError(f"{key} is missing")
            if group[number] != usual:
                raise Ctx2LoraError(f"{key} is {list(group[number])}, not {list(usual)}")


def _take(
    key: str, stack: ExpertStack, dense: dict[str, Stored], held: dict[str, Tensor]
) -> Stored:
    if key not in dense and key not in held:
        raise Ctx2LoraError(f"{key} is missing")
    part = dense.pop(key) if key in dense else Stored.of(held.pop(key))
    if part.shape != stack.part_shape:
        raise Ctx2LoraError(f"{key} is {list(part.shape)}, not {list(stack.part_shape)}")
    if part.dtype not in (*FLOATS, torch.float64):
        raise Ctx2LoraError(f"{key} is quantised, but its scales are missing or unknown")
    return part


def _joined(stack: ExpertStack, parts: Mapping[str, Stored], dtype: torch.dtype) -> Tensor:
    experts = []
    for keys in stack.keys:
        expert = torch.cat([parts[key].read().to(dtype) for key in keys])
        experts.append(_interleaved(expert) if stack.is_interleaved and len(keys) > 1 else expert)
    whole = torch.stack(experts)
    if not stack.is_transposed or whole.dim() < 3:
        return whole
    return whole.mT if isinstance(whole, PackedTensor) else whole.mT.contiguous()


def _interleaved(halves: Tensor) -> Tensor:
    """Alternates the rows of the first half with those of the second."""
    order = torch.arange(len(halves), device=halves.device).view(2, -1).T.flatten()
    if isinstance(halves, PackedTensor):
        return PackedTensor(halves.weight.take_rows(order), halves.dtype)
    return halves[order]
