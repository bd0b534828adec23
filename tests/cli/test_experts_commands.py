import json
import subprocess
import sys

import pytest
from engine_traces import write_config
from tiny_models import tiny_model, word_tokenizer
from traces import records, write_archive

from ctx2lora.placement import Plan, Trace
from ctx2lora.placement.reports import wording


@pytest.fixture
def trace(tmp_path):
    return write_archive(tmp_path / "a trace.tar.gz", records(16, first_layer=1))


def test_from_recording_to_a_score(cli, tmp_path):
    tiny_model("deepseek_v3").save_pretrained(model := tmp_path / "model")
    word_tokenizer().save_pretrained(model)
    (prompts := tmp_path / "p.txt").write_text("\n".join(f"w{n} w7" for n in range(10, 30)))
    trace, plan = tmp_path / "t.tar.gz", tmp_path / "plan.json"
    recorded = cli("experts", "record", model, "--prompts", prompts, "-o", trace, "--limit", 8)
    assert "Requests: 8." in recorded.out
    made = cli(
        "experts", "plan", trace, "--gpus", 4, "--slots", 16, "--format", "sglang", "-o", plan
    )
    assert "--ep-num-redundant-experts 4" in made.out
    assert len(json.loads(plan.read_text())["physical_to_logical_map"]) == 2
    plans = ("--plan", plan, "--plan", "eplb", "--plan", "contiguous")
    scores = json.loads(cli("experts", "score", trace, *plans, "--gpus", 4, "--json").out)
    assert [each["slots"] for each in scores.values()] == [16, 16, 12]
    assert scores[str(plan)]["imbalance"] < scores["contiguous"]["imbalance"]
    assert "flattered" in cli("experts", "score", trace, *plans, "--gpus", 4).out


def test_the_report_opens_with_the_answer(cli, trace):
    options = ("experts", "report", trace, "--gpus", 4, "--batch-size", 8)
    found, lines = json.loads(cli(*options, "--json").out), cli(*options).out.splitlines()
    assert lines[0] == wording.verdict(found)
    assert lines[1].endswith(found["setup"]["assumptions"][0])


@pytest.mark.parametrize("command", ["score", "report"])
def test_measured_times_say_where_they_come_from(cli, trace, command, monkeypatch):
    monkeypatch.setattr("ctx2lora.placement.plans.measuring.BUDGET_SECONDS", 0.5)
    options = ["experts", command, trace, "--gpus=4", "--hidden=32", "--intermediate=16"]
    options += ["--plan=eplb"] * (command == "score")
    assert "--device needs --measure" in cli(*options, "--device=cpu").err
    assert "threads, back end cpp" in cli(*options, "--measure", "--device=cpu").out
    found = json.loads(cli(*options, "--measure", "--device=cpu", "--json").out)
    if command == "score":
        measured = found["eplb"]["batch_sizes"][0]["measured"]
        assert 0 < measured["expert_ms"] < measured["time_ms"]
    else:
        assert set(found["range"][0]["measured"]["time_ms"]) == {"contiguous", "eplb", "plan"}


def test_a_plan_for_one_node_can_be_scored_on_more(cli, trace, tmp_path):
    for gpus in (2, 12):
        Plan([list(range(12))] * 2, gpus).save(tmp_path / str(gpus))
    options = "experts", "score", trace, "--plan", tmp_path / "12"
    assert "12 GPUs are on 4 nodes of 3" in cli(*options, "--nodes=4").out
    both = cli(*options, "--plan", tmp_path / "2").out
    assert ("12 GPUs are on 2 nodes" in both, "2 GPUs are on one node" in both) == (True, True)


def test_spare_slots_that_cost_time_are_named(cli, trace, tmp_path):
    options = "experts", "plan", trace, "--gpus=4", "--slots=16", "-o", tmp_path / "plan.json"
    assert "Leave out --slots" in cli(*options, "--batch-size=64").err
    assert "Leave out --slots" not in cli(*options).err


def test_an_engines_file_is_scored_on_the_nodes_of_the_other_plans(cli, trace, tmp_path):
    made = Plan([[*range(12), 0, 1, 2, 3]] * 2, 4, nodes=2, layers=[1, 2])
    made.save(ours := tmp_path / "ours")
    made.save(theirs := tmp_path / "theirs", "sglang")
    options = ("--plan", theirs, "--plan", ours, "--gpus", 4, "--dispatch", "nearest", "--json")
    first, second = json.loads(cli("experts", "score", trace, *options).out).values()
    assert first == second
    assert first["node_copies"] > 0


