"""The host's code for a GPU, on the stand-in. That lasts for a process, so run this file alone."""

import json
import re
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
import torch
from engine_cases import SAMPLING_OPTIONS, Served, assert_same_answers, generate_together, prompt_of
from stand_in.state import CardError, setting
from stand_in.streams import Event, Stream
from tiny_models import (
    BYTE_VOCABULARY,
    assert_same_logits,
    byte_tokenizer,
    expected_logits,
    save_adapter,
    tiny_inputs,
    tiny_model,
    word_tokenizer,
)

from ctx2lora import Engine, MultiLoraModel
from ctx2lora.bench.gpu.tune import run, workloads
from ctx2lora.bench.gpu.tune.case import REHEARSAL
from ctx2lora.bench.gpu.tune.search import Gain, Search
from ctx2lora.bench.serving import server_process
from ctx2lora.cli import main
from ctx2lora.diagnostics import doctor
from ctx2lora.engine.memory import CacheLimits, affordable
from ctx2lora.placement.models import ExpertSize
from ctx2lora.placement.plans.measuring import ShareTimer
from ctx2lora.runner.capture import CudaCapture
from ctx2lora.runner.tuned import tuning_advice
from ctx2lora_kernels.core import tuning_table
from ctx2lora_kernels.core.triton_sorting import sort_by_expert
from ctx2lora_kernels.lora import triton_launch
from ctx2lora_kernels.step import gpu

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
PROMPT, NEW_TOKENS = prompt_of(5), 3
MIXED = [(prompt_of(3), "b"), (prompt_of(13), None), ([7], "a"), (prompt_of(6), "b")]
CUDA = torch.device("cuda:0")


def words(ids):
    return " ".join(f"w{each}" for each in ids)


@pytest.fixture(scope="module", autouse=True)
def saved(tmp_path_factory):
    """A model and two adapters on disk, and PEFT's answers from before there was a card."""
    root = tmp_path_factory.mktemp("saved")
    served = Served(root / "adapters", **SMALL)
    tiny_model("llama", **SMALL).save_pretrained(root / "model")
    word_tokenizer().save_pretrained(root / "model")
    answers = {name: served.alone(PROMPT, name, NEW_TOKENS) for name in served.oracles}
    assert len({tuple(each) for each in answers.values()}) == 3
    mixed = [served.alone(*request, NEW_TOKENS) for request in MIXED]
    stand_in.install()
    folders = {"model": root / "model", "adapters": root / "adapters"}
    return SimpleNamespace(**folders, answers=answers, mixed=mixed)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return out

    return run


def test_doctor(cli, monkeypatch):
    on_the_card = partial(doctor.checks, dtypes=[torch.bfloat16], on_cpu=False)
    monkeypatch.setattr(doctor, "checks", on_the_card)
    found = json.loads(cli("doctor"))
    assert (found["device"], found["unavailable"]) == ("stand-in", {})
    assert {check["backend"] for check in found["checks"] if check["is_default"]} == {
        "cuda",
        "triton",
    }


def test_doctor_names_a_missing_compiler(capsys, monkeypatch):
    monkeypatch.setattr("triton.knobs.build.impl", lambda *_: subprocess.run(["/absent/cc"]))
    monkeypatch.setattr(doctor, "checks", partial(doctor.checks, part=slice(1), on_cpu=False))
    assert main(["doctor", "--json"]) == 1
    out, err = capsys.readouterr()
    assert "Triton needs a C compiler and Python.h" in err
    assert [check["backend"] for check in json.loads(out)["checks"]] == ["cuda"]


@pytest.mark.parametrize("options", [[], ["--temperature", 1e-3, "--top-p", 0.5, "--seed", 1]])
def test_generate(cli, saved, options):
    adapters = [f"--adapter={name}={saved.adapters / name}" for name in "ab"]
    uses = [f"--use={name}" for name in ("__base__", "a", "b")]
    request = ["--prompt", words(PROMPT), "--max-new-tokens", NEW_TOKENS, "--batch-size", 2]
    lines = cli("generate", saved.model, *adapters, *uses, *request, *options).splitlines()
    found = [json.loads(line)["text"].strip() for line in lines]
    assert found == [words(each) for each in saved.answers.values()]


