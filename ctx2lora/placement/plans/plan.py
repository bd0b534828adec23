"""`Plan`, a layout with the model's numbers for its layers, and how it is matched to a trace."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, require_choice, require_whole
from ctx2lora.io.writing import replacing
from ctx2lora.placement.layouts import Ints, copy_numbers, count_in_rows, moves
from ctx2lora.placement.models import MAX_DRAFT_LAYERS, MAX_EXPERTS
from ctx2lora.placement.plans.engine_flags import ENGINES, ignoring
from ctx2lora.placement.plans.plan_files import WRITERS, ExportInfo, PlanOrigin, read_plan
from ctx2lora.placement.search.baselines import contiguous
from ctx2lora.placement.traces.trace import Trace


class Plan:
    """`layout[row][slot]` is an expert, and GPU g has the g-th of `gpus` equal runs of slots.

    `layers` are the model's numbers for the rows, and `model_layers` counts dense layers too.
    """

    def __init__(
        self,
        layout: Any,
        gpus: int,
        *,
        nodes: int = 1,
        layers: Sequence[int] | None = None,
        model_layers: int | None = None,
    ) -> None:
        self.layout = _checked_layout(layout)
        rows, self.slots = self.layout.shape
        self.experts = int(self.layout.max()) + 1
        self.gpus, self.nodes = checked_division(gpus, nodes, self.slots)
        numbers = range(rows) if layers is None else layers
        self.layers = tuple(require_whole("a layer's number", each, 0) for each in numbers)
        if len(self.layers) != rows or list(self.layers) != sorted(set(self.layers)):
            raise Ctx2LoraError(f"layers must be {rows} ascending numbers, one for each row")
        least = self.layers[-1] + 1
        total = least if model_layers is None else model_layers
        self.model_layers = require_whole("model_layers", total, least)
        if len(missing := np.argwhere(count_in_rows(self.layout, self.experts) == 0)):
            row, expert = missing[0]
            raise Ctx2LoraError(f"layer {self.layers[row]} has no slot for expert {expert}")
        # These two are not public. A plan that was read from an engine's file has no origin.
        self.origin: PlanOrigin | None = None
        self.export_info = ExportInfo()

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, gpus: int | None = None, nodes: int | None = None
    ) -> "Plan":
        """Reads any format that `save` writes. `gpus` and `nodes` supply what it does not state."""
        fields, origin, info = read_plan(Path(path))
        if nodes is not None and fields.get("nodes") == 1:  # the default, which says nothing
            del fields["nodes"]
        with prefixed(str(path)):
            for name, given in (("gpus", gpus), ("nodes", nodes)):
                if given is not None and fields.setdefault(name, given) != given:
                    raise Ctx2LoraError(f"it is a plan for {fields[name]} {name}, not {given}")
            if "gpus" not in fields:
                raise Ctx2LoraError(
                    "it does not state the number of GPUs; give --gpus, or for replay use torchrun"
                )
            loaded = cls(**fields)
            shares = None if origin is None else origin.shares
            if shares is not None and shares.shape != (len(loaded.layers), loaded.experts):
                raise Ctx2LoraError("its load is not [layers][experts]")
            for layer, row in info.kept_rows.items():
                kept = cls([row], loaded.gpus, layers=[layer])
                if (kept.experts, kept.slots) != (loaded.experts, loaded.slots):
                    raise Ctx2LoraError(
                        f"its kept row for layer {layer} has other experts or slots"
                    )
        loaded.origin, loaded.export_info = origin, info
        return loaded

    def save(self, path: str | os.PathLike[str], format: str = "ctx2lora") -> None:
        """`format` is "ctx2lora", "sglang", "tensorrt-llm", "vllm" or "vllm-ascend"."""
        require_choice("format", format, WRITERS)
        lacks_layers = any(layer < self.model_layers for layer in self.export_info.other_layers)
        if format == "vllm-ascend" and lacks_layers:
            raise Ctx2LoraError("vllm-ascend reads layers by position, so the trace needs them all")
        if format == "vllm-ascend" and copy_numbers(self.by_gpu).any():
            raise Ctx2LoraError("vllm-ascend cannot hold two copies of an expert on one device")
        content = WRITERS[format](self)
        with replacing(Path(path)) as temporary:
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        if format in ENGINES and (warning := ignoring(format, self.export_info.architecture)):
            warnings.warn(warning, stacklevel=2)

    @property
    def by_gpu(self) -> Ints:
        return self.layout.reshape(len(self.layout), self.gpus, -1)

    def __repr__(self) -> str:
        return f"Plan({len(self.layers)} layers, {self.slots} slots, {self.gpus} GPUs)"


def read_layout(path: Path) -> Plan:
    """Loads a plan for its layout alone, so the file need not state a number of GPUs."""
    return Plan.load(path, gpus=read_plan(path)[0].get("gpus", 1))


def plan_from_layout(layout: Ints, trace: Trace, nodes: int) -> Plan:
    made = Plan(
        layout.reshape(len(layout), -1),
        layout.shape[1],
        nodes=nodes,
        layers=trace.layers,
        model_layers=trace.model_layers,
    )
    if (model := trace.model) is not None:
        drafts = range(model.layers, model.layers + model.draft_layers)
        others = sorted({*model.moe_layers, *drafts} - set(trace.layers))
        made.export_info = ExportInfo(model.architecture, tuple(others))
    return made


def inherit(made: Plan, current: Plan, trace: Trace) -> None:
    """Completes a new plan from the one in force, which knows the model's layers.

    Layers that the trace lacks keep the rows that they have.
    """
    used, known = rows_for(current, trace), current.export_info
    layers = tuple(current.layers[row] for row in used)
    if layers != trace.layers:  # the plan or the trace numbers only the MoE layers
        if trace.model is not None or trace.model_layers > len(trace.layers):
            return
        made.layers, made.model_layers = layers, current.model_layers
    rows = {**known.kept_rows, **dict(zip(current.layers, current.layout.tolist(), strict=True))}
    rest = {layer: row for layer, row in rows.items() if layer not in layers}
    in_order = (np.arange(current.slots) % current.experts).tolist()
    kept = {layer: row for layer, row in rest.items() if row != in_order}
    if trace.model is None:
        # SGLang's file has a row in order for each dense layer too.
        lists_dense = len(current.layers) == current.model_layers and not known.may_end_in_drafts
        others = {*known.other_layers, *(kept if lists_dense else rest)} - {*layers}
        made.export_info = ExportInfo(known.architecture, tuple(sorted(others)))
    if made.slots == current.slots:
        made.export_info = made.export_info._replace(kept_rows=kept)
    elif kept:
        message = f"the trace lacks {len(kept)} layers of the plan in force; with other slots"
        warnings.warn(f"{message}, an export puts their experts back in order", stacklevel=4)


def checked_division(gpus: int, nodes: int, num_physical: int) -> tuple[int, int]:
    """Returns the GPUs and nodes as ints, if the physical experts divide evenly among them."""
    gpus, nodes = require_whole("gpus", gpus), require_whole("nodes", nodes)
    if gpus % nodes:
        raise Ctx2LoraError(f"{gpus} GPUs do not divide among {nodes} nodes")
    if num_physical % gpus:
        more = num_physical + -num_physical % gpus
        raise Ctx2LoraError(
            f"{num_physical} slots do not divide among {gpus} GPUs; {more} slots would"
        )
    return gpus, nodes


def layout_for(plan: Plan, trace: Trace) -> Ints:
    """The plan's layout for the trace's layers, as [layers, GPUs, width]."""
    rows = rows_for(plan, trace)
    return plan.by_gpu[rows]


def rows_for(plan: Plan, trace: Trace) -> list[int]:
    """The plan's row for each of the trace's layers."""
    if not isinstance(plan, Plan):
        raise Ctx2LoraError(f"expected a Plan, not {type(plan).__name__}; see Plan.load")
    if plan.experts != trace.experts:
        raise Ctx2LoraError(f"the plan has {plan.experts} experts and the trace {trace.experts}")
    # vllm-ascend's plans, and some traces, number the MoE layers alone.
    is_by_position = 0 in (each.model_layers - len(each.layers) for each in (plan, trace))
    if plan.layers == trace.layers or (is_by_position and len(plan.layers) == len(trace.layers)):
        return list(range(len(plan.layers)))
    drafts = MAX_DRAFT_LAYERS if plan.export_info.may_end_in_drafts else 0
    if 0 <= plan.model_layers - trace.model_layers <= drafts and {*trace.layers} <= {*plan.layers}:
        return [plan.layers.index(layer) for layer in trace.layers]
    raise Ctx2LoraError(
        f"the plan has {len(plan.layers)} of {plan.model_layers} layers and the trace "
        f"{len(trace.layers)} of {trace.model_layers}; if the trace leaves out dense layers, "
        "give its first layer and the model's number of layers"
    )


def moves_between(before: Plan | None, after: Plan, trace: Trace) -> int | None:
    """Counts the moves from `before`, or else from the contiguous layout if that exists."""
    if before is None and trace.experts % after.gpus:
        return None
    start = contiguous(trace.counts(), after.gpus) if before is None else layout_for(before, trace)
    return int(moves(layout_for(after, trace), start, trace.experts).sum())


def _checked_layout(layout: Any) -> Ints:
    try:
        array = np.asarray(layout)
    except (ValueError, TypeError):
        raise Ctx2LoraError("the layers differ in their number of slots") from None
    if array.ndim != 2 or array.dtype.kind not in "iu" or not array.size:
        raise Ctx2LoraError("a layout must be whole numbers, [layers][slots]")
    if not 0 <= array.min() <= array.max() < MAX_EXPERTS:
        raise Ctx2LoraError(f"expert ids must be between 0 and {MAX_EXPERTS - 1}")
    array = array.astype(np.int64)
    array.flags.writeable = False
    return array
