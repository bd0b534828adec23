"""One graph for each shape, replayed on other steps than the one that it was captured on."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from candidates import forcing
from kernel_cases import device_for

from ctx2lora_kernels.core.sorting import Segments
from ctx2lora_kernels.step import Chunk, FixedPool, StepShape, pack_step, reference_step
from ctx2lora_kernels.testing.cases import relative_error
from ctx2lora_kernels.testing.step_cases import STEP_TOLERANCE, StepCase, StepProblem

padded = pytest.importorskip("ctx2lora_kernels.step.padded")

SHAPE, CACHED = StepShape(10, 5, 4), (20, 0, 37, 5)
# For each sequence: its new tokens, its adapter, and how many of the tokens get logits.
MIXES = [
    [(1, 0, 1), (6, 1, 1)],
    [(3, 1, 0), (1, -1, 1), (1, 0, 1), (5, 1, 2)],
    [(2, -1, 0)],
]


def replay_each_mix(problem):
    from graph_replay import Graph

    cache, step, lora = problem.arguments([(cached, 6) for cached in CACHED])
    pool = FixedPool(lora.factors, lora.table)
    steps = padded.PaddedSteps(padded.gpu.GpuProgram(problem.program), cache, pool, [SHAPE], 3)
    steps.fill(SHAPE, [], [])
    outputs, call = [], partial(steps.run, SHAPE, has_adapters=True)
    capture = Graph if cache[0].is_cpu else lambda call: call
    replay = capture(lambda: outputs.append(call()))
    pool.follow(lora.factors)
    for mix in MIXES:
        tables = step.block_tables.transpose(0, 1).tolist()
        chunks = [
            Chunk(range(3, 3 + new), cached, table, logits > 0, max(logits - 1, 0))
            for (new, _, logits), cached, table in zip(mix, CACHED, tables, strict=False)
        ]
        slots, exact = [slot for _, slot, _ in mix], pack_step(chunks, cache[0].device)
        rows = lora._replace(rows=Segments(step.seq_lens.new_tensor(slots)))
        expected = reference_step(problem.program, [each.clone() for each in cache], exact, rows)
        steps.fill(SHAPE, chunks, slots)
        replay()
        assert outputs[-1].isfinite().all()
        if len(expected):
            error = relative_error(outputs[-1][: len(expected)], expected)
            assert error <= STEP_TOLERANCE[problem.dtype]


@pytest.mark.slow
def test_triton_replays_other_mixes_with_flash_attention():
    case = StepCase(heads=2, key_heads=1, window=9, layers=1, ranks=(3, 5))
    with forcing("flash attention"):
        replay_each_mix(StepProblem(case, torch.float16, device_for("triton")))


@pytest.mark.slow
def test_triton_sends_padding_to_no_expert():
    case = StepCase(heads=2, key_heads=1, width=0, experts=2, layers=1, ranks=(3, 5))
    with patch.object(padded.gpu, "tile_pairs", wraps=padded.gpu.tile_pairs) as tile_pairs:
        replay_each_mix(StepProblem(case, torch.float32, device_for("triton")))
    ids = tile_pairs.call_args.args[0]  # of the last mix, which has two tokens
    assert (ids >= 0).tolist() == [[True] * 2] * 2 + [[False] * 2] * 8


@pytest.mark.parametrize(("batch_size", "batch_tokens"), [(1, 1), (5, 24), (64, 512), (256, 8192)])
def test_a_graph_holds_every_step_of_up_to_1024_tokens_of_prompts(batch_size, batch_tokens):
    shapes = padded.graph_shapes(batch_size, batch_tokens)
    assert len(shapes) <= 24
    for rows in {1, batch_size // 2 + 1, batch_size}:
        for tokens in range(rows, min(rows + 1024, batch_tokens) + 1):
            for step in (StepShape(tokens, rows, rows), StepShape(tokens, rows, rows - 1)):
                shape = next(each for each in shapes if each.holds(step))
                assert shape.is_decode == step.is_decode
                assert shape.tokens - tokens < 128
