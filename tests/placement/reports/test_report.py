import json
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from traces import records, steps, write_archive

from ctx2lora.placement import Plan, TimeModel, Trace, plan, report, score
from ctx2lora.placement.plans.scoring import Step
from ctx2lora.placement.reports import patterns, verdict, wording
from ctx2lora.placement.reports.questions import Questions


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_opens_with_the_answer_stands_alone_and_keeps_text_as_text(tmp_path):
    label = '<script>alert("{{ 1 }}")</script> $x^$ 中文'
    requests = [r | {"dataset": label} if r["dataset"] == "a" else r for r in records(16)]
    members = {f"{n}.json": json.dumps(r).encode() for n, r in enumerate(requests)}
    path = write_archive(tmp_path / "a.tar", members | {"<iframe>.json": b"?"})
    found = report(Trace.load(path, skip_damaged=True), 4, batch_size=8, html=tmp_path / "a.html")
    page = Page(tmp_path / "a.html")
    assert page.tags.isdisjoint({"script", "iframe", "link"})
    assert label in page.text
    assert "<iframe>.json" in page.text
    assert len(page.links) == 9
    assert all(link.startswith("data:image/png") for link in page.links)
    assert page.text.index(wording.verdict(found)) < page.text.index("What this assumes")
    assert found["layouts"]["plan"]["requests"] == 4
    assert json.loads(json.dumps(found, allow_nan=False)) == found


def test_the_answer_is_what_plan_and_score_give(train, test):
    current = plan(train, 4, method="round-robin")
    found = report(train, 4, slots=16, test=test, current=current, max_moves=6)
    made = plan(train, 4, slots=16, current=current, max_moves=6)
    assert found["answer"]["present_imbalance"] == score(current, test).imbalance
    assert found["answer"]["plan_imbalance"] == score(made, test).imbalance
    assert [row["batch_size"] for row in found["batch_sizes"]] == [8, 32, 128, 8, 32]


def test_a_layout_in_force_from_the_same_trace_leaves_nothing_to_save(train):
    found = report(train, 4, slots=16, current=plan(train, 4, slots=16))
    assert found["answer"]["saved_share"] == pytest.approx(0)
    assert (found["layouts"]["plan"]["basis"], found["layouts"]["plan"]["requests"]) == (
        "remade",
        6,
    )


def test_counts_alone_give_a_page(tmp_path):
    found = report(Trace.from_counts([[9, 1, 1, 1, 0]]), 2, slots=6, html=tmp_path / "a.html")
    assert found["skew"]["hottest_over_mean"] == [3.75]
    assert "flatters" in Page(tmp_path / "a.html").text


def test_patterns_find_what_was_planted_and_no_more(tmp_path):
    """Layers 0 and 1 are independent. Layer 2 has fixed pairs, which layer 3 repeats and a request
    never changes."""
    random, requests = np.random.default_rng(0), []
    for number in range(40):
        ids = np.argsort(random.random((120, 4, 8)))[:, :, :2]
        ids[:, 2] = ids[:, 3] = 2 * (number % 4) + np.arange(2)
        fields = {"prefill_steps": steps(ids[:20]), "decode_steps": steps(ids[20:])}
        requests.append(fields | {"dataset": str(number % 2)})
    trace = Trace.load(write_archive(tmp_path / "a.tar", requests))
    pairs = patterns.coactivation(trace, "decode")
    assert pairs["excess"] == pytest.approx([0.03, 0.03, 6 / 7, 6 / 7], abs=0.03)
    assert pairs["pairs"][0]["lift"] == pytest.approx(7)
    guessed = patterns.layer_to_layer(trace, "decode")["guessed"]
    assert guessed[[0, 2]] == pytest.approx([0.25, 1], abs=0.02)
    assert guessed[1] < 0.4  # chance, from only 20 requests
    reuse = patterns.token_to_token(trace, "decode")
    assert reuse["reused"] == pytest.approx([0.25, 0.25, 1, 1], abs=0.02)
    assert reuse["chance"] == pytest.approx([0.25] * 4, abs=0.01)
    assert patterns.prefill_to_decode(trace)["own"] == pytest.approx([0, 0, 1, 1], abs=0.2)
    assert patterns.labels(trace, "decode")[0]["distances"] == pytest.approx([0, 0.5], abs=0.03)


