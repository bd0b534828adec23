import torch
from kernel_cases import needs_gpu

from ctx2lora.bench.harness.samplers import call_sampler, output_of_a_replay, waits_for_the_gpu

pytestmark = needs_gpu


def test_the_benchmarks_capture_all_but_calls_that_wait():
    x = torch.ones(1 << 20, device="cuda")
    assert waits_for_the_gpu(lambda: x.sum().item(), x.device)
    assert not waits_for_the_gpu(x.sum, x.device)
    for as_graph in (True, False):
        sample, before = call_sampler([lambda: x.add_(1)] * 3, x.device, as_graph), x[0].item()
        assert sample()["call"] > 0
        assert x[0].item() == before + 3


def test_a_replay_shows_what_the_capture_missed():
    x, out = torch.ones(2, 8, device="cuda")

    def on_the_default_stream():
        with torch.cuda.stream(torch.cuda.default_stream()):
            return torch.mul(x, 2, out=out)

    assert output_of_a_replay(lambda: 2 * x, x.device).tolist() == [2] * 8
    assert output_of_a_replay(on_the_default_stream, x.device).isnan().all()
