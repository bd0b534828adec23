"""The report's answers in words, the same on the page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from ctx2lora.placement.reports.questions import WORTH_SAVING

Found = Mapping[str, Any]


def verdict(found: Found) -> str:
    answer, size = found["answer"], found["answer"]["timed_batch_size"]
    saved = answer["time_saved_share"]
    if saved >= WORTH_SAVING:
        return f"Worth doing: about {saved:.0%} less MoE time at {size:,} tokens a batch."
    change = f"about {-saved:.0%} more" if saved <= -WORTH_SAVING else "about the same"
    return f"Not worth doing: {change} MoE time at {size:,} tokens a batch."


def answers(found: Found) -> dict[str, str]:
    return {
        "Is it worth doing?": _worth(found),
        "Do spare slots pay?": _spare_slots(found),
        "How much must move?": _moves(found),
        "Is the trace long enough?": _length(found),
        "Has the load drifted?": _drift(found),
    }


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _worth(found: Found) -> str:
    answer = found["answer"]
    present = "present" if answer["present"] == "current" else answer["present"]
    before, after, saved = (
        answer[k] for k in ("present_imbalance", "plan_imbalance", "saved_share")
    )
    change = f", which cuts it by {saved:.0%}" if saved >= 0.005 else ""
    text = (
        f"The busiest GPU has {before:.2f}x the mean load under the {present} layout, and "
        f"{after:.2f}x under the plan{change}. A batch takes about "
        f"{milliseconds(answer['present_time_ms'])} ms now, and "
        f"{milliseconds(answer['plan_time_ms'])} ms with it."
    )
    if answer["basis"] == "seen":
        text += " That is on the routing it was made from; expect less on other routing."
    if answer["time_saved_share"] >= WORTH_SAVING:
        return text
    for row in mixed_batches(found):
        gain = 1 - row["time_ms"]["plan"] / row["time_ms"][answer["present"]]
        if gain >= WORTH_SAVING and row["batch_size"] > answer["timed_batch_size"]:
            text += f" It pays at {row['batch_size']:,} tokens, by {gain:.0%}."
            break
    return text + (" Try --objective time." if found["setup"]["objective"] == "load" else "")


def mixed_batches(found: Found) -> list[Mapping[str, Any]]:
    rows = [row for row in found["batch_sizes"] if not row["by_label"]]
    return sorted(rows + found["drawn_batch_sizes"], key=lambda row: row["batch_size"])


def _spare_slots(found: Found) -> str:
    best, (fewest, *others) = found["spare_slots"]["best"], found["spare_slots"]["tried"]
    spare = best["slots"] - found["trace"]["experts"]
    if best != fewest:
        gain = 1 - best["time_ms"] / fewest["time_ms"]
        return (
            f"{spare} do (--slots {best['slots']}): {gain:.0%} less time than {fewest['slots']} "
            f"slots, for {format_bytes(best['gpu_bytes'])} on each GPU."
        )
    if not others:
        return "There is no room for more."
    more = others[0]
    return (
        f"Not at this batch size: use --slots {best['slots']}. With {more['slots']}, time changes "
        f"by {more['time_ms'] / best['time_ms'] - 1:+z.0%} and spare copies take "
        f"{format_bytes(more['gpu_bytes'])} on each GPU."
    )


def _moves(found: Found) -> str:
    text = (
        f"{found['answer']['moves']:,} of the "
        f"{found['setup']['slots'] * len(found['trace']['layers']):,} experts in all layers' "
        f"slots, or {format_bytes(found['moves']['bytes'])}."
    )
    if few := found["moves"]["limited"]:
        text += (
            f" With --max-moves {few['max_moves']}, {few['moves']:,} move, for "
            f"{few['imbalance']:.2f}x and {milliseconds(few['time_ms'])} ms."
        )
    return text


def _length(found: Found) -> str:
    length = found["length"]
    if length["is_enough"] is None:
        return (
            "Unknown: it has too few requests or steps to test that. Chance alone puts a GPU's "
            f"mean load off by {length['least_error']:.1%} or more."
        )
    return (
        f"{'Yes' if length['is_enough'] else 'No, record more'}. On unseen batches a plan from "
        f"half of it gives {length['from_half']:.3f}x, and one from all {length['from_all']:.3f}x."
    )


def _drift(found: Found) -> str:
    if (drift := found["drift"]) is None:
        return "To see that, give the plan in force as --current."
    now = f"{drift['imbalance_now']:.2f}x"
    if drift["moved_share"] is None:
        return (
            f"On the trace's mean load, the plan in force gives the busiest GPU {now}. Its file "
            "does not hold the load that it was made for."
        )
    return (
        f"{drift['moved_share']:.0%} of it falls on other experts than when the plan in force was "
        f"made. On the mean load, its peak went from {drift['imbalance_then']:.2f}x to {now}."
    )
