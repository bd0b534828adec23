"""Whether rebalancing pays, over the whole range of batches that an engine runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ctx2lora.placement.cost.batches import LARGEST_TIMED_SIZE
from ctx2lora.placement.plans.scoring import Step
from ctx2lora.placement.traces.trace import Trace

PLAN = "plan"
# A smaller part of the time is within the estimate's own error.
WORTH_SAVING = 0.05
# These count the tokens in a step for each GPU.
PER_GPU = tuple(2**power for power in range(12))
TYPICAL_DECODE, LARGEST_DECODE = 128, 256

Row = Mapping[str, Any]


class Range(NamedTuple):
    steps: list[Step]
    regimes: dict[str, Step]  # the step that stands for "decode", and the one for "prefill"
    named: str | None  # the regime whose batch size the user gave


def range_of_batches(
    trace: Trace, gpus: int, phase: str, is_phase_given: bool, batch_size: int | None
) -> Range:
    """A step has the routing of its own regime, if the trace has that and the user chose none.

    A batch size that the user gives stands for its regime.
    """

    def regime_of(size: int) -> str:
        return "decode" if size <= LARGEST_DECODE * gpus else "prefill"

    def step(size: int) -> Step:
        has_own = regime_of(size) in trace.phases and not is_phase_given
        return Step(size, regime_of(size) if has_own else phase)

    sizes = [count * gpus for count in PER_GPU if count * gpus <= LARGEST_TIMED_SIZE]
    typical = {"decode": min(TYPICAL_DECODE * gpus, sizes[-1]), "prefill": sizes[-1]}
    named = None
    if batch_size is not None:
        named = "prefill" if is_phase_given and phase == "prefill" else regime_of(batch_size)
        typical[named] = batch_size
    steps = [step(size) for size in sorted({*sizes, *typical.values()})]
    return Range(steps, {regime: step(size) for regime, size in typical.items()}, named)


def best_times(row: Row) -> Mapping[str, float]:
    """Each layout's milliseconds: the measured ones if the row has them, or else the estimates."""
    times: Mapping[str, float] = (row.get("measured") or row)["time_ms"]
    return times


def saved_share(row: Row, layout: str, against: str) -> float:
    times = best_times(row)
    return float(1 - times[layout] / times[against])


def decide(
    rows: Sequence[Row], batches: Range, present: str, eplb: str, gpus: int, limits_moves: bool
) -> dict[str, Any]:
    """EPLB needs no file and follows the load by itself, so our plan has to be clearly faster."""
    by_size = {row["batch_size"]: row for row in rows}
    typical = {regime: by_size[step.size] for regime, step in batches.regimes.items()}
    leads = [saved_share(row, PLAN, eplb) for row in typical.values()]
    best = PLAN if max(leads) >= WORTH_SAVING and min(leads) > -WORTH_SAVING else eplb
    # Experts that do not divide among the GPUs need EPLB anyway, and it takes no limit on moves.
    if best == present or limits_moves:
        best = PLAN
    measured = [row for row in rows if row.get("measured")]
    compared = (
        measured + [row for row in typical.values() if row not in measured] if measured else rows
    )
    first, last = _last_paying_run(
        sorted(compared, key=lambda row: row["batch_size"]), best, present
    )
    return {
        "layout": best,
        "eplb": eplb,
        "named_regime": batches.named,
        "pays_from": first and first / gpus,
        "pays_until": last and last / gpus,
    } | {
        regime: {
            "batch_size": row["batch_size"],
            "time_saved_share": saved_share(row, best, present),
            "plan_over_eplb_share": saved_share(row, PLAN, eplb),
            "is_measured": bool(row.get("measured")),
        }
        for regime, row in typical.items()
    }


def _last_paying_run(rows: Sequence[Row], layout: str, present: str) -> tuple[Any, Any]:
    """Its first size, and its last unless it goes on to the end. Both are None if nothing pays."""
    pays = [saved_share(row, layout, present) >= WORTH_SAVING for row in rows]
    if not any(pays):
        return None, None
    first = last = max(index for index, each in enumerate(pays) if each)
    while first > 0 and pays[first - 1]:
        first -= 1
    return rows[first]["batch_size"], None if pays[-1] else rows[last]["batch_size"]
