"""Steps of a model's layers, in the very buffers and shapes of the engine's graphs."""

import random
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ctx2lora.bench.gpu.tune.case import input_names
from ctx2lora.bench.gpu.tune.sketch import Sketch, with_weights
from ctx2lora_kernels.core.tuning import BLOCK_SIZE
from ctx2lora_kernels.step.batch import StepShape
from ctx2lora_kernels.step.gpu import GpuProgram
from ctx2lora_kernels.step.padded import graph_shapes
from ctx2lora_kernels.testing.random_steps import RandomSteps, StepInput
from ctx2lora_kernels.testing.step_cases import Spans
from ctx2lora_kernels.testing.witness import tolerance, value_error

BATCH_SIZE, BATCH_TOKENS = 256, 8192  # the engine's on a large card
DECODES, PROMPT_TOKENS = 32, 2048  # the most in a timed step with prompts, and in one of those
MOST_PROMPTS = 5  # in a checked step
LONGEST = 5  # a checked context is up to this many times a timed one, so that attention splits it
MAX_CONTEXT_BLOCKS = 4096  # several times the L2 cache. Further sequences read the same blocks


def step_cases(
    sketch: Sketch, tokens: int, is_adapted: bool, context: int, device: torch.device
) -> list["StepCall"]:
    """A case for each graph that the entries for `tokens` serve. The largest are timed.

    The last has the fewest tokens that they serve, and no padding. It runs the kernels of a step
    without a graph, which suit the highest rank and are given the pool's address.
    """
    fewest, shapes = tokens // 2 + 1, graph_shapes(BATCH_SIZE, BATCH_TOKENS)
    mixed = shapes[-1]
    if tokens > mixed.tokens:
        shapes.append(mixed._replace(tokens=tokens))
    served = sorted(each for each in shapes if fewest <= each.tokens <= tokens)
    timed = {each.is_decode: each for each in served}.values()
    smallest = StepShape(fewest, fewest, fewest) if tokens <= BATCH_SIZE else mixed
    case = partial(StepCall, sketch, device, is_adapted, context)
    return [
        *(case(each, is_timed=each in timed) for each in served),
        case(smallest._replace(tokens=fewest), is_timed=False, is_padded=False),
    ]


class StepCall(RandomSteps):
    """What is captured is not watched, so that it reuses its memory as the engine's graphs do."""

    def __init__(
        self,
        sketch: Sketch,
        device: torch.device,
        is_adapted: bool,
        context: int,
        shape: StepShape,
        is_timed: bool,
        is_padded: bool = True,
    ) -> None:
        filled, adapters = with_weights(sketch, device)
        assert filled.program is not None
        self.shape, self.is_timed, self.inputs = shape, is_timed, input_names(is_adapted, is_timed)

        def made(name: str) -> StepInput:
            if is_timed and name == self.inputs[0]:
                spans = _timed_spans(shape, context)
            else:  # A case that is not timed is there for its size, so it is full.
                draws = random.Random(f"{name} {shape}")
                fewest = shape.tokens // 2 + 1 if is_timed else shape.tokens
                spans = _varied_spans(shape, draws.randint(fewest, shape.tokens), context, draws)
            mix = adapters.mix(name, len(spans), len(spans))
            return spans, mix if is_adapted else None

        inputs, program = {name: made(name) for name in self.inputs}, GpuProgram(filled.program)
        context_blocks = MAX_CONTEXT_BLOCKS if is_timed else LONGEST * context // BLOCK_SIZE
        super().__init__(program, adapters, inputs, shape if is_padded else None, context_blocks)

    def __str__(self) -> str:
        return f"a {'decode' if self.shape.is_decode else 'mixed'} step of {self.shape.tokens}"

    def run(self) -> None:
        self._logits = self.launch(is_watched=False)

    def outputs(self) -> list[Tensor]:
        return [self._logits[: self.size.logits], *self.written_blocks]

    def difference(self) -> str | None:
        """A watched step is compared with the reference, and the replay with that step."""
        program, replayed = self.witness.program, self.outputs()[0]
        launched = self.launch()[: len(replayed)]
        if found := self.wrong_op():
            return f"{type(found.op).__name__} is off by {found.error:.2g}"
        if not launched.isfinite().all():  # as after a launch that the witness does not sample
            return "its logits are not finite"
        error = value_error(program.logits.source, replayed, launched, program.dtype)
        return None if error <= tolerance(program) else f"its replay is off by {error:.2g}"


def _timed_spans(shape: StepShape, context: int) -> Spans:
    decodes = shape.tokens if shape.is_decode else min(shape.tokens // 4, DECODES)
    starts = [*range(decodes, shape.tokens, PROMPT_TOKENS), shape.tokens]
    return [(context - 1, 1)] * decodes + [(0, b - a) for a, b in pairwise(starts)]


def _varied_spans(shape: StepShape, tokens: int, context: int, draws: random.Random) -> Spans:
    lengths, longest = [1] * tokens, LONGEST * context
    if not shape.is_decode:
        decodes = draws.randint(0, min(tokens // 2, DECODES, shape.logits - 1))
        prompts = max(min(shape.logits - decodes, tokens // 4, MOST_PROMPTS), 1)
        cuts = sorted(draws.sample(range(decodes + 1, tokens), prompts - 1))
        lengths = [b - a for a, b in pairwise([decodes, *cuts, tokens])] + [1] * decodes
    edges = [0, BLOCK_SIZE - 1, BLOCK_SIZE, context]
    cached = [draws.choice([*edges, draws.randrange(context)]) for _ in lengths]
    cached[draws.randrange(len(cached))] = draws.randrange(longest // 2, longest)
    return [(min(before, longest), new) for before, new in zip(cached, lengths, strict=True)]
