from functools import cache, partial
from types import SimpleNamespace

import pytest
from tiny_models import MOE_ARCHITECTURES, expected_logits, save_adapter, tiny_model

from ctx2lora import MultiLoraModel

# Two modules of a layer, and the name of the list of layers.
TARGETS = dict.fromkeys(MOE_ARCHITECTURES, (["v_proj", "o_proj"], "layers")) | {
    "gpt2": (["c_attn", "c_fc"], "h"),
    "t5": (["v", "wo"], "block"),
    "vit": (["v_proj", "fc1"], "layers"),
    "roberta": (["value", "dense"], "layer"),
    "opt": (["v_proj", "fc1"], "layers"),
    "falcon": (["dense", "dense_h_to_4h"], "h"),
}


@pytest.fixture(scope="session")
def adapter_folders(tmp_path_factory):
    @cache
    def make(architecture):
        (first, second), layers = TARGETS.get(architecture, (["v_proj", "down_proj"], "layers"))
        recipes = {
            "plain": {},
            "rslora": {"r": 24, "use_rslora": True, "target_modules": rf".*\.({first}|{second})"},
            "patterns": {
                "rank_pattern": {rf"1\..*{first}": 7, first: 1},
                "alpha_pattern": {second: 3, rf"0\..*{second}": 50},
            },
            "subset": {
                "target_modules": [first, second],
                "layers_to_transform": [1],
                "layers_pattern": layers,
            },
        }
        if architecture in MOE_ARCHITECTURES:
            router = "router.weight" if architecture == "gpt_oss" else "gate.weight"
            parameters = ["experts.gate_up_proj", "experts.down_proj", router]
            recipes["plain"] = {"target_modules": [first], "target_parameters": parameters}
            recipes["patterns"]["target_modules"] = [first, second]
        root = tmp_path_factory.mktemp(architecture)
        return {
            name: save_adapter(tiny_model(architecture), root / name, seed, **recipe)
            for seed, (name, recipe) in enumerate(recipes.items())
        }

    return make


@pytest.fixture
def served(adapter_folders):
    """A new wrapper with the architecture's adapters loaded, and PEFT's answers for it."""

    def make(architecture, model=None, **options):
        folders = adapter_folders(architecture)
        wrapper = MultiLoraModel(model or tiny_model(architecture), **options)
        for name, folder in folders.items():
            wrapper.load_adapter(folder, name)
        expected = partial(expected_logits, partial(tiny_model, architecture), folders)
        return SimpleNamespace(model=wrapper, folders=folders, expected=expected)

    return make
