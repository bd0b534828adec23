"""What the `experts` commands print."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ctx2lora.cli.console import as_text, console, notice, print_table

if TYPE_CHECKING:
    from ctx2lora.placement import Plan, Trace


def print_scores(scores: Mapping[str, Mapping[str, Any]], basis: str) -> None:
    from ctx2lora.placement.planner.scoring import BASES

    columns = {
        "imbalance": "imbalance",
        "imbalance_p99": "p99",
        "lower_bound": "lower bound",
        "gpu_copies": "to other GPUs",
        "node_copies": "to other nodes",
    }
    first = next(iter(scores.values()))
    shown = [key for key in columns if first[key] is not None]
    print_table(
        ["layout", "slots", *(columns[key] for key in shown)],
        ([name, s["slots"], *(f"{s[key]:.4f}" for key in shown)] for name, s in scores.items()),
    )
    requests = "" if first["gpu_copies"] is None else f" Requests: {first['requests']}."
    console().print(f"{BASES[basis]}{requests} Batches: {first['batches']}.")


def print_report(found: Mapping[str, Any]) -> None:
    out, answer, setup, skew = console(), found["answer"], found["setup"], found["skew"]
    out.print(
        f"On {setup['gpus']} GPUs the {answer['present']} layout gives the busiest one "
        f"{answer['present_imbalance']:.2f}x the mean load, so they wait for "
        f"{answer['idle_share']:.0%} of expert time. The plan gives it "
        f"{answer['plan_imbalance']:.2f}x, which would save {answer['saved_share']:.0%}.",
        style="bold",
    )
    print_scores(found["layouts"], answer["basis"])
    if rows := found["batch_sizes"]:
        print_table(
            ["batches", "tokens", *found["layouts"]],
            (
                ["of one label" if row["by_label"] else "mixed", row["batch_size"]]
                + [f"{value:.3f}" for value in row["imbalance"].values()]
                for row in rows
            ),
        )
    hottest = skew["hottest_over_mean"]
    out.print(
        f"A layer's hottest expert: {fmean(hottest):.1f}x the mean, up to {max(hottest):.1f}x"
    )
    for name, key, meaning in (
        ("coactivation", "excess", "Pairs of experts beyond chance"),
        ("layer_to_layer", "guessed", "Choices guessed from the layer before"),
        ("token_to_token", "reused", "Experts that the next token uses again"),
    ):
        if each := found[name]:
            out.print(f"{meaning}: {fmean(each[key]):.0%} (control {fmean(each['chance']):.0%})")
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
    from ctx2lora.placement.planner.plans import moves_between

    spare, moves = plan.slots - plan.experts, moves_between(current, plan, trace)
    if file_format == "sglang" and spare and dispatch == "even":
        notice("With an all-to-all back end SGLang picks the nearest copy; see --dispatch nearest.")
    if as_json:
        facts = {name: getattr(plan, name) for name in ("gpus", "slots", "experts", "model_layers")}
        print(json.dumps(facts | {"layers": plan.layers, "moves": moves, "output": str(output)}))
        return
    usage = {
        "sglang": f"Give it to SGLang as --init-expert-location, with "
        f"--ep-num-redundant-experts {spare}.",
        "tensorrt-llm": "Give it to TensorRT-LLM as moe_config.load_balancer.",
        "vllm-ascend": "Give it to vllm-ascend as eplb_config.expert_map_path.",
    }
    moved = "" if moves is None else f" It moves {moves} experts."
    print(
        as_text(
            f"Wrote {output}: {plan.slots} slots on {plan.gpus} GPUs, for {len(plan.layers)} MoE "
            f"layers of {plan.model_layers}, from layer {plan.layers[0]}.{moved} "
            f"{usage.get(file_format, '')}".rstrip()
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
