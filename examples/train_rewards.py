"""Two adapters learn different rewards at once, by rollouts and policy gradients.

python examples/train_rewards.py [STEPS]
"""

import sys
from collections.abc import Callable

import torch

import ctx2lora

REWARDS: dict[str, Callable[[str], float]] = {
    "numbers": lambda text: sum(map(str.isdigit, text)) / max(len(text), 1),
    "capitals": lambda text: sum(map(str.isupper, text)) / max(len(text), 1),
}
PROMPT, SAMPLES, TOKENS, TEMPERATURE = "Here is the answer:", 16, 8, 1.0


def main(steps: int = 20) -> list[list[float]]:
    """Returns each step's mean rewards."""
    torch.manual_seed(0)
    model = ctx2lora.MultiLoraModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    names, history = list(REWARDS), []
    for seed, name in enumerate(names):
        model.add_adapter(name, {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}, seed)
    parameters = [each for name in names for each in model.adapter_parameters(name)]
    optimiser = torch.optim.AdamW(parameters, lr=1e-3, fused=True)
    engine = ctx2lora.Engine(model)
    prompt = engine.tokenizer(PROMPT).input_ids
    rows = [name for name in names for _ in range(SAMPLES)]

    for step in range(steps):
        # The engine sees the optimiser's last step by itself.
        answers = engine.generate(
            [prompt] * len(rows),
            rows,
            max_new_tokens=TOKENS,
            temperature=TEMPERATURE,
            ignore_eos=True,
        )
        scores = [REWARDS[name](each.text) for name, each in zip(rows, answers, strict=True)]
        rewards = torch.tensor(scores).view(len(names), SAMPLES)
        # An answer counts by how much better it is than its adapter's other answers.
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)

        ids = torch.tensor([prompt + each.token_ids for each in answers])
        logits = model(ids[:, :-1], adapter_names=rows, logits_to_keep=TOKENS).logits
        logprobs = (logits.float() / TEMPERATURE).log_softmax(2).gather(2, ids[:, -TOKENS:, None])
        (-advantages.flatten() * logprobs.sum((1, 2))).mean().backward()
        optimiser.step()
        optimiser.zero_grad()

        history.append(rewards.mean(1).tolist())
        print(step, *(f"{name} {mean:.2f}" for name, mean in zip(names, history[-1], strict=True)))
    return history


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
