"""Steps on a GPU as captured graphs. Without a card, a replay calls the step on their buffers."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ctx2lora.runner.capture import CudaCapture, Replay
from ctx2lora.runner.runner import Runner
from ctx2lora_kernels.step import Cache, Chunk, FixedPool, StepShape, gpu
from ctx2lora_kernels.step.padded import PaddedSteps


class StepGraphs:
    """Each shape has a graph with no LoRA, and one that takes any adapters.

    They end at the fp32 logits, and read the token id -1 - n as `sampled[n]`.
    """

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        pool: FixedPool,
        shapes: Sequence[StepShape],
        context_blocks: int,
    ) -> None:
        assert isinstance(runner.executable, gpu.GpuProgram)
        self._steps = PaddedSteps(runner.executable, cache, pool, shapes, context_blocks)
        self._shapes, self.sampled = shapes, self._steps.sampled
        width, device = runner.program.logits.width, cache[0].device
        self._logits = torch.empty(len(self.sampled), width, dtype=torch.float32, device=device)
        capture = CudaCapture(device) if cache[0].is_cuda else lambda call: call
        self._replays: dict[tuple[StepShape, bool], Replay] = {}
        # The largest comes first, so that the others reuse its memory.
        for shape in sorted(shapes, reverse=True):
            self._steps.fill(shape, [], [])
            for has_adapters in (True, False):
                self._replays[shape, has_adapters] = capture(self._call(shape, has_adapters))

    def __len__(self) -> int:
        return len(self._replays)

    def logits(self, chunks: Sequence[Chunk], slots: Sequence[int]) -> Tensor | None:
        """Replays the first graph that holds the step, if any. The next overwrites the result."""
        step = StepShape.of(chunks)
        if (shape := next((each for each in self._shapes if each.holds(step)), None)) is None:
            return None
        self._steps.fill(shape, chunks, slots)
        self._replays[shape, max(slots) >= 0]()
        return self._logits[: step.logits]

    def _call(self, shape: StepShape, has_adapters: bool) -> Replay:
        logits, out = partial(self._steps.run, shape, has_adapters), self._logits[: shape.logits]
        return lambda: out.copy_(logits())
