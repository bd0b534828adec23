"""What only a card can show."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import CUDA_BACKEND, assert_close, needs_gpu

from ctx2lora_kernels import RowTable, batched_lora, batched_lora_
from ctx2lora_kernels.testing.cases import (
    EXPERT_TOLERANCE,
    ExpertCase,
    ExpertProblem,
    LoraCase,
    LoraProblem,
    relative_error,
)

pytestmark = [needs_gpu, pytest.mark.parametrize("backend", [*CUDA_BACKEND, "triton"])]

CAPTURED, FEWER, MORE = [0, 0, -1, 1], [-1, -1, -1, -1], [3, 2, 1, 0]


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@pytest.mark.parametrize("ranks", [[4, 16, 1, 8], [4, 16, 200, 8]], ids=["fused", "split-K"])
@pytest.mark.parametrize("length", [1, 40])
def test_a_graph_replays_with_more_and_with_fewer_adapters(backend, ranks, length):
    def problem(ids):
        return LoraProblem(LoraCase(ids, ranks, 256, [512], length), torch.bfloat16, "cuda")

    p, ids = problem(CAPTURED), torch.tensor(CAPTURED, device="cuda")
    graph, out = captured(
        lambda: batched_lora(
            p.x, p.weights[0], p.pool, RowTable.from_ids(ids, p.pool), backend=backend
        )
    )
    for replayed in (MORE, FEWER, CAPTURED):
        ids.copy_(torch.tensor(replayed))
        graph.replay()
        assert_close(out, problem(replayed).expected()[0], torch.bfloat16)


def test_a_graph_of_the_experts_replays_with_other_adapters(backend):
    def problem(slots):
        return ExpertProblem(
            ExpertCase(slots, 8, 2, 64, 32, ranks=[4, 40, 1, 8]), torch.bfloat16, "cuda"
        )

    p, ids = problem(CAPTURED), torch.tensor(CAPTURED, device="cuda")

    def call():
        p.rows = RowTable.from_ids(ids, p.pool)
        return p.run(backend)

    graph, out = captured(call)
    for replayed in (MORE, FEWER):
        ids.copy_(torch.tensor(replayed))
        graph.replay()
        assert relative_error(out, problem(replayed).expected()) <= EXPERT_TOLERANCE[out.dtype]


def test_launches_use_the_current_stream_and_the_tensors_device(backend):
    device = f"cuda:{torch.cuda.device_count() - 1}"
    p = LoraProblem(LoraCase([1, 0], [8, 64], 256, [256]), torch.bfloat16, device)
    batched_lora(p.x, p.weights[0], p.pool, p.rows, backend=backend)
    x, stream = torch.zeros_like(p.x), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on another stream would still see the zeros
        x.copy_(p.x)
        with torch.cuda.device(0):
            out = batched_lora(x, p.weights[0], p.pool, p.rows, backend=backend)
    stream.synchronize()
    assert_close(out, p.expected()[0], torch.bfloat16)


def test_the_same_bits_every_time(backend):
    p = LoraProblem(LoraCase([1, 0], [64, 200], 4096, [512]), torch.float32, "cuda")
    outs = [batched_lora(p.x, p.weights[0], p.pool, p.rows, backend=backend) for _ in range(20)]
    assert all(torch.equal(out, outs[0]) for out in outs)


def test_offsets_past_32_bits(backend):
    p = LoraProblem(LoraCase([0, 0], [8], 64, [64]), torch.bfloat16, "cuda")
    far_apart = p.x.new_empty(2**31 + 64).as_strided((2, 64), (2**31, 1))
    out = F.linear(p.x[:, 0], p.weights[0])
    batched_lora_(out, far_apart.copy_(p.x[:, 0]), p.pool, p.rows, backend=backend)
    assert_close(out, p.expected()[0][:, 0], torch.bfloat16)
