"""The report's answers in words, the same on the page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from ctx2lora.placement.reports.verdict import PLAN, WORTH_SAVING
from ctx2lora.placement.traces.records import PHASES

Found = Mapping[str, Any]


def verdict(found: Found) -> str:
    decided = found["verdict"]
    decode, prefill = (_change(found, regime) for regime in PHASES)
    effect = f"{decode[0]} MoE time in decode{decode[1]} and {prefill[0]} in prefill{prefill[1]}"
    if decided["pays_from"] is None:
        if slots := _slots_that_would_pay(found):
            return (
                f"Worth doing only with more spare slots: as it is, it takes {effect}, so ask "
                f"again with --slots {slots}."
            )
        return f"Not worth doing at any batch size: it takes {effect}."
    sizes = f"from {tokens(decided['pays_from'])}"
    if decided["pays_until"] == decided["pays_from"]:
        sizes = f"only at {tokens(decided['pays_from'])}"
    elif decided["pays_until"] is not None:
        sizes += f" to {tokens(decided['pays_until'])}"
    unit = "token" if (decided["pays_until"] or decided["pays_from"]) == 1 else "tokens"
    here = ", as measured here" if found["setup"]["measured_on"] else ""
    return (
        f"Worth doing {sizes} {unit} for each GPU{here}: it takes {effect}, and {_choice(decided)}."
    )


def tokens(per_gpu: float) -> str:
    return f"{per_gpu:,.0f}" if per_gpu >= 10 else f"{per_gpu:.2g}"


def source(row: Found, layers: int) -> str:
    """Where a row's times come from."""
    if not (measured := row.get("measured")):
        return "estimated"
    return "measured" + f" on {measured['layers']} of {layers} layers" * (
        measured["layers"] < layers
    )


def regimes(found: Found) -> str:
    decode, prefill = (
        tokens(found["verdict"][each]["batch_size"] / found["setup"]["gpus"]) for each in PHASES
    )
    return (
        f"Decode means {decode} tokens in a step for each GPU, and prefill {prefill}. Our plan is "
        f"for {found['answer']['timed_batch_size']:,} on all GPUs together (--batch-size), and "
        f"lowers the {found['setup']['objective']} (--objective)."
    )


def _change(found: Found, regime: str) -> tuple[str, str]:
    """The change of time in words, and a mark for an estimate among measured times."""
    figures = found["verdict"][regime]
    saved, is_odd = (
        figures["time_saved_share"],
        found["setup"]["measured_on"] and not figures["is_measured"],
    )
    words = (
        "the same" if abs(saved) < 0.005 else f"{abs(saved):.0%} {'less' if saved > 0 else 'more'}"
    )
    return words, " (estimated)" if is_odd else ""


def _choice(decided: Found) -> str:
    leads = {regime: decided[regime]["plan_over_eplb_share"] for regime in PHASES}
    if decided["layout"] == PLAN:
        regime = max(PHASES, key=leads.__getitem__)
        if leads[regime] < WORTH_SAVING:
            return "only there does our plan beat the engine's own EPLB"
        return f"our plan beats the engine's own EPLB by {leads[regime]:.0%} in {regime}"
    rank = "faster than" if min(leads.values()) <= -WORTH_SAVING else "as good as"
    return f"the engine's own EPLB is {rank} our plan, so switch that on"


def _slots_that_would_pay(found: Found) -> int | None:
    by_size = {row["batch_size"]: row["time_ms"] for row in found["range"]}
    for regime in PHASES:
        now = by_size[found["verdict"][regime]["batch_size"]][found["answer"]["present"]]
        best = found["spare_slots"][f"best_in_{regime}"]
        is_faster = best[f"{regime}_ms"] <= now * (1 - WORTH_SAVING)
        if is_faster and best["slots"] > found["setup"]["slots"]:
            return int(best["slots"])
    return None


def answers(found: Found) -> dict[str, str]:
    first, decided = {}, found["verdict"]
    if decided["layout"] != PLAN and decided["pays_from"] is not None:
        spare = found["setup"]["slots"] - found["trace"]["experts"]
        first["How is EPLB switched on?"] = (
            f"Give vLLM --enable-eplb --eplb-config.num_redundant_experts {spare}, or SGLang "
            f"--enable-eplb --ep-num-redundant-experts {spare}."
        )
    return first | {
        "How uneven is the load?": _imbalance(found),
        "Do spare slots pay?": _spare_slots(found),
        "How much must move?": _moves(found),
        "Is the trace long enough?": _length(found),
        "Has the load drifted?": _drift(found),
    }


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _imbalance(found: Found) -> str:
    answer, eplb = found["answer"], found["layouts"][found["verdict"]["eplb"]]
    present = "present" if answer["present"] == "current" else answer["present"]
    where = (
        f"In batches of {size:,} tokens, the" if (size := found["setup"]["batch_size"]) else "The"
    )
    text = (
        f"{where} busiest GPU has {answer['present_imbalance']:.2f}x the mean load under the "
        f"{present} layout, {eplb['imbalance']:.2f}x under EPLB and "
        f"{answer['plan_imbalance']:.2f}x under our plan."
    )
    if answer["basis"] == "seen":
        text += (
            " That is on the routing that they were made from; expect less gain on other routing."
        )
    return text


def _spare_slots(found: Found) -> str:
    spare, (fewest, *others) = found["spare_slots"], found["spare_slots"]["tried"]
    if not others:
        return "There is no room for more."

    def in_regime(regime: str) -> str:
        best, key = spare[f"best_in_{regime}"], f"{regime}_ms"
        if best == fewest:
            return f"Not in {regime}: use --slots {fewest['slots']}."
        gain, memory = 1 - best[key] / fewest[key], format_bytes(best["gpu_bytes"])
        return (
            f"In {regime}, --slots {best['slots']} takes an estimated {gain:.0%} less time than "
            f"{fewest['slots']}, for {memory} on each GPU."
        )

    return " ".join(map(in_regime, PHASES))


def _moves(found: Found) -> str:
    text = (
        f"{found['answer']['moves']:,} of the "
        f"{found['setup']['slots'] * len(found['trace']['layers']):,} experts in all layers' "
        f"slots, or {format_bytes(found['moves']['bytes'])}."
    )
    if few := found["moves"]["limited"]:
        text += (
            f" With --max-moves {few['max_moves']}, {few['moves']:,} move, for "
            f"an imbalance of {few['imbalance']:.2f}x."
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