def test_serve(saved, monkeypatch):
    """The server loads each adapter on a thread and a stream of its own, when it is asked for."""
    start = subprocess.Popen

    def on_the_stand_in(command, **options):
        return start(["stand_in" if each == "ctx2lora" else each for each in command], **options)

    monkeypatch.setattr(subprocess, "Popen", on_the_stand_in)
    monkeypatch.setenv("PYTHONPATH", str(Path(stand_in.__file__).parents[1]))
    options = ["--name", "base", "--adapter-dir", saved.adapters, "--device", "cuda"]
    options += ["--batch-size", 2, "--cache-tokens", 128, "--pool-mb", 1]
    with server_process.serving([saved.model, *options]) as server:
        for name, settings in [(None, {}), ("a", {}), ("b", {"logprobs": 1}), ("a", {"top_k": 1})]:
            request = {"model": name or "base", "prompt": PROMPT, "max_tokens": NEW_TOKENS}
            status, body = server.call("/v1/completions", request | {"temperature": 0} | settings)
            assert status == 200, body
            assert body["choices"][0]["text"].strip() == words(saved.answers[name])
        assert "the runner on cuda and triton" in server.log.read_text()
        assert f"run `ctx2lora tune {saved.model}`" in server.log.read_text()
        assert "Captured 6 graphs, 0 MB" in server.log.read_text()


def test_tune(cli, saved, tmp_path, monkeypatch):
    """A step and an op each get one candidate, which is made to win so that it is checked."""
    monkeypatch.setenv("CTX2LORA_TUNING", str(table := tmp_path / "table.json"))
    every, open_keys, contenders = workloads.workloads_for, Search._open_keys, Search._contenders
    monkeypatch.setattr(run, "Effort", lambda: REHEARSAL._replace(tokens=[1]))
    monkeypatch.setattr(workloads, "workloads_for", lambda *given: every(*given)[1::2])
    monkeypatch.setattr(Search, "_open_keys", lambda *given: open_keys(*given)[:1])
    monkeypatch.setattr(Search, "_contenders", lambda *given: contenders(*given)[:1])
    monkeypatch.setattr(Gain, "beats_noise", True)
    found = json.loads(cli("tune", saved.model))
    assert (found["card"], found["table"], found["left"]) == ("stand-in", str(table), 0)
    assert [(each["kernel"], each["gain"] != 1) for each in found["choices"]] == [
        ("projections", True),
        ("lora in place", True),
    ]
    model = MultiLoraModel.from_pretrained(saved.model, device_map="cuda").model
    assert tuning_advice(model) == ""
    assert "ctx2lora tune" in tuning_advice(model.half())
    tuning_table.forget_tables()


def engine_on_the_card(saved, **options):
    model = MultiLoraModel.from_pretrained(saved.model, device_map="cuda", **options)
    model.load_adapter(saved.adapters / "a", "a")
    return Engine(model, batch_size=1, cache_tokens=64)


def answer(engine):
    return engine.generate([PROMPT], ["a"], max_new_tokens=NEW_TOKENS)[0].token_ids


def test_a_load_with_a_device_map_takes_no_kernels_from_the_hub(saved):
    """Offline, asking for them would fail the load. Online, they would cost us the runner."""
    engine = engine_on_the_card(saved)
    assert engine.path.startswith("the runner on cuda and triton")
    assert answer(engine) == saved.answers["a"]


def test_graphs_replay_any_mix_of_prompts_answers_and_adapters(saved, monkeypatch):
    """They were captured on padding alone, before any adapter was loaded."""
    model = MultiLoraModel.from_pretrained(saved.model, device_map="cuda")
    engine = Engine(model, batch_size=3, batch_tokens=8, cache_tokens=96)
    monkeypatch.setattr("ctx2lora_kernels.step.gpu.GpuProgram.run", None)
    for name in "ab":
        model.register_adapter(saved.adapters / name, name)
    done = engine.generate(*zip(*MIXED, strict=True), max_new_tokens=NEW_TOKENS, ignore_eos=True)
    assert [each.token_ids for each in done] == saved.mixed


