"""An adapter is applied in full, or refused with its name and the cause."""

import json
import shutil
import threading
from contextlib import contextmanager
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import peft
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_logits,
    forward_inputs,
    save_adapter,
    tiny_model,
)

from ctx2lora import Adapter, Ctx2LoraError, Hypernetwork, MultiLoraModel
from ctx2lora.io.locations import Location

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
INPUTS = forward_inputs("llama", 1)


def config(**changes):
    def edit(folder):
        (folder / CONFIG).write_text(
            json.dumps(json.loads((folder / CONFIG).read_text()) | changes)
        )

    return edit


def tensors(change):
    def edit(folder):
        changed = change(
            {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        )
        save_file({k: v for k, v in changed.items() if v is not None}, folder / WEIGHTS)

    return edit


def tensor(key, value):
    return tensors(lambda old: old | {key: value})


def renamed(change):
    return tensors(lambda old: {change(key): value for key, value in old.items()})


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def as_pickle(change):
    def edit(folder):
        torch.save(change(load_file(folder / WEIGHTS)), folder / "adapter_model.bin")
        (folder / WEIGHTS).unlink()

    return edit


def made_by_peft(model=lambda: tiny_model("llama"), **options):
    return lambda folder: save_adapter(model(), folder, **options)


REFUSALS = {
    "not LoRA": (config(peft_type="IA3"), "peft_type is 'IA3'"),
    "DoRA without magnitudes": (config(use_dora=True), "use_dora calls for a lora_magnitude"),
    "magnitudes without DoRA": (tensor(f"{Q}.lora_magnitude_vector", torch.ones(32)), "calls for"),
    "lora_bias without biases": (config(lora_bias=True), "lora_bias calls for"),
    "a bias that the layer lacks": (tensor(f"{Q}.base_layer.bias", torch.ones(32)), "has no"),
    "a saved module is missing": (config(modules_to_save=["norm"]), "norm: modules_to_save"),
    "tokens are missing": (config(trainable_token_indices=[1]), "there is no token_adapter"),
    "a larger vocabulary": (
        made_by_peft(lambda: tiny_model("llama", vocab_size=99), modules_to_save=["lm_head"]),
        "resize_token_embeddings",
    ),
    "two adapters": (
        tensors(
            lambda old: {
                k.replace(".weight", f".{n}.weight"): v.clone()
                for n in "ab"
                for k, v in old.items()
            }
        ),
        "the adapters 'a' and 'b'",
    ),
    "KaSA": (config(kasa_config={"beta": 1}), "kasa_config.*PEFT"),
    "OLoRA": (config(init_lora_weights="olora"), "olora.*convert"),
    "LoftQ": (config(init_lora_weights="loftq"), "loftq.*convert"),
    "parameter of a linear layer": (
        made_by_peft(target_modules=[], target_parameters=["q_proj.weight"]),
        "use target_modules",
    ),
    "PiSSA": (config(init_lora_weights="pissa"), "pissa.*convert"),
    "unknown field": (config(use_magic=True), "use_magic"),
    "rank as text": (config(r="4"), "r must be a positive integer"),
    "alpha is NaN": (config(lora_alpha=float("nan")), "lora_alpha must be a number"),
    "broken pattern": (config(rank_pattern={"(": 2}), "rank_pattern holds a broken"),
    "other rank": (config(r=8), r"lora_A.weight is \[4, \d+\].*\[8, \d+\]"),
    "rank too high": (made_by_peft(r=513), "limit of 512"),
    "untargeted factors": (config(target_modules=["q_proj"]), "does not target"),
    "excluded factors": (config(exclude_modules=["q_proj"]), "q_proj.*does not target"),
    "wider model": (made_by_peft(lambda: tiny_model("llama", hidden_size=64)), "call for"),
    "deeper model": (
        made_by_peft(lambda: tiny_model("llama", num_hidden_layers=3)),
        "layers.2.*no such module",
    ),
    "shallower model": (
        made_by_peft(lambda: tiny_model("llama", num_hidden_layers=1), target_modules=["q_proj"]),
        "layers.1.*no factors",
    ),
    "another network": (
        renamed(lambda key: key.replace("model.layers", "vision_tower.layers")),
        "vision_tower.*no such module",
    ),
    "no tensors": (tensors(lambda old: {}), "no LoRA factors"),
    "half a pair": (tensor(f"{Q}.lora_B.weight", None), "q_proj: lora_B.weight is missing"),
    "NaN": (tensor(f"{Q}.lora_A.weight", torch.full((4, 32), torch.nan)), "q_proj.*NaN"),
    "integers": (tensor(f"{Q}.lora_A.weight", torch.ones(4, 32).int()), "not floats"),
    "other base weight": (tensor(f"{Q}.base_layer.weight", torch.ones(32, 9)), "model's is"),
    "on a norm": (
        tensor("base_model.model.model.norm.lora_A.weight", torch.ones(4, 32)),
        "LlamaRMSNorm",
    ),
    "truncated": (rewrite(WEIGHTS, lambda data: data[:-9]), "safetensors is damaged"),
    "broken JSON": (rewrite(CONFIG, lambda data: data[:40]), r"config.json, line \d+: not JSON"),
    "pickled object": (as_pickle(lambda old: old | {"x": Fraction(1, 2)}), "not plain tensors"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), "found no adapter_model"),
    "no folder": (shutil.rmtree, "no such folder"),
    "left empty by ZeRO-3": (tensor(f"{Q}.lora_A.weight", torch.empty(0)), "ZeRO-3"),
    "left flat by FSDP": (tensor(f"{Q}.lora_B.weight", torch.ones(64)), "FSDP"),
    "mlx-lm": (rewrite(CONFIG, lambda _: b'{"lora_parameters": {"rank": 8}}'), "mlx-lm"),
    "Git LFS": (rewrite(WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1"), "LFS"),
    "a model": (lambda folder: (folder / CONFIG).rename(folder / "config.json"), "whole model"),
}

HARMLESS = {
    "Unsloth's notes": config(unsloth_training_method="lora", unsloth_version="2026.1"),
    "unknown fields that are off": config(a=None, b=False, c={}, d=[]),
    "all-linear left unexpanded": config(target_modules="all-linear"),
    "byte-order mark and CRLF": rewrite(
        CONFIG, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")
    ),
    "UTF-16": rewrite(CONFIG, lambda data: data.decode().encode("utf-16")),
    "float64": tensors(lambda old: {k: v.double() for k, v in old.items()}),
    "pickle": as_pickle(dict),
    "a wrapper's prefix": renamed(lambda key: f"module.wrapper.{key}"),
    "wrapped twice": renamed(lambda key: f"base_model.model.{key}"),
    "no prefix": renamed(lambda key: key.removeprefix("base_model.model.")),
    "trained without the head": renamed(lambda key: key.replace("model.layers", "layers")),
    "inside a multimodal model": renamed(
        lambda key: key.replace("model.layers", "language_model.model.layers")
    ),
    "compiled": renamed(lambda key: key.replace(".mlp.", "._orig_mod.mlp.")),
    "the adapter's name": renamed(lambda key: key.replace(".weight", ".default.weight")),
    "PEFT 0.2": rewrite(
        CONFIG,
        lambda _: (
            b'{"peft_type": "LORA", "r": 4, "lora_alpha": 8, "enable_lora": null,'
            b'"merge_weights": true, "bias": "none", "target_modules": ".*_proj"}'
        ),
    ),
}


@pytest.fixture
def folder(adapter_folders, tmp_path):
    return shutil.copytree(adapter_folders("llama")["plain"], tmp_path / "мой adapter")


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_names_the_cause_and_changes_nothing(served, folder, case):
    (edit, cause), model = REFUSALS[case], served("llama").model
    before = model(**INPUTS, adapter_names=["rslora"]).logits
    edit(folder)
    with pytest.raises(Ctx2LoraError, match=f"adapter 'rslora'.*{cause}"):
        model.load_adapter(folder, "rslora")
    assert torch.equal(model(**INPUTS, adapter_names=["rslora"]).logits, before)


@pytest.mark.parametrize("case", HARMLESS)
def test_harmless_differences(served, folder, case):
    s = served("llama")
    HARMLESS[case](folder)
    s.model.load_adapter(str(folder), "new")
    assert_same_logits(
        s.model(**INPUTS, adapter_names=["new"]).logits, s.expected(["plain"], INPUTS)
    )


def test_factors_that_overflow_the_pool(folder):
    tensor(f"{Q}.lora_A.weight", torch.full((4, 32), 1e6))(folder)
    with pytest.raises(Ctx2LoraError, match=r"overflows torch\.float16; pass adapter_dtype"):
        MultiLoraModel(tiny_model("llama", torch.float16)).load_adapter(folder, "a")


def test_an_adapter_outlives_its_files(served, folder):
    s, adapter = served("llama"), Adapter.load(folder)
    (folder / WEIGHTS).write_bytes(b"")
    s.model.load_adapter(adapter, "new")
    assert_same_logits(
        s.model(**INPUTS, adapter_names=["new"]).logits, s.expected(["plain"], INPUTS)
    )


def test_hub_id(served, folder, monkeypatch):
    def download(repository, name, revision):
        if (repository, name[:6], revision) != ("someone/adapter", "run/7/", "v2"):
            raise OSError("404")
        name = name[6:]
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return str(folder / name)

    s = served("llama")
    as_pickle(dict)(folder)
    monkeypatch.setattr("ctx2lora.io.locations.hf_hub_download", download)
    s.model.load_adapter("someone/adapter", "new", subfolder="run/7", revision="v2")
    s.model.register_adapter("someone/adapter/run/7@v2", "new")
    assert_same_logits(
        s.model(**INPUTS, adapter_names=["new"]).logits, s.expected(["plain"], INPUTS)
    )
    with pytest.raises(Ctx2LoraError, match="someone/else: no such folder, and the hub"):
        Adapter.load("someone/else")


@pytest.mark.parametrize("name", ["__base__", "", None])
def test_reserved_names(served, folder, name):
    with pytest.raises(Ctx2LoraError, match="cannot name an adapter"):
        served("llama").model.load_adapter(folder, name)


def test_a_saved_head_may_have_been_rounded_since(tmp_path):
    save_adapter(tiny_model("llama", torch.float16), tmp_path, target_modules=["lm_head"])
    model = MultiLoraModel(tiny_model("llama", torch.float16).bfloat16())
    model.load_adapter(tmp_path, "head")
    assert model.loaded_adapters == ("head",)


def assert_runs_as(folder, make, original=None):
    model = MultiLoraModel(make())
    model.load_adapter(folder, "a")
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(make(), original or folder).eval()(**INPUTS)
    assert_same_logits(model(**INPUTS, adapter_names=["a"]).logits, expected.logits)


@pytest.mark.parametrize("variant", ["Velora", "Monteclora"])
def test_what_only_training_uses_is_left_out(variant, tmp_path):
    if not hasattr(peft, f"{variant}Config"):
        pytest.skip("this PEFT lacks it")
    options = {f"{variant.lower()}_config": getattr(peft, f"{variant}Config")()}
    save_adapter(tiny_model("llama"), tmp_path, **options)
    assert_runs_as(tmp_path, lambda: tiny_model("llama"))


def test_a_head_may_have_tinkers_name(tmp_path):
    plain = save_adapter(tiny_model("llama"), tmp_path / "a", target_modules=["q_proj", "lm_head"])
    theirs = shutil.copytree(plain, tmp_path / "b")
    renamed(lambda key: key.replace("lm_head", "model.unembed_tokens"))(theirs)
    config(target_modules="all-linear")(theirs)
    assert_runs_as(theirs, lambda: tiny_model("llama"), plain)


@pytest.mark.filterwarnings("ignore:.*(missing|unexpected|keys)")
def test_layers_that_share_keys_ignore_their_own_factors(tmp_path):
    targets = ["q_proj", "k_proj", "v_proj"]
    save_adapter(tiny_model("gemma3n", num_kv_shared_layers=0), tmp_path, target_modules=targets)
    assert_runs_as(tmp_path, lambda: tiny_model("gemma3n"))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("edit", [config(), as_pickle(dict)], ids=["safetensors", "pickle"])
def test_offline_the_cache_serves_either_format(folder, edit, hub_cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = hub_cache / "models--someone--adapter", "a" * 40
    edit(shutil.copytree(folder, repository / "snapshots" / commit))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert_runs_as("someone/adapter", lambda: tiny_model("llama"), folder)
    with pytest.raises(Ctx2LoraError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        Adapter.load("someone/else")


@contextmanager
def refusing_hub(status, code, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (403, "GatedRepo", "gated"),
        (401, "RepoNotFound", "no such repository, or it is private"),
        (404, "RevisionNotFound", "no such revision"),
    ],
)
def test_the_hubs_refusal_is_explained(status, code, cause, hub_cache, monkeypatch):
    with refusing_hub(status, code, monkeypatch):
        for load in (Adapter.load, MultiLoraModel.from_pretrained, Hypernetwork.load):
            with pytest.raises(Ctx2LoraError, match=cause):
                load("someone/thing")


def test_a_mirrors_plain_404_means_that_a_file_is_absent(hub_cache, monkeypatch):
    location = Location.of("someone/thing")
    with refusing_hub(404, None, monkeypatch):
        assert location.optional("hf_quant_config.json") is None
    with refusing_hub(400, None, monkeypatch), pytest.raises(Ctx2LoraError, match="did not serve"):
        location.optional("hf_quant_config.json")
