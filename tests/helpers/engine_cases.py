"""A tiny model for the engine, and PEFT's tokens for each request alone."""

from functools import partial
from itertools import count
from unittest import mock

import pytest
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
        assert (blocks.usage, blocks.places.ref_counts, engine.core.is_idle) == (0, {}, True)
        assert not any(block.leases for block in self.model.runtime.pool._arenas[0]._blocks)


def at_step(engine, number, action, monkeypatch):
    core, steps = engine.core, count()
    schedule = core.scheduler.schedule
    monkeypatch.setattr(
        core.scheduler, "schedule", lambda: (schedule(), next(steps) == number and action())[0]
    )


# For `byte_tokenizer`. The biases make tokens repeat, so that the penalties have work to do.
_BIAS = {"logit_bias": {70: 5, 71: 4.5, 72: 4}}
SAMPLING_OPTIONS = {
    "greedy": {"temperature": 0},
    "top_p": {"top_p": 0.6},
    "top_k and min_p": {"top_k": 5, "min_p": 0.3, "n": 2},
    "repetition": {"repetition_penalty": 1.8, "temperature": 0} | _BIAS,
    "frequency": {"frequency_penalty": 1.5, "presence_penalty": -1, "top_k": 4, "n": 2} | _BIAS,
    "min_tokens": {"min_tokens": 2, "stop_token_ids": [70, 71]} | _BIAS,
    "logprobs": {"logprobs": 3, "prompt_logprobs": 2, "n": 2, "temperature": 2} | _BIAS,
    "scoring alone": {"prompt_logprobs": 0, "max_new_tokens": 0},
    "a grammar that completes": {"structured_outputs": {"regex": "[a-c]x[0-9]"}, "logprobs": 5},
    "a grammar and a stop string": {"structured_outputs": {"regex": "(ab|cb)+"}, "stop": "b"},
    "a grammar and penalties": {"structured_outputs": {"regex": "[d-h]+"}, "frequency_penalty": 2},
}


def generate_together(engine, calls, **defaults):
    """Each call has a prompt, an adapter and options of its own, and they share their steps."""
    requests, names = [], []

    def collect(more_requests, more_names, _):
        requests.extend(more_requests)
        names.extend(more_names)

    with mock.patch.object(engine, "_run", collect):
        for seed, (prompt, name, options) in enumerate(calls):
            engine.generate([prompt], [name], seed=2 * seed, **defaults | options)
    engine._run(requests, names, lambda: None)
    return requests


def assert_same_answers(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.error, ours.rule_table) == (None, None)
        assert (ours.tokens, ours.finish_reason) == (theirs.tokens, theirs.finish_reason)
        maps = ([*each.prompt_logprobs, *each.logprobs] for each in (ours, theirs))
        for one, other in zip(*maps, strict=True):
            assert (list(one), one) == (list(other), pytest.approx(other, abs=1e-4))