def test_a_packed_model_moves_to_the_card(saved):
    packed = {"quantize": "int8", "dtype": torch.float32}
    on_the_cpu = MultiLoraModel.from_pretrained(saved.model, **packed)
    on_the_cpu.load_adapter(saved.adapters / "a", "a")
    assert answer(engine_on_the_card(saved, **packed)) == answer(Engine(on_the_cpu))


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [("gpt2", {"use_dora": True}), ("qwen3_moe", {"target_parameters": ["experts.down_proj"]})],
)
def test_a_mixed_batch_on_the_patched_layers(architecture, recipe, tmp_path):
    make = partial(tiny_model, architecture, num_hidden_layers=1)
    folders, names = {"a": save_adapter(make(), tmp_path, **recipe)}, ["a", "__base__", "a"]
    model, inputs = MultiLoraModel(make().to(CUDA)), tiny_inputs(architecture, len(names))
    model.load_adapter(folders["a"], "a")
    with torch.no_grad():
        on_the_card = {name: tensor.to(CUDA) for name, tensor in inputs.items()}
        logits = model(**on_the_card, adapter_names=names).logits
    assert_same_logits(logits.cpu(), expected_logits(make, folders, names, inputs))


def answer_with_options(architecture, device, watch=lambda engine: None):
    model = tiny_model(architecture, vocab_size=BYTE_VOCABULARY, **SMALL).to(device)
    model.generation_config.suppress_tokens = [72]
    engine = Engine(MultiLoraModel(model), byte_tokenizer(), batch_size=4, cache_tokens=64)
    watch(engine)
    options = [
        SAMPLING_OPTIONS[name] | {"n": 1} for name in ("logprobs", "frequency", "min_tokens")
    ]
    options += [SAMPLING_OPTIONS["a grammar that completes"] | {"top_p": 0.9}]
    calls = [(prompt_of(3), None, each) for each in options]
    return generate_together(engine, calls, max_new_tokens=4, temperature=1)


def test_sampling_options_wait_only_for_the_step_before(monkeypatch):
    record, synchronize, launches, lags = Event.record, Event.synchronize, [], []

    def record_with_step(event, stream=None):
        event.step = len(launches)
        return record(event, stream)

    def wait(event):
        lags.append((len(launches) - event.step, event.step))
        with setting("sync_debug_mode", 0):  # as on a card, a wait for an event passes
            synchronize(event)

    def watch(engine):
        executor = engine.core._paged
        logits, step = executor._logits, engine.core.step

        def step_without_waiting():
            with setting("sync_debug_mode", "error"):
                return step()

        executor._logits = lambda step: launches.append(step) or logits(step)
        engine.core.step = step_without_waiting
        monkeypatch.setattr(Event, "record", record_with_step)
        monkeypatch.setattr(Event, "synchronize", wait)

    found = answer_with_options("llama", CUDA, watch)
    assert_same_answers(found, answer_with_options("llama", "cpu"))
    assert set(lags) == {(1, 1), (1, 2), (1, 3), (0, 4)}  # no step follows the last


def test_the_default_cache_leaves_room_for_sampling():
    """Three fp32 copies of this batch's logits would take half of the memory."""
    model = MultiLoraModel(tiny_model("llama", **SMALL).to(CUDA))
    rows = stand_in.MEMORY // 2 // (3 * 4 * model.runtime.vocabulary)
    many, one = (affordable(model, CacheLimits(1 << 30, n, n)).num_blocks for n in (rows, 1))
    assert many == pytest.approx(one / 2, rel=1e-3)


def test_sampling_options_on_the_patched_layers():
    assert_same_answers(*(answer_with_options("gpt2", device) for device in (CUDA, "cpu")))


