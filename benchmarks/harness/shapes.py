"""The sizes to measure: by name, as typed, or from a model's config."""

import math
import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from ctx2lora.checkpoints.loading import empty_model, load_config
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.sites import weight_shape

MAX_WORKLOADS = 1000


class LinearShape(NamedTuple):
    inputs: int
    outputs: int


class MoeShape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    head_dim: int


Shape = TypeVar("Shape", LinearShape, MoeShape, AttentionShape)


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def parse_shapes(asked: Sequence[str], known: Mapping[str, Shape]) -> dict[str, Shape]:
    shapes, kind = {}, type(next(iter(known.values())))
    for text in (each.strip().lower() for each in asked):
        sizes = re.split(r"\s*[x×]\s*", text)  # noqa: RUF001
        if text in known:
            shapes[text] = known[text]
        elif len(sizes) == len(kind._fields) and all(
            re.fullmatch(r"[1-9]\d{0,8}", s) for s in sizes
        ):
            shape = kind._make(map(int, sizes))
            shapes[shape_name(shape)] = shape
        else:
            pattern = "x".join(map(str.upper, kind._fields))
            raise Ctx2LoraError(f"unknown shape {text!r}: give {pattern}, or {', '.join(known)}")
    return shapes


def linear_shapes(model: str) -> dict[str, LinearShape]:
    """The distinct shapes of the linear layers in the model's decoder."""
    modules = empty_model(model, None, None).get_decoder().modules()
    shapes = [LinearShape(*reversed(each)) for each in filter(None, map(weight_shape, modules))]
    if not shapes:
        raise Ctx2LoraError(f"{model} has no linear layers")
    return {shape_name(shape): shape for shape in shapes}


def attention_shape(model: str) -> AttentionShape:
    config = load_config(model).get_text_config()
    if getattr(config, "kv_lora_rank", None):
        raise Ctx2LoraError(f"{model} has latent attention, which our kernel does not take")
    try:
        return head_sizes(config)
    except (AttributeError, TypeError) as error:
        raise Ctx2LoraError(f"{model} states no single size of attention; give --shape") from error


def head_sizes(config: Any) -> AttentionShape:
    heads = int(config.num_attention_heads)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionShape(heads, int(key_heads), int(head_dim))


def require_room(sizes: Mapping[str, float], device: torch.device) -> None:
    """`sizes` has the bytes of each workload, with its peers' copies and its answer in float64."""
    is_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if is_gpu else psutil.virtual_memory().available
    for workload, size in sizes.items():
        if size > free:
            raise Ctx2LoraError(
                f"{workload} needs about {size / 1e9:,.1f} GB with its peers, "
                f"and {free / 1e9:,.1f} GB are free"
            )


def require_few(*axes: Sized) -> None:
    if (workloads := math.prod(map(len, axes))) > MAX_WORKLOADS:
        raise Ctx2LoraError(f"that is {workloads:,} workloads; the limit is {MAX_WORKLOADS:,}")