def test_the_first_screen_answers_an_operators_questions(train, test, tmp_path):
    model = TimeModel(hidden=100, intermediate=10)
    found = report(train, 4, slots=16, test=test, time_model=model, html=tmp_path / "a.html")
    answer, made = found["answer"], plan(train, 4, slots=16, time_model=model)
    assert answer["plan_time_ms"] == score(made, test, time_model=model).time_ms
    assert found["moves"]["bytes"] == answer["moves"] * 6000
    tried = {row["slots"]: row["gpu_bytes"] for row in found["spare_slots"]["tried"]}
    assert tried == {12: 0, 16: 2 * 6000, 20: 4 * 6000}
    assert found["length"]["is_enough"] is not None
    first = Page(tmp_path / "a.html").text.partition("Layouts")[0]
    for words in (
        "What this assumes",
        "EPLB",
        "spare slots",
        "must move",
        "long enough",
        "drifted",
    ):
        assert words in first
    assert "--ep-num-redundant-experts 4" in first


def test_the_default_batch_size_counts_once_it_is_named():
    trace = Trace.from_counts([[50, 20, 20, 10]])
    named, unnamed = report(trace, 2, batch_size=32), report(trace, 2)
    assert [each["verdict"]["decode"]["batch_size"] for each in (named, unnamed)] == [32, 256]


def test_less_load_is_not_called_a_saving_where_time_rises():
    trace = Trace.from_counts([[50, 20, 20, 10]])
    few, many = (report(trace, 2, slots=6, batch_size=size) for size in (16, 4096))
    assert min(few["answer"]["saved_share"], many["answer"]["saved_share"]) > 0.2
    assert few["answer"]["time_saved_share"] < 0 < many["answer"]["time_saved_share"]
    assert few["verdict"]["decode"]["batch_size"] == 16
    assert wording.verdict(few).startswith("Not worth doing at your batch size: ")
    assert ". It pays from " in wording.verdict(few)
    assert "more MoE time in decode" in wording.verdict(few)
    assert 16 < 2 * few["verdict"]["pays_from"] <= 4096


def test_skewed_counts_on_a_cluster_are_worth_it_with_no_options():
    counts = np.random.default_rng(0).lognormal(5, 1, (2, 64))
    found = report(trace := Trace.from_counts(counts), 16)
    assert wording.verdict(found).startswith("Worth doing from ")
    advice = wording.verdict(found).partition(" More slots save more: ")[0]
    assert advice.endswith("no better, so switch on the engine's own EPLB.")
    assert (found["setup"]["nodes"], "2 nodes of 8" in found["setup"]["time_model"]) == (1, True)
    assert "one node" in report(trace, 16, time_model=TimeModel(nodes=1))["setup"]["time_model"]
    size = found["verdict"]["prefill"]["batch_size"]
    before, after = (
        score(plan(trace, 16, method=method), trace, batch_size=size).time_ms
        for method in ("contiguous", "eplb")
    )
    assert found["verdict"]["prefill"]["time_saved_share"] == pytest.approx(1 - after / before)


@pytest.mark.parametrize(
    ("counts", "start"),
    [([50] * 8, "Not worth doing at any"), ([500] + [10] * 7, "Worth doing only with more spare")],
)
def test_a_no_holds_for_any_number_of_slots(counts, start):
    assert wording.verdict(report(Trace.from_counts([counts]), 4)).startswith(start)