@pytest.mark.parametrize("command", ["plan", "report"])
def test_the_plan_in_force_states_the_experts(cli, tmp_path, command):
    (trace := tmp_path / "t.json").write_text('{"decode_steps": [{"0": [1, 2]}]}')
    Plan([[0, 1, 2, 3]], 2).save(current := tmp_path / "current")
    options = ("--gpus", 2, "--batch-size", 1, "--current", current, "-o", tmp_path / "out")
    assert cli("experts", command, trace, *options).status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plan TRACE --gpus 5 -o OUT", "15 slots would"),
        ("plan TRACE --gpus 4 -o TRACE", "is the trace"),
        ("report TRACE --gpus 4 -o TRACE", "is the trace"),
        ("plan TRACE --gpus 4 --format llm -o OUT", "--format must be"),
        ("plan missing --gpus 4 -o OUT", "missing does not exist"),
        ("score TRACE --plan eplb", "need --gpus"),
        ("score TRACE --plan elpb", "cannot read elpb"),
        ("replay TRACE --plan PLAN", "torchrun --nproc-per-node 2"),
    ],
)
def test_bad_input_gets_one_line(cli, trace, tmp_path, arguments, cause):
    Plan([list(range(12))] * 2, 2).save(tmp_path / "plan")
    names = {"TRACE": trace, "OUT": tmp_path / "out", "PLAN": tmp_path / "plan"}
    result = cli("experts", *(names.get(word, word) for word in arguments.split()))
    assert (result.status, result.out) == (1, "")
    assert cause in result.err.splitlines()[-1]
    assert not names["OUT"].exists()


@pytest.mark.parametrize(
    ("spare", "options"),
    [
        (0, "--dtype float32 --batch-size 1"),
        (4, "--dispatch nearest --batch-size 7"),
        (4, "--dispatch lp --batch-size 7"),
    ],
)
@pytest.mark.slow
def test_replay_on_two_ranks(cli, trace, tmp_path, spare, options):
    plan = tmp_path / "plan.json"
    cli("experts", "plan", trace, "--gpus", 2, "--slots", 12 + spare, "-o", plan)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    sizes = f"--hidden 32 --intermediate 16 --device cpu --json {options}"
    command = [*launch.split(), "-m", "ctx2lora", "experts", "replay", trace, "--plan", plan]
    ran = subprocess.run([sys.executable, *command, *sizes.split()], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert result["relative_error"] < (1e-2 if spare else 1e-6)
    assert sum(rank["load"] for rank in result["ranks"]) == int(options[-1]) * 2 * 3
    for rank in result["ranks"]:
        assert rank["load"] == pytest.approx(rank["predicted_load"], rel=0.2 if spare else 1e-9)
        assert rank["expert_ms"] > 0


def test_a_plan_in_force_gives_the_cluster(cli, trace, tmp_path):
    cli("experts", "plan", trace, "--gpus=4", "--nodes=2", "-o", plan := tmp_path / "plan.json")
    setup = json.loads(cli("experts", "report", trace, "--current", plan, "--json").out)["setup"]
    assert (setup["gpus"], setup["nodes"]) == (4, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "."], "is a folder"),
        (["-o", "plan.json"], "part of the trace"),
        (["-o", "../" + 300 * "x"], "too long"),
        (["-o", "p.yaml", "--nodes=2", "--groups=2", "--method=eplb"], "does not keep groups"),
    ],
)
def test_a_plan_that_would_mislead_is_refused(cli, trace, monkeypatch, options, cause):
    monkeypatch.chdir(trace.parent)
    assert cause in cli("experts", "plan", ".", "--gpus=4", *options).err
    assert list(trace.parent.iterdir()) == [trace]


def test_a_file_counts_once_and_a_tilde_is_the_home_folder(cli, trace, monkeypatch):
    monkeypatch.setenv("HOME", str(trace.parent))
    (trace.parent / "latest").symlink_to(trace.parent)
    assert Trace.load("~", trace).requests == 16
    assert (
        "is the trace" in cli("experts", "plan", trace, "--gpus=4", f"--output=~/{trace.name}").err
    )
    Plan([[1, 0]], 2).save("~/plan.json")
    assert Plan.load(trace.parent / "plan.json").gpus == Plan.load("~/plan.json").gpus == 2


def test_a_model_gives_the_layers_the_groups_and_the_warning(cli, trace, tmp_path):
    model = write_config(tmp_path, n_group=2, architectures=["GraniteMoeForCausalLM"])
    options = ("--gpus", 4, "--nodes", 2, "--model", model, "--format", "sglang")
    made = cli("experts", "plan", trace, *options, "-o", tmp_path / "plan.json")
    assert "silently ignores a plan for GraniteMoeForCausalLM" in made.err
    layout = Plan.load(tmp_path / "plan.json", gpus=4).layout
    assert layout.shape == (3, 12)
    assert all(len(set(node)) == 1 for node in (layout // 6).reshape(6, 6).tolist())


def test_a_score_shows_time_by_batch_size(cli, trace):
    def sizes(*options):
        shown = cli("experts", "score", trace, "--gpus", 4, "--plan", "eplb", "--json", *options)
        return json.loads(shown.out)["eplb"]["batch_sizes"]

    rows, slower = sizes(), sizes("--card", "a100", "--latency", 20)
    assert [row["batch_size"] for row in rows] == [8, 32, 128, 512, 2048, 8192]
    assert rows[0]["time_ms"] < rows[-1]["time_ms"]
    assert all(a["time_ms"] < b["time_ms"] for a, b in zip(rows, slower, strict=True))
