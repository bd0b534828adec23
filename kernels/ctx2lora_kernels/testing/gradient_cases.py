"""The problems of `cases.py`, with gradients to their input and to their adapters."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ctx2lora_kernels import LoraPool, LoraWeights, batched_lora
from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.testing.cases import ExpertProblem, LoraProblem


class GradientProblem:
    """The adapters are leaves in fp32, as in training, and the pool keeps its own dtype."""

    def __init__(self, problem: LoraProblem | ExpertProblem, frozen: Collection[int] = ()) -> None:
        self.leaves: list[Tensor] = []  # the input, and then the adapters' tensors
        self.problem: Any = copy.copy(problem)
        self.problem.x = self._leaf(problem.x, problem.x.dtype)
        self.problem.adapters = [
            sites if slot in frozen else list(map(self._trainable, sites))
            for slot, sites in enumerate(problem.adapters)
        ]
        dtype = problem.adapters[0][0].a.dtype
        with torch.enable_grad():
            self.problem.pool = LoraPool.pack(self.problem.adapters, dtype=dtype)
        width = (
            sum(problem.case.widths) if isinstance(problem, LoraProblem) else problem.x.shape[-1]
        )
        generator = torch.Generator().manual_seed(1)
        # The gradient of the output.
        self.direction = torch.randn(*problem.x.shape[:-1], width, generator=generator).to(
            problem.x
        )

    @torch.enable_grad()
    def run(self, backend: Backend | None = None) -> list[Tensor]:
        p = self.problem
        if isinstance(p, ExpertProblem):
            return self.gradients(p.run(backend))
        outs = batched_lora(p.x, p.weights, p.pool, p.rows, bias=p.biases, backend=backend)
        return self.gradients(outs[0] if len(outs) == 1 else torch.cat(outs, -1))

    @torch.enable_grad()
    def expected(self) -> list[Tensor]:
        """Autograd's, of the definition in float64."""
        out = self.problem.expected()
        return self.gradients(torch.cat(out, -1) if isinstance(out, list) else out)

    def gradients(self, out: Tensor) -> list[Tensor]:
        direction = self.direction.to(out.dtype).view(out.shape)
        return [*torch.autograd.grad(out, self.leaves, direction, materialize_grads=True)]

    def _leaf(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        self.leaves.append(tensor.detach().to(dtype, copy=True).requires_grad_())
        return self.leaves[-1]

    def _trainable(self, weights: LoraWeights) -> LoraWeights:
        parts = {name: getattr(weights, name) for name in ("a", "b", "gain", "bias")}
        leaves: Any = {name: self._leaf(each) for name, each in parts.items() if each is not None}
        return replace(weights, **leaves)
