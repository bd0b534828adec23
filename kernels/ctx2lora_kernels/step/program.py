"""A decoder's arithmetic, as a list of unfused ops.

Each op writes one new value, a matrix with a row for each token of the step. Its operands are
views of earlier values. `reference.py` defines what each op computes, and `lower.py` fuses them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ctx2lora_kernels.moe.routing import RouteRule

Activation = Literal["silu", "gelu_tanh", "sigmoid", "softcap"]
GATE_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu_tanh")  # those of a gated MLP
MAX_CONV_TAPS = 8  # kMaxConvTaps in csrc/cpu/runtime/tuning.h
T = TypeVar("T")


class Unsupported(Exception):
    """A model cannot be written as a program, or a back end cannot run it. The message says why."""


class ShapeError(Unsupported):
    """An op's operands do not fit each other."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ShapeError(reason)


class Linear(NamedTuple):
    weight: Tensor  # [out, in], or [experts, out, in]
    bias: Tensor | None
    site: int  # where the pool keeps the adapters of this weight


class RmsNorm(NamedTuple):
    weight: Tensor | None
    offset: float  # added to the weight
    epsilon: float


class Growth(NamedTuple):
    """A factor of 1 + rate * log(1 + position // period), as Ministral 3 gives its queries."""

    rate: float
    period: int


class Rotary(NamedTuple):
    """The first 2 * len(inv_freq) features of a head turn, and later ones stay as they are."""

    inv_freq: Tensor
    scale: float  # of the cosines and sines
    in_pairs: bool = False  # feature 2 i turns with the next, and not i with i + len(inv_freq)
    long_inv_freq: Tensor | None = None  # LongRoPE's, for the sequences that a step calls long
    growth: Growth | None = None  # of `scale`


class ClampedGate(NamedTuple):
    """gpt-oss's activation, in whose input the gate's and the up projection's features alternate.

    The gate is cut off above `limit`, and up outside [-limit, limit]. The result is
    gate * sigmoid(slope * gate) * (up + 1).
    """

    slope: float
    limit: float


class Placeholders(NamedTuple):
    """Tokens that stand for images or sound. In plain text, they are embedded as another."""

    ids: list[int]
    embedded_as: int


@dataclass(frozen=True, eq=False)
class PagedState:
    """One layer's keys and values. Several layers may attend to the same state."""

    heads: int
    head_dim: int
    window: int = 0  # the keys that a token sees, its own included; 0 for all


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """A tensor for each sequence, which starts as zeros and is updated in place."""

    shape: tuple[int, ...]


State = PagedState | RecurrentState  # what a sequence keeps from one step to the next


class StateLocation(NamedTuple):
    """The state is `cache[group][:, layer]`."""

    group: int
    layer: int


