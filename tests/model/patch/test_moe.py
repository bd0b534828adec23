"""Patched MoE models against transformers' eager path."""

import json

import pytest
import torch
from tiny_models import MOE_ARCHITECTURES, assert_same_logits, forward_inputs, op_counts, tiny_model
from transformers.integrations.moe import use_experts_implementation
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Config,
    DeepseekV3TopkRouter,
)
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import ctx2lora
from ctx2lora.model.patch.router_rules import recognise
from ctx2lora_kernels.testing.cases import relative_error

INPUTS = forward_inputs("llama", 4)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def first_block(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def router_of(model):
    block = first_block(model)
    return getattr(block, "gate", None) or block.router


@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_matches_eager(architecture, caplog):
    ours, stock = tiny_model(architecture), tiny_model(architecture)
    assert stock.config._experts_implementation == "eager"
    ctx2lora.patch(ours)
    assert "keeps its own" not in caplog.text
    got, expected = (model(**INPUTS, output_router_logits=True) for model in (ours, stock))
    assert_same_logits(got.logits, expected.logits)
    if expected.get("router_logits"):
        assert_same_logits(got.router_logits, expected.router_logits)
    counts, layers = (
        op_counts(lambda: ours(**INPUTS)),
        sum(hasattr(m, "experts") for m in ours.modules()),
    )
    assert [counts[op] for op in ("route", "sort_by_expert", "experts_up", "experts_down")] == [
        layers
    ] * 4
    ctx2lora.unpatch(ours)
    assert torch.equal(ours(**INPUTS).logits, expected.logits)


@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_bf16_blocks_keep_their_dtypes_and_accuracy(architecture):
    ours, stock = (tiny_model(architecture, torch.bfloat16) for _ in range(2))
    ctx2lora.patch(ours)
    x = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    routed = router_of(stock)(x)
    assert [part.dtype for part in router_of(ours)(x)] == [part.dtype for part in routed]
    arguments = (next(part for part in routed if part.dtype == torch.int64), routed[1])
    errors = [first_block(model).experts(x, *arguments) for model in (ours, stock)]
    exact = first_block(stock).experts.double()(x.double(), *arguments)
    assert relative_error(errors[0], exact) <= relative_error(errors[1], exact)


def test_an_unknown_router_is_kept_and_named(caplog):
    ours = tiny_model("phimoe")
    ctx2lora.patch(ours)
    assert caplog.text.count("PhimoeTopKRouter keeps its own routing") == 1
    counts = op_counts(lambda: ours(**INPUTS))
    assert (counts["route"], counts["experts_up"]) == (0, 2)
    assert_same_logits(ours(**INPUTS).logits, tiny_model("phimoe")(**INPUTS).logits)


@pytest.mark.parametrize(
    "twist",
    [
        lambda logits, weights, ids: (logits.clamp(max=50), weights, ids),
        lambda logits, weights, ids: (logits, weights * 1.001, ids),
        lambda logits, weights, ids: (logits, weights, ids.flip(1)),
        lambda logits, weights, ids: (weights, logits, ids),
    ],
)
def test_a_near_miss_is_not_fused(twist, caplog):
    class Twisted(Qwen3MoeTopKRouter):
        def forward(self, x):
            return twist(*super().forward(x))

    model = tiny_model("qwen3_moe")
    router_of(model).__class__ = Twisted
    ctx2lora.patch(model)
    assert "Twisted keeps its own routing" in caplog.text


def test_router_settings_changed_after_patching_are_followed():
    ours, stock = tiny_model("qwen3_moe"), tiny_model("qwen3_moe")
    ctx2lora.patch(ours)
    for model in (ours, stock):
        router_of(model).top_k, router_of(model).norm_topk_prob = 3, False
    assert_same_logits(ours(**INPUTS).logits, stock(**INPUTS).logits)


def test_no_gate_and_a_norm_before_the_weighting():
    options = {"has_gate": False, "is_transposed": True}
    try:
        decorate = use_experts_implementation(**options, has_post_expert_norm=True)
    except TypeError:
        pytest.skip("this transformers has no norm after the experts")

    @decorate
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_proj = torch.nn.Parameter(torch.randn(4, 8, 12))
            self.down_proj = torch.nn.Parameter(torch.randn(4, 12, 8))
            self.act_fn = torch.nn.SiLU()

        def _apply_post_expert_norm(self, out, ids):
            return torch.nn.functional.normalize(out, dim=-1) * (1 + ids[..., None])

        def forward(self, x, ids, weights):
            hidden = self.act_fn(x[:, None, None] @ self.up_proj[ids])
            out = self._apply_post_expert_norm((hidden @ self.down_proj[ids])[:, :, 0], ids)
            return (out * weights[..., None]).sum(1)

    layer = Experts(tiny_model("mixtral").config)
    arguments = (torch.randn(5, 8), torch.randint(4, (5, 2)), torch.rand(5, 2))
    expected = layer(*arguments)
    ctx2lora.patch(layer)
    assert op_counts(lambda: layer(*arguments))["experts_up"] == 1
    assert_same_logits(layer(*arguments), expected)


@pytest.mark.parametrize("obstacle", ["sharded", "quantised"])
def test_sharded_or_quantised_experts_keep_their_forward(obstacle, caplog):
    model = tiny_model("mixtral")
    experts = first_block(model).experts
    if obstacle == "sharded":
        experts._is_expert_parallel = True
    else:
        experts.down_proj.data = experts.down_proj.data.to(torch.float8_e4m3fn)
    ctx2lora.patch(model)
    assert obstacle in caplog.text
    assert model.config._experts_implementation == "eager"


def test_patching_copies_no_weights_and_is_not_saved(tmp_path):
    model = tiny_model("gpt_oss")
    before = [(p.data_ptr(), p.stride()) for p in model.parameters()]
    ctx2lora.patch(model)
    assert [(p.data_ptr(), p.stride()) for p in model.parameters()] == before
    model.save_pretrained(tmp_path)
    assert "ctx2lora" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))


def test_a_patched_moe_model_still_trains():
    models = [tiny_model("mixtral"), tiny_model("mixtral")]
    ctx2lora.patch(models[0])
    with torch.enable_grad():
        for model in models:
            model(**INPUTS, labels=INPUTS["input_ids"]).loss.backward()
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(ours.grad, stock.grad)


def test_groups_masked_with_zero_are_not_taken_for_ours(caplog):
    model = tiny_model("deepseek_v3", n_routed_experts=64)

    class ZeroMasked(type(router_of(model))):
        def forward(self, x):
            logits, weights, ids = super().forward(x)
            keys = (logits.sigmoid() + self.e_score_correction_bias).gather(1, ids)
            return logits, weights, torch.where(keys > 0, ids, 0)

    router_of(model).__class__ = ZeroMasked
    ctx2lora.patch(model)
    assert "ZeroMasked keeps its own routing" in caplog.text


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(12, 4, 2), (16, 2, 1), (256, 8, 4)])
def test_the_probe_tells_the_ways_of_scoring_groups_apart(experts, groups, top_groups):
    for hidden in range(16, 272, 16):
        sizes = {"n_routed_experts": experts, "n_group": groups, "topk_group": top_groups}
        config = DeepseekV3Config(hidden_size=hidden, num_experts_per_tok=3, **sizes)
        assert recognise(DeepseekV3TopkRouter(config)).rule.group_by_top2
