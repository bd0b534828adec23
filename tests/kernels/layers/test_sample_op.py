"""Sampling, against transformers' processors in float64."""

import pytest
import torch
import transformers as hf
from kernel_cases import TRITON, device_for

from ctx2lora_kernels.layers.sampling import Sampling, draw_op, sample

every_backend = pytest.mark.parametrize("backend", ["reference", "cpp", *TRITON])
LAST = 1 - 2**-53  # the largest uniform number
SETTINGS = [
    Sampling(1.0),
    Sampling(0.5),
    Sampling(1.5, top_p=0.75),
    Sampling(1.0, top_p=0),
    Sampling(0.7, top_k=5),
    Sampling(2.0, top_k=1),
    Sampling(1.0, top_k=95),  # more than there are finite logits
    Sampling(1.0, top_k=500, top_p=0.9),
    Sampling(1.3, min_p=0.1),
    Sampling(1.0, min_p=1),
    Sampling(3.0, min_p=0.2, top_p=0.8),
    Sampling(2.0, min_p=0.05, top_k=20, top_p=0.6),
]


@pytest.fixture
def _short_splits(monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.core.tuning.SAMPLE_BLOCK", 64)


def drawn(backend, logits, settings, uniforms):
    logits = logits.to(device_for(backend), copy=True)
    return sample(backend, logits, settings, uniforms).tolist()


def probabilities(row, settings):
    warpers = [hf.TemperatureLogitsWarper(settings.temperature)]
    warpers += [hf.MinPLogitsWarper(settings.min_p)] if settings.min_p else []
    warpers += [hf.TopKLogitsWarper(settings.top_k)] if settings.top_k else []
    warpers += [hf.TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
    return hf.LogitsProcessorList(warpers)(None, row.double()[None])[0].softmax(0)


def assert_draws_the_least_likely(backend, logits, settings):
    """Each row aims at the last token kept, which any other threshold or total would miss."""
    expected = torch.stack([probabilities(*each) for each in zip(logits, settings, strict=True)])
    aims = expected.where(expected > 1e-5, 2).argmin(1, keepdim=True)
    uniforms = (expected.cumsum(1) - expected / 2).gather(1, aims)[:, 0].tolist()
    assert drawn(backend, logits, settings, uniforms) == aims[:, 0].tolist()


def random_logits(rows, width, scale=2):
    return scale * torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("backend", ["reference", "cpp"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution_of_transformers(backend, settings):
    """The uniform numbers are spread evenly, so that counts are probabilities."""
    logits, rows = random_logits(1, 101), 1000
    logits[0, ::10] = -torch.inf
    uniforms = ((torch.arange(rows, dtype=torch.float64) + 0.5) / rows).tolist()
    ids = torch.tensor(drawn(backend, logits.repeat(rows, 1), [settings] * rows, uniforms))
    expected = probabilities(logits[0], settings)
    assert (ids.bincount(minlength=101) / rows - expected).abs().max() <= 1.01 / rows
    assert expected[ids].all()


@every_backend
@pytest.mark.usefixtures("_short_splits")
def test_a_batch_with_other_settings_in_each_row(backend):
    logits = random_logits(len(SETTINGS), 150)
    logits[:, [0, 50, 149]] = logits[:, 64:128] = -torch.inf
    assert_draws_the_least_likely(backend, logits, SETTINGS)


@every_backend
def test_rows_of_several_whole_splits(backend):
    """The first has a long band. In the last, the threshold lies below all pivots but the floor."""
    settings = [Sampling(1.0, top_p=0.9), Sampling(0.7, 0, 20, 0.8), Sampling(40.0, top_k=3000)]
    logits = random_logits(3, 9000, scale=1.3)
    logits[2, 8200] = 80
    assert_draws_the_least_likely(backend, logits, settings)


@pytest.mark.parametrize("backend", ["reference", "cpp"])
def test_draws_pass_over_long_runs_of_barred_tokens(backend):
    logits = torch.full((4, 3000), -torch.inf)
    logits[:, [600, 1023, 1024]] = 0
    ids = drawn(backend, logits, [Sampling(1.0)] * 4, [0, 0.5, 0.7, LAST])
    assert ids == [600, 1023, 1024, 1024]


@every_backend
@pytest.mark.usefixtures("_short_splits")
def test_the_first_and_the_last_draw_are_tokens_that_are_kept(backend):
    settings = [Sampling(1.0), Sampling(1.0, top_k=4)] * 2
    logits = random_logits(1, 200, scale=1).repeat(4, 1)
    logits[:, :70] = logits[:, 190:] = -torch.inf
    best = logits[0].topk(4).indices.tolist()
    assert drawn(backend, logits, settings, [0, 0, LAST, LAST]) == [70, min(best), 189, max(best)]


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_cutoff_keeps_the_tokens_that_tie(backend, dtype):
    logits = torch.tensor([[0, 2, -1, -0.0, -1]] * 3, dtype=dtype)
    settings = [Sampling(1.0, top_k=2), Sampling(1.0, top_p=0.75), Sampling(1.0, min_p=0.1)]
    assert drawn(backend, logits, settings, [LAST] * 3) == [3] * 3


@every_backend
@pytest.mark.usefixtures("_short_splits")
@pytest.mark.parametrize("temperature", [0, 1e-300])
@pytest.mark.parametrize("width", [1, 16, 203])
def test_greedy(backend, temperature, width):
    logits = random_logits(3, width)
    settings = [Sampling(temperature), Sampling(temperature, top_k=3), Sampling()]
    assert drawn(backend, logits, settings, [0.5] * 3) == logits.argmax(1).tolist()


@every_backend
@pytest.mark.usefixtures("_short_splits")
@pytest.mark.parametrize("settings", [Sampling(), Sampling(1.0, 0.1, 9, 0.01)], ids=str)
def test_the_first_of_equals_wins_and_a_broken_row_is_marked(backend, settings):
    logits = torch.zeros(4, 70)
    logits[0, [37, 21, 66]] = 1
    logits[1, 69], logits[2, 3], logits[3] = torch.nan, torch.inf, -torch.inf
    assert drawn(backend, logits, [settings] * 4, [0.1] * 4) == [21, -1, -1, -1]


@every_backend
def test_a_temperature_beyond_fp32_draws_evenly_among_the_allowed_tokens(backend):
    logits = torch.tensor([[-torch.inf, 5, -torch.inf, -3, -torch.inf]] * 2)
    assert drawn(backend, logits, [Sampling(1e300)] * 2, [0.4, 0.6]) == [1, 3]


def test_the_op():
    settings = torch.tensor([Sampling(1, 0.1, 9, 0.5)] * 4, dtype=torch.float64)
    uniform = torch.full([4], 0.3, dtype=torch.float64)
    torch.library.opcheck(draw_op.registered, (random_logits(4, 70), settings, uniform))
