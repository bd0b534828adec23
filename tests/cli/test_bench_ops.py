"""The ops' benchmarks on a user's shapes and kernels."""

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_models import tiny_model

from ctx2lora.bench import OURS
from ctx2lora.bench.harness import plots, samplers
from ctx2lora.bench.harness.shapes import MoeShape
from ctx2lora.bench.ops import moe_routing
from ctx2lora.bench.ops.lora import assign_slots
from ctx2lora.bench.placement.suite import write_synthetic
from ctx2lora.cli import main
from ctx2lora.cli.bench.options import swept
from ctx2lora.placement import Trace

pytestmark = pytest.mark.usefixtures("quick_timing")

EXAMPLES = Path(__file__).parents[2] / "examples" / "peers.py"
LORA = ("lora", "--shape=40x24", "--rows=3", "--tokens=2", "--spread=distinct")
MOE = ("moe", "--shape=6x2x32x16", "--tokens=5")
ATTENTION = ("attention", "--shape=4x2x16", "--rows=2", "--tokens=1,5", "--context=0,37")
LONG_ATTENTION = ("attention", "--shape=2x1x16", "--rows=2", "--tokens=3", "--context=20001")


@pytest.fixture
def bench(cli):
    def run(*arguments):
        ran = cli("bench", *arguments, "--device=cpu", "--rounds=2", "--json")
        assert ran.out, ran.err
        report = json.loads(ran.out, parse_constant=pytest.fail)
        assert ran.status == any(each["failures"] for each in report["results"]), ran.err
        return report

    return run


@pytest.mark.parametrize("options", [[], ["--quantize=int4"]])
@pytest.mark.parametrize("command", [LORA, MOE, (*MOE, "--adapters=3", "--rank=4")], ids=" ".join)
def test_backward(bench, command, options):
    (result,) = bench(*command, *options, "--backward")["results"]
    assert set(result["timings"]) == {OURS, "segment loop"}
    assert 0 < max(result["errors"].values()) < 0.05


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("command", "function"),
    [
        (LORA, "lora"),
        (LORA, "prepared_lora"),
        ((*LORA, "--delta-only"), "lora"),
        ((*LORA, "--quantize=int4"), "prepared_lora"),
        (MOE, "moe"),
        ((*MOE, "--quantize=NF4"), "moe"),
        ((*MOE, "--adapters=3", "--rank=4"), "moe_lora"),
        ((*MOE, "--quantize=int4", "--rank=2"), "moe_lora"),
        (ATTENTION, "attention"),
        ((*ATTENTION, "--window=3"), "attention"),
    ],
    ids=" ".join,
)
def test_the_examples_and_every_peer_are_right(bench, command, function, dtype):
    report = bench(*command, f"--peer={EXAMPLES}:{function}", f"--dtype={dtype}")
    assert report["user_peers"] == [name := f"peers.py:{function}"]
    assert [each["failures"] for each in report["results"] if each["failures"]] == []
    last = report["results"][-1]
    assert last["errors"][f"{name} {dtype}"] < 10 * torch.finfo(getattr(torch, dtype)).eps
    assert len(last["timings"][name]["samples"]) == 2


