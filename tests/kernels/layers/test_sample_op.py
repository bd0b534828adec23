import pytest
import torch
from kernel_cases import TRITON, device_for
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from ctx2lora_kernels.layers.sampling import Sampling, sample_op

every_backend = pytest.mark.parametrize("backend", ["reference", "cpp", *TRITON])


def sampling(rows, temperature, top_p):
    """With draws that are spread evenly, so that counts are probabilities."""
    settings = (torch.full((rows,), each, dtype=torch.float64) for each in (temperature, top_p))
    return Sampling(*settings, (torch.arange(rows, dtype=torch.float64) + 0.5) / rows)


SETTINGS = pytest.mark.parametrize(
    ("temperature", "top_p"), [(1.0, 1), (0.5, 1), (1.5, 0.75), (1.0, 0)]
)


@pytest.mark.parametrize("backend", TRITON)
@SETTINGS
def test_triton_draws_what_the_reference_draws(backend, temperature, top_p, monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.core.tuning.SAMPLE_BLOCK", 32)
    logits = 2 * torch.randn(12, 101, generator=torch.Generator().manual_seed(0))
    logits[:, [0, 50, 100]] = logits[:, 64:96] = -torch.inf
    settings = sampling(12, temperature, top_p)
    settings.uniform[[0, -1]] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    ids = sample_op(backend, logits.to(device_for(backend)), settings)
    assert ids.tolist() == sample_op("reference", logits, settings).tolist()


@pytest.mark.parametrize("backend", ["reference", "cpp"])
@SETTINGS
def test_draws_follow_the_distribution_of_transformers(backend, temperature, top_p):
    logits = 2 * torch.randn(1, 101, generator=torch.Generator().manual_seed(0))
    logits[0, [0, 50, 100]] = -torch.inf
    expected = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits))
    ids = sample_op(backend, logits.repeat(4000, 1), sampling(4000, temperature, top_p))
    torch.testing.assert_close(
        ids.bincount(minlength=101) / 4000, expected.softmax(1)[0], atol=3e-4, rtol=0
    )
    assert expected[0, ids].isfinite().all()


@every_backend
@pytest.mark.parametrize("temperature", [0, 1e-300])
@pytest.mark.parametrize("width", [1, 16, 1003])
def test_greedy(backend, temperature, width):
    logits = torch.randn(9, width, device=device_for(backend))
    assert torch.equal(sample_op(backend, logits, sampling(9, temperature, 1)), logits.argmax(1))


@every_backend
def test_the_first_of_equals_wins_and_a_broken_row_is_marked(backend):
    logits = torch.zeros(4, 70)
    logits[0, [37, 21, 53]], logits[1, 69], logits[2, 3], logits[3] = (
        1,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    logits = logits.to(device_for(backend))
    assert sample_op(backend, logits, sampling(4, 0, 1)).tolist() == [21, -1, -1, -1]
    assert sample_op(backend, logits, sampling(4, 1, 0.01)).tolist() == [21, -1, -1, -1]
    torch.library.opcheck(sample_op.registered, (logits, *sampling(4, 1, 0.5)))
