"""SGLang's real loader, layers and runner around our parts. SGLang itself needs a GPU."""

import os
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from sglang.srt.eplb import eplb_algorithms
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.lora import layers
from sglang.srt.lora.backend.lora_registry import get_backend_from_name
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins import load_plugins

from ctx2lora import Ctx2LoraError

RANKS, SCALES = [0, 8, 3], [0.0, 2.0, 0.5]  # slot 0 is for requests with no adapter
RANK, WIDTH, EXPERTS = 8, 16, 3


@pytest.fixture(scope="module", autouse=True)
def _plugins():
    os.environ["CTX2LORA_PLUGINS"] = "lora,experts,placement"
    load_plugins()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_pinned_memory(monkeypatch):
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *a, pin_memory=False, **k: tensor(*a, **k))


@pytest.fixture
def backend():
    return get_backend_from_name("csgmv")(max_device_loras=3, device="cpu", server_args=None)


def prepare(backend, slots, lengths=None, in_graph=False):
    """Returns each token's slot."""
    batch = SimpleNamespace(batch_size=len(slots), forward_mode=ForwardMode.DECODE)
    if lengths:
        batch.forward_mode, batch.extend_num_tokens = ForwardMode.EXTEND, sum(lengths)
        batch.extend_seq_lens_cpu, batch.extend_seq_lens = lengths, torch.tensor(lengths).int()
        batch.is_prefill_only = batch.return_logprob = False
    graphs = in_graph and not lengths, in_graph and bool(lengths)
    backend.prepare_lora_batch(batch, slots, RANKS, SCALES, *graphs)
    backend.batch_info.has_active_lora = True
    return [s for s, n in zip(slots, lengths or [1] * len(slots), strict=True) for _ in range(n)]


def factors(widths, *experts):
    """Whatever lies past a slot's rank is NaN."""
    a = torch.randn(3, *experts, len(widths), RANK, WIDTH) / 4
    b = torch.randn(3, *experts, sum(widths), RANK) / 4
    for slot, rank in enumerate(RANKS):
        a[slot, ..., rank:, :] = b[slot, ..., rank:] = torch.nan
    return a.flatten(-3, -2), b


def delta(x, slot, a, b, widths):
    ends, rank = [0, *torch.tensor(widths).cumsum(0)], RANKS[slot]
    slices = zip(a.double().split(RANK), pairwise(ends), strict=True)
    return torch.cat([b[i:j, :rank].double() @ own[:rank] @ x.double() for own, (i, j) in slices])


def linear(kind, backend, widths):
    """The layer, and what it must give."""
    base, (a, b) = torch.nn.Linear(WIDTH, sum(widths)).requires_grad_(False), factors(widths)
    vars(base).update(
        quant_method=SimpleNamespace(apply=lambda own, x, bias: F.linear(x, own.weight, bias)),
        output_partition_sizes=widths, q_proj_shard_size=widths[0], kv_proj_shard_size=widths[-1],
        skip_bias_add=False, gather_output=False, embedding_dim=WIDTH, org_vocab_size=widths[0],
    )  # fmt: skip
    layer = kind(base, backend)
    layer.set_lora_info(a, b)

    def expected(x, slots):
        rows = zip(x, slots, strict=True)
        deltas = [SCALES[s] * delta(row, s, a[s], b[s], widths) for row, s in rows]
        return base(x) + torch.stack(deltas).float()

    return layer, expected


@pytest.mark.parametrize("lengths", [None, [3, 1, 20, 2]], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("kind", "widths"),
    [(layers.ColumnParallelLinearWithLoRA, [24]), (layers.QKVParallelLinearWithLoRA, [16, 4, 4])],
)
def test_linear_layers(backend, kind, widths, lengths):
    layer, expected = linear(kind, backend, widths)
    slots = prepare(backend, [2, 0, 1, 2], lengths)
    x = torch.randn(len(slots), WIDTH)
    torch.testing.assert_close(layer(x)[0], expected(x, slots))
    torch.testing.assert_close(layer.apply_lora(layer.base_layer(x), x), expected(x, slots))


def test_a_row_layer_reduces_between_shrink_and_expand(backend):
    """Two ranks that hold the same numbers."""
    layer, expected = linear(layers.ColumnParallelLinearWithLoRA, backend, [24])
    slots, x = prepare(backend, [1, 0, 2]), torch.randn(3, WIDTH)
    output = backend.forward_with_base(
        layer, x, lambda: layer.base_layer(x), layer.lora_a, layer.lora_b, None, (0, 24),
        all_reduce=lambda own: 2 * own,
    )  # fmt: skip
    torch.testing.assert_close(output, 2 * expected(x, slots))


def test_the_head_sees_each_requests_last_token(backend):
    layer, expected = linear(layers.ParallelLMHeadWithLoRA, backend, [40])
    prepare(backend, [2, 0, 1], [3, 1, 20])
    x = torch.randn(3, WIDTH)
    torch.testing.assert_close(layer(x), expected(x, [2, 0, 1]))


