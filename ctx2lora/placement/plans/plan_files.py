"""Plans as files: our own format and the engines'."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ctx2lora.errors import (
    Ctx2LoraError,
    first_line,
    prefixed,
    reported_as,
    require_version,
    require_whole,
)
from ctx2lora.io.files import decode_text, leading_bytes, parse_json
from ctx2lora.placement.layouts import Floats, Ints

FORMAT, VERSION = "ctx2lora-plan", 1
PARTS = 100_000  # a stored share is a whole number of these parts of its layer's load
MAX_UNPACKED_BYTES = 256 << 20  # twice the largest layout that a plan can have
_VLLM_KEYS = "phys2log", "layer_ids", "world_size"


class PlanOrigin(NamedTuple):
    """Records which requests a plan has seen, and how to make it again from others."""

    settings: dict[str, Any]  # keywords of `plan`, with `current` as a bare layout
    keys: list[int]  # the lowest hashes of those requests
    shares: Ints | None = None  # each expert's share of its layer's load, to measure drift


class ExportInfo(NamedTuple):
    """What an export needs of the model."""

    architecture: str | None = None
    # MTP layers, and MoE layers that the trace lacked. TensorRT-LLM stops if one has no row.
    other_layers: tuple[int, ...] = ()
    # A file of TensorRT-LLM's does not say which of its last rows are MTP layers.
    may_end_in_drafts: bool = False
    # The rows of the plan in force, by layer, for the layers that the trace lacks.
    kept_rows: Mapping[int, list[int]] = {}


def load_shares(counts: Floats) -> Ints:
    parts = np.rint(PARTS * counts / np.maximum(counts.sum(1, keepdims=True), 1e-300))
    return np.asarray(parts, int)


class Writable(Protocol):
    """What the writers need of a `Plan`."""

    layout: Ints
    layers: tuple[int, ...]
    model_layers: int
    experts: int
    slots: int
    gpus: int
    nodes: int
    origin: PlanOrigin | None
    export_info: ExportInfo


def _ours(plan: Writable) -> str:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "gpus": plan.gpus,
        "nodes": plan.nodes,
        "model_layers": plan.model_layers,
        "layers": plan.layers,
        "layout": plan.layout.tolist(),
    }
    if (origin := plan.origin) is not None:
        fields |= {"settings": origin.settings, "requests": [f"{key:x}" for key in origin.keys]}
        if origin.shares is not None:
            fields["load"] = origin.shares.tolist()
    if (info := plan.export_info).architecture or info.other_layers:
        fields |= {"architecture": info.architecture, "other_layers": info.other_layers}
    if info.kept_rows:
        fields["kept_rows"] = info.kept_rows
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


def _in_order(plan: Writable) -> Ints:
    return np.arange(plan.slots) % plan.experts


def _sglang(plan: Writable) -> str:
    """SGLang wants a valid row for each dense layer too, and refuses any other key."""
    rows = np.tile(_in_order(plan), (plan.model_layers, 1))
    for layer in (layer for layer in plan.export_info.kept_rows if layer < plan.model_layers):
        rows[layer] = plan.export_info.kept_rows[layer]
    rows[list(plan.layers)] = plan.layout
    return json.dumps({"physical_to_logical_map": rows.tolist()}) + "\n"


def _rows_by_layer(plan: Writable) -> dict[int, list[int]]:
    """A row for each layer with experts, whether or not the trace had it."""
    info, in_order = plan.export_info, _in_order(plan)
    rows = {layer: info.kept_rows.get(layer, in_order.tolist()) for layer in info.other_layers}
    return rows | dict(zip(plan.layers, plan.layout.tolist(), strict=True))


def _vllm(plan: Writable) -> bytes:
    """vLLM looks rows up by the model's number of the layer. Its draft models use none."""
    rows = _rows_by_layer(plan)
    layers, file = sorted(layer for layer in rows if layer < plan.model_layers), io.BytesIO()
    np.savez(file, phys2log=[rows[n] for n in layers], layer_ids=layers, world_size=plan.gpus)
    return file.getvalue()


def _tensorrt_llm(plan: Writable) -> str:
    import yaml

    config = {
        "num_slots": plan.slots,
        "initial_global_assignments": _rows_by_layer(plan),
        "layer_updates_per_iter": 0,
    }
    return yaml.safe_dump(config, default_flow_style=None, width=1 << 20)


