"""The engine's GPU step against PEFT: on a card if there is one, else in Triton's interpreter."""

import ctypes
import random
import re
from itertools import count, cycle

import pytest
import torch
from engine_cases import (
    SAMPLING_OPTIONS,
    Served,
    assert_same_answers,
    at_step,
    generate_together,
    prompt_of,
)
from kernel_cases import device_for, needs_gpu
from tiny_models import BYTE_VOCABULARY, byte_tokenizer

from ctx2lora import Engine
from ctx2lora.engine import sampling
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.step.batch import Step
from ctx2lora_kernels.step.reference import reference_step

graphs = pytest.importorskip("ctx2lora.runner.cuda_graphs")

DEVICE = device_for("triton")
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
DORA = {"use_dora": True, "r": 17, "target_modules": ["k_proj", "down_proj", "lm_head"]}


@pytest.fixture
def on_triton(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")


@pytest.fixture
def captures(on_triton, monkeypatch):
    """Lists the graphs. Without a card they replay their first call's launches on its tensors."""
    from graph_replay import Graph

    made, call = [], graphs.StepGraphs._call

    def capture(self, *size):
        made.append(size)
        return Graph(call(self, *size)) if DEVICE == "cpu" else call(self, *size)

    monkeypatch.setattr(graphs.StepGraphs, "_call", capture)
    return made


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "recipes", "options"),
    [
        ("llama", [{}, DORA], {"tie_word_embeddings": False}),
        ("gemma2", [{}], {}),
        (
            "qwen3_moe",
            [{"target_modules": ["v_proj"]} | EXPERTS],
            {"num_hidden_layers": 1, "num_experts": 3},
        ),
        ("phi3", [{}], {"num_hidden_layers": 1}),
        (
            "glm4_moe",
            [{"target_modules": ["v_proj", "down_proj"]} | EXPERTS],
            {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        ),
        ("gemma4_moe", [{"target_modules": ["k_proj", "proj"]}], {}),
        (
            "gemma4",
            [{"target_modules": ["q_proj"]}],
            {"num_hidden_layers": 2, "num_kv_shared_layers": 1}
            | {"layer_types": ["full_attention"] * 2},
        ),
        ("gpt_oss", [{"target_modules": ["v_proj"]} | EXPERTS], {"num_hidden_layers": 1}),
        ("qwen3_5", [{}], {}),
        ("lfm2", [{}], {"block_auto_adjust_ff_dim": False}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_triton_gives_pefts_tokens(architecture, recipes, options, captures, tmp_path, monkeypatch):
    """The batch is padded and then shrinks, and the first prompt takes two steps. All replay."""
    s = Served(tmp_path, architecture, recipes, device=DEVICE, **SMALL | options)
    engine = Engine(s.model, batch_size=4, batch_tokens=12, cache_tokens=128)
    assert re.match("the runner on .*triton", engine.path)
    monkeypatch.setattr("ctx2lora_kernels.step.gpu.GpuProgram.run", None)
    names = list(s.oracles)[::-1]
    s.check(engine, [prompt_of(n) for n in (15, 1, 3)[: len(names)]], names, 3)
    shapes = [(1, 1, 1), (2, 2, 2), (4, 4, 4), (12, 5, 4)]
    assert sorted(captures) == [(shape, lora) for shape in shapes for lora in (False, True)]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_5", "phi3_long"])
def test_triton_resumes_from_a_prefix_and_crosses_a_rope_regime(architecture, captures, tmp_path):
    """The first answer passes LongRoPE's limit, and then the end of a block."""
    s, prompt = Served(tmp_path, architecture, [{}], device=DEVICE), prompt_of(43)
    engine = Engine(s.model, batch_size=1, batch_tokens=32, cache_tokens=128)
    s.check(engine, [prompt], ["a"], 7)
    assert s.check(engine, [prompt + s.alone(prompt, "a", 7)], ["a"], 1) == [48]


@pytest.mark.slow
def test_triton_graphs_outlive_loads_that_move_the_pool(captures, tmp_path, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.lora.arena.MIN_GROWN_BYTES", 0)
    s = Served(tmp_path, recipes=[{"r": 1}, {"r": 40}], device=DEVICE, num_hidden_layers=1, **SMALL)
    engine, arena = Engine(s.model, batch_size=1, batch_tokens=2), s.model.runtime.pool._arenas[0]
    s.check(engine, [[5]], ["a"], 1)
    before = arena.factors
    s.check(engine, [[5]] * 3, ["b", None, "a"], 1)
    assert arena.factors.data_ptr() != before.data_ptr()
    assert len(captures) == 4


@pytest.mark.slow
def test_triton_gives_pefts_logprobs(captures, tmp_path):
    s = Served(tmp_path, recipes=[{}], device=DEVICE, num_hidden_layers=1, **SMALL)
    options = {"max_new_tokens": 3, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
    (done,) = Engine(s.model, batch_size=1, batch_tokens=4).generate([[5, 6, 7]], ["a"], **options)
    ids = [5, 6, 7, *done.token_ids]
    expected = s.oracles["a"](input_ids=torch.tensor([ids])).logits[0].log_softmax(1)
    found = [
        each[n] for each, n in zip(done.prompt_logprobs[1:] + done.logprobs, ids[1:], strict=True)
    ]
    assert found == pytest.approx(expected[range(5), ids[1:]].tolist(), abs=1e-4)
    assert (done.token_ids, len(captures)) == (s.alone([5, 6, 7], "a", 3), 4)


@pytest.mark.slow
def test_triton_leaves_what_it_cannot_take_to_the_patched_layers(on_triton, tmp_path):
    s = Served(tmp_path, recipes=[{}], device=DEVICE, num_hidden_layers=1, head_dim=514, **SMALL)
    engine = Engine(s.model)
    s.check(engine, [[5, 6]], ["a"], 1)
    assert "no runner, since its heads have 514 features" in engine.path


@needs_gpu
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen2_moe"])
def test_ragged_batches_wait_only_for_their_tokens_on_gpu(architecture, tmp_path, monkeypatch):
    s = Served(tmp_path, architecture, [{"target_modules": ["q_proj", "o_proj"]}], device="cuda")
    s.check_ragged(cache_tokens=96)
    engine = Engine(s.model, cache_tokens=96, batch_size=2)
    # A call's check of the weights waits for the card, before the first step.
    monkeypatch.setattr(engine.core, "refresh", lambda: None)
    torch.cuda.set_sync_debug_mode("error")  # which lets a wait for an event pass
    try:
        calls = [(prompt_of(20), "a", {}), ([5], None, {"top_p": 0.5})]
        calls += [(prompt_of(9), "a", SAMPLING_OPTIONS[n]) for n in ("frequency", "logprobs")]
        generate_together(engine, calls, max_new_tokens=4, temperature=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def defined_step(self, cache, step, lora, options):
    """What the kernels compute, at a speed that lets the schedule be tested at length."""
    ids = step.token_ids.long()
    ids[ids < 0] = options.prev_sampled_ids[-1 - ids[ids < 0]].clamp(min=0)
    step, rows = step._replace(token_ids=ids), len(step.logit_indices)
    if (location := options.pool_location) is not None:  # a graph, whose padding comes last
        real = int((step.seq_lens > 0).sum())
        tokens = int(step.cu_seqlens[real])
        assert (step.cache_indices[:, tokens:] == -1).all()
        step = Step(
            step.token_ids[:tokens],
            step.positions[:tokens],
            step.cache_indices[:, :tokens],
            step.cu_seqlens[: real + 1],
            step.seq_lens[:real],
            step.block_tables[:, :real],
            step.logit_indices[step.logit_indices < tokens],
        )
        if lora is not None:
            memory = (ctypes.c_float * int(location[0])).from_address(int(location[1]))
            factors = torch.frombuffer(memory, dtype=torch.float32)
            lora = lora._replace(factors=factors, rows=Segments(lora.rows.ids[:real]))
    tables = step.block_tables.clamp(0, len(cache[0]) - 1)  # past a sequence's end are leftovers
    logits = reference_step(self.program, cache, step._replace(block_tables=tables), lora)
    return torch.cat([logits, logits.new_zeros(rows - len(logits), logits.shape[1])])


@pytest.fixture
def _steps_ahead(monkeypatch):
    """Engines launch each step before they have read the one before."""
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")
    monkeypatch.setattr("ctx2lora_kernels.core.backends._INTERPRETED", True)
    monkeypatch.setattr("ctx2lora_kernels.step.gpu.GpuProgram.run", defined_step)
    monkeypatch.setattr("ctx2lora.engine.sampling.choose_backend", lambda logits: "cpp")


@pytest.fixture
def ahead(_steps_ahead, tmp_path):
    return Served(tmp_path, recipes=[{}, {"r": 3}, {"lora_alpha": 1e39}], num_hidden_layers=1)


@pytest.mark.parametrize("seed", range(4))
def test_steps_ahead_with_preemption_shared_prefixes_and_end_tokens(ahead, seed):
    draw, ends = random.Random(seed), list(range(3, 9))
    ahead.model.generation_config.eos_token_id = ends
    engine = Engine(ahead.model, cache_tokens=80, batch_size=3 + seed, batch_tokens=7 + 9 * seed)
    prompts = [
        prompt_of(40, draw.randrange(2))[: draw.choice([1, 15, 16, 31, 33])] for _ in "1234567"
    ]
    names = draw.choices(["a", "b", None], k=len(prompts))
    for _ in range(2):  # the second turn finds blocks that hold generated tokens
        done = engine.generate(prompts, names, max_new_tokens=19)
        for each, prompt, name in zip(done, prompts, names, strict=True):
            expected = ahead.alone(prompt, name, 19)
            last = next((n for n, token in enumerate(expected) if token in ends), 18)
            assert each.token_ids == expected[: last + 1]
            prompt += each.token_ids
        ahead.assert_nothing_is_held(engine)


def test_a_prompt_that_is_only_scored_may_fill_the_context(ahead, caplog):
    ahead.model.config.max_position_embeddings = 32
    engine = Engine(ahead.model, cache_tokens=96)
    (done,) = engine.generate([prompt_of(32)], ["a"], max_new_tokens=0, prompt_logprobs=0)
    assert (len(done.prompt_logprobs), done.finish_reason, caplog.text) == (32, "length", "")


def test_a_step_that_no_graph_holds_runs_without_one(ahead, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.core.tuning.GRAPH_PROMPT_TOKENS", 0)
    engine, step, sizes = Engine(ahead.model, batch_size=2, cache_tokens=256), Runner.step, []

    def counted(self, cache, chunks, *rest):
        sizes.append([len(each.token_ids) for each in chunks])
        return step(self, cache, chunks, *rest)

    monkeypatch.setattr(Runner, "step", counted)
    prompts = [prompt_of(100), prompt_of(29), prompt_of(70), prompt_of(58)]
    ahead.check(engine, prompts, ["a", "b", None, "a"], 2)
    assert sizes == [[100, 29]]


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """A model for grammars, with the answers that the CPU's engine gives."""
    served = Served(tmp_path_factory.mktemp("bytes"), vocab_size=BYTE_VOCABULARY, **SMALL)
    served.model.generation_config.suppress_tokens = [72, 9]
    served.expected = answer_with_every_option(Engine(served.model, byte_tokenizer()))
    return served


@pytest.mark.parametrize("options", SAMPLING_OPTIONS.values(), ids=SAMPLING_OPTIONS)
@pytest.mark.usefixtures("_steps_ahead")
def test_a_step_is_launched_before_the_one_before_is_read(speller, options):
    """Its model is launched while the last token, and the last chunk's logprobs, are pending."""
    engine, unread = Engine(speller.model, byte_tokenizer(), batch_tokens=4, batch_size=1), []
    executor, launch = engine.core._paged, engine.core._paged._logits

    def watched(step):
        ((request, start, _),) = step
        is_prompt = start < request.prompt_length
        unread.append(request.pending_scores if is_prompt else request.pending_row is not None)
        return launch(step)

    executor._logits = watched
    calls = [(prompt_of(6), "a", options | {"n": 1})]
    (done,) = generate_together(engine, calls, max_new_tokens=3, temperature=1)
    assert unread[:2] == [0, 4 * ("prompt_logprobs" in options)]
    assert all(unread[2:])
    assert len(unread[2:]) >= len(done.new_tokens) - 1


def answer_with_every_option(engine):
    calls = [
        (prompt_of(length), name, options)
        for options, length, name in zip(
            SAMPLING_OPTIONS.values(), cycle([15, 1, 30, 14]), cycle(["a", None, "b"])
        )
    ]
    return generate_together(engine, calls, max_new_tokens=9, temperature=1)


@pytest.mark.parametrize("batch_size", [4, 16])
@pytest.mark.usefixtures("_steps_ahead")
def test_steps_ahead_sample_as_the_cpu_does(speller, batch_size, monkeypatch):
    """Requests are preempted, their rows move, and the penalties' tables have to grow."""
    monkeypatch.setattr("ctx2lora_kernels.layers.logit_rules.SPARE_TOKENS", 1)
    sizes = {"batch_size": batch_size, "batch_tokens": 7, "cache_tokens": 96}
    engine = Engine(speller.model, byte_tokenizer(), **sizes)
    assert_same_answers(answer_with_every_option(engine), speller.expected)
    assert engine.core.scheduler.stats.preemptions
    assert not any({72, 9} & {*each.new_tokens} for each in speller.expected)
    speller.assert_nothing_is_held(engine)


@pytest.mark.usefixtures("_steps_ahead")
def test_a_step_that_fails_after_it_has_sampled_is_retried(speller, monkeypatch):
    download, calls = sampling.Download, count()

    def fail_at_times(*tensors):
        if len(tensors) == 1 and len(tensors[0]) > 1 and next(calls) % 3 == 1:
            raise RuntimeError("out of memory")
        return download(*tensors)

    monkeypatch.setattr(sampling, "Download", fail_at_times)
    engine = Engine(speller.model, byte_tokenizer(), batch_size=8, batch_tokens=40)
    assert_same_answers(answer_with_every_option(engine), speller.expected)
    assert next(calls) > 6


def test_steps_ahead_fail_alone(ahead):
    engine, prompt = Engine(ahead.model), prompt_of(20)
    with pytest.warns(UserWarning, match="not finite"):
        overflows, fine = engine.generate(
            [prompt] * 2, ["c", "a"], max_new_tokens=4, ignore_eos=True
        )
    assert (overflows.finish_reason, fine.token_ids) == ("error", ahead.alone(prompt, "a", 4))
    ahead.assert_nothing_is_held(engine)


def test_an_interrupt_drops_the_step_ahead(ahead, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    engine = Engine(ahead.model)
    at_step(engine, 2, interrupt, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        engine.generate([[5], [6]], ["a", "b"], max_new_tokens=6)
    ahead.check(engine, [[7]], ["b"])
