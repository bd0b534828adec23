"""A workload whose candidates are planted, and whose clock only they move."""

import itertools
import os
import signal
import time
from functools import partial
from typing import NamedTuple

import torch

from ctx2lora.bench.gpu.tune.case import Workload
from ctx2lora.bench.harness import samplers
from ctx2lora_kernels.core.tuning_table import Key, choose


class Planted(NamedTuple):
    name: str


SECONDS = {"default": 10, "slow": 12, "good": 9}  # all others are fastest, at 5
ticks = itertools.count()


def pick(kernel, tokens, *names):
    return choose(Key(kernel, "shape", tokens), tuple(map(Planted, ["default", *names]))).name


class PlantedCase:
    """Doubles its input. `layer` makes the choices, and returns them with the seconds they take."""

    inputs = ("ones", "twos")
    seconds = 0

    def __init__(self, layer, tokens, is_timed):
        self._layer, self._tokens, self.is_timed = layer, tokens, is_timed
        self._x, self._out = torch.ones(tokens), torch.zeros(tokens)

    def __str__(self):
        return f"{self._tokens} tokens"

    def load(self, name):
        self._x.fill_(1 + self.inputs.index(name))

    def run(self):
        names, PlantedCase.seconds = self._layer(self._tokens)
        if not is_dry():
            self._out.copy_(2 * self._x)
            for name in names:
                self._misbehave(name)

    def _misbehave(self, name):
        is_wrong = {
            "wrong": True,
            "wrong for some values": self._x[0] == 2,
            "wrong for some sizes": self._tokens % 2,
        }
        self._out += 1 if is_wrong.get(name) else 0
        if name == "unstable" and next(ticks) % 5 == 4:
            self._out[-1] *= 1 + 1e-6
        elif name == "crashing":
            os.kill(os.getpid(), signal.SIGKILL)
        elif name == "hanging":
            signal.alarm(min(signal.alarm(0), 1))  # so that the test need not wait out the limit
            time.sleep(600)
        elif name == "poisonous":
            PlantedCase.load = None  # as on a card, everything fails from now on
            raise RuntimeError("an illegal memory access was encountered")
        elif name == "too large":
            raise torch.OutOfMemoryError("out of memory")

    def outputs(self):
        return [self._out]

    def difference(self):
        return None if torch.allclose(self._out, 2 * self._x, 1e-4) else "it is off"


def is_dry():
    """Only kernels misbehave, and in a dry run none is launched."""
    return torch._C._len_torch_dispatch_stack() > 0


def planted_seconds(runs, device):
    return [run() or PlantedCase.seconds for run in runs]


def one_key(names, tokens):
    name = pick("kernel", tokens, *names)
    return [name], SECONDS.get(name, 5)


def cases(layer, tokens, device):
    samplers.cold_seconds = planted_seconds
    return [PlantedCase(layer, tokens, True), PlantedCase(layer, tokens // 2 + 1, False)]


def workload(layer, tokens=8):
    """`layer` may be a list of the candidates for one key."""
    layer = layer if callable(layer) else partial(one_key, layer)
    return Workload("planted", tokens, partial(cases, layer, tokens))