@pytest.mark.parametrize("steps", [(None, None), ([2, 2, 2, 2], [1, 4])], ids=["decode", "prefill"])
def test_a_graphs_table_stays_where_it_is(backend, steps):
    layer, expected = linear(layers.ColumnParallelLinearWithLoRA, backend, [24])
    backend.init_decode_cuda_graph_batch_info(8, 1)
    backend.init_prefill_cuda_graph_batch_info(8, 4)
    x, tables = torch.randn(8, WIDTH), []
    for requests, lengths in zip(([1, 1, 1, 1], [2, 1]), steps, strict=True):
        slots = prepare(backend, requests, lengths, in_graph=True)
        tables.append(backend.batch_info.slot_table)
        torch.testing.assert_close(layer(x)[0], expected(x, slots + [0] * (8 - len(slots))))
    assert tables[0] is tables[1]


def test_another_lora_backend_is_refused():
    with pytest.raises(Ctx2LoraError, match="--lora-backend asks for torch_native"):
        get_backend_from_name("torch_native")


def swiglu(both):
    return F.silu(both[:WIDTH]) * both[WIDTH:]


def gpt_oss(both):
    gate, up = both[::2].clamp(max=1), both[1::2].clamp(-1, 1)
    return gate * (1.7 * gate).sigmoid() * (up + 1)


ACTIVATIONS = {
    "swiglu": ({}, swiglu),
    "geglu": ({"activation": "gelu"}, lambda both: F.gelu(both[:WIDTH]) * both[WIDTH:]),
    "gpt-oss": ({"gemm1_alpha": 1.7, "gemm1_clamp_limit": 1.0}, gpt_oss),
}


def moe_layer(**options):
    method, config = UnquantizedFusedMoEMethod(), MoeRunnerConfig(**options)
    layer = torch.nn.Module()
    layer.w13_weight = torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 4
    layer.w2_weight = torch.randn(EXPERTS, WIDTH, WIDTH) / 4
    method.create_moe_runner(layer, config)
    dispatcher = SimpleNamespace(
        dispatch=lambda hidden_states, topk_output: StandardDispatchOutput(
            hidden_states, None, topk_output
        ),
        combine=lambda combine_input: combine_input.hidden_states,
    )
    vars(layer).update(
        quant_method=method, runner=method.runner, moe_runner_config=config, dispatcher=dispatcher,
        num_experts=EXPERTS, num_local_experts=EXPERTS, intermediate_size_per_partition=WIDTH,
        moe_tp_size=1, moe_tp_rank=0, should_fuse_routed_scaling_factor_in_topk=False,
    )  # fmt: skip
    return layer


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_experts(backend, activation, has_lora):
    options, function = ACTIVATIONS[activation]
    layer, x = moe_layer(routed_scaling_factor=2.5, **options), torch.randn(4, WIDTH)
    ids = torch.tensor([[0, 2], [1, -1], [2, 1], [-1, 0]]).int()  # -1 is on another rank
    chosen = StandardTopKOutput(torch.rand(4, 2), ids, None)
    halves = [2 * WIDTH] if activation == "gpt-oss" else [WIDTH, WIDTH]
    up, down = factors(halves, EXPERTS), factors([WIDTH], EXPERTS)
    if has_lora:
        adapted = layers.FusedMoEWithLoRA(layer, backend)
        adapted.set_lora_info(*up, *down)
        slots = prepare(backend, [1, 0, 2], [2, 1, 1])
        output = adapted(x, chosen)
    else:
        slots, dispatched = [0] * 4, layer.dispatcher.dispatch(x.clone(), chosen)
        output = layer.quant_method.forward_cuda(layer, dispatched).hidden_states

    expected = torch.zeros(4, WIDTH)
    for token, choice in (ids >= 0).nonzero():
        s, e = slots[token], ids[token, choice]
        own = layer.w13_weight[e] @ x[token] + delta(x[token], s, *(f[s, e] for f in up), halves)
        own = function(own).float()
        own = layer.w2_weight[e] @ own + delta(own, s, *(f[s, e] for f in down), [WIDTH])
        expected[token] += 2.5 * chosen.topk_weights[token, choice] * own
    torch.testing.assert_close(output, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "situ"},
        {"swiglu_limit": 7.0},
        {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 1.0, "gemm1_beta": 2.0},
        {"no_combine": True},
    ],
)
def test_experts_that_we_cannot_compute_are_refused(options):
    with pytest.raises(Ctx2LoraError, match="Take experts out of CTX2LORA_PLUGINS"):
        moe_layer(**options)


def balanced(steps, algorithm):
    return eplb_algorithms.rebalance_experts(
        tokens_per_expert=steps, num_physical_experts=4, num_local_physical_experts=2,
        num_groups=None, num_nodes=1, algorithm=eplb_algorithms.EplbAlgorithm[algorithm],
    )  # fmt: skip


@pytest.mark.parametrize("partner", [1, 2, 3])
def test_the_balancer_parts_experts_that_are_busy_in_the_same_steps(partner):
    together = torch.zeros(4, dtype=torch.int32).index_fill(0, torch.tensor([0, partner]), 10)
    steps = torch.stack([together, 10 - together] * 20 + [0 * together] * 9)[:, None]
    phy2log, log2phy, logcnt = balanced(steps, "deepseek")
    assert together[phy2log].view(2, 2).sum(1).tolist() == [10, 10]
    assert phy2log[0, log2phy[0, :, 0]].tolist() == [0, 1, 2, 3]
    assert logcnt.tolist() == [[1] * 4]


def test_a_balancer_for_failed_ranks_is_refused():
    with pytest.raises(Ctx2LoraError, match="elasticity_aware"):
        balanced(torch.ones(1, 1, 4), "elasticity_aware")