@pytest.mark.parametrize(
    ("eplb", "ours", "words"),
    [
        (
            [1, 1, 0.8],
            [0.9, 0.97, 0.6],
            "from 4 tokens for each GPU: our plan takes 3% less",
        ),
        ([1, 1, 0.8], [0.9, 0.97, 0.6], "it beats the engine's own EPLB by 25% in prefill."),
        ([1, 0.8, 0.8], [1, 0.9, 0.6], "our plan is slower, so switch on the engine's own EPLB."),
        ([0.9, 0.9, 1], [0.9, 0.88, 1], "from 1 to 2 tokens for each GPU: EPLB takes 10% less"),
        ([0.9, 1, 1], [0.9, 1, 1], "only at 1 token for each GPU"),
    ],
)
def test_the_verdict(eplb, ours, words):
    rows = [
        {"batch_size": size, "time_ms": {"now": 1, "eplb": theirs, "plan": own}}
        for size, theirs, own in zip((8, 16, 32), eplb, ours, strict=True)
    ]
    regimes = {"decode": Step(16, "decode"), "prefill": Step(32, "prefill")}
    decided = verdict.decide(rows, verdict.Range([], regimes, None), "now", "eplb", 8, False)
    trial = {"slots": 8, "decode_ms": 1, "prefill_ms": 1}
    found = {"verdict": decided, "range": rows, "answer": {"present": "now"}}
    found["setup"] = {"measured_on": None, "slots": 8}
    found["spare_slots"] = {"best_in_decode": trial, "best_in_prefill": trial}
    assert words in wording.verdict(found)


def test_the_verdict_names_spare_slots_a_limit_on_moves_and_a_cluster_that_needs_eplb():
    trace = Trace.from_counts([[900, 800, *range(20, 34)]])
    found = report(trace, 8)
    slots = found["spare_slots"]["best_in_decode"]["slots"]
    assert f"with --slots {slots}, our plan takes an estimated" in wording.verdict(found)
    assert f"redundant_experts {slots - 16}," in wording.answers(found)["How is EPLB switched on?"]
    limited = wording.verdict(report(trace, 8, max_moves=2))
    assert limited.partition(" More slots save more: ")[0].endswith("keeps to --max-moves.")
    assert wording.verdict(report(Trace.from_counts([[5] * 5]), 2, slots=6)).startswith("Switch on")


def test_a_named_batch_has_the_routing_of_its_regime(train):
    plain, named = (report(train, 4, batch_size=size)["range"][-1] for size in (32, 8192))
    assert (named["phase"], named["time_ms"]["eplb"]) == ("prefill", plain["time_ms"]["eplb"])


def test_drift_is_measured_from_the_load_that_the_plan_was_made_for(tmp_path):
    plan(Trace.from_counts([[40, 30, 20, 10]]), 2).save(tmp_path / "a.json")
    now, current = Trace.from_counts([[40, 10, 20, 30]]), Plan.load(tmp_path / "a.json")
    expected = {"imbalance_then": 1, "imbalance_now": 1.4, "moved_share": 0.2}
    assert report(now, 2, current=current)["drift"] == pytest.approx(expected)
    assert report(now, 2, current=Plan(current.layout, 2))["drift"]["moved_share"] is None


@pytest.mark.parametrize(
    ("from_half", "from_all", "is_enough"),
    [(1.5, 1.49, True), (1.5, 1.4, False), (1.44, 1.53, None)],
)
def test_a_trace_whose_half_does_better_is_not_called_long_enough(from_half, from_all, is_enough):
    trace = Trace.from_counts([[[50, 20, 20, 10 + step]] for step in range(16)])
    imbalances = iter([from_half, from_half, from_all])
    questions = SimpleNamespace(
        known=trace,
        plan=SimpleNamespace(gpus=2),
        score=lambda _: SimpleNamespace(imbalance=next(imbalances)),
        _trial=lambda *_, **__: None,
    )
    assert Questions.length(questions, trace.phases[0], "unseen")["is_enough"] is is_enough
