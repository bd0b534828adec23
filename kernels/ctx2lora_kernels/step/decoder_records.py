"""A decoder as plain records, and the flat form in which they cross into an op."""

from collections.abc import Iterator
from enum import IntEnum
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import torch
from torch import Tensor

from ctx2lora_kernels.attention.paged import AttentionRule
from ctx2lora_kernels.moe.routing import RouteRule
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.quant.weight import Weight

_NONE, _PACKED = -1, -2


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1


class Linear(NamedTuple):
    weight: Tensor  # [out, in], or [experts, out, in]
    bias: Tensor | None
    site: int


class Norm(NamedTuple):
    weight: Tensor
    offset: float  # added to the weight
    epsilon: float


class Rotary(NamedTuple):
    inv_freq: Tensor
    scale: float  # of the cosines and sines


class Attention(NamedTuple):
    q: Linear  # q, k and v have consecutive sites
    k: Linear
    v: Linear
    o: Linear
    q_norm: Norm | None  # on each head
    k_norm: Norm | None
    rotary: Rotary | None
    scale: float
    softcap: float  # 0 for none
    window: int  # the keys that a token sees, its own included; 0 for all

    @property
    def rule(self) -> AttentionRule:
        return AttentionRule(self.scale, self.softcap, self.window)


class Mlp(NamedTuple):
    gate: Linear  # gate and up have consecutive sites
    up: Linear
    down: Linear
    activation: Activation
    output_gate: Linear | None  # its sigmoid scales a shared expert


class Moe(NamedTuple):
    router: Linear
    rule: RouteRule
    gate_up: Linear
    down: Linear
    activation: Activation


class Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | None  # with both of these, their outputs are added
    moe: Moe | None
    mlp_output_norm: Norm | None
    residual_scale: float  # of what each branch adds


class Decoder(NamedTuple):
    embedding: Tensor
    embedding_scale: float
    layers: list[Layer]
    norm: Norm
    head: Linear
    logit_scale: float
    logit_softcap: float  # 0 for none


class FlatDecoder(NamedTuple):
    """`numbers` lists the fields depth first, as csrc/cpu/bindings/program_reader.h reads them.

    A record or a list begins with its length, a tensor is its index, and None is -1. A packed
    tensor is -2, and then its `Weight`.
    """

    tensors: list[Tensor]
    numbers: Tensor


def flatten(decoder: Decoder) -> FlatDecoder:
    indices: dict[Tensor, int] = {}

    def numbers(value: Any) -> Iterator[float]:
        if isinstance(value, tuple | list):
            yield len(value)
            for field in value:
                yield from numbers(field)
        elif isinstance(value, PackedTensor):
            yield _PACKED
            yield from numbers(value.weight)
        elif isinstance(value, Tensor):
            yield indices.setdefault(value, len(indices))
        else:
            yield _NONE if value is None else value

    listed = torch.tensor(list(numbers(decoder)), dtype=torch.float64, device="cpu")
    return FlatDecoder(list(indices), listed)


def unflatten(flat: FlatDecoder, dtype: torch.dtype) -> Decoder:
    numbers = iter(flat.numbers.tolist())

    def read(kind: Any) -> Any:
        number = next(numbers)
        if isinstance(kind, UnionType):
            if number == _NONE:
                return None
            kind = get_args(kind)[0]
        if get_origin(kind) is list:
            return [read(*get_args(kind)) for _ in range(int(number))]
        if issubclass(kind, tuple):
            return kind(*map(read, kind.__annotations__.values()))
        if kind is Tensor and number == _PACKED:
            return PackedTensor(read(Weight), dtype)
        return flat.tensors[int(number)] if kind is Tensor else kind(number)

    decoder: Decoder = read(Decoder)
    return decoder
