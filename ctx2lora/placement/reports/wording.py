"""The report's answers in words, the same on the page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from ctx2lora.placement.reports.verdict import LARGEST_DECODE, PLAN, WORTH_SAVING
from ctx2lora.placement.traces.records import PHASES

Found = Mapping[str, Any]


def verdict(found: Found) -> str:
    trial = _slots_that_save_more(found)
    sentences = [_at_these_slots(found, more_slots_pay=trial is not None)]
    if trial is not None:
        saved = (_saved_by(found, trial, each, found["answer"]["present"]) for each in PHASES)
        decode, prefill = map(_in_words, saved)
        sentences.append(
            f"More slots save more: with --slots {trial['slots']}, our plan takes an estimated "
            f"{decode} in decode and {prefill} in prefill."
        )
    return " ".join(sentences)


def _at_these_slots(found: Found, more_slots_pay: bool) -> str:
    decided = found["verdict"]
    decode, prefill = (_change(found, regime) for regime in PHASES)
    subject = "our plan" if decided["layout"] == PLAN else "EPLB"
    effect = f"{subject} takes {decode[0]} MoE time in decode{decode[1]}"
    effect += f" and {prefill[0]} in prefill{prefill[1]}"
    if needs_eplb := found["answer"]["present"] == decided["eplb"]:
        effect += ", compared with EPLB"
    if decided["pays_from"] is None:
        if more_slots_pay:
            return f"Worth doing only with more spare slots: {effect}."
        if needs_eplb:
            return f"Switch on EPLB, since the experts do not divide among the GPUs: {effect}."
        return f"Not worth doing at any batch size: {effect}."
    if _fails_at_the_named_size(decided):
        return f"Not worth doing at your batch size: {effect}. It pays {_sizes(found)}."
    return f"Worth doing {_sizes(found)}: {effect}{_choice(found)}."


def _fails_at_the_named_size(decided: Found) -> bool:
    named = decided["named_regime"]
    return named is not None and decided[named]["time_saved_share"] < WORTH_SAVING


def _sizes(found: Found) -> str:
    first, last = found["verdict"]["pays_from"], found["verdict"]["pays_until"]
    if last is None:
        sizes = f"from {_with_unit(first)}"
    else:
        sizes = (
            f"only at {_with_unit(first)}"
            if first == last
            else f"from {tokens(first)} to {_with_unit(last)}"
        )
    return f"{sizes} for each GPU" + (", as measured here" if found["setup"]["measured_on"] else "")


def _with_unit(per_gpu: float) -> str:
    return "1 token" if per_gpu == 1 else f"{tokens(per_gpu)} tokens"


def tokens(per_gpu: float) -> str:
    return f"{per_gpu:,.0f}" if per_gpu >= 10 else f"{per_gpu:.2g}"


def source(row: Found, layers: int) -> str:
    """Where a row's times come from."""
    if not (measured := row.get("measured")):
        return "estimated"
    count = measured["layers"]
    return f"measured on {count} of {layers} layers" if count < layers else "measured"


def regimes(found: Found) -> str:
    decode, prefill = (
        found["verdict"][each]["batch_size"] / found["setup"]["gpus"] for each in PHASES
    )
    phases = {row["phase"] for row in found["range"]}
    routing = f"the routing of {min(phases)}" if found["trace"]["top_k"] else "the same counts"
    shared = f" Both have {routing}."
    if len(phases) > 1:
        shared = f" Steps of over {LARGEST_DECODE} for each GPU use the trace's prefill tokens."
    return (
        f"Decode means {_with_unit(decode)} in a step for each GPU, and prefill {tokens(prefill)}."
        f"{shared} Our plan was made for steps of {found['answer']['timed_batch_size']:,} tokens "
        f"in all (--batch-size), and lowers the {found['setup']['objective']} (--objective)."
    )


def _change(found: Found, regime: str) -> tuple[str, str]:
    """The change of time in words, and a mark for an estimate among measured times."""
    figures = found["verdict"][regime]
    is_odd = found["setup"]["measured_on"] and not figures["is_measured"]
    return _in_words(figures["time_saved_share"]), " (estimated)" if is_odd else ""


def _in_words(saved: float) -> str:
    return (
        "the same" if abs(saved) < 0.005 else f"{abs(saved):.0%} {'less' if saved > 0 else 'more'}"
    )


def _choice(found: Found) -> str:
    decided = found["verdict"]
    leads = {regime: decided[regime]["plan_over_eplb_share"] for regime in PHASES}
    if decided["layout"] != PLAN:
        rank = "slower" if min(leads.values()) <= -WORTH_SAVING else "no better"
        return f". With the same slots, our plan is {rank}, so switch on the engine's own EPLB"
    if found["answer"]["present"] == decided["eplb"]:
        return ""
    regime = max(PHASES, key=leads.__getitem__)
    if leads[regime] < WORTH_SAVING:
        return ", which is no better than EPLB but keeps to --max-moves"
    return f", and it beats the engine's own EPLB by {leads[regime]:.0%} in {regime}"


def _saved_by(found: Found, trial: Found, regime: str, against: str) -> float:
    size = found["verdict"][regime]["batch_size"]
    times = next(row["time_ms"] for row in found["range"] if row["batch_size"] == size)
    return float(1 - trial[f"{regime}_ms"] / times[against])


def _slots_that_save_more(found: Found) -> Found | None:
    """A trial with more slots that is clearly faster in one regime, and not slower in the other."""
    for trial in (found["spare_slots"][f"best_in_{regime}"] for regime in PHASES):
        rivals = found["answer"]["present"], found["verdict"]["layout"]
        gains = [min(_saved_by(found, trial, each, rival) for rival in rivals) for each in PHASES]
        is_better = max(gains) >= WORTH_SAVING and min(gains) > -WORTH_SAVING
        if is_better and trial["slots"] > found["setup"]["slots"]:
            return dict(trial)
    return None


def answers(found: Found) -> dict[str, str]:
    first, decided = {}, found["verdict"]
    pays = decided["pays_from"] is not None and not _fails_at_the_named_size(decided)
    if (pays and decided["layout"] != PLAN) or found["answer"]["present"] == decided["eplb"]:
        slots = (_slots_that_save_more(found) or found["setup"])["slots"]
        spare = slots - found["trace"]["experts"]
        first["How is EPLB switched on?"] = (
            f"Give vLLM --enable-eplb --eplb-config.num_redundant_experts {spare}, or SGLang "
            f"--enable-eplb --ep-num-redundant-experts {spare}."
        )
        if slots != found["setup"]["slots"]:
            first["How is EPLB switched on?"] += f" To time EPLB so, add --slots {slots} here."
    return first | {
        "How uneven is the load?": _imbalance(found),
        "Do spare slots pay?": _spare_slots(found),
        "How much must move for our plan?": _moves(found),
        "Is the trace long enough?": _length(found),
        "Has the load drifted?": _drift(found),
    }


def format_bytes(count: float) -> str:
    if 0 < count < 1e6:
        return "under 1 MB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _imbalance(found: Found) -> str:
    answer, eplb = found["answer"], found["layouts"][found["verdict"]["eplb"]]
    present = "present" if answer["present"] == "current" else answer["present"]
    where = (
        f"In batches of {size:,} tokens, the" if (size := found["setup"]["batch_size"]) else "The"
    )
    before = f"under the {present} layout, {eplb['imbalance']:.2f}x " * (
        present != found["verdict"]["eplb"]
    )
    text = (
        f"{where} busiest GPU has {answer['present_imbalance']:.2f}x the mean load {before}under "
        f"EPLB and {answer['plan_imbalance']:.2f}x under our plan."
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
