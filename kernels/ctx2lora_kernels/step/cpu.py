"""A program on the CPU: C++ replays its launches in one call.

A torch op's schema cannot hold structs, so the launches cross as a tree of named fields, which
csrc/cpu/bindings/fields.h reads back for `decoder_step_`. The tree is listed depth first, with a
row for each node: the index of its name, the row after its last descendant, and its value. A
tensor, a word or a view has its index as its value. A field that is None or False is left out.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.core import native
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.step import lower, program as ops
from ctx2lora_kernels.step.batch import Cache, Step
from ctx2lora_kernels.step.lower import Alone, GatedActivation, GroupedLinear, Launch, RopeStore
from ctx2lora_kernels.step.program import Program, View, find_all, named_fields

CAPABILITIES = lower.Capabilities(
    "CPU",
    lower.PATTERNS,
    alone=(ops.Elementwise, ops.Attention, ops.Route, ops.Experts, ops.Conv, ops.GatedDelta),
    drops_tokens_early=True,
)

step_op = native.ops.decoder_step_.default
torch.library.register_fake("ctx2lora::decoder_step_", lambda *_: None)


class _BufferView(NamedTuple):
    """Layers reuse their buffers, so a few of these serve all launches, and C++ reads them once."""

    buffer: int
    offset: int
    heads: int
    head_stride: int
    width: int


class CpuProgram:
    def __init__(self, program: Program) -> None:
        self.program, self.lowered = program, lower.lower(program, CAPABILITIES)
        self._rows: list[list[float]] = []
        self._words: dict[str, int] = {}
        self._tensors: dict[Tensor, int] = {}
        launches = self.lowered.launches
        described = map(self._describe, launches, [*launches[1:], None])
        views = {self._locate(view): None for view in find_all(View, launches)}
        self._views = {view: index for index, view in enumerate(views)}
        tables = {"buffers": self.lowered.buffers, "views": list(views)}
        self._add_node("program", tables | {"launches": list(described)})
        self.tensors, self.words = list(self._tensors), " ".join(self._words)
        self.fields = torch.tensor(self._rows, dtype=torch.float64, device="cpu")

    def run(
        self,
        cache: Cache,
        step: Step,
        lora: LoraArgs | None,
        is_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """The fp32 logits, which are written over `out` if that has rows enough.

        `is_invariant` gives a token the same bits in any batch, and is slower.
        """
        rows = len(step.logit_indices)
        if out is None or len(out) < rows:
            out = torch.empty(rows, self.program.logits.width, dtype=torch.float32, device="cpu")
        logits = out[:rows]
        step_op(*self.arguments(logits, cache, step, lora, is_invariant))
        return logits

    def arguments(
        self, logits: Tensor, cache: Cache, step: Step, lora: LoraArgs | None, is_invariant: bool
    ) -> tuple[Any, ...]:
        """As the op's schema has them."""
        adapters = (lora.factors, lora.table, lora.rows.ids) if lora else (None, None, None)
        return logits, cache, self.tensors, self.fields, self.words, *step, *adapters, is_invariant

    def _locate(self, view: View) -> _BufferView:
        buffer = self.lowered.buffer_index[view.source]
        return _BufferView(buffer, view.offset, view.heads, view.head_stride, view.width)

    def _describe(self, launch: Launch, following: Launch | None) -> dict[str, Any]:
        if isinstance(launch, Alone):
            op = launch.op
            fields = {"kind": type(op).__name__, **dict(named_fields(op)), "out": launch.out}
            if isinstance(op, ops.Arithmetic) and not isinstance(op.y, View):
                fields["constant" if isinstance(op.y, Tensor) else "number"] = fields.pop("y")
            return fields
        fields = {"kind": type(launch).__name__, **dict(named_fields(launch))}
        if isinstance(launch, GroupedLinear):
            del fields["in_fp32"]  # the CPU always multiplies in fp32
            fields["stage"] = f"ctx2lora::step.{self._role(launch, following)}"
        return fields

    def _role(self, launch: GroupedLinear, following: Launch | None) -> str:
        """The name under which the profiler shows a product."""
        if self.lowered.buffer_index[launch.outs[0].source] == lower.LOGITS_BUFFER:
            return "head"
        match launch.x.source, following:
            case _, RopeStore() | Alone(op=ops.Conv()):
                return "qkv_proj"
            case _, GatedActivation(activation=activation):
                return "qkv_proj" if activation is None else "gate_up_proj"  # LFM2's mixer has none
            case _, Alone(op=ops.Route()):
                return "route_and_sort"
            case ops.Attention(), _:
                return "o_proj"
            case ops.Multiply(y=View(source=ops.Attention() | ops.Conv() | ops.Norm())), _:
                return "o_proj"  # a mixer's gated output
            case ops.Multiply(), _:
                return "down_proj"
        return "projection"

    def _add_node(self, name: str, value: Any) -> None:
        if value is None or value is False:
            return
        row: list[float] = [self._words.setdefault(name, len(self._words)), 0, 0]
        self._rows.append(row)
        children: list[tuple[str, Any]] = []
        match value:
            case PackedTensor():
                children = list(named_fields(value.weight))
            case Tensor():
                row[2] = self._tensors.setdefault(value, len(self._tensors))
            case str():
                row[2] = self._words.setdefault(value, len(self._words))
            case int() | float():
                row[2] = value
            case list():
                children = [("item", each) for each in value]
            case dict():
                children = list(value.items())
            case View():
                row[2] = self._views[self._locate(value)]
            case ops.PagedState():
                children = [*named_fields(value), *named_fields(self.program.locations[value])]
            case ops.RecurrentState():
                children = list(named_fields(self.program.locations[value]))
            case _:
                children = list(named_fields(value))
        for child in children:
            self._add_node(*child)
        row[1] = len(self._rows)
