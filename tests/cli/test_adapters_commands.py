import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from lowra_files import VIT, write_subset
from tiny_models import save_adapter, tiny_model
from transformers import ViTForImageClassification

from ctx2lora import Adapter, MultiLoraModel


def test_inspect_needs_only_the_models_config(cli, saved, tmp_path):
    shutil.copy(saved.model / "config.json", tmp_path)
    recipe = {"use_dora": True, "rank_pattern": {"v_proj": 2}, "modules_to_save": ["norm"]}
    folder = save_adapter(tiny_model("llama"), tmp_path / "a", **recipe)
    found = json.loads(cli("adapters", "inspect", folder, "--model", tmp_path, "--json").out)
    assert (found["servable"], found["ranks"], found["targets"]["v_proj"]) == (True, [2, 4], 2)
    assert found["features"] == ["use_dora", "modules_to_save"]
    MultiLoraModel(tiny_model("llama"), pool_bytes=found["pool_bytes"]).load_adapter(folder, "a")
    assert "servable       unknown" in cli("adapters", "inspect", folder).out

    tiny_model("llama", hidden_size=64).config.save_pretrained(tmp_path)
    result = cli("adapters", "inspect", folder, "--model", tmp_path)
    assert result.status == 1
    assert "it needs the model that it was trained on" in result.out
    assert "no such folder" in cli("adapters", "inspect", tmp_path / "none").err


def test_inspect_with_a_classifier_and_with_experts(cli, tmp_path):
    parameters = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    for architecture, recipe in (("roberta", {"task_type": "SEQ_CLS"}), ("qwen3_moe", parameters)):
        folder = save_adapter(tiny_model(architecture), tmp_path / architecture, **recipe)
        tiny_model(architecture, num_labels=2).config.save_pretrained(tmp_path)
        found = json.loads(cli("adapters", "inspect", folder, "--model", tmp_path, "--json").out)
        assert (found["servable"], found["ranks"]) == (True, [4])


@torch.no_grad()
@pytest.mark.slow
def test_fifteen_imported_adapters_classify_in_one_batch(cli, tmp_path):
    vit = ViTForImageClassification.from_pretrained(VIT).eval()
    weights = {
        f"vit.encoder.layer.{n}.attention.attention.{old}.weight": layer.attention.get_parameter(
            f"{old[0]}_proj.weight"
        )
        for n, layer in enumerate(vit.vit.layers)
        for old in ("query", "value")
    }
    changes = write_subset(
        tmp_path / "vit", {("vit", n): w[:1, :1].expand(w.shape) for n, w in weights.items()}
    )
    result = cli("adapters", "import-lowra", tmp_path / "vit", "-o", tmp_path / "out", "--json")
    folders = json.loads(result.out)
    assert sorted(map(str, (tmp_path / "out").iterdir())) == folders

    model, images = MultiLoraModel.from_pretrained(VIT), torch.randn(1, 3, 224, 224)
    for folder in folders:
        model.load_adapter(folder, folder)
    logits = model(pixel_values=images.expand(15, -1, -1, -1), adapter_names=folders).logits
    assert torch.pdist(logits).min() > 0.1
    for row in (0, 7, 14):
        for name, (b, a) in changes[row].items():
            weights[name] += b @ a
        torch.testing.assert_close(logits[row], vit(images).logits[0], rtol=1e-3, atol=1e-3)
        for name, (b, a) in changes[row].items():
            weights[name] -= b @ a


DIFFUSION = {
    ("text_encoder", "layers.0.fc1.weight"): torch.ones(24, 8),
    ("unet", "mid_block.attentions.0.proj_in.weight"): torch.ones(24, 8),
}


def test_stable_diffusion_gets_a_set_for_each_component(cli, tmp_path):
    changes = write_subset(tmp_path / "sd", DIFFUSION, float)
    cli("adapters", "import-lowra", tmp_path / "sd", "-o", tmp_path / "out")
    assert [len(list((tmp_path / "out" / part).iterdir())) for part, _ in DIFFUSION] == [15, 15]
    adapter = Adapter.load(tmp_path / "out" / "unet" / "03-run-3")
    ((path, parts),) = adapter.modules.items()
    b, a = parts["lora_B.weight"][:, :, 0, 0], parts["lora_A.weight"][:, :, 0, 0]
    torch.testing.assert_close(
        adapter.config.scale(path) * b @ a, torch.mm(*changes[3][f"{path}.weight"])
    )
    assert "exists" in cli("adapters", "import-lowra", tmp_path / "sd", "-o", tmp_path / "out").err


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("lora_9_rank", [7], "row 1: lora_9 has rank 7"),
        ("lora_9_A_weight", [[[1.0], [1.0, 2.0]]], "row 1: lora_9_A_weight is not a matrix"),
        ("lora_9_alpha", None, "no column 'lora_9_alpha'"),
    ],
)
def test_a_damaged_subset_is_named_and_leaves_nothing(cli, tmp_path, column, value, cause):
    write_subset(tmp_path / "sd", DIFFUSION)
    table = pq.read_table(path := tmp_path / "sd" / "train-00001.parquet").drop_columns(column)
    pq.write_table(table if value is None else table.append_column(column, [value]), path)
    result = cli("adapters", "import-lowra", tmp_path / "sd", "-o", tmp_path / "out")
    assert cause in result.err
    assert [each.name for each in tmp_path.iterdir()] == ["sd"]


def test_the_benchmark_checks_each_row(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ctx2lora.bench.harness.samplers.UNCACHED_BYTES", 10_000)
    write_subset(tmp_path / "sd", DIFFUSION)
    report = json.loads(
        cli("bench", "lora", "--lowra", tmp_path / "sd", "--rounds", 1, "--json").out
    )
    assert [result["workload"] for result in report["results"]] == ["8 to 24 15x1", "8 to 24 15x16"]
    assert report["targets"][0]["met"]
    assert "2 rows" in report["targets"][0]["name"]
