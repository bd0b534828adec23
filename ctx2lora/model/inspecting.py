"""Describing an adapter, and trying it on a model that has no weights."""

import re
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.keys import EMBEDDING_A, LORA_PARTS, A
from ctx2lora.adapters.pool import AdapterPool
from ctx2lora.adapters.sources import AdapterSource
from ctx2lora.checkpoints.diffusion import diffusion_configs, empty_components
from ctx2lora.checkpoints.loading import empty_model
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.model.bind.base_model import auto_class_for
from ctx2lora.model.bind.binding import Binder
from ctx2lora.model.patch.registry import ensure_patched
from ctx2lora_kernels.core import KERNEL_DTYPES

_FEATURES = ("use_dora", "use_rslora", "lora_bias", "modules_to_save", "trainable_token_indices")


def inspect_adapter(source: str, model: str | None = None) -> dict[str, Any]:
    """Describes an adapter, and tries it on `model`, by default the one that it names.

    The result's `servable` is None if there is no model to try.
    """
    with prefixed(source):
        AdapterSource.of(source)
    try:
        adapter = Adapter.load(source)
    except Ctx2LoraError as error:
        return {"servable": False, "reason": str(error)}
    found = _describe(adapter)
    name = model or found["base_model"]
    try:
        if not isinstance(name, str):
            raise Ctx2LoraError("the adapter names no base model")
        trials = [_tried(adapter, *each) for each in _empty_networks(name, adapter)]
    except Ctx2LoraError as error:
        if model is not None:
            raise
        return found | {"servable": None, "reason": f"{error}; name one with --model"}
    if not any(each["servable"] for each in trials) and len(trials) > 1:
        reasons = (f"{each['component']}: {each['reason']}" for each in trials)
        return found | {"model": name, "servable": False, "reason": ". ".join(reasons)}
    return found | {"model": name} | max(trials, key=itemgetter("servable"))


def _empty_networks(name: str, adapter: Adapter) -> Iterable[tuple[str, Any]]:
    """The model, or each component of a diffusion pipeline with its name."""
    try:
        return [("", empty_model(name, auto_class_for(adapter.config), _label_count(adapter)))]
    except Ctx2LoraError:
        if not (configs := diffusion_configs(name)):
            raise
    return empty_components(configs)


def _tried(adapter: Adapter, component: str, empty: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"component": component} if component else {}
    found["model_class"] = type(empty).__name__
    sites = ensure_patched(empty).sites
    dtype = empty.dtype if empty.dtype in KERNEL_DTYPES else torch.float32
    try:
        fitted = Binder(adapter, empty, sites, dtype, has_weights=False).bind()
    except Ctx2LoraError as error:
        return found | {"servable": False, "reason": str(error)}
    size = AdapterPool([site.device for site in sites], dtype, None).bytes_for(fitted)
    return found | {"pool_bytes": size, "servable": True, "reason": None}


def _describe(adapter: Adapter) -> dict[str, Any]:
    config, modules = adapter.config, adapter.modules
    adapted = [path for path, parts in modules.items() if A in parts or EMBEDDING_A in parts]
    tensors = [tensor for parts in modules.values() for tensor in parts.values()]
    paths = [re.sub(r"(\.base_layer)+$", "", path) for path in adapted]
    # A stack of experts has all their ranks side by side in its factors, so we ask the config for
    # the rank.
    parameters = [t.rpartition(".")[2] for t in config.fields.get("target_parameters") or []]
    names = [
        next(filter(config.targets_parameter, (f"{path}.{each}" for each in parameters)), path)
        for path in paths
    ]
    features = [name for name in _FEATURES if config.fields.get(name)]
    task = config.fields.get("task_type")
    return {
        "base_model": config.fields.get("base_model_name_or_path"),
        "task_type": task if isinstance(task, str) else None,
        "ranks": sorted({config.rank(name) for name in names}),
        "targets": dict(Counter(map(_layer_name, paths))),
        "features": features
        + (["bias"] if config.fields.get("bias") not in (None, "none") else []),
        "other_tensors": sum(p not in LORA_PARTS for parts in modules.values() for p in parts),
        "parameters": sum(tensor.numel() for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "dtypes": sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}),
    }


def _layer_name(path: str) -> str:
    """The path's last name, with any numbers that follow it, as in `to_out.0`."""
    names = path.split(".")
    last = max((index for index, name in enumerate(names) if not name.isdigit()), default=0)
    return ".".join(names[last:])


def _label_count(adapter: Adapter) -> int | None:
    heads = ("classifier", "classifier.out_proj", "score")
    weights = (adapter.modules.get(head, {}).get("weight") for head in heads)
    return next((len(weight) for weight in weights if weight is not None and weight.dim()), None)
