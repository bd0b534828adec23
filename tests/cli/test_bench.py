"""That the benchmarks run and judge fairly. How fast anything is, they alone say."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from hypernetworks import authors_tensors, save_as_authors
from tiny_models import BYTE_VOCABULARY, byte_tokenizer, tiny_model

from ctx2lora import MultiLoraModel
from ctx2lora.bench import OURS
from ctx2lora.bench.harness.quantization import Quantization
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter
from ctx2lora.bench.harness.shapes import LinearShape, MoeShape
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.harness.timing import compare
from ctx2lora.bench.models import model, training
from ctx2lora.bench.models.peers import Check, Peer
from ctx2lora.bench.ops import lora, lora_peers, moe
from ctx2lora.bench.placement import estimates, plan_times, quality, suite
from ctx2lora.bench.serving import throughput
from ctx2lora.engine.scheduler import Scheduler
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.testing.cases import LoraCase, LoraProblem


@pytest.fixture(autouse=True)
def small(monkeypatch, quick_timing):
    monkeypatch.setattr(lora, "SHAPES", {"tiny": LinearShape(40, 24)})
    monkeypatch.setattr(moe, "SHAPES", {"tiny": MoeShape(64, 8, 16, 8)})


def test_peers_are_interleaved_and_judged_at_their_best():
    order = []

    def sampler(name, **seconds):
        return lambda: order.append(name) or seconds

    peers = {
        OURS: {"only": sampler("ours", prefill=1.0, decode=1.0)},
        "peer": {
            "wide": sampler("wide", prefill=2.0, decode=9.0),
            "narrow": sampler("narrow", prefill=8.0, decode=3.0),
            "slow": sampler("slow", prefill=50.0, decode=50.0),
        },
    }
    timings = compare(peers, rounds=2)
    assert order[-6:] == ["ours", "wide", "narrow", "narrow", "wide", "ours"]
    assert [(t["peer"].variant, t["peer"].times_ours) for t in timings.values()] == [
        ("wide", 2),
        ("narrow", 3),
    ]


def test_a_missed_target_is_missed():
    assert [Target("", 3.9, 4).met, Target("", 4, 4).met, Target("", 2, 1, True).met] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("options", [[], ["--delta-only"]])
def test_bench_lora(cli, tmp_path, options):
    result = cli("bench", "lora", "--rounds=1", "--json", "--plot", tmp_path / "plot.png", *options)
    report = json.loads(result.out)
    assert {r["workload"].split()[-1] for r in report["results"]} == {
        "distinct",
        "zipf",
        "identical",
    }
    assert set(report["results"][0]["timings"]) == {
        OURS,
        "gather + bmm",
        "segment loop",
        *([] if options else ["PEFT"]),
    }
    assert [target["met"] for target in report["targets"]] == [True, True]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("peer", [lora_peers.ours, lora_peers.gather_bmm, lora_peers.segment_loop])
def test_rotating_copies_share_their_output(peer):
    problem = LoraProblem(LoraCase([0, 1], [2, 2], 8, [8]), torch.float32, zero_base=True)
    calls = peer(problem, Quantization() if peer is lora_peers.ours else torch.float32, True, 3)
    assert len({call().data_ptr() for call in calls}) == 1


def test_a_wrong_result_is_not_timed(cli, monkeypatch):
    monkeypatch.setattr(lora_peers, "batched_lora", lambda x, weight, *_: x @ weight.T)
    result = cli("bench", "lora")
    assert (result.status, result.out) == (1, "")
    assert "ctx2lora bfloat16 is off by" in result.err


def test_a_models_peer_is_checked_against_its_own_limit():
    def peer(name, logit, limit):
        return Peer(
            name, None, Check(lambda _: torch.tensor([logit]), lambda _: torch.ones(1), limit)
        )

    peers = [peer(OURS, 1.5, lambda errors: 3 * errors["PEFT"]), peer("bare", 9.0, None)]
    errors = model._checked([*peers, peer("PEFT", 1.25, None)], None, "1x1")
    assert errors == {OURS: 0.5, "bare": 8.0, "PEFT": 0.25}
    with pytest.raises(Ctx2LoraError, match=r"1x1: ctx2lora is off by 0\.5"):
        model._checked([*peers, peer("PEFT", 1.125, None)], None, "1x1")


@pytest.mark.slow
def test_bench_model(cli, saved):
    result = cli(
        "bench", "model", saved.model, "--adapters=2", "--rank=2", "--batch=8x5", "--rounds=1"
    )
    assert result.status == 0, result.err
    for expected in (
        "prefill 8x5",
        "decode 8x5",
        "PEFT",
        "no adapter",
        "error of the logits",
    ):
        assert expected in result.out


@pytest.mark.slow
def test_bench_model_on_an_encoder(cli, tmp_path):
    tiny_model("roberta").save_pretrained(tmp_path)
    options = ("--adapters=3", "--rounds=1", "--dtype=float32", "--json")
    profile = f"--profile={tmp_path / 'trace.json'}"
    report = json.loads(cli("bench", "model", tmp_path, "--batch=4x9", profile, *options).out)
    (result,) = report["results"]
    assert set(result["timings"]) == {OURS, "ours with no adapter", "PEFT", "transformers"}
    assert max(result["errors"].values()) < 1e-4
    assert "ctx2lora::lora_linear" in result["breakdown"]
    assert report["targets"][0]["name"] == "forward 4x9: ours over ours with no adapter"
    assert "tokens in a row" in cli("bench", "model", tmp_path, "--batch=1x9999", *options).err
    tiny_model("vit").save_pretrained(tmp_path)
    assert "or a text encoder" in cli("bench", "model", tmp_path).err


def test_bench_moe(cli):
    result = cli("bench", "moe", "--shape=tiny", "--tokens=30", "--rounds=1", "--json")
    peers = {r["workload"]: set(r["timings"]) for r in json.loads(result.out)["results"]}
    assert {"route tiny 30", "sort tiny 30 real", "experts tiny 30 uniform"} < set(peers)
    assert peers["experts tiny 30 real"] == {OURS, "eager", "grouped_mm", "batched_mm"}


@pytest.mark.slow
def test_bench_model_on_a_moe_model(cli, saved, tmp_path):
    saved.tokenizer.save_pretrained(tmp_path)
    tiny_model("granitemoe").save_pretrained(tmp_path)
    result = cli(
        "bench", "model", tmp_path, "--batch=2x9", "--rounds=1", "--dtype=float32", "--json"
    )
    decode = json.loads(result.out)["results"][1]
    assert set(decode["timings"]) == {OURS, "transformers", "ours with adapters"}
    assert max(decode["errors"].values()) < 1e-4


FOR_LLAMA_CPP = {name: {} for name in ("llama", "qwen3", "granitemoe", "olmo2", "gemma4")}
FOR_LLAMA_CPP["gpt_oss"] = {"swiglu_limit": 7.0}
FOR_LLAMA_CPP["qwen3_5"] = {
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}


@pytest.mark.parametrize("architecture", FOR_LLAMA_CPP)
@pytest.mark.slow
def test_bench_model_against_llama_cpp(cli, saved, tmp_path, architecture, monkeypatch):
    pytest.importorskip("llama_cpp", reason="the extra llama-cpp is not installed")
    monkeypatch.setattr("ctx2lora.bench.models.workload.in_new_process", lambda *_: (1, 0))
    saved.tokenizer.save_pretrained(tmp_path)
    tiny_model(architecture, hidden_size=64, **FOR_LLAMA_CPP[architecture]).save_pretrained(
        tmp_path
    )
    options = ["--batch=2x9", "--rounds=1", "--dtype=float32", "--json"]
    result = cli("bench", "model", tmp_path, "--llama-cpp", *options)
    decode = json.loads(result.out)["results"][1]
    assert set(decode["timings"]) == {OURS, "llama.cpp"}
    assert decode["errors"]["llama.cpp"] < 1e-2  # its cache is fp16


@pytest.mark.parametrize(
    ("family", "flags", "limit"),
    [("qwen2", [], 1e-3), ("qwen3", [], 1e-3), ("llama", ["--quantize=int4"], 0.05)],
)
@pytest.mark.slow
@pytest.mark.skipif(not find_spec("openvino_genai"), reason="the extra openvino is not installed")
def test_bench_model_against_openvino(cli, saved, tmp_path, family, flags, limit, monkeypatch):
    monkeypatch.setattr("ctx2lora.bench.models.workload.in_new_process", lambda *_: (1, 0))
    ids = torch.arange(3, 21).view(2, 9)
    monkeypatch.setattr("ctx2lora.bench.models.workload.real_text", lambda *_: ids)
    saved.tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "sliding_window": 64}
    tiny_model(family, **sizes).save_pretrained(tmp_path)
    options = ["--batch=2x9", "--rounds=1", "--dtype=float32", "--json", *flags]
    result = cli("bench", "model", tmp_path, "--openvino", *options)
    assert result.out, result.err
    decode = json.loads(result.out)["results"][1]
    assert decode["timings"]["OpenVINO"]["milliseconds"] > 0
    assert decode["errors"]["OpenVINO"] < limit
    assert "openvino.tools.ovc.telemetry_stub" in sys.modules
    assert "openvino_telemetry.main" not in sys.modules


def test_a_random_adapter_fits_experts_whose_ranks_add_up_to_more_than_the_limit():
    wrapped = MultiLoraModel(tiny_model("qwen3_moe", num_experts=128, num_hidden_layers=1))
    wrapped.load_adapter(random_adapter(body_sites(wrapped), 16, 0), "a")
    ids = torch.tensor([[5, 6, 7]] * 2)
    with torch.no_grad():
        adapted, plain = wrapped(ids, adapter_names=["a", None]).logits
    assert not torch.allclose(adapted, plain, atol=1e-3)


def test_a_peer_whose_weights_keep_being_evicted_is_not_timed(monkeypatch):
    faults = [0]
    monkeypatch.setattr("ctx2lora.bench.harness.timing._major_faults", lambda: faults[0])

    def peers(*faults_by_round):
        left = iter(faults_by_round)

        def sample():
            faults[0] += next(left)
            return {"call": 1.0}

        return {"ctx2lora": {"": sample}, "other": {"": lambda: {"call": 2.0}}}

    only_the_first_is_cold = compare(peers(9000, 0), 2, screen=False)
    assert only_the_first_is_cold["call"]["other"].times_ours == 2
    with pytest.raises(Ctx2LoraError, match="ctx2lora kept waiting for the disk"):
        compare(peers(9000, 9000, 0), 3, screen=False)


def test_a_crash_in_another_process_gives_one_line(cli, monkeypatch):
    def crash(*_, **__):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(os._exit, 1).result()

    monkeypatch.setattr(suite, "run", crash)
    result = cli("bench", "placement")
    assert result.status == 1
    (line,) = result.err.splitlines()
    assert "crashed, or ran out of memory" in line


def test_bench_adapters(cli, saved):
    result = cli("bench", "adapters", saved.model, "--loads=20", "--rounds=1", "--json")
    figures = [target["measured"] for target in json.loads(result.out)]
    assert len(figures) == 5
    first = json.loads(result.out)[0]
    assert (first["version"], first["path"]) == (1, "the runner")
    assert first["machine"]["versions"]["torch"] in torch.__version__
    assert first["spread"] >= 0
    assert min(figures[:4]) > 0


def figures_of(result):
    assert result.status == 0, result.err
    return {target["name"]: target["measured"] for target in json.loads(result.out)}


@pytest.mark.slow
def test_bench_serve(cli, saved, monkeypatch):
    monkeypatch.setattr(throughput, "CLIENTS", 3)
    monkeypatch.setattr(throughput, "OUTPUT_TOKENS", 4)
    figures = figures_of(
        cli("bench", "serve", saved.model, "--requests=12", "--adapters=20", "--rounds=1", "--json")
    )
    assert figures["over our static batch"] > 0
    assert figures["20 adapters in a folder, over 3 resident ones"] > 0
    assert 0 < figures["ms between tokens, p50"] <= figures["ms between tokens, p99"]
    assert figures["of 3 answers, those that differ from the request alone"] == 0
    assert figures["those answered by the wrong adapter"] == 0


@pytest.mark.slow
def test_bench_host(cli, monkeypatch):
    pytest.importorskip("triton")
    sizes = {"LAYERS": 1, "CONTEXT": 32, "ROWS": (3,), "PROMPT_TOKENS": (16, 32), "STEPS": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(f"ctx2lora.bench.gpu.host_work.{name}", size)
    steps, schedule = [], Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda s: steps.append(schedule(s)) or steps[-1])
    figures = figures_of(cli("bench", "host", "--rounds=1", "--json"))
    assert list(figures) == [f"ms a step for 3 rows and a prompt of {n} tokens" for n in (16, 32)]
    assert min(figures.values()) > 0
    for step, tokens in [(steps[len(steps) // 2 - 1], 16), (steps[-1], 32)]:
        assert [each.end - each.start for each in step] == [1, 1, tokens]


def test_bench_doc(cli, saved, tmp_path):
    checkpoint = save_as_authors(tmp_path / "a.bin", authors_tensors(), saved.model)
    figures = figures_of(cli("bench", "doc", checkpoint, "--tokens=40", "--rounds=1", "--json"))
    adapter, prompt = (size for name, size in figures.items() if "of cache" in name)
    assert 0 < adapter < prompt


@pytest.mark.slow
def test_bench_placement(cli, monkeypatch, tmp_path):
    write = suite.write_synthetic
    monkeypatch.setattr(quality, "EPLB_ON_GRANITE", {(4, 32): (1.1547, 1.3224)})
    monkeypatch.setattr(estimates, "ESTIMATED_SIZES", (4,))
    monkeypatch.setattr(plan_times, "TOKENS_PER_GPU", (4,))
    monkeypatch.setattr(estimates, "REPLAYED_SIZES", (2,))
    monkeypatch.setattr(estimates, "ROUNDS", 1)
    monkeypatch.setattr(
        suite, "write_synthetic", lambda path, _, layers, experts: write(path, 4, 1, experts)
    )
    for name in ("rebalancing_time", "planning_from_steps"):
        monkeypatch.setattr(suite, name, partial(getattr(suite, name), layers=1))
    counts = [tmp_path / "a.json", tmp_path / "b.json"]
    for path, hot in zip(counts, (90, 50), strict=True):
        path.write_text(json.dumps({"logical_count": [[hot, *range(1, 16)]]}))
    figures = figures_of(cli("bench", "placement", *counts, "--json"))
    assert 0 < figures["part of the 288 slots that it changes"] < 0.5
    assert figures["our EPLB against DeepSeek's, Granite"] < quality.REPRODUCED_WITHIN
    assert sum("a and b" in name for name in figures) == 9
    assert sum("worst error" in name or "against a replay" in name for name in figures) == 4
    assert sum("a on b" in name and "--objective time" in name for name in figures) == 2
    assert sum("from 1,000 steps" in name for name in figures) == 4


@pytest.mark.slow
def test_bench_train(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "WORKLOADS", (training.Workload(3, 2, 8, goal=1e-3),))
    tiny_model("llama", vocab_size=BYTE_VOCABULARY).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    _, peft, one, memory = json.loads(cli("bench", "train", tmp_path, "--json").out)
    assert ("PEFT" in peft["name"], peft["met"]) == (True, True)
    assert (one["measured"] > 0, 0.5 < memory["measured"] < 2) == (True, True)
