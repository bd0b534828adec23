import json
import warnings

import numpy as np
import pytest
import yaml
from engine_traces import write_config
from hypothesis import given, settings, strategies as st
from traces import records, shared_file, write_archive

from ctx2lora import Ctx2LoraError
from ctx2lora.placement import Plan, Trace, plan, score
from ctx2lora.placement.plans.plan_files import WRITERS

ROWS = [[2, 0, 1, 2], [1, 0, 0, 2]]
PLAN = Plan(ROWS, 2, layers=[1, 3], model_layers=5)
FILLER = [0, 1, 2, 0]


def saved(tmp_path, file_format):
    PLAN.save(tmp_path / "plan", file_format)
    return (tmp_path / "plan").read_text()


def test_sglang_gets_dense_layers_and_no_other_key(tmp_path):
    rows = [FILLER, ROWS[0], FILLER, ROWS[1], FILLER]
    assert json.loads(saved(tmp_path, "sglang")) == {"physical_to_logical_map": rows}


def test_tensorrt_llm_gets_integer_layer_numbers(tmp_path):
    assert yaml.safe_load(saved(tmp_path, "tensorrt-llm")) == {
        "num_slots": 4,
        "initial_global_assignments": {1: ROWS[0], 3: ROWS[1]},
        "layer_updates_per_iter": 0,
    }


def test_vllm_ascend_gets_moe_layers_by_position_and_no_repeats(tmp_path):
    document = json.loads(saved(tmp_path, "vllm-ascend"))
    assert document["moe_layer_count"] == len(document["layer_list"]) == 2
    devices = [{"device_id": 0, "device_expert": [1, 0]}, {"device_id": 1, "device_expert": [0, 2]}]
    assert document["layer_list"][1] == {"layer_id": 1, "device_count": 2, "device_list": devices}
    with pytest.raises(Ctx2LoraError, match="two copies"):
        Plan([[0, 0, 1, 2]], 2).save(tmp_path / "other", "vllm-ascend")


@pytest.mark.parametrize("file_format", [each for each in WRITERS if each != "vllm"])
def test_each_text_format_scores_the_same_after_a_trip_through_windows(file_format, tmp_path):
    trace = Trace.from_counts([[0] * 3, [5, 1, 9], [0] * 3, [7, 2, 1], [0] * 3])
    text = saved(tmp_path, file_format).replace("\n", "\r\n")
    (tmp_path / "plan").write_bytes(text.encode("utf-8-sig"))
    assert score(Plan.load(tmp_path / "plan", gpus=2), trace) == score(PLAN, trace)


def test_version_1_stays_readable(tmp_path):
    (tmp_path / "plan").write_text(
        '{"format": "ctx2lora-plan", "version": 1, "gpus": 2, "nodes": 1, "model_layers": 1,'
        '"layers": [0], "layout": [[1, 0]], "requests": ["7f"], "settings": {"method": "ctx2lora",'
        '"slots": 2, "groups": 1, "batch_size": 32, "dispatch": "even", "phase": "decode",'
        '"max_moves": null, "current": null}}'
    )
    loaded, trace = Plan.load(tmp_path / "plan"), Trace.from_counts([[3, 1]])
    assert (loaded.layout.tolist(), score(loaded, trace).imbalance) == ([[1, 0]], 1.5)
    assert loaded.origin.settings == plan(trace, 2).origin.settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"physical_to_logical_map": [[0, 2]]}', "no slot for expert 1"),
        ('{"physical_to_logical_map": [[0, 1], [0]]}', "differ"),
        ('{"physical_to_logical_map": [[0, 1.5]]}', "whole numbers"),
        ('{"physical_to_logical_map": [[0, 1, 2]]}', "do not divide"),
        ('{"format": "ctx2lora-plan", "version": 2}', "newer"),
        ('{"logical_count": [[1]]}', "not a plan"),
        ("a: [1\nb: 2", "line 2"),
    ],
)
def test_bad_plans_name_the_file_and_cause(text, cause, tmp_path):
    (tmp_path / "plan").write_text(text)
    with pytest.raises(Ctx2LoraError, match=f"plan.*{cause}"):
        Plan.load(tmp_path / "plan", gpus=2)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(WRITERS)), st.integers(0, 999), st.text('0-9.,:[]{}" n', max_size=2))
def test_a_changed_file_is_valid_or_named(tmp_path_factory, file_format, at, new):
    text, path = WRITERS[file_format](PLAN), tmp_path_factory.getbasetemp() / "any plan"
    data = text.encode() if isinstance(text, str) else text
    path.write_bytes(data[: at % len(data)] + new.encode() + data[at % len(data) + 1 :])
    try:
        loaded = Plan.load(path, gpus=2)
        outcome = all(len(np.unique(row)) == loaded.experts for row in loaded.layout)
    except Ctx2LoraError as error:
        outcome = "any plan" in str(error)
    assert outcome


@pytest.mark.real_data
def test_nvidias_plan_is_written_back_as_it_was(tmp_path):
    path = shared_file("routing/deepseek-v4.ep32.tensorrt-llm.yaml")
    Plan.load(path, gpus=32).save(tmp_path / "a.yaml", "tensorrt-llm")
    assert yaml.safe_load((tmp_path / "a.yaml").read_text()) == yaml.safe_load(path.read_text())