def test_a_peer_in_a_package_and_one_that_ignores_the_adapters(bench, tmp_path, monkeypatch):
    (package := tmp_path / "peer_package").mkdir()
    (package / "examples.py").write_text(EXAMPLES.read_text())
    (package / "kernels.py").write_text(
        "import torch\n"
        "from .examples import moe, moe_lora\n"
        "def bare(*arguments): return moe(*arguments[:5])\n"
        "def in_turns(*arguments): return moe_lora(*arguments[:9], torch.arange(5) % 3)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    names = [f"peer_package.kernels:{name}" for name in ("moe_lora", "bare", "in_turns")]
    result = bench(*MOE, "--adapters=3", *(f"--peer={name}" for name in names))["results"][-1]
    assert result["workload"].endswith("adapters 3 rank 16")
    assert set(result["timings"]) == {OURS, "ours with no adapter", "segment loop", names[0]}
    assert "is off by" in result["failures"][names[1]]
    assert "other adapter_ids" in result["failures"][names[2]]


BAD_PEERS = """
import sys, torch
from helper_of_bad_peers import right

calls = 0
def raises(*_):
    raise KeyError("no tile")
def exits(*_):
    sys.exit("bye")
def ignores_the_adapters(x, weight, *_):
    return x @ weight.T
def returns_nothing(*_):
    print("a line that is not JSON")
def broadcasts(*arguments):
    return right(*arguments)[None]
def is_nan(*arguments):
    return right(*arguments) * torch.nan
def spoils_its_inputs(x, weight, a, b, ids):
    return right(x.zero_(), weight.zero_(), a.zero_(), b.zero_(), ids.zero_())
def raises_later(*arguments):
    global calls
    calls += 1
    assert calls < 4, "tired"
    return right(*arguments)
def forgets_a_column(*arguments):
    out = right(*arguments)
    out[..., -1] *= out.shape[-1] == 1
    return out
def accumulates(*arguments):
    out = torch.zeros_like(right(*arguments))
    return lambda *same: out.add_(right(*same))
"""
CAUSES = {
    "raises": "raised KeyError in bad peers.py, line 7: 'no tile'",
    "exits": "raised SystemExit in bad peers.py, line 9: bye",
    "ignores_the_adapters": "is off by 0.",
    "returns_nothing": "returned NoneType, not a tensor",
    "broadcasts": "returned [1, 3, 2, 24], not [3, 2, 24]",
    "is_nan": "is not finite",
    "spoils_its_inputs": "is off by 1;",
    "raises_later": "tired",
    "accumulates": "on a later call",
}


@pytest.fixture
def bad_peers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # restores the path afterwards
    (tmp_path / "helper_of_bad_peers.py").write_text(EXAMPLES.read_text() + "right = lora")
    (path := tmp_path / "bad peers.py").write_text(BAD_PEERS)
    return path


def test_a_bad_peer_is_named_with_its_cause_and_the_others_are_timed(bench, bad_peers):
    (result,) = bench(*LORA, *(f"--peer={bad_peers}:{n}" for n in [*CAUSES, "right"]))["results"]
    assert [*result["timings"]] == [
        OURS,
        "PEFT",
        "gather + bmm",
        "segment loop",
        "bad peers.py:right",
    ]
    assert len(result["failures"]) == len(CAUSES)
    for name, cause in CAUSES.items():
        assert cause in result["failures"][f"bad peers.py:{name}"]


def test_one_wrong_column_among_many_is_found(bench, bad_peers):
    options = ("--shape=8x20000", "--rows=1", f"--peer={bad_peers}:forgets_a_column")
    (cause,) = bench("lora", *options)["results"][0]["failures"].values()
    assert "is, at [0, 0, 19999], off by" in cause


LORA_SHORTCUTS = """
def guesses_ids(x, w, a, b, ids):
    return lora(x, w, a, b, torch.arange(len(x)) % len(a))
def takes_the_last_adapter(x, w, a, b, ids):
    return lora(x, w, a, b, ids * 0 - 1)
def prepares_the_base(x, w, a, b, ids):
    base = x @ w.T
    return lambda x, *_: base + lora(x, None, a, b, ids)
def prepares_the_shrink(x, w, a, b, ids):
    shrunk = x @ a[ids].mT
    return lambda x, *_: x @ w.T + shrunk @ b[ids].mT
kept = {}
def remembers(*tensors):
    key = tuple((id(each), each._version) for each in tensors)
    return kept.setdefault(key, (tensors, lora(*tensors)))[1]
def right_with_its_own_partial(x, w, a, b, ids):
    return __import__("functools").partial(lambda _, *arguments: lora(*arguments), None)
def right_on_the_prepared_tensors(*arguments):
    return lambda *_: lora(*arguments)
"""
MOE_SHORTCUTS = """
def keeps_the_routing(x, ids, *_):
    kept = ids.clone()
    return lambda x, _, *rest: moe(x, kept, *rest)
def keeps_x(x, *_):
    kept = x.clone()
    return lambda _, *rest: moe(kept, *rest)
def ignores_the_weights(x, ids, weights, *stacks):
    return moe(x, ids, torch.ones_like(weights), *stacks)
"""
ATTENTION_SHORTCUTS = """
def has_no_mask(q, *rest):
    return torch.cat([attention(token, *rest) for token in q.split(1, 1)], 1)
def sees_the_next_token(q, k, v, table, lengths, window):
    return attention(q, k, v, table, lengths + 1, window and window + 1)
def misses_its_own_key(q, k, v, table, lengths, window):
    return attention(q, k, v, table, lengths - 1, window and window - 1)
def takes_one_length(q, k, v, table, lengths, window):
    return attention(q, k, v, table, lengths[:1].expand(len(q)), window)
def right_as_the_example(*arguments):
    return attention(*arguments)
def prepares_it_all(*arguments):
    out = attention(*arguments)
    return lambda *_: out
"""
WINDOW_SHORTCUTS = """
def sees_one_more(*arguments):
    return attention(*arguments[:-1], arguments[-1] + 1)
def sees_one_less(*arguments):
    return attention(*arguments[:-1], arguments[-1] - 1)
"""
TABLE_SHORTCUT = """
def ignores_the_table(q, k, v, table, *rest):
    return attention(q, k, v, table * 0, *rest)
"""


@pytest.mark.parametrize(
    ("command", "source"),
    [
        (LORA, LORA_SHORTCUTS),
        (("lora", "--shape=40x24", "--rows=1"), LORA_SHORTCUTS),
        (("lora", "--shape=40x24", "--rows=4", "--spread=identical"), LORA_SHORTCUTS),
        (("moe", "--shape=6x1x32x16", "--tokens=5"), MOE_SHORTCUTS),
        (LONG_ATTENTION, ATTENTION_SHORTCUTS),
        ((*LONG_ATTENTION, "--window=9000"), ATTENTION_SHORTCUTS + WINDOW_SHORTCUTS),
        (("attention", "--shape=2x1x16", "--context=5"), TABLE_SHORTCUT),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else "",
)
def test_a_kernel_that_skips_an_input_or_untimes_its_work_fails(bench, tmp_path, command, source):
    (path := tmp_path / "k.py").write_text(EXAMPLES.read_text() + source)
    names = [f"k.py:{name}" for name in re.findall(r"^def (\w+)", source, re.MULTILINE)]
    result = bench(*command, *(f"--peer={path.parent / name}" for name in names))["results"][-1]
    assert [name for name in names if name in result["timings"]] == [
        name for name in names if ":right" in name
    ]
    assert [cause for cause in result["failures"].values() if "off by" not in cause] == []


def test_two_versions_of_a_kernel_each_get_their_own_helper(bench, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for version, source in ("v1", EXAMPLES.read_text()), ("v2", "def lora(*_): pass"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "helper_of_versions.py").write_text(source)
        (tmp_path / version / "k.py").write_text("from helper_of_versions import lora")
    monkeypatch.chdir(tmp_path)
    (result,) = bench(*LORA, "--peer=v1/k.py:lora", "--peer=v2/k.py:lora")["results"]
    assert [*result["failures"]] == ["v2/k.py:lora"]


def test_what_native_code_prints_stays_out_of_the_json(tmp_path, capfd):
    (path := tmp_path / "k.py").write_text(
        "import ctypes\ndef f(*_): ctypes.CDLL(None).puts(b'hi')"
    )
    assert main(["bench", *LORA, f"--peer={path}:f", "--rounds=1", "--json"]) == 1
    out, err = capfd.readouterr()
    assert (json.loads(out)["user_peers"], err.split()[0]) == (["k.py:f"], "hi")


def test_the_table_shows_the_cause(cli, bad_peers):
    ran = cli("bench", *LORA, "--rank=2,4", f"--peer={bad_peers}:raises", "--rounds=1")
    assert (ran.status, ran.out.count("failed"), ran.out.count("no tile")) == (1, 2, 1)
    assert "segment loop" in ran.out


def test_a_tolerance_admits_a_rough_peer(bench, bad_peers):
    (result,) = bench(*LORA, f"--peer={bad_peers}:ignores_the_adapters", "--tolerance=1")["results"]
    assert "bad peers.py:ignores_the_adapters" in result["timings"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lora --peer=k.py", "FILE.py:FUNCTION"),
        ("lora --peer=missing.py:f", "missing.py: there is no such file"),
        ("lora --peer=missing.module:f", "raised ModuleNotFoundError: No module named 'missing'"),
        ("lora --peer=json.decoder:f", "json.decoder: it has no function f"),
        ("moe --adapters=60000 --tokens=60000 --rank=512", "GB are free"),
        ("lora --peer=k.py:g", "k.py: it has no function g"),
        ("lora --peer=broken.py:f", "broken.py: importing it raised SyntaxError"),
        ("lora --shape=12x0", "give INPUTSxOUTPUTS"),
        ("lora --rank=513", "from 1 to 512"),
        ("lora --rows=8..2", "must ascend"),
        ("lora --rows=1,024", "not '024'"),
        ("lora --shape=9999999x9999999", "GB are free"),
        ("lora --rows=1..4096 --tokens=1..4096", "the limit is 1,000"),
        ("lora --shape=40x24 --quantize=q4_k", "multiples of 256"),
        ("lora --quantize=nf4 --activations=int8", "weights of integers"),
        ("lora --quantize=int4 --delta-only", "no base weights"),
        ("lora --lowra=. --rank=4", "its own shapes"),
        ("moe --shape=4x8x16x16", "no more than there are"),
        ("moe --shape=1024x8x99999x99999", "GB are free"),
        ("moe --trace=t.tar.gz", "add --model or --shape"),
        ("moe --trace=t.tar.gz --shape=12x2x16x16", "8 experts a token, not 2"),
        ("moe --trace=t.tar.gz --shape=9x8x16x16", "t.tar.gz"),
        ("moe --phase=decode", "needs --trace"),
        ("attention --shape=5x2x16", "a multiple of the key heads"),
        ("attention --rows=99999 --context=999999", "GB are free"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text("def f(): pass")
    Path("broken.py").write_text("def f(:")
    write_synthetic(Path("t.tar.gz"), 2, layers=1, experts=12, steps=40)
    ran = cli("bench", *arguments.split())
    assert (bool(ran.status), ran.out, ran.err.count("\n")) == (True, "", 1)
    assert cause in ran.err


def test_sweeps():
    assert swept("", ["1..8", "3, 8", "48..100"]) == [1, 2, 4, 8, 3, 48, 96, 100]
    assert swept("", ["0..2"], least=0) == [0, 1, 2]
    assert assign_slots(5, "distinct", 2) == [0, 0, 0, 1, 1]
    counts = torch.tensor(assign_slots(6000, "zipf", 3)).bincount()
    assert (counts[0] / counts).tolist() == pytest.approx([1, 2, 3], rel=0.1)


@pytest.mark.parametrize("name", ["int4", "int8", "q4_k", "q6_k", "gptq", "nf4", "mxfp4", "fp8"])
def test_the_floor_of_packed_weights_counts_their_bytes(bench, name):
    options = ["lora", "--shape=256x64", "--rows=1", "--rank=1"]
    rounding = ["--activations=int8"] * (name not in ("nf4", "mxfp4", "fp8"))
    (packed,) = bench(*options, f"--quantize={name}", *rounding)["results"]
    assert 256 * 64 / 2 < packed["bytes_moved"] < 256 * 64 * 1.2
    assert packed["failures"] == {}


def test_shapes_come_from_a_config_alone(bench, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    tiny_model("llama", intermediate_size=48, **sizes).config.save_pretrained(tmp_path / "dense")
    config = tiny_model("granitemoe", intermediate_size=48, **sizes).config
    config.save_pretrained(tmp_path / "moe")

    def shapes(command, model, *options):
        results = bench(command, "--model", tmp_path / model, "--tokens=1", *options)["results"]
        return {each["parameters"]["shape"] for each in results}

    assert shapes("lora", "dense", "--rows=1") == {"32x32", "32x16", "32x48", "48x32"}
    assert shapes("attention", "dense") == {"4x2x8"}
    assert shapes("moe", "moe") == {
        f"{config.num_local_experts}x{config.num_experts_per_tok}x32x48"
    }


def test_routing_comes_from_a_trace(bench, tmp_path):
    write_synthetic(path := tmp_path / "t.tar.gz", 2, layers=3, experts=12, steps=8)
    results = bench("moe", "--trace", path, "--shape=12x8x16x8", "--tokens=16,17")["results"]
    names = [each["workload"] for each in results if each["parameters"]["op"] == "experts"]
    assert names == ["experts 12x8x16x8 16 trace", "experts 12x8x16x8 17 counts"]
    trace = Trace.load(path, experts=12)
    batches = moe_routing.routings(MoeShape(12, 8, 16, 8), 16, trace, "decode")["trace"]
    assert [
        b.flatten().bincount(minlength=12).tolist() for b in batches[:3]
    ] == trace.counts().tolist()


def test_tokens_are_drawn_by_counts_and_take_no_expert_twice():
    trace = Trace.from_counts([[900, 0, 50, 50]])
    ids = torch.cat(moe_routing.routings(MoeShape(4, 2, 8, 8), 50, trace, "decode")["counts"])
    assert (ids[:, 0] != ids[:, 1]).all()
    assert ids.flatten().bincount().tolist() == pytest.approx([1200, 0, 600, 600], rel=0.1)


def test_the_record_says_where_and_how_it_was_measured(bench):
    report = bench(*ATTENTION)
    assert (report["format"], report["version"]) == ("ctx2lora-bench", 1)
    assert "paged_attention" in report["path"]
    assert report["machine"]["backend"].startswith("cpp")
    first, second = (timing := report["results"][-1]["timings"]["SDPA"])["samples"]
    assert timing["spread"] == pytest.approx(abs(first - second) / (first + second))
    assert report["results"][-1]["flops"] == 4 * 2 * 4 * 16 * sum(range(38, 43))


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize(
    ("command", "op"),
    [((*LORA, "--delta-only"), "lora_add_"), (MOE, "route"), (ATTENTION, "paged_attention")],
)
def test_a_profile_names_our_ops(bench, tmp_path, monkeypatch, command, op, backend):
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", backend)
    results = bench(*command, "--profile", path := tmp_path / "trace.json")["results"]
    names = {each.get("name") for each in json.loads(path.read_text())["traceEvents"]}
    assert {f"ctx2lora::{op}", *(f"{each['workload']}: {OURS}" for each in results)} <= names


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--quantize=int8"]], ids=["generate", "engine"])
def test_a_models_profile_says_where_a_step_goes(bench, saved, tmp_path, monkeypatch, options):
    monkeypatch.setattr("ctx2lora.bench.models.workload.in_new_process", lambda *_: (1, 0))
    options = [*options, "--adapters=1", "--batch=2x9", "--profile", tmp_path / "trace.json"]
    for result in bench("model", saved.model, *options)["results"]:
        for part in ("qkv_proj", "attention", "down_proj", "head"):
            assert result["breakdown"][f"ctx2lora::step.{part}"] > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each.get("name") == "ctx2lora::step.head" for each in events) >= 5


def test_a_sweep_is_drawn_beside_the_roofline(bench, tmp_path, monkeypatch):
    figures, draw = [], plots._curves
    monkeypatch.setattr(plots, "_curves", lambda *a: figures.append(draw(*a)) or figures[0])
    options = ("--shape=4x2x16", "--rows=1,2", "--context=0,8,64", "--plot", tmp_path / "p.svg")
    report = bench("attention", *options)
    _, second = figures[0].axes
    (floor,) = (line for line in second.lines if line.get_label() == "roofline")
    floors = [
        r["share_of_roofline"] * r["timings"][OURS]["milliseconds"] for r in report["results"]
    ]
    assert (second.get_xlabel(), list(floor.get_xdata())) == ("context", [0, 8, 64])
    assert list(floor.get_ydata()) == pytest.approx(floors[3:])
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_on_a_gpu_events_time_a_replay_after_a_flush(monkeypatch):
    """Against stand-ins. test_timing_on_gpu.py has it on a card."""
    log = []
    event = SimpleNamespace(record=lambda: log.append("event"), elapsed_time=lambda _: 6.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    monkeypatch.setattr(
        samplers, "_ballast", lambda _: SimpleNamespace(zero_=lambda: log.append("flush"))
    )
    monkeypatch.setattr(
        samplers, "CudaCapture", lambda _: lambda run: run() or (lambda: log.append("replay"))
    )
    sample = samplers.call_sampler([lambda: log.append("call")] * 2, torch.device("cuda"))
    assert sample() == {"call": 0.003}
    assert log == ["call", "call", "flush", "event", "replay", "event", "wait"]
