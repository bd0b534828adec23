"""The time of a MoE layer: weights read, arithmetic, and two all-to-all exchanges."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from ctx2lora.errors import Ctx2LoraError, require_choice, require_whole
from ctx2lora.placement.cost.batches import home_gpus
from ctx2lora.placement.expert_dtype import WEIGHT_BYTES
from ctx2lora.placement.layouts import Floats, Ints, count_in_rows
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
ASSUMED_LATENCY = 10.0


@dataclass(frozen=True, kw_only=True)
class TimeModel:
    """Sizes default to those of the trace's model, and rates to the card's.

    Bandwidths are a GPU's, in GB/s: of its memory, within its node, and to other nodes.
    """

    card: str = "h100"
    hidden: int | None = None
    intermediate: int | None = None
    dtype: str | None = None
    memory_bandwidth: float | None = None
    tflops: float | None = None
    link_bandwidth: float | None = None
    network_bandwidth: float | None = None
    latency: float = ASSUMED_LATENCY  # of one exchange, in microseconds

    def __post_init__(self) -> None:
        require_choice("card", self.card, CARDS)
        if self.dtype is not None:
            require_choice("dtype", self.dtype, WEIGHT_BYTES)
        for name in ("hidden", "intermediate"):
            if getattr(self, name) is not None and require_whole(name, getattr(self, name)) > 1e9:
                raise Ctx2LoraError(f"{name} must be at most a billion")
        for name in ("memory_bandwidth", "tflops", "link_bandwidth", "network_bandwidth"):
            if (rate := getattr(self, name)) is not None and not _is_between(rate, 1e-9):
                raise Ctx2LoraError(f"{name} must be a number above 0, not {rate!r:.40}")
        if not _is_between(self.latency, 0):
            raise Ctx2LoraError(f"latency must be a number, 0 or more, not {self.latency!r:.40}")


def _is_between(value: object, least: float) -> bool:
    return isinstance(value, Real) and least <= float(value) < math.inf


class Costs(NamedTuple):
    """The seconds that each unit of work takes."""

    read: float  # reading an expert's weights
    multiply: float  # multiplying one token by an expert
    link: float  # sending one token to a GPU of the same node
    network: float  # sending one token to another node
    latency: float
    expert_bytes: float
    assumptions: str

    def expert_seconds(self, tokens: Ints) -> Floats:
        """An expert with no tokens is not read. Reading and arithmetic overlap."""
        return np.where(tokens > 0, np.maximum(self.read, tokens * self.multiply), 0)


def unit_costs(given: TimeModel | None, trace: Trace) -> Costs:
    if not isinstance(given := given or TimeModel(), TimeModel):
        raise Ctx2LoraError(f"expected a TimeModel, not {type(given).__name__}")
    card, model = CARDS[given.card], trace.model
    hidden = given.hidden or (model.hidden if model else None)
    intermediate = given.intermediate or (model.intermediate if model else None)
    guess = "" if hidden and intermediate else " The size is assumed; --model gives the real one."
    hidden, intermediate = hidden or ASSUMED_HIDDEN, intermediate or ASSUMED_INTERMEDIATE
    if (dtype := given.dtype or (model.dtype if model else "bfloat16")) is None:
        raise Ctx2LoraError(
            "the model's experts are quantised in a way whose size is not known; give the nearest "
            f"--dtype of {', '.join(WEIGHT_BYTES)}"
        )
    weights = hidden * intermediate * (model.matrices if model else 3)
    # Integer weights are widened to 16 bits before they are multiplied.
    operand = 2 if dtype.startswith("int") else max(WEIGHT_BYTES[dtype], card.narrowest_bytes)
    memory = given.memory_bandwidth or card.memory_bandwidth
    tflops = given.tflops or card.tflops * 2 / operand
    link = given.link_bandwidth or card.link_bandwidth
    network = given.network_bandwidth or card.network_bandwidth
    token_bytes = hidden * max(WEIGHT_BYTES[dtype], 2)
    return Costs(
        weights * WEIGHT_BYTES[dtype] / (memory * 1e9),
        2 * weights / (tflops * 1e12),
        token_bytes / (link * 1e9),
        token_bytes / (network * 1e9),
        given.latency / 1e6,
        weights * WEIGHT_BYTES[dtype],
        f"Times are estimates for the MoE layers alone, with experts of {hidden} x {intermediate} "
        f"in {dtype}, at {memory:g} GB/s and {tflops:g} TFLOP/s, {link:g} GB/s within a node and "
        f"{network:g} between nodes, and {given.latency:g} µs an exchange.{guess}",
    )


def layer_seconds(physical: Ints, shape: tuple[int, ...], nodes: int, costs: Costs) -> Floats:
    """The time of each batch in one layer, whose layout has the `shape` [GPUs, width].

    `physical` is the physical expert of each choice, [batches, size, k]. Every GPU waits for the
    slowest in each of three parts: sending the tokens, the experts, and sending the results back.
    """
    (gpus, width), (batches, size, _) = shape, physical.shape
    tokens = count_in_rows(physical, gpus * width).reshape(batches, gpus, width)
    seconds: Floats = costs.expert_seconds(tokens).sum(2).max(1)
    if gpus == 1:
        return seconds
    # A token goes once to each other GPU that it needs.
    targets = np.sort(physical // width, axis=2)
    homes = np.broadcast_to(home_gpus(batches, size, gpus)[:, :, None], targets.shape)
    is_sent = (np.diff(targets, axis=2, prepend=-1) != 0) & (targets != homes)
    is_far = targets // (gpus // nodes) != homes // (gpus // nodes)
    ports = [
        count_in_rows(end, gpus, is_sent * price).max(1)
        for end in (homes, targets)
        for price in (~is_far * costs.link, is_far * costs.network)
    ]
    seconds += 2 * (costs.latency + np.max(ports, 0))
    return seconds
