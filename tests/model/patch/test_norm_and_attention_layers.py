import pytest
import torch
from tiny_models import assert_same_logits, op_counts, tiny_inputs, tiny_model
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ctx2lora
from ctx2lora_kernels.core import CPU_ISA


class CentredRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class OuterEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class UnweightedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) / self.weight


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=1.0):
        return super().forward(x) * gate


@pytest.mark.parametrize(
    ("kind", "arguments", "is_fused"),
    [
        (LlamaRMSNorm, (), True),
        (CentredRMSNorm, (), False),
        (OuterEpsilonRMSNorm, (), False),
        (UnweightedRMSNorm, (), False),
        (GatedRMSNorm, (2.0,), False),
    ],
)
@torch.no_grad()
def test_only_an_exact_rms_norm_is_fused(kind, arguments, is_fused):
    layer, x = kind(24), torch.randn(5, 24)
    expected = layer(x, *arguments)
    ctx2lora.patch(layer)
    assert bool(op_counts(lambda: layer(x, *arguments))) == is_fused
    torch.testing.assert_close(layer(x, *arguments), expected)


@pytest.mark.parametrize(
    ("architecture", "options", "norms", "attentions"),
    [
        ("llama", {}, 5, 2),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, 9, 2),
        ("gemma2", {}, 9, 0),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 0, 2),
    ],
)
def test_decode_steps_match_the_stock_model(architecture, options, norms, attentions):
    ours, stock = (tiny_model(architecture, **options) for _ in range(2))
    ctx2lora.patch(ours)

    def logits(model):
        inputs = tiny_inputs(architecture, 3)
        out = model.generate(
            **inputs,
            min_new_tokens=3,
            max_new_tokens=3,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(out.logits)

    assert_same_logits(logits(ours), logits(stock))
    counts = op_counts(lambda: logits(ours))
    assert (counts["rms_norm"], counts["decode_attention"]) == (3 * norms, 2 * attentions)
    assert not op_counts(lambda: logits(stock))


@pytest.mark.parametrize(
    ("architecture", "options", "attentions"),
    [
        ("llama", {}, 2),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 2),
        ("mistral", {"sliding_window": 4}, 0),  # which needs a mask
        ("roberta", {}, 0),  # which is not causal
    ],
)
@torch.no_grad()
def test_long_prompts_without_padding_match_the_stock_model(architecture, options, attentions):
    options = options | {"max_position_embeddings": 300}
    ours, stock = (tiny_model(architecture, **options) for _ in range(2))
    ctx2lora.patch(ours)
    ids = torch.randint(3, 50, (3, 261), generator=torch.Generator().manual_seed(0))
    assert_same_logits(ours(ids).logits, stock(ids).logits)
    is_ours = CPU_ISA not in ("amx", "portable")
    assert op_counts(lambda: ours(ids))["paged_attention"] == attentions * is_ours


def test_the_last_unpatch_restores_the_attention_of_transformers(monkeypatch):
    monkeypatch.setattr("ctx2lora.model.patch.registry._applied", set())  # other tests' models
    first, second = tiny_model("llama"), tiny_model("llama")
    for model in first, second:
        ctx2lora.patch(model)
    ctx2lora.unpatch(first)
    assert ALL_ATTENTION_FUNCTIONS["sdpa"].__module__.startswith("ctx2lora.")
    ctx2lora.unpatch(second)
    assert ALL_ATTENTION_FUNCTIONS["sdpa"].__module__.startswith("transformers.")


@torch.no_grad()
def test_a_norm_follows_a_change_of_its_epsilon():
    model, plain, ids = tiny_model("llama"), tiny_model("llama"), torch.tensor([[5, 6, 7]])
    ctx2lora.patch(model)
    model.model.norm.variance_epsilon = plain.model.norm.variance_epsilon = 10.0
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, rtol=1e-4, atol=1e-4)
