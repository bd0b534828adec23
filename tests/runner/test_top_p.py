import pytest
import torch
from tiny_models import tiny_inputs, tiny_model
from transformers import TopPLogitsWarper

from ctx2lora import MultiLoraModel
from ctx2lora.runner.top_p import FastTopP


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999999])
@pytest.mark.parametrize("min_tokens_to_keep", [1, 3, 2000])
def test_it_removes_what_transformers_removes(top_p, min_tokens_to_keep):
    scores = 2 * torch.randn(6, 1000, generator=torch.Generator().manual_seed(0))
    scores[1], scores[2], scores[3] = scores[1].round(), scores[2].bfloat16(), 0  # ties
    scores[4, 20:], scores[5, 7] = -torch.inf, torch.nan
    warper = TopPLogitsWarper(top_p, min_tokens_to_keep=min_tokens_to_keep)
    ids = torch.zeros(6, 1, dtype=torch.long)
    ours, theirs = FastTopP(warper)(ids, scores), warper(ids, scores)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_generate_draws_the_samples_of_transformers_without_its_sort(monkeypatch):
    def generate(model):
        torch.manual_seed(0)
        options = {"do_sample": True, "top_p": 0.6, "max_new_tokens": 6}
        return model.generate(**tiny_inputs("llama", 3), **options)

    expected = generate(tiny_model("llama"))
    monkeypatch.setattr(TopPLogitsWarper, "__call__", None)
    assert torch.equal(generate(MultiLoraModel(tiny_model("llama"))), expected)
