"""From a program to the launches of a back end. All fusing happens here.

1. Each pattern that the back end lists replaces a few ops by one launch. Other ops run alone.
2. The tokens that need no logits are dropped, once no state is left to write.
3. Each value gets a buffer, which a later value reuses once its last reader has run.
4. A product may stay unfinished if only fused launches read it, since on a GPU they add up planes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from ctx2lora_kernels.step import program as ops
from ctx2lora_kernels.step.program import Op, Program, Unsupported, View, find_all

O = TypeVar("O", bound=Op)  # noqa: E741

MAX_GROUPED = 3  # projections in one launch
LOGITS_BUFFER = 0  # the caller supplies this one


class EmbedNorm(NamedTuple):
    """embedded = table[token id] * scale; normed = norm(embedded)"""

    table: Tensor
    scale: float
    placeholders: ops.Placeholders | None
    embedded: View
    norm: ops.RmsNorm | None = None
    normed: View | None = None


class GroupedLinear(NamedTuple):
    """Projections of one input, whose sites are consecutive."""

    x: View
    linears: list[ops.Linear]
    outs: list[View]
    in_fp32: bool


class AddNorm(NamedTuple):
    """sum = residual + scale * branch_norm(sigmoid(gate) * branch + addend); normed = norm(sum)"""

    residual: View
    branch: View
    gate: View | None
    addend: View | None
    branch_norm: ops.RmsNorm | None
    scale: float
    sum: View
    norm: ops.RmsNorm | None = None
    normed: View | None = None
    drops_tokens: bool = False  # `normed` gets only the tokens whose logits are wanted


class RopeStore(NamedTuple):
    """Norms and rotates the query into `out`, and the key into the state, beside the value."""

    key: View
    value: View
    key_norm: ops.RmsNorm | None
    rotary: ops.Rotary | None
    state: ops.PagedState
    query: View | None = None
    query_norm: ops.RmsNorm | None = None
    query_rotary: ops.Rotary | None = None  # it differs from `rotary` only in its growth
    out: View | None = None


class GatedActivation(NamedTuple):
    """out = activation(gate) * up_norm(up), for each head of the views"""

    gate: View
    up: View
    activation: ops.Activation | None
    out: View
    up_norm: ops.RmsNorm | None = None


class Alone(NamedTuple):
    op: Op
    out: View


class DropTokens(NamedTuple):
    """Keeps the rows of these values, and of all later ones, whose logits are wanted."""

    values: list[View]


Launch = EmbedNorm | GroupedLinear | AddNorm | RopeStore | GatedActivation | Alone | DropTokens


class Buffer(NamedTuple):
    """Memory for one value at a time, with a row for each token."""

    columns: int
    is_fp32: bool  # if not, it has the model's dtype


class Lowered(NamedTuple):
    launches: list[Launch]
    dead_after: list[list[Op]]  # for each launch, the values that no later one needs
    buffers: list[Buffer]
    buffer_index: dict[Op, int]  # of each value that a launch reads or writes
    read_as_planes: set[Op]  # the projections whose readers can all add up their planes


class Matcher:
    """What the patterns ask about a program. An op that is `taken` belongs to a launch."""

    def __init__(self, program: Program) -> None:
        self.ops = program.ops
        self.positions = {op: position for position, op in enumerate(self.ops)}
        self.taken: set[Op] = set()
        self.readers: dict[Op, list[Op]] = defaultdict(list)
        for op in self.ops:
            for view in find_all(View, op):
                self.readers[view.source].append(op)

    def is_private(self, view: View) -> bool:
        """Whether the view is all of a value that only one op reads."""
        return view.is_whole and len(self.readers[view.source]) == 1

    def inner(self, view: object, kind: type[O]) -> O | None:
        """The op behind a view, if it is of that kind and nothing else needs its value."""
        if not isinstance(view, View) or not isinstance(op := view.source, kind):
            return None
        return op if view == op.out and self.is_private(view) and op not in self.taken else None


class Match(NamedTuple):
    launch: Launch
    at: Op  # the launch runs where this op stood
    replaced: Sequence[Op | None]


Pattern = Callable[[Op, Matcher], Match | None]


def _is_whole_row(view: object) -> bool:
    return isinstance(view, View) and view.is_whole and view.heads == 1


def _weighted_norm(view: View, matcher: Matcher) -> ops.Norm | None:
    norm = matcher.inner(view, ops.Norm)
    return norm if norm and norm.norm.weight is not None else None


def embed_with_norm(op: Op, matcher: Matcher) -> Match | None:
    if isinstance(op, ops.Embed):
        return Match(EmbedNorm(op.table, op.scale, op.placeholders, op.out), op, [op])
    if not isinstance(op, ops.Norm) or op.norm.weight is None or not _is_whole_row(op.x):
        return None
    embed = op.x.source
    if not isinstance(embed, ops.Embed) or embed in matcher.taken:
        return None
    launch = EmbedNorm(embed.table, embed.scale, embed.placeholders, op.x, op.norm, op.out)
    return Match(launch, embed, [embed, op])


def add_with_norm(op: Op, matcher: Matcher) -> Match | None:
    """OLMo 2 norms only the branch, so one of the two norms is enough."""
    norm = op if isinstance(op, ops.Norm) else None
    if norm and (norm.norm.weight is None or not _is_whole_row(norm.x)):
        return None
    add, total = (norm.x.source, norm.x) if norm else (op, op.out)
    if not isinstance(add, ops.Add) or add in matcher.taken or not isinstance(add.y, View):
        return None

    # Each optional step is peeled off the branch, from the outside in.
    branch, scale, addend, gate = add.y, 1.0, None, None
    scaled = matcher.inner(branch, ops.Multiply)
    if scaled and isinstance(scaled.y, float):
        branch, scale = scaled.x, scaled.y
    else:
        scaled = None
    if normed := _weighted_norm(branch, matcher):
        branch = normed.x
    summed = matcher.inner(branch, ops.Add)
    if summed and isinstance(summed.y, View):
        branch, addend = summed.x, summed.y
    else:
        summed = None
    gated = matcher.inner(branch, ops.Multiply)
    sigmoid = matcher.inner(gated and gated.y, ops.Activate)
    if gated and sigmoid and sigmoid.activation == "sigmoid" and sigmoid.columns == 1:
        branch, gate = gated.x, sigmoid.x
    else:
        gated = sigmoid = None

    terms = [view for view in (add.x, branch, addend) if view]
    fits = all(view.shape == total.shape for view in terms)
    if not (fits and (norm or normed) and all(map(_is_whole_row, filter(None, (*terms, gate))))):
        return None
    branch_norm = normed.norm if normed else None
    launch = AddNorm(add.x, branch, gate, addend, branch_norm, scale, total)
    launch = launch._replace(norm=norm.norm, normed=norm.out) if norm else launch
    return Match(launch, add, [op, add, scaled, normed, summed, gated, sigmoid])


def _before_rope(view: View, matcher: Matcher) -> tuple[View, ops.Norm | None, ops.Rope | None]:
    """Peels rope(norm(x)), either of which may be missing."""
    rope = matcher.inner(view, ops.Rope)
    # The GPU holds the turning features in two halves, and a pair must not lie across them.
    if rope and not (rope.rotary.in_pairs and len(rope.rotary.inv_freq) % 2):
        view = rope.x
    else:
        rope = None
    if norm := _weighted_norm(view, matcher):
        view = norm.x
    return view, norm, rope


def _turn_alike(first: ops.Rotary | None, second: ops.Rotary | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.inv_freq is second.inv_freq and first.in_pairs == second.in_pairs


def rope_with_store(op: Op, matcher: Matcher) -> Match | None:
    if not isinstance(op, ops.Store):
        return None
    key, key_norm, rope = _before_rope(op.key, matcher)
    rotary = rope.rotary if rope else None
    launch = RopeStore(key, op.value, key_norm.norm if key_norm else None, rotary, op.state)

    # The query of the attention that follows comes along, if it turns as the key does. The launch
    # writes a whole value, so a query that is only some columns of one stays where it is.
    attention = matcher.ops[matcher.positions[op] + 1]
    if isinstance(attention, ops.Attention) and attention.state is op.state:
        query, norm, query_rope = _before_rope(attention.query, matcher)
        query_rotary = query_rope.rotary if query_rope else None
        if attention.query.is_whole and _turn_alike(query_rotary, rotary):
            launch = launch._replace(
                query=query,
                query_norm=norm.norm if norm else None,
                query_rotary=query_rotary,
                out=attention.query,
            )
            return Match(launch, op, [op, key_norm, rope, norm, query_rope])
    return Match(launch, op, [op, key_norm, rope])


def activation_with_multiply(op: Op, matcher: Matcher) -> Match | None:
    if not isinstance(op, ops.Multiply) or not isinstance(op.y, View) or op.y.shape != op.x.shape:
        return None
    activate, norm = matcher.inner(op.x, ops.Activate), _weighted_norm(op.y, matcher)
    activate = activate if activate and activate.activation != "softcap" else None
    gate, up, out = activate.x if activate else op.x, norm.x if norm else op.y, op.out
    if gate.is_dense and up.is_dense and not norm:
        gate, up, out = gate.flat(), up.flat(), out.flat()
    activation = activate.activation if activate else None
    launch = GatedActivation(gate, up, activation, out, norm.norm if norm else None)
    return Match(launch, op, [activate, norm, op])


def grouped_projections(op: Op, matcher: Matcher) -> Match | None:
    if not isinstance(op, ops.Project):
        return None
    group = [op]
    while len(group) < MAX_GROUPED:
        before = matcher.ops[matcher.positions[group[0]] - 1]
        if not isinstance(before, ops.Project) or before.linear.site + 1 != group[0].linear.site:
            break
        if (before.x, before.in_fp32) != (op.x, op.in_fp32):
            break
        group.insert(0, before)
    linears, outs = [each.linear for each in group], [each.out for each in group]
    return Match(GroupedLinear(op.x, linears, outs, op.in_fp32), op, group)


PATTERNS = (
    embed_with_norm,
    grouped_projections,
    add_with_norm,
    rope_with_store,
    activation_with_multiply,
)


class Capabilities(NamedTuple):
    """What a back end can launch."""

    name: str
    patterns: Sequence[Pattern]
    alone: tuple[type[Op], ...]  # the ops that it can run unfused
    # Whether its attention can go on with single tokens of a prompt. If not, all tokens go as far
    # as the last projection.
    drops_tokens_early: bool


def lower(program: Program, backend: Capabilities) -> Lowered:
    matcher = Matcher(program)
    launches = _drop_tokens(_fuse(matcher, backend), backend)
    dead_after = _find_dead_values(launches, program.logits.source)
    buffers, index = _assign_buffers(launches, dead_after, _values_in_logits(matcher))
    return Lowered(launches, dead_after, buffers, index, _find_planes(launches))


def _fuse(matcher: Matcher, backend: Capabilities) -> list[Launch]:
    """Patterns start from their last op, so the walk goes backwards and the longest match wins."""
    launches: dict[Op, Launch] = {}
    for op in reversed(matcher.ops):
        if op in matcher.taken:
            continue
        if match := next(filter(None, (each(op, matcher) for each in backend.patterns)), None):
            launches[match.at] = match.launch
            matcher.taken.update(filter(None, match.replaced))
        elif isinstance(op, backend.alone):
            launches[op] = Alone(op, op.out)
        else:
            raise Unsupported(f"the {backend.name} has no kernel for the op {type(op).__name__}")
    return [launches[op] for op in matcher.ops if op in launches]


def _plane_operands(launch: Launch) -> list[str]:
    """The fields that a launch can read as planes."""
    match launch:
        case AddNorm():
            return ["branch"]
        case RopeStore():
            return ["query", "key", "value"]
        case GatedActivation():
            return ["gate", "up"]
        case Alone(op=ops.Norm()):
            return ["op"]
    return []


def _find_planes(launches: list[Launch]) -> set[Op]:
    as_planes: set[Op] = set()
    finished: set[Op] = set()
    for launch in launches:
        for name, operand in ops.named_fields(launch):
            if isinstance(launch, GroupedLinear) and name == "outs":
                continue
            for view in find_all(View, operand):
                (as_planes if name in _plane_operands(launch) else finished).add(view.source)
    return {op for op in as_planes - finished if isinstance(op, ops.Project)}


def _values(record: object) -> list[Op]:
    """The values that launches read or write, in their order."""
    return list(dict.fromkeys(view.source for view in find_all(View, record)))


def _drop_tokens(launches: list[Launch], backend: Capabilities) -> list[Launch]:
    def needs_all_tokens(launch: Launch) -> bool:
        if isinstance(launch, Alone):
            return isinstance(launch.op, ops.Conv | ops.GatedDelta)
        return isinstance(launch, RopeStore)

    def needs_only_its_operands(launch: Launch) -> bool:
        kinds = ops.Norm, ops.Arithmetic, ops.Activate
        is_simple = isinstance(launch, Alone) and isinstance(launch.op, kinds)
        return is_simple or isinstance(launch, GatedActivation)

    if backend.drops_tokens_early:
        cut = 1 + max(i for i, each in enumerate(launches) if needs_all_tokens(each))
    else:
        cut = max(i for i, each in enumerate(launches) if isinstance(each, GroupedLinear))
        if not all(map(needs_only_its_operands, launches[cut + 1 :])):
            raise Unsupported(f"the {backend.name} takes only arithmetic after the last projection")
    before, after = launches[:cut], launches[cut:]
    written = set(_values(before))
    kept = [op.out for op in _values(after) if op in written]
    if isinstance(last := before[-1], AddNorm) and kept == [last.normed]:
        return [*before[:-1], last._replace(drops_tokens=True), *after]
    return [*before, DropTokens(kept), *after]


def _values_in_model_dtype(launches: list[Launch]) -> set[Op]:
    """What goes into or comes out of a product is rounded, as it is in transformers.

    Everything else stays fp32: the residual stream, and the scores of routers and gates.
    """
    rounded: set[Op] = set()
    scores: set[Op] = set()
    for launch in launches:
        match launch:
            case GroupedLinear():
                rounded.update(_values(launch.x if launch.in_fp32 else launch))
            case RopeStore() | GatedActivation() | Alone(op=ops.Attention() | ops.Experts()):
                rounded.update(_values(launch))
            case Alone(op=ops.Conv() | ops.GatedDelta()):
                rounded.update(_values(launch))
            case Alone(op=ops.Route()):
                scores.update(_values(launch))
            case AddNorm(gate=View() as gate):
                scores.add(gate.source)
    return rounded - scores


def _find_dead_values(launches: list[Launch], logits: Op) -> list[list[Op]]:
    last_use = {op: position for position, each in enumerate(launches) for op in _values(each)}
    dead_after: list[list[Op]] = [[] for _ in launches]
    for op, position in last_use.items():
        if op is not logits:
            dead_after[position].append(op)
    return dead_after


def _values_in_logits(matcher: Matcher) -> list[Op]:
    """The logits, and the values before them that are scaled or capped in place to save memory."""
    values = [op := matcher.ops[-1]]
    while isinstance(op, ops.Activate | ops.Multiply) and matcher.is_private(op.x):
        values.append(op := op.x.source)
    return values


def _in_place(launch: Launch) -> dict[Op, View]:
    """An output, and the input that it may replace, because the launch reads that first."""
    match launch:
        case AddNorm():
            return {launch.sum.source: launch.residual}
        case GatedActivation() if launch.gate.source is not launch.up.source:
            return {launch.out.source: launch.gate}
        case RopeStore(query=View() as query, out=View() as out):
            if query.source not in (launch.key.source, launch.value.source):
                return {out.source: query}
    return {}


def _assign_buffers(
    launches: list[Launch], dead_after: list[list[Op]], in_logits: list[Op]
) -> tuple[list[Buffer], dict[Op, int]]:
    """Writing in place, and reusing what was freed last, keeps a step in the processor's cache."""
    buffers = [Buffer(in_logits[0].columns, is_fp32=True)]
    index = dict.fromkeys(in_logits, LOGITS_BUFFER)
    rounded = _values_in_model_dtype(launches)
    free: dict[Buffer, list[int]] = defaultdict(list)
    for launch, dead in zip(launches, map(list, dead_after), strict=True):
        for op in (op for op in _values(launch) if op not in index):
            buffer = Buffer(op.columns, is_fp32=op not in rounded)
            old = _in_place(launch).get(op)
            if old and old.is_whole and old.source in dead and buffers[index[old.source]] == buffer:
                index[op] = index[old.source]
                dead.remove(old.source)
                continue
            if not free[buffer]:
                free[buffer].append(len(buffers))
                buffers.append(buffer)
            index[op] = free[buffer].pop()
        for op in dead:
            if index[op] != LOGITS_BUFFER:
                free[buffers[index[op]]].append(index[op])
    return buffers, index
