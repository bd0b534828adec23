"""The time of a MoE layer: launches, weights read, arithmetic, and two all-to-all exchanges."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError, require_choice, require_whole
from ctx2lora.placement.cost.batches import home_gpus
from ctx2lora.placement.cost.dispatch import dispatch_choices
from ctx2lora.placement.expert_dtype import WEIGHT_BYTES
from ctx2lora.placement.layouts import Floats, Ints, count_in_rows
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.traces.trace import Trace


class CardRates(NamedTuple):
    """A card's rates as its maker states them: GB/s one way, and dense TFLOP/s in 16 bits."""

    memory_bandwidth: float
    tflops: float
    narrowest_bytes: float  # of a float that it multiplies; each halving doubles the rate
    link_bandwidth: float
    network_bandwidth: float


CARDS = {
    "a100": CardRates(2039, 312, 2, 300, 25),
    "h100": CardRates(3350, 989, 1, 450, 50),
    "h200": CardRates(4800, 989, 1, 450, 50),
    "h800": CardRates(3350, 989, 1, 200, 50),
    "h20": CardRates(4000, 148, 1, 450, 50),
    "b200": CardRates(8000, 2250, 0.5, 900, 50),
    "mi300x": CardRates(5300, 1307, 1, 448, 50),
}
ASSUMED_HIDDEN, ASSUMED_INTERMEDIATE = 4096, 1536  # Qwen3-235B-A22B's
ASSUMED_GPUS_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class TimeModel:
    """Sizes default to those of the trace's model, and peak rates to the card's.

    Bandwidths are a GPU's, in GB/s: of its memory, within its node, and to other nodes. The
    defaults from `latency` on are assumptions, and have not been measured on any GPU.
    """

    card: str = "h100"
    hidden: int | None = None
    intermediate: int | None = None
    dtype: str | None = None
    nodes: int | None = None  # for the estimate alone; 1 puts more than 8 GPUs on one node
    memory_bandwidth: float | None = None
    tflops: float | None = None
    link_bandwidth: float | None = None
    network_bandwidth: float | None = None
    latency: float = 10.0  # of one exchange, in microseconds
    launch: float = 20.0  # the fixed cost of a layer's expert kernels, in microseconds
    memory_share: float = 0.8  # of the peak rate, that those kernels reach
    compute_share: float = 0.6
    tile: int = 64  # an expert's tokens are multiplied so many at a time

    def __post_init__(self) -> None:
        require_choice("card", self.card, CARDS)
        if self.dtype is not None:
            require_choice("dtype", self.dtype, WEIGHT_BYTES)
        for name in ("hidden", "intermediate", "nodes", "tile"):
            value = getattr(self, name)
            if (value is not None or name == "tile") and require_whole(name, value) > 1e9:
                raise Ctx2LoraError(f"{name} must be at most a billion")
        for name in ("memory_bandwidth", "tflops", "link_bandwidth", "network_bandwidth"):
            if (rate := getattr(self, name)) is not None and not _is_between(rate, 1e-9):
                raise Ctx2LoraError(f"{name} must be a number above 0, not {rate!r:.40}")
        for name in ("latency", "launch"):
            if not _is_between(time := getattr(self, name), 0):
                raise Ctx2LoraError(f"{name} must be a number, 0 or more, not {time!r:.40}")
        for name in ("memory_share", "compute_share"):
            if not _is_between(share := getattr(self, name), 1e-9) or share > 1:
                raise Ctx2LoraError(f"{name} must be above 0 and at most 1, not {share!r:.40}")


def _is_between(value: object, least: float) -> bool:
    return isinstance(value, Real) and least <= float(value) < math.inf


