"""Records the installed release: its surface, and a small file in each of its stored formats.

Run it once for a release, and never again for that one:

    PYTHONPATH=tests/helpers python tests/release/record.py tests/release/VERSION
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import surface
import torch
from hypernetworks import words
from safetensors.torch import save_file
from tiny_models import save_adapter, tiny_model, word_tokenizer

import ctx2lora
from ctx2lora import placement
from ctx2lora.cli import main
from ctx2lora.documents.hypernet.training import train
from ctx2lora.documents.recipe import Recipe
from ctx2lora_kernels.core.tuning_table import Key, table_text

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/expected.json"))
EXPORTS = ("sglang", "tensorrt-llm", "vllm", "vllm-ascend")
IDS = torch.tensor([[5, 40, 7, 90]])
SIZES = {"rank": 2, "width": 8, "projection_width": 8, "latents": 2, "blocks": 1, "heads": 2}
RUN = {"head_size": 4, "chunk_tokens": 8, "steps": 6, "batch_size": 4, "learning_rate": 3e-3}
RECIPE = Recipe(top_k=5, scale_b=0.3, warmup=2, **SIZES, **RUN)
DISTILL = ["doc", "distill", "model", "document.txt", "-o", "distilled", "--steps=2", "--rank=2"]
COMPARE = "bench compare bench-adapters.json bench-adapters.json"
CARD = "NVIDIA H100 80GB HBM3"
# Made up, and not measured: it is the format that is recorded.
TUNED = {Key("lora", "64 64 rank 16 distinct bfloat16", 32): ("split_k", 16, 128, 4)}


def write_model_and_adapter():
    model, tokenizer = tiny_model("llama"), word_tokenizer()
    model.generation_config.eos_token_id = list(range(2, 30))  # so that random answers end
    tokenizer.chat_template = "{% for m in messages %}w4 {{ m.content }} {% endfor %}w5"
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    with tempfile.TemporaryDirectory() as by_peft:
        save_adapter(tiny_model("llama"), by_peft, r=2, use_dora=True, modules_to_save=["norm"])
        ctx2lora.Adapter.load(by_peft).save("adapter")


def write_trace_and_plans():
    prompts = [(words(2, seed), "ab"[seed % 2]) for seed in range(8)]
    model = tiny_model("deepseek_v3")
    placement.record(model, word_tokenizer(), prompts, "trace.tar.gz", decode_steps=4, chat=False)
    trace = placement.Trace.load("trace.tar.gz")
    plan = placement.plan(trace, 4, slots=16, nodes=2, batch_size=4)
    plan.save("plan.json")
    for name in EXPORTS:
        plan.save(f"plan.{name}", name)
    placement.plan(trace, 1, method="contiguous").save("one-gpu.json")
    return {"counts": {phase: trace.counts(phase).tolist() for phase in trace.phases}}


def write_hypernetwork_and_training():
    def interrupt(text):
        if text.startswith("Step 4"):
            raise KeyboardInterrupt

    rows = [{"context": words(5 + 3 * n, n), "prompt": words(2, 50 + n)} for n in range(6)]
    rows = [row | {"response": words(2, 70 + n)} for n, row in enumerate(rows)]
    Path("data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("document.txt").write_text(words(12))
    summary = train("model", Path("data.jsonl"), Path("hypernetwork"), RECIPE, cpu=True)
    shutil.rmtree("hypernetwork/training")
    with suppress(KeyboardInterrupt):
        options = {"cpu": True, "save_every": 2, "show": interrupt}
        train("model", Path("data.jsonl"), Path("unfinished"), RECIPE, **options)
    return {"training": summary}


def write_distilled_and_measurements():
    assert main(DISTILL) == 0
    Path("tuning.json").write_text(table_text(CARD, {"": TUNED}))
    with open("bench-adapters.json", "w") as file, redirect_stdout(file):
        assert main(["bench", "adapters", "model", "--loads=2", "--rounds=1", "--json"]) == 0


def logits_of_the_adapters():
    model = ctx2lora.MultiLoraModel.from_pretrained("model")
    model.load_adapter("adapter", "adapter")
    hyper = ctx2lora.Hypernetwork.load("hypernetwork", "model")
    model.load_adapter(hyper.adapter(Path("document.txt").read_text()), "document")
    return {name: model(IDS, adapter_names=[name]).logits for name in model.adapters}


def relocate(folder, old, new):
    """A run, a hypernetwork and a distilled adapter name their base model by its absolute path."""
    for path in Path(folder).rglob("*.json"):
        path.write_text(path.read_text().replace(str(old), str(new)))


def record(folder):
    folder.mkdir()
    with chdir(folder):
        write_model_and_adapter()
        expected = write_trace_and_plans() | write_hypernetwork_and_training()
        write_distilled_and_measurements()
        save_file(logits_of_the_adapters(), "logits.safetensors")
    with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(folder, f"{scratch}/a")):
        expected["json"] = {each: surface.json_keys(each) for each in surface.JSON_COMMANDS}
        expected["comparison"] = surface.json_keys(COMPARE)
        expected["routes"] = surface.routes()
    expected |= {"python": surface.python_names(), "commands": surface.command_flags()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    relocate(folder, folder, "<folder>")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
