"""A model's layers without their weights, which is cheap to send to a worker, and filling them."""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora_kernels.quant.weight import PARTS, TILE_ROWS, TILED_PARTS, Weight, to_floats
from ctx2lora_kernels.step.program import Linear, Program, find_all
from ctx2lora_kernels.testing.packed_cases import SAMPLE_ROWS, tiled
from ctx2lora_kernels.testing.random_adapters import RandomAdapters


class ExpertLayer(NamedTuple):
    up: Linear
    down: Linear
    top_k: int


@dataclass(frozen=True, eq=False)
class Sketch:
    """One layer of each kind. Matrices are on the meta device, and vectors on the CPU."""

    kind: str  # names the model in the table
    dtype: torch.dtype
    program: Program | None  # if the runner takes the model
    groups: list[list[Linear]]  # the projections that share an input
    experts: list[ExpertLayer]
    packed_rows: dict[Tensor, Weight]  # for each matrix that is packed, a sample in its very form

    @property
    def parts(self) -> list[object]:
        return [self.program.ops if self.program else [], self.groups, self.experts]

    def filled(self, device: torch.device) -> "Sketch":
        """A copy with random weights, whose outputs are about as large as their inputs."""
        found = dict.fromkeys(find_all(Tensor, self.parts))
        tensors = {id(each): self._filled(each, device) for each in found}
        made = copy.deepcopy(replace(self, packed_rows={}), tensors)
        return replace(made, program=made.program and Program(made.program.ops))

    def _filled(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor in self.packed_rows:
            return tiled(self.packed_rows[tensor], tensor.shape, self.dtype, device)
        if not tensor.is_meta:
            return tensor.to(device)
        floats = torch.empty_strided(tensor.shape, tensor.stride(), dtype=self.dtype, device=device)
        return floats.normal_(std=tensor.shape[-1] ** -0.5)


_latest: dict[str, tuple[Sketch, RandomAdapters]] = {}


def with_weights(sketch: Sketch, device: torch.device) -> tuple[Sketch, RandomAdapters]:
    """The filled sketch, and adapters for it. Only one model's are held at a time."""
    if sketch.kind not in _latest:
        _latest.clear()
        torch.manual_seed(0)
        filled = sketch.filled(device)
        linears = list(find_all(Linear, filled.parts))
        sites = {each.site for each in linears}
        heads = list(find_all(Linear, filled.program.ops))[-1:] if filled.program else []
        usual_sites = sites - {each.site for each in heads}
        adapters = RandomAdapters(linears, 1 + max(sites), sketch.dtype, usual_sites)
        _latest[sketch.kind] = filled, adapters
    return _latest[sketch.kind]


def first_rows(weight: Weight) -> Weight:
    """They are scaled by a power of two, which changes no code, to the size of random weights."""
    matrix = weight.expert(0) if len(weight.shape) == 3 else weight
    tiles = matrix.map(lambda part: part[: SAMPLE_ROWS // TILE_ROWS], TILED_PARTS)
    sample = tiles._replace(rows=min(weight.rows, SAMPLE_ROWS))
    sample = sample.map(lambda part: part.to("cpu", copy=True), PARTS)
    length = to_floats(sample).norm(dim=1).mean()
    factor = float(2 ** -length.log2().round()) if length else 1.0
    scaling = ["scales", "offsets"] if sample.units is None else ["units"]
    return sample.map(lambda part: part * factor, scaling)
