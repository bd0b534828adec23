"""The tuner's workloads on tiny real models, in Triton's interpreter."""

from functools import partial

import pytest
import torch
from candidates import HOPPER
from gguf_files import save_gguf
from quantised import save_quantised
from tiny_models import tiny_model

from ctx2lora import MultiLoraModel
from ctx2lora.bench.gpu.tune import compiling, judge, ops, run
from ctx2lora.bench.gpu.tune.case import Effort
from ctx2lora.bench.gpu.tune.models import load_shapes, sketch_of
from ctx2lora.bench.gpu.tune.search import Gain
from ctx2lora.bench.gpu.tune.steps import StepCall, step_cases
from ctx2lora.bench.gpu.tune.worker import Failure
from ctx2lora.bench.gpu.tune.workloads import workloads_for
from ctx2lora.diagnostics import doctor
from ctx2lora.engine.executors.gpu import GpuExecutor
from ctx2lora.engine.memory import _GPU_BATCHES, CacheLimits, cache_layout
from ctx2lora.runner.cuda_graphs import StepGraphs
from ctx2lora.runner.tuned import model_kind
from ctx2lora_kernels.attention.triton_paged import PagedAttention
from ctx2lora_kernels.core import tuning, tuning_table
from ctx2lora_kernels.core.tuning_table import Key, software, table_text
from ctx2lora_kernels.lora import triton_batched
from ctx2lora_kernels.step import StepShape
from ctx2lora_kernels.step.padded import graph_shapes
from ctx2lora_kernels.testing import witness

