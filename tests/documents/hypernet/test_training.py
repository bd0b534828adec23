import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
from hypernetworks import words
from safetensors.torch import load_file
from tiny_models import oracle, tiny_model, word_tokenizer

from ctx2lora import Ctx2LoraError, Hypernetwork
from ctx2lora.documents.datasets import read_documents
from ctx2lora.documents.hypernet.examples import Examples, Preparer
from ctx2lora.documents.hypernet.objective import Objective
from ctx2lora.documents.hypernet.training import train
from ctx2lora.documents.recipe import Recipe
from ctx2lora.documents.teacher import TEACHER_PROMPT

SIZES = {"rank": 2, "width": 16, "latents": 2, "blocks": 1, "heads": 2, "head_size": 8}
RUN = {
    "chunk_tokens": 8,
    "scale_b": 0.3,
    "steps": 6,
    "batch_size": 4,
    "learning_rate": 3e-3,
    "warmup": 2,
}
TINY = Recipe(loss="cross-entropy", **SIZES, **RUN)


@pytest.fixture
def data(tmp_path):
    rows = [
        {
            "context": words(5 + 3 * n, n),
            "prompts": [words(2, 50 + n), words(4, 60 + n)][: 1 + n % 2],
            "responses": [words(3, 70 + n), words(1, 80 + n)][: 1 + n % 2],
        }
        for n in range(6)
    ]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def weights(folder):
    return load_file(folder / "hypernetwork.safetensors")


@pytest.mark.parametrize(
    "changes",
    [
        {"modules": ("q_proj", "down_proj")},
        {"exit_layer": 1, "last_layers": 1},
        {"loss": "distill", "top_k": 5, "last_layers": 1},
        {"loss": "distill", "top_k": 40},
    ],
)
def test_the_loss_and_its_gradient_are_those_of_peft(saved_llama, data, tmp_path, changes):
    recipe, out, tokenizer = replace(TINY, steps=1, **changes), tmp_path / "out", word_tokenizer()
    train(str(saved_llama), data, out, recipe, cpu=True)
    hyper, documents = Hypernetwork.load(out), list(read_documents(data, need_responses=True))
    network = hyper.network.requires_grad_()
    examples = Examples(sorted(out.glob("training/examples-*")), 6)
    losses = Objective(hyper, network, recipe.l1)([examples[n] for n in range(4)])
    gradient = torch.autograd.grad(losses.sum(), network.heads[0].bias_b)[0]

    expected_gradient, teacher = 0, tiny_model("llama")
    for document, loss in zip(documents, losses, strict=False):
        hyper.adapter(document.context).save(tmp_path / "adapter")
        student, terms = oracle(tiny_model("llama"), tmp_path / "adapter").requires_grad_(), []
        for prompt, response in zip(document.prompts, document.responses, strict=True):
            answer = [*tokenizer.encode(response), 2]
            targets = torch.eye(97)[answer]
            if recipe.loss == "distill":
                ids = tokenizer.encode(
                    TEACHER_PROMPT.format(context=document.context, prompt=prompt)
                )
                answer, rows = [], []
                while not answer or not 2 <= answer[-1] < 30:
                    chances = teacher(torch.tensor([ids + answer])).logits[0, -1].softmax(0)
                    top = chances.topk(recipe.top_k)
                    answer.append(int(top.indices[0]))
                    rows.append(torch.zeros(97).scatter(0, top.indices, top.values))
                targets = torch.stack(rows).detach()
            logits = student(torch.tensor([tokenizer.encode(prompt) + answer[:-1]])).logits[0]
            terms.append(-(targets * logits[-len(answer) :].log_softmax(1)).sum(1).mean())

        def stacked(part, module, model=student):
            return [p for name, p in model.named_parameters() if f"{module}.lora_{part}" in name]

        sizes = [torch.stack(stacked(p, m)).abs().mean() for m in recipe.modules for p in "AB"]
        expected = sum(terms) / len(terms) + recipe.l1 * sum(sizes) / len(recipe.modules)
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
        by_layer = torch.autograd.grad(expected, stacked("B", "down_proj"))
        expected_gradient += torch.stack(by_layer)[:, :, -recipe.rank :].mT
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-3, atol=1e-5)


def test_an_interrupted_run_resumes_to_the_same_bits(saved_llama, data, tmp_path, monkeypatch):
    def run(name, recipe=TINY, **options):
        return train(
            str(saved_llama), data, tmp_path / name, recipe, cpu=True, save_every=2, **options
        )

    def interrupt(text):
        if text.startswith("Step 4"):
            raise KeyboardInterrupt

    whole = run("whole")
    assert whole["final_loss"] < whole["first_loss"]
    with pytest.raises(KeyboardInterrupt):
        run("broken", show=interrupt)
    monkeypatch.delattr(Preparer, "write_shard")  # what was prepared is not made again
    assert run("broken") == whole | {"resumed_at": 2}
    torch.testing.assert_close(
        weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0
    )
    with pytest.raises(Ctx2LoraError, match="another learning_rate"):
        run("broken", replace(TINY, learning_rate=1.0))
    with pytest.raises(Ctx2LoraError, match="exists already"):
        run(".")


@pytest.mark.slow
def test_two_processes_with_micro_batches_learn_what_one_does(saved_llama, data, tmp_path):
    alone = train(str(saved_llama), data, tmp_path / "one", TINY, cpu=True)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = [f"--{k.replace('_', '-')}={asdict(TINY)[k]}" for k in ("loss", *SIZES, *RUN)]
    command = ["-m", "ctx2lora", "doc", "train", saved_llama, data, "-o", tmp_path / "two"]
    ran = subprocess.run(
        [
            sys.executable,
            *launch.split(),
            *command,
            *options,
            "--micro-batch-size=1",
            "--device=cpu",
            "--json",
        ],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == pytest.approx(alone, rel=1e-4)
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-4
    )


def test_stored_work_is_checked_and_names_its_model_from_anywhere(
    saved_llama, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(saved_llama.parent)
    run = partial(train, saved_llama.name, data, tmp_path / "out", replace(TINY, steps=1), cpu=True)
    run()
    work = tmp_path / "out" / "training"
    settings = json.loads((work / "run.json").read_text())
    del settings["seed"]  # as if it were newer than the run
    for name, content, cause in [
        ("state.safetensors", (work / "examples-00000.safetensors").read_bytes(), "not this run's"),
        ("examples-00000.safetensors", b"junk", "is damaged"),
        ("run.json", json.dumps(settings | {"version": 2}).encode(), "needs a newer"),
    ]:
        (work / "run.json").write_text(json.dumps(settings))
        (work / name).write_bytes(content)
        with pytest.raises(Ctx2LoraError, match=cause):
            run()
    with pytest.raises(Ctx2LoraError, match="has 2 layers"):
        train(saved_llama.name, data, tmp_path / "deep", replace(TINY, last_layers=3), cpu=True)
    monkeypatch.chdir(work)
    assert Hypernetwork.load(tmp_path / "out").base_model.name_or_path == str(saved_llama)
