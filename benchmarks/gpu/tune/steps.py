"""Steps of a model's layers, in the very buffers and shapes of the engine's graphs."""

import random
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ctx2lora.bench.gpu.tune.adapters import HIGH_RANK, Mix, input_names
from ctx2lora.bench.gpu.tune.sketch import Sketch, with_weights
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step.batch import (
    Chunk,
    FixedPool,
    StepShape,
    blocks_for,
    new_cache,
    pack_step,
)
from ctx2lora_kernels.step.gpu import GpuProgram, Options
from ctx2lora_kernels.step.padded import PaddedSteps, graph_shapes
from ctx2lora_kernels.testing.cases import relative_error
from ctx2lora_kernels.testing.step_cases import Spans
from ctx2lora_kernels.testing.witness import Witness, tolerance

BATCH_SIZE, BATCH_TOKENS = 256, 8192  # the engine's on a large card
DECODES, PROMPT_TOKENS = 32, 2048  # the most in a timed step with prompts, and in one of those
MOST_PROMPTS = 5  # in a checked step
LONGEST = 5  # a checked context is up to this many times a timed one, so that attention splits it
MAX_CONTEXT_BLOCKS = 4096  # several times the L2 cache. Further sequences read the same blocks


def step_cases(
    sketch: Sketch, tokens: int, is_adapted: bool, context: int, device: torch.device
) -> list["PaddedStepCase"]:
    """A case for each graph that the entries for `tokens` serve. The largest are timed."""
    fewest = tokens // 2 + 1
    shapes = graph_shapes(BATCH_SIZE, BATCH_TOKENS)
    if tokens <= BATCH_SIZE:  # a user's `batch_size` gets a graph of its own
        shapes.append(StepShape(fewest, fewest, fewest))
    elif tokens > max(shapes).tokens:  # the engine launches such a step without a graph
        shapes += [StepShape(count, BATCH_SIZE + 1, BATCH_SIZE) for count in (fewest, tokens)]
    served = sorted({each for each in shapes if fewest <= each.tokens <= tokens})
    timed = {each.is_decode: each for each in served}.values()
    return [
        PaddedStepCase(sketch, device, each, is_adapted, context, each in timed) for each in served
    ]


class _Input(NamedTuple):
    chunks: list[Chunk]
    mix: Mix
    is_unwritten: Tensor  # for each place in the blocks that the step may write


