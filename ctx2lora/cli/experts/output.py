"""What the `experts` commands print."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ctx2lora.cli.console import as_text, console, notice, print_json, print_table

if TYPE_CHECKING:
    from ctx2lora.placement import Plan, Trace


Row = Mapping[str, Any]


def print_scores(scores: Mapping[str, Row], basis: str) -> None:
    from ctx2lora.placement.plans.scoring import BASES

    columns = {
        "imbalance": "imbalance",
        "imbalance_p99": "p99",
        "lower_bound": "lower bound",
        "time_ms": "time, ms",
        "gpu_copies": "other GPUs per token",
        "node_copies": "other nodes per token",
    }
    first = next(iter(scores.values()))
    shown = [key for key in columns if first[key] is not None]
    print_table(
        ["layout", "slots", *(columns[key] for key in shown)],
        ([name, s["slots"], *(f"{s[key]:.4f}" for key in shown)] for name, s in scores.items()),
    )
    requests = "" if first["gpu_copies"] is None else f" Requests: {first['requests']}."
    console().print(f"{BASES[basis]}{requests} Batches: {first['batches']}.")


def print_scores_as_json(
    scores: Mapping[str, Row], by_size: Sequence[Row], device: str | None
) -> None:
    def own_part(row: Row, name: str) -> Row:
        own = {key: row[key][name] for key in ("imbalance", "time_ms", "expert_ms") if key in row}
        if row.get("measured"):
            own["measured"] = {**own_part(row["measured"], name), "device": device}
        return {**row, **own}

    print_json(
        {
            name: {**each, "batch_sizes": [own_part(row, name) for row in by_size]}
            for name, each in scores.items()
        }
    )


def print_times(rows: Sequence[Row], layers: int, gpus: int | None = None) -> None:
    """With `gpus`, a batch's size is also given for each GPU."""
    from ctx2lora.placement.reports.verdict import best_times
    from ctx2lora.placement.reports.wording import milliseconds, source, tokens

    def cells(row: Row) -> list[object]:
        kind = row["phase"] + ", one label" * row["by_label"] + ", resampled" * row["drawn"]
        sizes = [row["batch_size"], *([tokens(row["batch_size"] / gpus)] if gpus else [])]
        times = best_times(row)
        figures = (
            f"{milliseconds(ms)} ({row['imbalance'][name]:.2f})" for name, ms in times.items()
        )
        return [kind, *sizes, *figures, source(row, layers)]

    if rows:
        sizes = ["tokens", "for each GPU"] if gpus else ["tokens"]
        print_table(["routing", *sizes, *rows[0]["time_ms"], "times"], map(cells, rows))
        console().print("A layout's cell has its ms, and in brackets its imbalance.", style="dim")


def print_assumptions(assumptions: Sequence[str]) -> None:
    for each in assumptions:
        console().print(f"  - {each}", soft_wrap=True)


def print_report(found: Mapping[str, Any]) -> None:
    from ctx2lora.placement.reports import wording

    out, answer, skew = console(), found["answer"], found["skew"]
    out.print(wording.verdict(found), style="bold", soft_wrap=True)
    print_assumptions([*found["setup"]["assumptions"], wording.regimes(found)])
    print_times(found["range"], len(found["trace"]["layers"]), found["setup"]["gpus"])
    for question, text in wording.answers(found).items():
        out.print(f"{question} {text}", soft_wrap=True)
    for engine, each in found["loading"].items():
        text = f"For {found['setup']['slots']} slots and --format {engine}: {each['flags']}. "
        text += each["warning"] or ""
        out.print(as_text(text.rstrip()), soft_wrap=True)
    print_scores(found["layouts"], answer["basis"])
    hottest = skew["hottest_over_mean"]
    out.print(
        f"A layer's hottest expert: {fmean(hottest):.1f}x the mean, up to {max(hottest):.1f}x"
    )
    for name, key, meaning in (
        ("coactivation", "excess", "Pairs of experts that are often chosen together"),
        ("layer_to_layer", "guessed", "Choices guessed from the layer before"),
        ("token_to_token", "reused", "Experts that the next token uses again"),
    ):
        if each := found[name]:
            share, chance = fmean(each[key]), fmean(each["chance"])
            out.print(f"{meaning}: {share:.0%} ({chance:.0%} with no such pattern)")
    if phases := found["prefill_to_decode"]:
        out.print(f"Correlation of prefill and decode loads: {fmean(phases['overall']):.2f}")
    if found["labels"]:
        odd = max(found["labels"], key=lambda label: label["distance_to_all"])
        out.print(
            as_text(
                f"The label that differs most: {odd['label']!r}, with "
                f"{odd['distance_to_all']:.0%} of its load on other experts"
            )
        )


def print_plan(
    plan: "Plan",
    trace: "Trace",
    current: "Plan | None",
    output: Path,
    file_format: str,
    dispatch: str,
    as_json: bool,
) -> None:
    from ctx2lora.placement.plans.engine_flags import (
        ENGINES,
        ignoring,
        loading_flags,
        other_dispatch,
    )
    from ctx2lora.placement.plans.plan import moves_between

    spare, moves = plan.slots - plan.experts, moves_between(current, plan, trace)
    architecture, usage = plan.export_info.architecture, ""
    if file_format in ENGINES:
        flags = loading_flags(file_format, plan.gpus, spare, dispatch, shlex.quote(str(output)))
        usage = f"Give {ENGINES[file_format].name}: {flags}"
        if spare and (warning := other_dispatch(file_format, dispatch, plan.nodes, architecture)):
            notice(warning)
        if limit := ENGINES[file_format].limit:
            if not ignoring(file_format, architecture):  # or saving has said so
                notice(limit)
        elif architecture is None and ENGINES[file_format].models:
            lacks_drafts = file_format == "tensorrt-llm" and not plan.export_info.other_layers
            notice(
                "The engine silently ignores a plan for a model that is not on its list. --model "
                f"checks that{', and adds the rows that MTP needs' * lacks_drafts}."
            )
    if as_json:
        facts = {name: getattr(plan, name) for name in ("gpus", "slots", "experts", "model_layers")}
        print(json.dumps(facts | {"layers": plan.layers, "moves": moves, "output": str(output)}))
        return
    moved = "" if moves is None else f" In all layers, {moves} slots get a new expert."
    print(
        as_text(
            f"Wrote {output}: {plan.slots} slots on {plan.gpus} GPUs, for {len(plan.layers)} MoE "
            f"layers of the model's {plan.model_layers}, from layer {plan.layers[0]}.{moved} "
            f"{usage}".rstrip()
        )
    )


def print_replay(result: Mapping[str, Any]) -> None:
    print_table(
        ["rank", "predicted load", "load", "experts, ms", "exchange and waiting, ms"],
        (
            [rank, *(f"{value:,.1f}" for value in figures.values())]
            for rank, figures in enumerate(result["ranks"])
        ),
    )
    console().print(
        f"For one batch through all layers, over {result['transport']}, back end "
        f"{result['backend']}. Imbalance: {result['predicted_imbalance']:.3f} predicted, "
        f"{result['time_imbalance']:.3f} in time. Outputs are within "
        f"{result['relative_error']:.1g} of one process's."
    )
