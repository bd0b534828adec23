import pytest
import torch
from tiny_models import assert_same_logits, op_counts, tiny_inputs, tiny_model
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ctx2lora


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