def test_tensorrt_llm_gets_rows_for_the_mtp_layers_and_sglang_none(tmp_path):
    def layers_of(made):
        made.save(tmp_path / "a.yaml", "tensorrt-llm")
        rows = yaml.safe_load((tmp_path / "a.yaml").read_text())["initial_global_assignments"]
        assert all(len(row) == 16 and set(row) == set(range(12)) for row in rows.values())
        return list(rows)

    path = write_archive(tmp_path / "a.tar", records(first_layer=1))
    made, bare = plan(Trace.load(path, model=write_config(tmp_path)), 4, slots=16), Trace.load(path)
    made.save(tmp_path / "ours.json")
    assert layers_of(made) == layers_of(Plan.load(tmp_path / "ours.json")) == [1, 2, 3]
    in_force = Plan.load(tmp_path / "a.yaml", gpus=4)
    assert score(in_force, bare).imbalance == score(made, bare, held_out=False).imbalance
    assert layers_of(plan(bare, 4, current=in_force)) == [1, 2, 3]
    made.save(tmp_path / "a.json", "sglang")
    assert len(json.loads((tmp_path / "a.json").read_text())["physical_to_logical_map"]) == 3


@pytest.mark.filterwarnings("ignore:.*ignore")
@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("file_format", ["sglang", "tensorrt-llm"])
def test_layers_that_the_trace_lacks_keep_their_rows(tmp_path, file_format, has_config):
    rows = [np.random.default_rng(n).permutation(12).tolist() for n in range(4)]
    Plan(rows, 4, layers=[1, 2, 3, 4]).save(before := tmp_path / "before", file_format)
    config = write_config(tmp_path, num_hidden_layers=5, num_nextn_predict_layers=0)
    options = {"model": config} if has_config else {"model_layers": 5}
    trace = Trace.load(write_archive(tmp_path / "a.tar", records(first_layer=1)), **options)
    plan(trace, 4, current=Plan.load(before, gpus=4), max_moves=0).save(tmp_path / "ours.json")
    Plan.load(tmp_path / "ours.json").save(after := tmp_path / "after", file_format)
    assert yaml.safe_load(after.read_text()) == yaml.safe_load(before.read_text())
    with pytest.warns(UserWarning, match="lacks 2 layers of the plan in force"):
        plan(trace, 4, slots=16, current=Plan.load(before, gpus=4))


def test_counts_by_position_take_their_numbers_from_the_plan_in_force():
    made = plan(Trace.from_counts([[5, 1, 1], [1, 1, 5]]), 2, current=PLAN)
    assert (made.layers, made.model_layers) == ((1, 3), 5)


def test_an_engines_array_of_another_model_is_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(1, 10).reshape(1, 3, 3))
    config = write_config(tmp_path, num_hidden_layers=8, first_k_dense_replace=0)
    with pytest.raises(Ctx2LoraError, match="a model with 3 layers, not 8"):
        Trace.load(path, model=config)
    assert Trace.load(path, model=config, first_layer=4).layers == (4, 5, 6)


@pytest.mark.parametrize(
    ("architecture", "ignored_by"),
    [
        ("GraniteMoeForCausalLM", ["sglang", "tensorrt-llm"]),
        ("MixtralForCausalLM", ["sglang"]),
        ("Qwen3NextForCausalLM", ["tensorrt-llm"]),
        ("Qwen3MoeForCausalLM", []),
    ],
)
def test_an_export_that_the_engine_would_ignore_says_so(architecture, ignored_by, tmp_path):
    path = write_archive(tmp_path / "a.tar", records(first_layer=1))
    made = plan(Trace.load(path, model=write_config(tmp_path, architectures=[architecture])), 4)
    for file_format in WRITERS:
        with warnings.catch_warnings(record=True, action="always") as caught:
            made.save(tmp_path / "plan", file_format)
        said = [f"silently ignores a plan for {architecture}" in str(w.message) for w in caught]
        if file_format == "vllm":
            assert "only for DeepSeek V4.1" in str(*(each.message for each in caught))
        else:
            assert said == [True] * (file_format in ignored_by)


def test_vllms_file_is_read_back_and_its_damage_is_named(tmp_path):
    made, path = Plan([[0, 1, 2, 0], [2, 1, 0, 1]], 2, layers=[1, 3]), tmp_path / "plan"
    made.save(path, "vllm")
    loaded, whole = Plan.load(path), path.read_bytes()
    assert (loaded.layout.tolist(), loaded.layers, loaded.gpus) == (made.layout.tolist(), (1, 3), 2)
    for cut in range(4, len(whole), 37):
        path.write_bytes(whole[:cut])
        with pytest.raises(Ctx2LoraError, match=r"not a valid \.npz"):
            Plan.load(path)
    arrays = {"phys2log": made.layout, "layer_ids": [1, 3], "world_size": 2}
    for change, cause in (
        ({"layer_ids": [1]}, "one number for each row"),
        ({"layer_ids": [1, 1]}, "ascending"),
        ({"world_size": [2, 2]}, "not a valid plan"),
        ({"phys2log": made.layout / 2}, "whole numbers"),
        ({"phys2log": np.array([{}, {}])}, "allow_pickle"),
    ):
        np.savez(tmp_path / "bad.npz", **arrays | change)
        with pytest.raises(Ctx2LoraError, match=cause):
            Plan.load(tmp_path / "bad.npz")
