"""Where MoE experts sit on GPUs. The manual shows which names are public.

traces/ reads recorded routing into a `Trace`. cost/ says what a layout would cost on it, search/
finds cheap layouts, and plans/ turns one into a `Plan` that engines load. reports/ explains the
result. All of it is NumPy: only recording, measuring and replaying run a model or a kernel.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ctx2lora.placement.cost.time_model import TimeModel
from ctx2lora.placement.plans.plan import Plan
from ctx2lora.placement.plans.planning import plan
from ctx2lora.placement.plans.rebalancing import rebalance_experts
from ctx2lora.placement.plans.scoring import Score, score
from ctx2lora.placement.reports.reporting import report
from ctx2lora.placement.traces.trace import Trace

if TYPE_CHECKING:
    from ctx2lora.placement.plans.replaying import replay
    from ctx2lora.placement.traces.recording import record

__all__ = [
    "Plan",
    "Score",
    "TimeModel",
    "Trace",
    "plan",
    "rebalance_experts",
    "record",
    "replay",
    "report",
    "score",
]

# These import torch, so they are loaded on first use.
_HOMES = {"record": "traces.recording", "replay": "plans.replaying"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
