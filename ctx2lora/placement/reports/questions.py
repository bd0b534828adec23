"""What an operator asks before changing a layout, each answered by plans made for the purpose."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.cost.dispatch import loads_from_counts
from ctx2lora.placement.cost.time_model import Costs
from ctx2lora.placement.plans.engine_flags import ENGINES, ignoring, loading_flags, other_dispatch
from ctx2lora.placement.plans.plan import Plan, layout_for, moves_between, rows_for
from ctx2lora.placement.plans.plan_files import load_shares
from ctx2lora.placement.plans.planning import PlanOptions, plan_with_effort
from ctx2lora.placement.plans.scoring import Score
from ctx2lora.placement.reports.verdict import WORTH_SAVING
from ctx2lora.placement.traces.records import PHASES
from ctx2lora.placement.traces.trace import Trace, split

# Plans that are only compared with each other get this share of the usual effort.
TRIAL_EFFORT = 0.05
REDUNDANT_PER_GPU = (0, 1, 2, 4)
# Doubling the trace should remove less than this much of the excess load.
SETTLED = 0.05


@dataclass
class Questions:
    known: Trace
    options: PlanOptions
    plan: Plan
    costs: Costs
    score: Callable[[Plan], Score]
    regime_ms: Callable[[Plan], dict[str, float]]  # its estimated time in decode and in prefill

    def _trial(self, trace: Trace, **changes: Any) -> Plan:
        options = self.options._replace(**{"slots": self.plan.slots} | changes)
        return plan_with_effort(trace, self.plan.gpus, options, TRIAL_EFFORT)

    def spare_slots(self) -> dict[str, Any]:
        gpus, experts, rows = self.plan.gpus, self.plan.experts, []
        least = experts + -experts % gpus
        sizes = {least + gpus * n for n in REDUNDANT_PER_GPU if gpus * n <= experts}
        for slots in sorted(sizes | {self.plan.slots}):
            with suppress(Ctx2LoraError):  # a GPU would have more positions than there are experts
                result = self.score(trial := self._trial(self.known, slots=slots, max_moves=None))
                memory = (
                    (slots - experts) / gpus * len(self.known.layers) * self.costs.expert.nbytes
                )
                figures = {"imbalance": result.imbalance, "time_ms": result.time_ms}
                rows.append({"slots": slots, "gpu_bytes": round(memory), **figures})
                rows[-1] |= {f"{regime}_ms": ms for regime, ms in self.regime_ms(trial).items()}

        def fewest_that_do(key: str) -> dict[str, Any]:
            enough = min(row[key] for row in rows) / (1 - WORTH_SAVING)
            return next(row for row in rows if row[key] <= enough)

        by_regime = {f"best_in_{each}": fewest_that_do(f"{each}_ms") for each in PHASES}
        return {"best": fewest_that_do("time_ms"), "tried": rows} | by_regime

    def moves(self, present: Plan) -> dict[str, Any]:
        count = moves_between(present, self.plan, self.known) or 0
        answer: dict[str, Any] = {"bytes": round(count * self.costs.expert.nbytes), "limited": None}
        limit = max(self.plan.slots - present.slots, 0) + max(self.plan.slots // 8, 2)
        if self.options.max_moves is None and count > limit * len(self.known.layers):
            with suppress(Ctx2LoraError):  # the present layout cannot start such a plan
                few = self._trial(self.known, current=present, max_moves=limit)
                result = self.score(few)
                answer["limited"] = {
                    "max_moves": limit,
                    "moves": moves_between(present, few, self.known),
                    "imbalance": result.imbalance,
                    "time_ms": result.time_ms,
                }
        return answer

    def length(self, phase: str, basis: str) -> dict[str, Any]:
        """Whether a plan from half of the trace is as good as one from all of it."""
        choices = self.known.counts(phase).sum(1).mean()
        answer = {"is_enough": None, "least_error": float(np.sqrt(self.plan.gpus / choices))}
        if basis == "seen" or (halves := split(self.known, phase, 2)) is None:
            return answer
        half, whole = (
            float(np.mean([self.score(self._trial(t, max_moves=None)).imbalance for t in traces]))
            for traces in (halves, [self.known])
        )
        margin = SETTLED * max(half - 1, 0.1)
        # If more data gives a clearly worse plan, the comparison shows only noise.
        is_enough = None if whole - half > 2 * margin else half - whole <= margin
        return answer | {"is_enough": is_enough, "from_half": half, "from_all": whole}

    def loading(self) -> dict[str, Any]:
        made, dispatch, answer = self.plan, self.options.dispatch, {}
        architecture, spare = made.export_info.architecture, made.slots - made.experts
        for engine in ENGINES:
            ignored = ignoring(engine, architecture)
            warnings = [ENGINES[engine].limit or ignored]
            if spare and not ignored:
                warnings.append(other_dispatch(engine, dispatch, made.nodes, architecture))
            flags = loading_flags(engine, made.gpus, spare, dispatch, ENGINES[engine].file)
            answer[engine] = {"flags": flags, "warning": " ".join(filter(None, warnings)) or None}
        return answer


def drift(current: Plan | None, trace: Trace, phase: str, dispatch: str) -> dict[str, Any] | None:
    """Measures drift on the mean load, which leaves out the noise of single batches."""
    if current is None:
        return None

    def imbalance(load: Any) -> float:
        loads = np.concatenate(
            [
                loads_from_counts(counts[None], layer, dispatch, current.nodes)
                for counts, layer in zip(load, layout_for(current, trace), strict=True)
            ]
        )
        return float((loads.max(1) / np.maximum(loads.mean(1), 1e-300)).mean())

    now = trace.counts(phase)
    answer = {"imbalance_now": imbalance(now), "imbalance_then": None, "moved_share": None}
    if current.origin is None or current.origin.shares is None:
        return answer
    then, now = current.origin.shares[rows_for(current, trace)], load_shares(now)
    moved = np.abs(now - then).sum() / (now + then).sum()
    return answer | {"imbalance_then": imbalance(then), "moved_share": float(moved)}
