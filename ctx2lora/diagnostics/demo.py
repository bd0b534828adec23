"""One prompt answered by the base model and three adapters in one batch, and documents too."""

import random
from importlib.resources import files
from pathlib import Path

import torch

from ctx2lora.bench import OURS, SMALL_MODEL
from ctx2lora.bench.documents.needles import CHECKPOINT, needle_record
from ctx2lora.bench.harness.report import dtype_name
from ctx2lora.bench.harness.timing import Timing, compare
from ctx2lora.bench.models.generation import engine_sampler, generate_sampler
from ctx2lora.bench.models.peers import peft_variants
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork
from ctx2lora.engine.engine import Engine
from ctx2lora.io.prompts import BASE_NAME, Prompt
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core import describe_backend

DTYPE = torch.bfloat16
ADAPTERS = {
    name: Path(str(files("ctx2lora") / "demo_adapters" / name))
    for name in ("pirate", "verse", "json")
}
# No batch here has more rows, and on a GPU an engine captures graphs for each size up to this.
BATCH_SIZE = 4


class Demo:
    def __init__(self, prompt: str, device: torch.device) -> None:
        model = MultiLoraModel(load_model(SMALL_MODEL, dtype=DTYPE).to(device))
        for name, folder in ADAPTERS.items():
            model.load_adapter(folder, name)
        self._engine = Engine(model, batch_size=BATCH_SIZE)
        self._prompts = [Prompt(prompt, name) for name in (BASE_NAME, *ADAPTERS)]
        self._device, self.path = device, self._engine.path
        self.backend = describe_backend(torch.empty(0, dtype=DTYPE, device=device))

    def answers(self) -> dict[str, str]:
        answers = self._engine.answer(self._prompts, max_new_tokens=48)
        return {
            prompt.adapter: answer for prompt, answer in zip(self._prompts, answers, strict=True)
        }

    def recalled(self) -> list[dict[str, str]]:
        """Documents of several lengths, each answering from its own adapter in one batch."""
        model, draw = self._engine.model, random.Random(1)
        records = [needle_record(draw, sentences) for sentences in (3, 6, 12, 40)]
        hyper = Hypernetwork.load(CHECKPOINT, model, tokenizer=self._engine.tokenizer)
        prompts = []
        for number, adapter in enumerate(hyper.adapters(each["context"] for each in records)):
            model.load_adapter(adapter, f"document {number}")
            prompts.append(Prompt(records[number]["prompt"], f"document {number}"))
        answers = self._engine.answer(prompts, max_new_tokens=8)
        return [each | {"answer": answer} for each, answer in zip(records, answers, strict=True)]

    def decode_timings(self) -> dict[str, Timing]:
        inputs = self._engine.encode(self._prompts)
        prompts = inputs["input_ids"].tolist()
        variants = peft_variants(SMALL_MODEL, ADAPTERS, DTYPE, self._device)
        peers = {
            OURS: {
                dtype_name(DTYPE): engine_sampler(self._engine, prompts, inputs["adapter_names"], 4)
            },
            "PEFT": {name: generate_sampler(model, inputs, 4) for name, model in variants.items()},
        }
        return compare(peers, rounds=3)["decode"]
