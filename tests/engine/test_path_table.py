"""Writes the manual's table of which model takes which path, from what the engine really does."""

import re
from collections import defaultdict
from pathlib import Path

import transformers as hf
from tiny_models import DECODER, RUNNER_MODELS, tiny_model

from ctx2lora import Engine, MultiLoraModel

PAGE = Path(__file__).parents[2] / "docs" / "engine.md"
HEADER = "| Models | Path | Why not the runner |\n|---|---|---|\n"

# What people call each model, and its tiny architectures.
MODELS = {
    "Llama 2 and 3": "llama",
    "Mistral": "mistral",
    "Ministral 3": "ministral3",
    "Mixtral": "mixtral",
    "Qwen2 and 2.5": "qwen2 qwen2_moe",
    "Qwen2.5-VL": "qwen2_5_vl",
    "Qwen3": "qwen3 qwen3_moe",
    "Qwen3-Next": "qwen3_next",
    "Qwen3.5": "qwen3_5 qwen3_5_moe",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4 gemma4_moe",
    "gpt-oss": "gpt_oss",
    "Phi-3 and 4": "phi3 phi3_long",
    "GLM-4 and 4.5": "glm4 glm4_moe",
    "Granite 3": "granite granitemoe",
    "Granite 4": "granite4",
    "OLMo 2 and 3": "olmo2 olmo3",
    "OLMoE": "olmoe_silu",
    "MiniMax-M2": "minimax_m2",
    "LFM2": "lfm2 lfm2_moe",
    "DeepSeek-V3": "deepseek_v3",
    "Llama 4": "llama4",
    "Granite 4 H": "granite4_h",
    "Gemma 3n": "gemma3n",
    "GPT-2": "gpt2",
    "BLOOM": "bloom",
    "RWKV": "rwkv",
}
LIKE_LLAMA = {"Gemma": hf.GemmaForCausalLM, "SmolLM3": hf.SmolLM3ForCausalLM}


def path_and_reason(model):
    path = Engine(MultiLoraModel(model.eval()), cache_tokens=64).path
    if path.startswith("the runner"):
        return "The runner", ""
    mode, reason = re.fullmatch(
        r"patched layers on .*?, (.*); no runner, since (.*)", path
    ).groups()
    return f"The patched layers, {mode}", f"`{reason}`"


def test_the_manual_says_which_model_takes_which_path():
    assert set(RUNNER_MODELS) <= {each for names in MODELS.values() for each in names.split()}
    models = {title: list(map(tiny_model, names.split())) for title, names in MODELS.items()}
    models |= {title: [kind(kind.config_class(**DECODER))] for title, kind in LIKE_LLAMA.items()}
    titles = defaultdict(list)
    for title in sorted(models, key=str.lower):
        [outcome] = set(map(path_and_reason, models[title]))
        titles[outcome].append(title)
    order = sorted(titles, key=lambda outcome: outcome[0], reverse=True)
    rows = "".join(f"| {', '.join(titles[each])} | {' | '.join(each)} |\n" for each in order)

    old = PAGE.read_text(encoding="utf-8")
    new, count = re.subn(re.escape(HEADER) + r"(\|.*\n)*", lambda _: HEADER + rows, old)
    assert count == 1
    if new != old:
        PAGE.write_text(new, encoding="utf-8")
    assert new == old, "the table in docs/engine.md was out of date; commit the new one"
