"""Runs a model's program, a step at a time, on the device that holds its weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ctx2lora.adapters.pool import Pinned
from ctx2lora.adapters.residents import Resident
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.model.batch import MOVE
from ctx2lora.model.stamps import Stamp, take_stamps
from ctx2lora.runner.kv_cache import CacheLayout
from ctx2lora_kernels.attention import keys_and_values
from ctx2lora_kernels.core import Segments, choose_backend, uploaded
from ctx2lora_kernels.lora import LoraArgs
from ctx2lora_kernels.step import (
    Cache,
    Chunk,
    CpuProgram,
    Op,
    Program,
    StepShape,
    Unsupported,
    empty_chunk,
    new_cache,
    pack_step,
)

if TYPE_CHECKING:
    from ctx2lora_kernels.step.gpu import GpuProgram


class Runner:
    """Any thread may step it, on a cache of its own."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.is_on_triton = choose_backend(program.tensors[0]) != "cpp"
        self.executable: CpuProgram | GpuProgram
        if self.is_on_triton:
            from ctx2lora_kernels.step import gpu

            self.executable = gpu.GpuProgram(program)
            return
        self.executable = CpuProgram(program)
        try:  # C++ checks the weights' strides
            self.step(new_cache(program, 1), [empty_chunk(program)], None)
        except RuntimeError as error:
            raise Unsupported(first_line(error)) from error

    def check_on_card(self, paths: Mapping[Op, str], sites: int, pool_dtype: torch.dtype) -> None:
        """On a GPU, raises unless a step agrees with the reference. See `card_check.py`."""
        if not isinstance(self.executable, CpuProgram):
            from ctx2lora.runner import card_check  # which needs triton

            card_check.check(self.executable, paths, sites, pool_dtype)

    def new_cache(self, layout: CacheLayout) -> Cache:
        sizes = [group.num_blocks for group in layout.groups]
        sizes += [layout.num_places] * (len(self.program.groups) - len(sizes))
        return new_cache(self.program, sizes, is_by_layer=self.is_on_triton)

    def weight_stamps(self) -> list[Stamp]:
        """They differ once a weight has been changed, or has moved. On a GPU, this waits for it."""
        return take_stamps([self.program.tensors])[0]

    def check_device(self, pinned: Pinned) -> None:
        ours, theirs = self.program.device, pinned.factors[0].device
        if pinned.residents and ours != theirs:
            raise Ctx2LoraError(f"the model is on {ours}, but its adapters are on {theirs}; {MOVE}")

    def step(
        self,
        cache: Cache,
        chunks: Sequence[Chunk],
        lora: LoraArgs | None,
        prev_sampled_ids: Tensor | None = None,
        is_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """The fp32 logits of the chunks that want them.

        On a GPU, the token id -1 - n stands for `prev_sampled_ids[n]`. On a CPU, `is_invariant` and
        `out` are as `CpuProgram.run` takes them.
        """
        if isinstance(self.executable, CpuProgram):
            return self.executable.run(cache, pack_step(chunks), lora, is_invariant, out)
        from ctx2lora_kernels.step import gpu

        step = pack_step(chunks, self.program.device)
        options = gpu.Options(StepShape.of(chunks).is_decode, prev_sampled_ids)
        return self.executable.run(cache, step, lora, options).float()

    def keys_and_values(
        self, cache: Cache, block_tables: Sequence[Sequence[int]], length: int
    ) -> Iterator[Tensor]:
        """One sequence's [2, key heads, length, head_dim], for each layer that stores keys."""
        for state in self.program.states:
            group, layer = self.program.locations[state]
            yield keys_and_values(cache[group][list(block_tables[group]), layer], length)


def step_lora(pinned: Pinned, slots: Sequence[int]) -> LoraArgs | None:
    if not pinned.residents:
        return None
    factors = pinned.factors[0]
    return rows_lora(factors, uploaded(pinned.table, factors.device), pinned.residents, slots)


def rows_lora(
    factors: Tensor, table: Tensor, residents: Iterable[Resident], slots: Sequence[int]
) -> LoraArgs:
    """`table` is on the factors' device already, and has a row for each of the residents."""
    ids = uploaded(torch.tensor(slots, dtype=torch.int32, device="cpu"), factors.device)
    return LoraArgs(factors, table, 0, Segments(ids), max(each.max_rank for each in residents))