def _vllm_ascend(plan: Writable) -> str:
    """vllm-ascend lists only the MoE layers, and reads them by position."""
    layers = [
        {
            "layer_id": row,
            "device_count": plan.gpus,
            "device_list": [
                {"device_id": gpu, "device_expert": ids} for gpu, ids in enumerate(devices)
            ],
        }
        for row, devices in enumerate(plan.layout.reshape(len(plan.layers), plan.gpus, -1).tolist())
    ]
    return json.dumps({"moe_layer_count": len(layers), "layer_list": layers}) + "\n"


WRITERS: dict[str, Callable[[Writable], str | bytes]] = {
    "ctx2lora": _ours,
    "sglang": _sglang,
    "tensorrt-llm": _tensorrt_llm,
    "vllm": _vllm,
    "vllm-ascend": _vllm_ascend,
}


def read_plan(path: Path) -> tuple[dict[str, Any], PlanOrigin | None, ExportInfo]:
    """Returns the arguments of `Plan` that the file states, and the plan's other records."""
    if (data := leading_bytes(path)).startswith(b"PK\x03\x04"):
        document = _parse_arrays(data, path)
    elif (text := decode_text(data, path)).lstrip().startswith("{"):
        document = parse_json(text, path)
    else:
        document = _parse_yaml(text, path)
    with prefixed(str(path)):
        try:
            return _fields(document)
        except KeyError as error:
            raise Ctx2LoraError(f"the key {error} is missing") from error
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
            raise Ctx2LoraError(f"not a valid plan: {first_line(error)}") from error


def _parse_arrays(data: bytes, name: object) -> dict[str, Ints]:
    damage = ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error
    with (
        prefixed(str(name)),
        reported_as("not a valid .npz", *damage),
        np.load(io.BytesIO(data), allow_pickle=False) as arrays,
    ):
        if sum(each.file_size for each in arrays.zip.infolist()) > MAX_UNPACKED_BYTES:
            raise Ctx2LoraError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB")
        return {key: arrays[key] for key in _VLLM_KEYS if key in arrays}


def _parse_yaml(text: str, name: object) -> Any:
    import yaml

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = "" if mark is None else f", line {mark.line + 1}"
        raise Ctx2LoraError(f"{name}{line}: neither JSON nor YAML") from error


def _fields(document: Any) -> tuple[dict[str, Any], PlanOrigin | None, ExportInfo]:
    keys = document if isinstance(document, dict) else {}
    if keys.get("format") == FORMAT:
        require_version(document["version"], VERSION)
        fields = {name: document[name] for name in ("layout", "gpus", "nodes", "model_layers")}
        origin = None
        if "settings" in document:
            seen = [int(key, 16) for key in document["requests"]]
            shares = np.array(document["load"], np.int64) if "load" in document else None
            origin = PlanOrigin(dict(document["settings"]), seen, shares)
        others = (require_whole("a layer's number", n, 0) for n in document.get("other_layers", ()))
        kept = {int(layer): list(row) for layer, row in document.get("kept_rows", {}).items()}
        architecture = str(document.get("architecture") or "") or None
        info = ExportInfo(architecture, tuple(others), kept_rows=kept)
        return fields | {"layers": list(document["layers"])}, origin, info
    if "physical_to_logical_map" in keys:
        return {"layout": document["physical_to_logical_map"]}, None, ExportInfo()
    if "initial_global_assignments" in keys:
        rows = {int(layer): row for layer, row in document["initial_global_assignments"].items()}
        fields = {"layout": [rows[layer] for layer in sorted(rows)], "layers": sorted(rows)}
        return fields, None, ExportInfo(may_end_in_drafts=True)
    if "phys2log" in keys:
        layout, layers, gpus = (np.asarray(document[key]) for key in _VLLM_KEYS)
        if layers.shape != layout.shape[:1]:
            raise ValueError("layer_ids must have one number for each row of phys2log")
        fields = {"layout": layout[layers.argsort()], "layers": sorted(layers.tolist())}
        return fields | {"gpus": gpus.item()}, None, ExportInfo()
    if "layer_list" in keys:
        devices = [
            [device["device_expert"] for device in layer["device_list"]]
            for layer in document["layer_list"]
        ]
        layout = np.array(devices)
        fields = {"layout": layout.reshape(len(layout), -1), "gpus": layout.shape[1]}
        return fields, None, ExportInfo()
    raise Ctx2LoraError(f"not a plan in any of the formats {', '.join(WRITERS)}")