@dataclass(frozen=True)
class View:
    """Some columns of a value, as [tokens, heads, width]. Splitting by views moves no data."""

    source: "Op" = field(repr=False)
    offset: int
    heads: int
    head_stride: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads, self.width

    @property
    def is_dense(self) -> bool:
        """Whether the heads are adjacent."""
        return self.heads == 1 or self.head_stride == self.width

    @property
    def is_whole(self) -> bool:
        return self.heads * self.width == self.source.columns

    def by_head(self, width: int) -> "View":
        """The same columns as heads of that width."""
        columns = self.heads * self.width
        _require(
            self.is_dense and columns % width == 0, f"{columns} features are not heads of {width}"
        )
        return View(self.source, self.offset, columns // width, width, width)

    def flat(self) -> "View":
        return self.by_head(self.heads * self.width)

    def split(self, *widths: int) -> list["View"]:
        """Cuts each head into parts, as `torch.split` does along the last axis."""
        _require(sum(widths) == self.width, f"{self.width} features do not split into {widths}")
        starts = accumulate(widths, initial=self.offset)
        return [
            replace(self, offset=start, width=width)
            for start, width in zip(starts, widths, strict=False)
        ]


class Op:
    """A subclass lists its operands as fields, and checks their shapes in `output_shape`."""

    def output_shape(self) -> tuple[int, int]:
        """The heads and the width of the value."""
        raise NotImplementedError

    @property
    def out(self) -> View:
        """This is not cached, since a reference cycle would keep a dropped model's weights."""
        heads, width = self.output_shape()
        return View(self, 0, heads, width, width)

    @cached_property
    def columns(self) -> int:
        return math.prod(self.output_shape())


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """table[token id] * scale"""

    table: Tensor
    scale: float = 1.0
    placeholders: Placeholders | None = None

    def output_shape(self) -> tuple[int, int]:
        return 1, self.table.shape[1]


@dataclass(frozen=True, eq=False)
class Project(Op):
    """x W^T + bias, with each token's adapter"""

    x: View
    linear: Linear
    in_fp32: bool = False  # the product may not be rounded to the model's dtype

    def output_shape(self) -> tuple[int, int]:
        outputs, inputs = self.linear.weight.shape
        _require(self.x.shape == (1, inputs), f"it takes {inputs} features, not {self.x.shape}")
        _require(outputs, "it has no outputs")
        return 1, outputs


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """An op that changes each head of a token on its own."""

    x: View

    def output_shape(self) -> tuple[int, int]:
        return self.x.shape


@dataclass(frozen=True, eq=False)
class Norm(Elementwise):
    """x / sqrt(mean(x^2) + epsilon) * (weight + offset), for each head of the view"""

    norm: RmsNorm

    def output_shape(self) -> tuple[int, int]:
        _require_vector(self.norm.weight, self.x.width)
        return self.x.shape


@dataclass(frozen=True, eq=False)
class Arithmetic(Elementwise):
    """`y` is a view of the same shape or of one column, or a constant number or row."""

    y: View | Tensor | float

    def output_shape(self) -> tuple[int, int]:
        if isinstance(self.y, View):
            _require(
                self.y.shape in (self.x.shape, (1, 1)), f"{self.y.shape} is not {self.x.shape}"
            )
        elif isinstance(self.y, Tensor) and self.y.shape != (1,):
            _require_vector(self.y, self.x.width)
        return self.x.shape


class Add(Arithmetic):
    """x + y"""


class Multiply(Arithmetic):
    """x * y"""


@dataclass(frozen=True, eq=False)
class Activate(Elementwise):
    """activation(x), where "softcap" is cap * tanh(x / cap)"""

    activation: Activation
    cap: float = 0.0


@dataclass(frozen=True, eq=False)
class Rope(Elementwise):
    """Turns the features of each head by the angles position * inv_freq."""

    rotary: Rotary

    def output_shape(self) -> tuple[int, int]:
        rotated = 2 * len(self.rotary.inv_freq)
        _require(rotated <= self.x.width, f"it turns {rotated} features of {self.x.width}")
        _require_vector(self.rotary.long_inv_freq, rotated // 2)
        return self.x.shape


@dataclass(frozen=True, eq=False)
class Store(Op):
    """Writes each token's key and value into the state. It has no value of its own."""

    key: View
    value: View
    state: PagedState

    def output_shape(self) -> tuple[int, int]:
        shape = self.state.heads, self.state.head_dim
        _require(self.key.shape == self.value.shape == shape, f"keys and values must be {shape}")
        return 1, 0


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """softmax(softcap(query K^T * scale)) V, over the tokens up to each one, within the window"""

    query: View
    state: PagedState
    scale: float
    softcap: float = 0.0  # 0 for none
    sinks: Tensor | None = None  # for each head, one more score in the softmax, with no value

    def output_shape(self) -> tuple[int, int]:
        query, state = self.query, self.state
        fits = query.width == state.head_dim and query.heads % state.heads == 0
        _require(fits, f"queries of {query.shape} cannot share {state.heads} keys")
        _require(query.is_dense, "the queries' heads must be adjacent")
        _require_vector(self.sinks, query.heads)
        return query.shape


@dataclass(frozen=True, eq=False)
class Route(Op):
    """Chooses each token's experts, as `route` does. The value is k weights, and then k ids."""

    logits: View
    rule: RouteRule
    selection_bias: Tensor | None = None  # counts for choosing, and not for the weights
    expert_scale: Tensor | None = None  # multiplies the weight of each chosen expert

    def output_shape(self) -> tuple[int, int]:
        _require_vector(self.selection_bias, self.logits.width)
        _require_vector(self.expert_scale, self.logits.width)
        return 1, 2 * self.rule.k


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """The weighted sum of down(activation(gate(x)) * up(x)) over each token's chosen experts."""

    x: View
    routing: View
    gate_up: Linear  # the gate's rows and then the up projection's, unless the gate is clamped
    down: Linear
    activation: Activation | ClampedGate

    def output_shape(self) -> tuple[int, int]:
        experts, outputs, width = self.down.weight.shape
        route = self.routing.source
        _require(
            isinstance(route, Route)
            and route.logits.shape == (1, experts)
            and (self.x.heads, *self.gate_up.weight.shape) == (1, experts, 2 * width, self.x.width),
            "the experts' shapes do not fit their input and their router",
        )
        is_gate = self.activation in GATE_ACTIVATIONS or isinstance(self.activation, ClampedGate)
        _require(is_gate, f"experts cannot gate by {self.activation}")
        return 1, outputs


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """A causal convolution of each column over the tokens. The state keeps the last inputs."""

    inputs: list[View]  # their columns, side by side
    state: RecurrentState  # [taps - 1, columns], the oldest first
    taps: Tensor  # [columns, 1, taps], as nn.Conv1d has them
    bias: Tensor | None = None
    with_silu: bool = False  # of the result

    def output_shape(self) -> tuple[int, int]:
        columns, _, taps = self.taps.shape
        _require(1 < taps <= MAX_CONV_TAPS, f"it has {taps} taps, and not 2 to {MAX_CONV_TAPS}")
        _require(
            sum(math.prod(each.shape) for each in self.inputs) == columns
            and self.state.shape == (taps - 1, columns)
            and self.taps.is_contiguous(),
            "the convolution's taps do not fit its input and its state",
        )
        _require_vector(self.bias, columns)
        return 1, columns


@dataclass(frozen=True, eq=False)
class GatedDelta(Op):
    """The gated delta rule. Each value head has a state S of [key width, value width].

    With unit queries and keys, for each token in turn:
        S *= exp(-exp(a_log) * softplus(dt + dt_bias))
        S += key^T (value - key S) * sigmoid(beta)
        out = query S / sqrt(key width)
    """

    query: View
    key: View
    value: View  # consecutive heads of it share a query and a key
    beta: View  # like `dt`, it has an element for each value head, in any shape
    dt: View
    state: RecurrentState
    a_log: Tensor
    dt_bias: Tensor

    def output_shape(self) -> tuple[int, int]:
        heads, width = self.value.shape
        _require(
            self.query.shape == self.key.shape
            and heads % self.key.heads == 0
            and math.prod(self.beta.shape) == math.prod(self.dt.shape) == heads
            and self.state.shape == (heads, self.key.width, width),
            "the delta rule's heads do not fit each other and its state",
        )
        _require_vector(self.a_log, heads)
        _require_vector(self.dt_bias, heads)
        return heads, width


def _require_vector(tensor: Tensor | None, width: int) -> None:
    if tensor is not None and (tensor.shape != (width,) or not tensor.is_contiguous()):
        raise ShapeError(f"a tensor of {list(tensor.shape)} cannot apply to a view {width} wide")


def named_fields(record: Any) -> Iterator[tuple[str, Any]]:
    """The fields of a dataclass or of a NamedTuple."""
    names = [each.name for each in fields(record)] if is_dataclass(record) else record._fields
    return ((name, getattr(record, name)) for name in names)


def find_all(kind: type[T], record: Any) -> Iterator[T]:
    """Everything of that kind in an op or a launch. It does not follow a view to its source."""
    if isinstance(record, kind):
        yield record
    elif isinstance(record, list | tuple):
        for each in record:
            yield from find_all(kind, each)
    elif isinstance(record, Op):
        yield from find_all(kind, [each for _, each in named_fields(record)])


class Program:
    """The ops in their order. The last one's value is the logits.

    With a `rope_limit`, a sequence of more tokens than that is long, in all of its positions.
    """

    def __init__(self, ops: Sequence[Op], rope_limit: int | None = None) -> None:
        self.ops, self.rope_limit = list(ops), rope_limit
        self.logits = self.ops[-1].out.flat()
        tables = [each.table for each in self.ops if isinstance(each, Embed)]
        self.vocabulary = min(map(len, tables))
        self.tensors = list(dict.fromkeys(find_all(Tensor, self.ops)))
        self.dtype: torch.dtype = tables[0].dtype
        self.device: torch.device = tables[0].device

        # States of one shape and window form a group, which has one tensor. The paged groups come
        # first, and each of them has a block table.
        states = (op.state for op in self.ops if hasattr(op, "state"))
        self.states: list[State] = list(dict.fromkeys(states))
        stored = {op.state for op in self.ops if isinstance(op, Store)}
        if any(isinstance(op, Attention) and op.state not in stored for op in self.ops):
            raise Unsupported("an Attention reads a state that no Store writes")
        if not stored:
            raise Unsupported("none of its layers has a cache of keys")
        groups: dict[tuple[Any, ...], list[State]] = {}
        for state in self.states:
            groups.setdefault(tuple(named_fields(state)), []).append(state)
        self.groups = sorted(groups.values(), key=lambda each: isinstance(each[0], RecurrentState))
        firsts = (group[0] for group in self.groups)
        self.windows = [each.window for each in firsts if isinstance(each, PagedState)]
        self.is_recurrent = len(self.windows) < len(self.groups)
        self.needs_sequence_info = self.is_recurrent or rope_limit is not None
        self.locations = {
            state: StateLocation(group, layer)
            for group, members in enumerate(self.groups)
            for layer, state in enumerate(members)
        }