pytestmark = [
    pytest.mark.usefixtures("table"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs the tuner itself"),
]
CPU, HALF = torch.device("cpu"), torch.float16
TYPES = ["Q8_0"] * 22 + ["Q4_0"]  # of the matrices in turn, so that only a late layer has Q4_0


@pytest.fixture(autouse=True)
def _every_candidate_is_offered(monkeypatch):
    monkeypatch.setattr(tuning, "current_card", lambda: HOPPER)


def saved(architecture, folder, **options):
    tiny_model(architecture, HALF, **options).save_pretrained(folder)


# Each saves a model into a folder, or a GGUF file there. The second value is `quantize`.
MODELS = {
    "dense": (partial(saved, "llama", num_hidden_layers=3), None),
    "fused qkv, quantised as it loads": (partial(saved, "phi3"), "int4"),
    "MoE after a dense layer": (partial(saved, "glm4_moe", num_hidden_layers=3), None),
    "act-order": (partial(save_quantised, name="w4a16, group index", num_hidden_layers=3), None),
    "GGUF of mixed types": (
        lambda folder: save_gguf(
            folder / "a.gguf", "llama", TYPES, config={"num_hidden_layers": 5}
        ),
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("name", MODELS)
def test_the_engines_graphs_find_an_entry_for_every_key(name, tmp_path, monkeypatch):
    """No kernel runs, and a candidate wins by being the last of its list."""
    save, quantize = MODELS[name]
    save(tmp_path)
    path = str(next(tmp_path.glob("*.gguf"), tmp_path))

    asked, ranks = {}, {}

    def choose(key, candidates):
        ranks.update({(key.kernel, key.shape, each): n for n, each in enumerate(candidates)})
        asked[key] = candidates, tuning_table.choose(key, candidates)
        return asked[key][1]

    def gain(_, before, after):
        old, new = (sum(ranks[*k[:2], c] for k, c in each.items()) for each in (before, after))
        return Gain([2.0 ** (new - old)])

    monkeypatch.setattr(tuning, "choose", choose)
    monkeypatch.setattr(judge.Judge, "gain", gain)
    for method in ("compile_ahead", "run", "check"):
        monkeypatch.setattr(judge.Judge, method, lambda *_: 0)
    sketch = sketch_of(load_shapes(path, HALF, quantize))
    workloads = workloads_for([sketch], Effort([1, 2, 64], context=3))
    steps = [each._replace(is_searched=True) for each in workloads if "steps" in each.name]
    list(run.Tuner(CPU, 600).tune(steps))

    asked.clear()
    # Without a card nothing is captured, so this makes each graph's call as a capture would.
    make_call = StepGraphs._call
    monkeypatch.setattr(StepGraphs, "_call", lambda *arguments: make_call(*arguments)())
    model = MultiLoraModel.from_pretrained(path, dtype=HALF, quantize=quantize)
    with compiling.dry_launches():
        runner = model.runner_choice.get()
        layout = cache_layout(runner.program, CacheLimits(8, 1, 50))
        GpuExecutor(runner, model.runtime.pool, layout, 1, 50, 4)
    assert {key.tokens for key in asked} >= {1, 50}
    assert [key for key, (candidates, chosen) in asked.items() if chosen != candidates[-1]] == []
    assert model_kind(model.model) == sketch.kind


@pytest.mark.slow
def test_every_graph_of_the_engine_is_a_case_whose_inputs_fit_it():
    sketch, shapes = sketch_of(tiny_model("llama", num_hidden_layers=1)), set()
    for tokens in Effort().tokens:
        for case in step_cases(sketch, tokens, True, 20, CPU):
            shapes.add(case.shape)
            for name in case.inputs:
                case.load(name)
                assert case.shape.holds(case.size)
    assert shapes >= set(graph_shapes(*max(_GPU_BATCHES.values())))


@pytest.mark.slow
def test_doctor_checks_what_the_table_has_chosen_for_other_shapes(table, monkeypatch):
    tile = tuning.ProjectionTile(16, 128, 64, 4, 3, tuning.THIRD_OF_REGISTERS)
    entries = {Key("projections", "4096 4096 float16", 8): tile}
    entries[Key("projections", "4096 4096 float16", 128)] = tile._replace(block_m=128)
    table.write_text(table_text(tuning_table.current_card().name, {software(): entries}))
    monkeypatch.setattr(
        doctor, "_OPS", {n: doctor._OPS[n] for n in ("batched_lora, decode", "route")}
    )
    monkeypatch.setattr(doctor, "checks", lambda *_, **__: [])
    found = doctor.diagnose(CPU)
    assert "of the 2 candidates among them, 1 fit" in found.tuning
    assert [(c.op, c.failure) for c in found.checks] == [("batched_lora, decode, as tuned", None)]
    monkeypatch.setattr(triton_batched, "finish", spoiling(triton_batched.finish))
    assert "differs from the reference" in doctor.diagnose(CPU).checks[0].failure


def test_a_float_model_needs_only_its_config(tmp_path):
    tiny_model("gemma3", num_hidden_layers=7, layer_types=None).config.save_pretrained(tmp_path)
    sketch = sketch_of(load_shapes(str(tmp_path), None, None))
    assert sorted(state.window for state in sketch.program.states) == [0, 5]


def test_a_quantised_model_without_its_files_is_tuned_as_floats(tmp_path):
    save_quantised(tmp_path, "w4a16")
    (tmp_path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="no model.safetensors; it is tuned as if it were not"):
        assert not sketch_of(load_shapes(str(tmp_path), None, None)).packed_rows


def test_a_model_without_a_runner_gets_the_ops():
    names = [each.name for each in workloads_for([sketch_of(tiny_model("gpt2"))], Effort([1]))]
    assert [name.split()[3] for name in names] == ["batched_lora", "stacked_lora_"]


def test_the_reference_makes_logits_only_for_the_tokens_that_want_them(monkeypatch):
    """For all of a long prompt, they would take more memory than a card has."""
    sketch, shapes = sketch_of(tiny_model("llama", HALF, num_hidden_layers=1)), []
    case = StepCall(sketch, CPU, True, 4, StepShape(9, 3, 2), is_timed=False)
    with compiling.dry_launches(), tuning_table.trying({}):
        case.launch()
    monkeypatch.setattr(witness, "value_error", lambda *given: shapes.append(given[2].shape) or 0)
    assert case.wrong_op() is None
    assert (shapes[0][0], shapes[-1]) == (9, (case.size.logits, sketch.program.vocabulary))


def spoiling(function):
    """Doubles the first row that the function returns or changes, unless that is the reference."""

    def spoiled(first, *arguments, **options):
        result = function(first, *arguments, **options)
        if options.get("backend") != "reference":
            out = first if result is None else result
            (out if isinstance(out, torch.Tensor) else out[0])[0] *= 2
        return result

    return spoiled


BATCH = ops.RowsAndSlots(3, 1, 3)
STEP = partial(StepCall, shape=StepShape(5, 3, 2), is_adapted=True, context=4)
CASES = {
    "batched_lora": partial(ops.ProjectionsCall, batch=BATCH),
    "stacked_lora_": partial(ops.StackedCall, batch=BATCH),
    "experts": partial(ops.ExpertsCall, batch=BATCH),
    "step": STEP,
    "step without a graph": partial(STEP, is_padded=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_case_passes_our_kernels_and_fails_a_wrong_row(name, monkeypatch):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    sketch = sketch_of(tiny_model("mixtral" if name == "experts" else "llama", HALF, **sizes))
    case = CASES[name](sketch, CPU, is_timed=False)
    checker = judge.Judge(CPU, Effort())
    checker.open(run.Workload(name, 4, lambda _: [case]))
    checker.check({})
    if "step" in name:
        monkeypatch.setattr(PagedAttention, "run", spoiling(PagedAttention.run))
    else:
        monkeypatch.setattr(ops, name, spoiling(getattr(ops, name)))
    with pytest.raises(Failure, match=r"it is wrong .* (Attention|columns) is off by"):
        checker.check({})
