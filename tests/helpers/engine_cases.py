"""A tiny model for the engine, and PEFT's tokens for each request alone."""

from functools import partial
from itertools import count

import torch
from tiny_models import oracle, save_adapter, tiny_model

from ctx2lora import Engine, MultiLoraModel


def prompt_of(length, seed=None):
    generator = torch.Generator().manual_seed(length if seed is None else seed)
    return torch.randint(3, 97, (length,), generator=generator).tolist()


class Served:
    def __init__(
        self,
        folder,
        architecture="llama",
        recipes=({}, {"r": 3}),
        pool_bytes=None,
        device="cpu",
        **options,
    ):
        make = partial(tiny_model, architecture, **options)
        self.model, self.folders = MultiLoraModel(make().to(device), pool_bytes), {}
        for seed, (name, recipe) in enumerate(zip("abcde", recipes, strict=False)):
            self.folders[name] = save_adapter(make(), folder / name, seed, **recipe)
            self.model.register_adapter(self.folders[name], name)
        self.oracles = {
            name: oracle(make(), self.folders.get(name)) for name in (None, *self.folders)
        }

    @torch.no_grad()
    def alone(self, prompt, name, tokens):
        ids = torch.tensor([prompt])
        for _ in range(tokens):
            logits = self.oracles[name](input_ids=ids, use_cache=False).logits
            ids = torch.cat([ids, logits[:, -1:].argmax(2)], 1)
        return ids[0, len(prompt) :].tolist()

    def check(self, engine, prompts, names, tokens=6):
        done = engine.generate(prompts, names, max_new_tokens=tokens, ignore_eos=True)
        expected = [self.alone(*request, tokens) for request in zip(prompts, names, strict=True)]
        assert [each.token_ids for each in done] == expected
        self.assert_nothing_is_held(engine)
        return [each.cached_tokens for each in done]

    def check_ragged(self, **sizes):
        """The prompts are the same for all adapters, and one is longer than a step."""
        engine = Engine(self.model, **{"batch_tokens": 24, "batch_size": 5} | sizes)
        requests = [(prompt_of(n), name) for n in (41, 1, 4) for name in self.oracles]
        self.check(engine, *zip(*requests, strict=True))
        return engine.path

    def assert_nothing_is_held(self, engine):
        blocks = engine.core.scheduler.blocks
        assert (blocks.num_free, engine.core.is_idle) == (blocks.num_blocks, True)
        assert not any(block.leases for block in self.model.runtime.pool._arenas[0]._blocks)


def at_step(engine, number, action, monkeypatch):
    core, steps = engine.core, count()
    schedule = core.scheduler.schedule
    monkeypatch.setattr(
        core.scheduler, "schedule", lambda: (schedule(), next(steps) == number and action())[0]
    )
