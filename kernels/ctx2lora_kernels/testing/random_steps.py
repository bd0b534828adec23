"""Steps of any program on random tokens, blocks and keys, for checking a GPU and for timing it."""

import random
from collections.abc import Mapping
from itertools import cycle, islice

import torch
from torch import Tensor

from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.lora.row_table import LoraArgs
from ctx2lora_kernels.step import batch
from ctx2lora_kernels.step.batch import Cache, Chunk, FixedPool, Step, StepShape, blocks_for
from ctx2lora_kernels.step.gpu import GpuProgram, Options
from ctx2lora_kernels.step.padded import PaddedSteps
from ctx2lora_kernels.testing.random_adapters import Mix, RandomAdapters
from ctx2lora_kernels.testing.step_cases import Spans, sequence_infos
from ctx2lora_kernels.testing.witness import Difference, Witness

TABLE_BLOCKS = 256  # the least width of the block tables, for a context such as an engine allows

StepInput = tuple[Spans, Mix | None]  # with no mix, the step launches no LoRA


class RandomSteps:
    """`load` writes an input into the buffers of the engine's graph of that shape.

    With no shape the step is not padded, as in `model.generate`. It then has only one input.

    The cache begins with the blocks that a step writes, which hold NaN past a sequence's end. Up
    to `context_blocks` whole blocks follow, and the sequences share those if they need more.
    """

    def __init__(
        self,
        gpu: GpuProgram,
        adapters: RandomAdapters,
        inputs: Mapping[str, StepInput],
        shape: StepShape | None,
        context_blocks: int,
    ) -> None:
        self.witness, self._adapters = Witness(gpu), adapters
        self._mixes, self._shape = {name: mix for name, (_, mix) in inputs.items()}, shape
        steps = [spans for spans, _ in inputs.values()]
        written = (sum(blocks_for(cached % BLOCK_SIZE + new) for cached, new in s) for s in steps)
        self._written = 1 + max(written)  # the first block is for padding
        read = min(max(sum(cached // BLOCK_SIZE for cached, _ in s) for s in steps), context_blocks)
        self._paged, groups = len(gpu.program.windows), len(gpu.program.groups)
        places = 1 + 3 * max(map(len, steps))
        sizes = [self._written + read] * self._paged + [places] * (groups - self._paged)
        self._cache = batch.new_cache(gpu.program, sizes, is_by_layer=True)
        self._generator = torch.Generator(gpu.program.device).manual_seed(0)
        for each in self._cache:
            each.normal_(generator=self._generator)
        self._layouts = {name: self._lay_out(name, spans) for name, (spans, _) in inputs.items()}

        first = next(iter(inputs))
        if shape is None:
            self._unpadded = self._arguments(first)
        else:
            factors, table = adapters.pool.factors, adapters.pool.table
            self._pool = FixedPool(factors, table.new_zeros(shape.sequences, *table.shape[1:]))
            self._pool.follow(factors)
            width = max(TABLE_BLOCKS, *(blocks_for(sum(span)) for s in steps for span in s))
            self._padded = PaddedSteps(self.witness, self._cache, self._pool, [shape], width)
        self.load(first)

    @property
    def size(self) -> StepShape:
        """Of the loaded input, without its padding."""
        return StepShape.of(self._layouts[self._loaded][0])

    @property
    def written_blocks(self) -> list[Tensor]:
        """With all the recurrent states."""
        paged, recurrent = self._cache[: self._paged], self._cache[self._paged :]
        return [each[: self._written] for each in paged] + recurrent

    def load(self, name: str) -> None:
        """An input has the same values each time."""
        self._loaded, (chunks, is_unwritten) = name, self._layouts[name]
        self._generator.manual_seed(1 + list(self._mixes).index(name))
        for each in self.written_blocks:
            each.normal_(generator=self._generator)
        for each in self.written_blocks[: self._paged]:
            each.masked_fill_(is_unwritten[:, None, None, None, :, None], torch.nan)
        self.witness.note_states(self._cache)
        if self._shape is None:
            return
        if mix := self._mixes[name]:
            self._pool.table[: len(mix.adapters)].copy_(self._adapters.table(mix))
        self._padded.fill(self._shape, chunks, mix.slots if mix else [])

    def launch(self, is_watched: bool = True) -> Tensor:
        """Returns the logits. A graph may capture this call."""
        self.witness.is_watching = is_watched
        if self._shape is None:
            return self.witness.run(*self._unpadded, Options(self.size.is_decode))
        return self._padded.run(self._shape, self._mixes[self._loaded] is not None)

    def wrong_op(self) -> Difference | None:
        """Judges a watched launch, or the last replay of one, on the loaded input."""
        return self.witness.difference(*self._arguments(self._loaded))

    def _arguments(self, name: str) -> tuple[Cache, Step, LoraArgs | None]:
        step, mix = (
            batch.pack_step(self._layouts[name][0], self._cache[0].device),
            self._mixes[name],
        )
        return self._cache, step, self._adapters.compact(mix) if mix else None

    def _lay_out(self, name: str, spans: Spans) -> tuple[list[Chunk], Tensor]:
        """Also returns which places in the written blocks hold no key before the step."""
        draws, context = random.Random(name), range(self._written, len(self._cache[0]))
        free = draws.sample(range(1, self._written), self._written - 1)
        shared = cycle(draws.sample(context, len(context)))
        lengths, chunks = [0] * self._written, list[Chunk]()
        infos = sequence_infos(self.witness.program, spans)
        for (cached, new), info in zip(spans, infos, strict=True):
            whole, rest = divmod(cached, BLOCK_SIZE)
            own = [free.pop() for _ in range(blocks_for(rest + new))]
            lengths[own[0]] = rest
            tables = [[*islice(shared, whole), *own]] * self._paged
            ids = draws.choices(range(self.witness.program.vocabulary), k=new)
            # The second sequence, if it is a prompt, goes on in the next step and wants no logits.
            wants_logits = new == 1 or len(chunks) != 1
            chunks.append(Chunk(ids, cached, tables, wants_logits, info=info))
        device = self._cache[0].device
        places = torch.arange(BLOCK_SIZE, device=device)
        return chunks, places >= torch.tensor(lengths, device=device)[:, None]
