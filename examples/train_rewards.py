"""Two adapters learn different rewards at once, by rollouts and policy gradients.

python examples/train_rewards.py [STEPS]
"""

import sys

import torch
from transformers import AutoTokenizer

import ctx2lora

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20
PROMPT, SAMPLES, TOKENS, TEMPERATURE = "Here is the answer:", 16, 8, 1.0
# An answer's reward is the share of its characters that pass its adapter's test.
WANTED = {"numbers": str.isdigit, "capitals": str.isupper}


def reward(name: str, text: str) -> float:
    return sum(map(WANTED[name], text)) / max(len(text), 1)


torch.manual_seed(0)
model = ctx2lora.MultiLoraModel.from_pretrained(MODEL)
for seed, name in enumerate(WANTED):
    model.add_adapter(name, {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}, seed)
parameters = [each for name in WANTED for each in model.adapter_parameters(name)]
optimiser = torch.optim.AdamW(parameters, lr=1e-3, fused=True)

engine = ctx2lora.Engine(model)
prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids
rows = [name for name in WANTED for _ in range(SAMPLES)]
history = []

for step in range(STEPS):
    # The engine sees the optimiser's last step by itself.
    answers = engine.generate(
        [prompt] * len(rows), rows, max_new_tokens=TOKENS, temperature=TEMPERATURE, ignore_eos=True
    )
    scores = [reward(name, each.text) for name, each in zip(rows, answers, strict=True)]
    rewards = torch.tensor(scores).view(len(WANTED), SAMPLES)
    # An answer counts by how much better it is than its adapter's other answers.
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)

    ids = torch.tensor([prompt + each.token_ids for each in answers])
    logits = model(ids[:, :-1], adapter_names=rows, logits_to_keep=TOKENS).logits
    logprobs = (logits.float() / TEMPERATURE).log_softmax(2).gather(2, ids[:, -TOKENS:, None])
    (-advantages.flatten() * logprobs.sum((1, 2))).mean().backward()
    optimiser.step()
    optimiser.zero_grad()

    history.append(rewards.mean(1).tolist())
    print(step, *(f"{name} {mean:.2f}" for name, mean in zip(WANTED, history[-1], strict=True)))
