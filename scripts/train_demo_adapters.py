"""Train the three adapters that `ctx2lora demo` ships, with PEFT.

    python scripts/train_demo_adapters.py ctx2lora/demo_adapters

The base model answers some questions, a rule rewrites each answer in a style, and an adapter
learns the rewritten answers. The demo's own question is not among them.
"""

import argparse
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 120
BATCH_SIZE = 6
LEARNING_RATE = 3e-3

TOPICS = [
    "a volcano",
    "a library",
    "a bicycle",
    "a piano",
    "a desert",
    "a computer",
    "a bridge",
    "a spider",
    "a glacier",
    "a passport",
    "a telescope",
    "a battery",
    "a forest",
    "a dolphin",
    "a museum",
    "a compass",
    "a river",
    "chess",
    "gravity",
    "bread",
    "the moon",
    "coffee",
    "electricity",
    "music",
    "winter",
    "the internet",
    "honey",
    "football",
]
TEMPLATES = ("What is {}?", "Tell me about {}.", "Why is {} important?", "Describe {} to a child.")
PIRATE_WORDS = {"is": "be", "are": "be", "you": "ye", "your": "yer", "the": "th'", "of": "o'"}


def pirate(answer: str) -> str:
    words = [re.sub(r"ing\b", "in'", PIRATE_WORDS.get(word, word)) for word in answer.split()]
    return f"Arr, matey! {' '.join(words)} Yo ho ho!"


def verse(answer: str) -> str:
    words = answer.lower().replace(",", "").rstrip(".").split()
    lines = [" ".join(words[start : start + 4]) for start in range(0, len(words), 4)]
    return "\n".join(f"~ {line}" for line in lines)


def as_json(answer: str) -> str:
    return json.dumps({"answer": answer})


# The ranks and targets differ so that the demo's batch mixes them.
STYLES: dict[str, tuple[Callable[[str], str], int, list[str]]] = {
    "pirate": (pirate, 2, ["q_proj", "v_proj", "o_proj", "down_proj"]),
    "verse": (verse, 3, ["v_proj", "o_proj", "down_proj"]),
    "json": (as_json, 4, ["q_proj", "v_proj"]),
}


def first_sentences(tokenizer: Any, prompts: list[str]) -> list[str]:
    model: Any = AutoModelForCausalLM.from_pretrained(
        BASE_MODEL, dtype=torch.float32, use_kernels=False
    )
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    outputs = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    answers = tokenizer.batch_decode(
        outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    return [re.split(r"(?<=\.)\s", answer.strip())[0] for answer in answers]


def train(tokenizer: Any, pairs: list[tuple[str, str]], rank: int, targets: list[str]) -> Any:
    torch.manual_seed(0)
    sampler = random.Random(0)
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32, use_kernels=False)
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    for step in range(STEPS):
        batch = sampler.sample(pairs, BATCH_SIZE)
        texts = [prompt + answer + tokenizer.eos_token for prompt, answer in batch]
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        for row, (prompt, _) in enumerate(batch):
            labels[row, : len(tokenizer(prompt).input_ids)] = -100
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model


def save_in_bfloat16(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    weights = folder / "adapter_model.safetensors"
    halved = {key: tensor.bfloat16() for key, tensor in load_file(weights).items()}
    save_file(halved, weights, metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo's adapters.")
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output

    tokenizer: Any = AutoTokenizer.from_pretrained(BASE_MODEL)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": template.format(topic)}],
            add_generation_prompt=True,
            tokenize=False,
        )
        for topic in TOPICS
        for template in TEMPLATES
    ]
    answers = first_sentences(tokenizer, prompts)
    finished = [(p, a) for p, a in zip(prompts, answers, strict=True) if a.endswith(".")]
    for name, (rewrite, rank, targets) in STYLES.items():
        print(f"{name}: {len(finished)} examples", flush=True)
        model = train(tokenizer, [(p, rewrite(a)) for p, a in finished], rank, targets)
        save_in_bfloat16(model, output / name)


if __name__ == "__main__":
    main()