class PaddedStepCase:
    """The cache begins with the blocks that the step writes. Whole blocks of context follow."""

    def __init__(
        self,
        sketch: Sketch,
        device: torch.device,
        shape: StepShape,
        is_adapted: bool,
        context: int,
        is_timed: bool,
    ) -> None:
        filled, self._adapters = with_weights(sketch, device)
        assert filled.program is not None
        self._program, self._shape, self._context = GpuProgram(filled.program), shape, context
        self._is_adapted, self.is_timed = is_adapted, is_timed
        self.inputs = input_names(is_adapted, is_timed)
        self._written = 1 + blocks_for(shape.tokens) + 2 * shape.sequences
        readers = shape.sequences if is_timed else 0
        self._read = min(blocks_for(max(readers, LONGEST) * context), MAX_CONTEXT_BLOCKS)
        self._cache = new_cache(filled.program, self._written + self._read, is_by_layer=True)
        for each in self._cache:
            each.normal_()
        factors, table = self._adapters.pool.factors, self._adapters.pool.table
        self._pool = FixedPool(factors, table.new_zeros(shape.sequences, *table.shape[1:]))
        self._pool.follow(factors)
        self._steps = self._padded(self._program)
        self._made: dict[str, _Input] = {}
        self.load(self.inputs[0])

    def __str__(self) -> str:
        return f"a {'decode' if self._shape.is_decode else 'mixed'} step of {self._shape.tokens}"

    def load(self, name: str) -> None:
        torch.manual_seed(self.inputs.index(name))
        for each in self._cache:
            each[: self._written].normal_()
        if name not in self._made:
            self._made[name] = self._make_input(name)
        self._input = chunks, mix, is_unwritten = self._made[name]
        for each in self._cache:
            each[: self._written].masked_fill_(
                is_unwritten[:, None, None, None, :, None], torch.nan
            )
        self._pool.table[: len(mix.adapters)].copy_(self._adapters.table(mix))
        self._steps.fill(self._shape, chunks, mix.slots)

    def run(self) -> None:
        self._logits = self._steps.run(self._shape, self._is_adapted)

    def outputs(self) -> list[Tensor]:
        wanted = StepShape.of(self._input.chunks).logits
        return [self._logits[:wanted], *(each[: self._written] for each in self._cache)]

    def difference(self) -> str | None:
        """A witness runs the step again, and compares each launch with the reference."""
        (chunks, mix, _), replayed = self._input, self.outputs()[0]
        step = pack_step(chunks, replayed.device)
        lora = self._adapters.for_reference(mix) if self._is_adapted else None
        witness = Witness(self._program)
        steps = self._padded(witness)
        steps.fill(self._shape, chunks, mix.slots)
        launched = steps.run(self._shape, self._is_adapted)[: len(replayed)]
        found = witness.difference(self._cache, step, lora)
        if not found and not self._shape.is_decode and not self.is_timed:
            # Without a graph, a step is not padded, and its kernels suit the highest rank.
            unpadded = lora and lora._replace(rank_hint=HIGH_RANK)
            witness.run(self._cache, step, unpadded, Options())
            found = witness.difference(self._cache, step, lora)
        if found:
            return f"{type(found.op).__name__} is off by {found.error:.2g}"
        if not (error := relative_error(replayed, launched)) <= tolerance(witness.program):
            return f"its replay is off by {error:.2g}"
        return None

    def _padded(self, program: GpuProgram) -> PaddedSteps:
        longest = blocks_for(LONGEST * self._context + self._shape.tokens)
        return PaddedSteps(program, self._cache, self._pool, [self._shape], longest)

    def _make_input(self, name: str) -> _Input:
        draws = random.Random(f"{name} {self._shape}")
        is_timed = self.is_timed and name == self.inputs[0]
        spans = self._timed_spans() if is_timed else self._varied_spans(draws)
        free = draws.sample(range(1, self._written), self._written - 1)
        read = cycle(draws.sample(range(self._written, self._written + self._read), self._read))
        is_unwritten = torch.ones(self._written, BLOCK_SIZE, dtype=torch.bool, device="cpu")
        chunks: list[Chunk] = []
        for cached, new in spans:
            whole, rest = divmod(cached, BLOCK_SIZE)
            own = [free.pop() for _ in range(blocks_for(rest + new))]
            is_unwritten[own[0], :rest] = False
            tables = [[*islice(read, whole), *own]] * len(self._cache)
            ids = draws.choices(range(self._program.program.vocabulary), k=new)
            # A prompt that goes on in the next step wants no logits.
            chunks.append(Chunk(ids, cached, tables, is_timed or new == 1 or len(chunks) != 1))
        mix = self._adapters.mix(name, len(chunks), len(chunks))
        return _Input(chunks, mix, is_unwritten.to(self._cache[0].device))

    def _timed_spans(self) -> Spans:
        tokens = self._shape.tokens
        decodes = tokens if self._shape.is_decode else min(tokens // 4, DECODES)
        starts = [*range(decodes, tokens, PROMPT_TOKENS), tokens]
        return [(self._context - 1, 1)] * decodes + [(0, b - a) for a, b in pairwise(starts)]

    def _varied_spans(self, draws: random.Random) -> Spans:
        """Only a timed case has padding, since the others are there for their size."""
        most, longest = self._shape.tokens, LONGEST * self._context
        tokens = draws.randint(most // 2 + 1, most) if self.is_timed else most
        if self._shape.is_decode:
            lengths = [1] * tokens
        else:
            decodes = draws.randint(0, min(tokens // 2, DECODES, self._shape.logits - 1))
            prompts = max(min(self._shape.logits - decodes, tokens // 4, MOST_PROMPTS), 1)
            cuts = sorted(draws.sample(range(decodes + 1, tokens), prompts - 1))
            lengths = [b - a for a, b in pairwise([decodes, *cuts, tokens])] + [1] * decodes
        edges = [0, BLOCK_SIZE - 1, BLOCK_SIZE, self._context]
        cached = [draws.choice([*edges, draws.randrange(self._context)]) for _ in lengths]
        cached[draws.randrange(len(cached))] = draws.randrange(longest // 2, longest)
        return [(min(before, longest), new) for before, new in zip(cached, lengths, strict=True)]