@pytest.mark.card_check
def test_a_step_that_is_wrong_only_on_replay_is_left_to_the_patched_layers(saved, monkeypatch):
    """The launch misses the capture, as one on the wrong stream would."""
    gated = gpu._Launcher._gated
    is_capturing = torch.cuda.is_current_stream_capturing
    monkeypatch.setattr(gpu._Launcher, "_gated", lambda *args: is_capturing() or gated(*args))
    message = "the op Multiply after model.layers.0.mlp.up_proj is .* when it is replayed"
    with pytest.warns(UserWarning, match=message):
        engine = engine_on_the_card(saved)
    assert re.match(f"patched layers.*{message}", engine.path)
    assert answer(engine) == saved.answers["a"]


@pytest.mark.card_check
def test_running_out_of_memory_in_a_capture_is_no_verdict(saved, monkeypatch):
    """It happens while the adapters' stream is forked, which must not keep the capture open."""
    expand = triton_launch.expand

    def expand_or_run_out(*arguments):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")
        expand(*arguments)

    monkeypatch.setattr(triton_launch, "expand", expand_or_run_out)
    with pytest.raises(torch.OutOfMemoryError):
        engine_on_the_card(saved)


FAULTS_IN_THE_ENGINE = {
    "being copied": (Event, "synchronize", lambda self: None),
    "memory in the cache": (torch.cuda, "empty_cache", lambda: None),
    "a stream outside the capture": (Stream, "wait_stream", lambda self, other: None),
    "a host tensor": ("ctx2lora_kernels.layers.triton_sampling.uploaded", lambda x, device: x),
}


@pytest.mark.filterwarnings("error::UserWarning")  # which is how the engine reports a failed step
@pytest.mark.parametrize("symptom", FAULTS_IN_THE_ENGINE)
def test_a_fault_planted_in_the_engine_is_caught(saved, symptom, monkeypatch):
    monkeypatch.setattr(*FAULTS_IN_THE_ENGINE[symptom])
    with pytest.raises((CardError, UserWarning), match=symptom):
        answer(engine_on_the_card(saved))


def captured(call):
    return CudaCapture(CUDA)(call)


def work_on_a_stream_that_never_joins(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


def refill_during_an_upload(x):
    host = torch.ones(4, pin_memory=True)
    x.copy_(host, non_blocking=True)
    host.zero_()


BROKEN_RULES = {
    "on cuda:0 and on the CPU": lambda x: x + torch.ones(4),
    "a host tensor is given": lambda x: sort_by_expert(torch.zeros(1, 1, dtype=torch.int64), 2),
    "numpy of a device tensor": lambda x: x.numpy(),
    "generator of the other device": lambda x: x.normal_(generator=torch.Generator()),
    "being copied": refill_during_an_upload,
    "waits for the device in a capture": lambda x: captured(lambda: x.sum().item()),
    "pageable memory": lambda x: captured(lambda: x.copy_(torch.ones(4), non_blocking=True)),
    "has not joined": lambda x: captured(lambda: work_on_a_stream_that_never_joins(x)),
}


@pytest.mark.parametrize("symptom", BROKEN_RULES)
def test_a_broken_rule_is_caught(symptom):
    with pytest.raises(CardError, match=symptom):
        BROKEN_RULES[symptom](torch.ones(4, device=CUDA))


def test_a_replay_follows_tensors_and_not_python():
    x, out, numbers = torch.ones(4, device=CUDA), torch.zeros(4, device=CUDA), [2]
    replay = captured(lambda: out.copy_(x * numbers[0]))
    x.fill_(5)
    numbers[0] = 3
    replay()
    assert out.tolist() == [10] * 4


@pytest.mark.parametrize("dtype", ["float16", "int4"])
def test_a_gpus_share_of_the_experts_is_timed_by_events(dtype):
    timer = ShareTimer(ExpertSize(64, 32, 3, dtype), 2, 2, CUDA)
    assert timer.slowest_share(np.array([[0, 3], [1, 2]]), 2, 2) > 0
    assert "back end" in timer.description