class Costs(NamedTuple):
    """The seconds that each unit of work takes."""

    read: float  # reading an expert's weights
    multiply: float  # multiplying one token by an expert
    link: float  # sending one token to a GPU of the same node
    network: float  # sending one token to another node
    expert: ExpertSize
    model: TimeModel  # with the card's rates filled in
    is_size_assumed: bool

    def expert_seconds(self, tokens: Ints) -> Floats:
        """An expert with no tokens is not read. Reading and arithmetic overlap."""
        rounded = -(-tokens // self.model.tile) * self.model.tile
        return np.where(tokens > 0, np.maximum(self.read, rounded * self.multiply), 0)

    def gpus_per_node(self, gpus: int, plan_nodes: int) -> int:
        """A plan has one node by default, so only more than one says anything of the cluster."""
        if self.model.nodes is None and plan_nodes == 1:
            return min(gpus, ASSUMED_GPUS_PER_NODE)
        return -(-gpus // (self.model.nodes or plan_nodes))


def unit_costs(given: TimeModel | None, trace: Trace) -> Costs:
    given = checked_time_model(given)
    card, known = CARDS[given.card], trace.expert_size
    hidden, intermediate = given.hidden or known.hidden, given.intermediate or known.intermediate
    is_size_assumed = not (hidden and intermediate)
    hidden, intermediate = hidden or ASSUMED_HIDDEN, intermediate or ASSUMED_INTERMEDIATE
    if (dtype := given.dtype or known.dtype) is None:
        raise Ctx2LoraError(
            "the model's experts are quantised in a way whose size is not known; give the nearest "
            f"--dtype of {', '.join(WEIGHT_BYTES)}"
        )
    expert = ExpertSize(hidden, intermediate, known.matrices, dtype)
    # Integer weights are widened to 16 bits before they are multiplied.
    operand = 2 if dtype.startswith("int") else max(WEIGHT_BYTES[dtype], card.narrowest_bytes)
    rates: dict[str, Any] = {
        "memory_bandwidth": given.memory_bandwidth or card.memory_bandwidth,
        "tflops": given.tflops or card.tflops * 2 / operand,
        "link_bandwidth": given.link_bandwidth or card.link_bandwidth,
        "network_bandwidth": given.network_bandwidth or card.network_bandwidth,
    }
    memory, tflops, link, network = rates.values()
    token_bytes = hidden * max(WEIGHT_BYTES[dtype], 2)
    return Costs(
        expert.nbytes / (memory * 1e9 * given.memory_share),
        2 * expert.weights / (tflops * 1e12 * given.compute_share),
        token_bytes / (link * 1e9),
        token_bytes / (network * 1e9),
        expert,
        replace(given, **rates),
        is_size_assumed,
    )


def checked_time_model(given: TimeModel | None) -> TimeModel:
    if not isinstance(given := given or TimeModel(), TimeModel):
        raise Ctx2LoraError(f"expected a TimeModel, not {type(given).__name__}")
    return given


def share_seconds(physical: Ints, shape: tuple[int, ...], costs: Costs) -> Floats:
    """The time of each GPU's experts, [batches, GPUs], in a layer of the `shape` [GPUs, width].

    `physical` is the physical expert of each choice, [batches, size, k].
    """
    tokens = count_in_rows(physical, math.prod(shape)).reshape(len(physical), *shape)
    seconds: Floats = costs.model.launch / 1e6 + costs.expert_seconds(tokens).sum(2)
    return seconds


def exchange_seconds(physical: Ints, shape: tuple[int, ...], nodes: int, costs: Costs) -> Floats:
    """For each batch, the time to send the tokens to their experts and to fetch the results."""
    (gpus, width), (batches, size, _) = shape, physical.shape
    if gpus == 1:
        return np.zeros(batches)
    targets = np.sort((physical // width).astype(np.int32), axis=2)
    homes = home_gpus(batches, size, gpus).astype(np.int32)[:, :, None]
    node_of = np.arange(gpus, dtype=np.int32) // costs.gpus_per_node(gpus, nodes)
    # A token goes once to each other GPU that it needs. Way 0 is none, 1 a link, 2 the network.
    is_sent = (np.diff(targets, axis=2, prepend=-1) != 0) & (targets != homes)
    way = is_sent.view(np.int8) << (node_of[targets] != node_of[homes])
    tokens = [count_in_rows(3 * end + way, 3 * gpus) for end in (homes, targets)]
    ports = np.maximum(*tokens).reshape(batches, gpus, 3) * [0, costs.link, costs.network]
    seconds: Floats = 2 * (costs.model.latency / 1e6 + ports.max((1, 2)))
    return seconds


def estimated_parts(layout: Ints, batches: Ints, dispatch: str, nodes: int, costs: Costs) -> Floats:
    """The experts' time and the exchanges', [2, layers, batches]. Both wait for the slowest GPU.

    `batches` is [batches, size, layers, k].
    """
    seconds = np.empty((2, len(layout), len(batches)))
    for number, layer in enumerate(layout):
        physical = dispatch_choices(batches[:, :, number], layer, dispatch, nodes)
        seconds[0, number] = share_seconds(physical, layer.shape, costs).max(1)
        seconds[1, number] = exchange_seconds(physical, layer.shape, nodes, costs)
    return seconds


def estimated_seconds(
    layout: Ints, batches: Ints, dispatch: str, nodes: int, costs: Costs
) -> Floats:
    """Each layer's mean time over the batches."""
    seconds: Floats = estimated_parts(layout, batches, dispatch, nodes, costs).sum(0).mean(1)
    return seconds
