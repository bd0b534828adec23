"""vLLM's real layers, wrapped by its real adapter manager, against float64. No engine runs."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from vllm import distributed
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.config.lora import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.lora import layers as lora_layers
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models import SupportsLoRA
from vllm.platforms import current_platform

from ctx2lora import Ctx2LoraError
from ctx2lora.integrations.vllm.experts import Ctx2LoraExperts

WIDTH, VOCABULARY, MAX_RANK = 32, 64, 16
EXPERTS, EXPERT_WIDTH, TOP_K = 4, 24, 2
RANKS = {1: 3, 2: 16, 3: 8}  # by adapter id. There are two slots, and 0 is no adapter.
# The third batch puts an adapter of a higher rank into a slot that was used.
BATCHES = [[1, 0, 3, 3, 1], [0, 0], [2, 3, 0, 2], [2]]


@pytest.fixture(scope="module", autouse=True)
def _one_rank(plugins, tmp_path_factory):
    meeting_place = tmp_path_factory.mktemp("group") / "store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        # This prepares a whole engine, and asks for kernels that the CUDA wheels lack.
        patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            distributed.init_distributed_environment(1, 0, f"file://{meeting_place}", 0, "gloo")
            distributed.initialize_model_parallel(1)
        yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def config():
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.lora_config = LoRAConfig(
        max_lora_rank=MAX_RANK, max_loras=2, max_cpu_loras=len(RANKS), lora_dtype=torch.float32
    )
    with set_current_vllm_config(config), torch.no_grad():
        yield config


class Model(torch.nn.Module, SupportsLoRA):
    packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}  # noqa: RUF012
    embedding_modules = {"embed_tokens": "input_embeddings", "lm_head": "output_embeddings"}  # noqa: RUF012

    def __init__(self, **layers):
        super().__init__()
        self.config = SimpleNamespace(architectures=["Model"])
        for name, layer in layers.items():
            self.add_module(name, layer)
        for parameter in self.parameters():
            parameter.normal_(std=0.2)


class Adapted:
    """Gives the model an adapter of each rank, on the modules that `shapes` lists as (out, in)."""

    def __init__(self, model, config, shapes):
        self.manager = LRUCacheLoRAModelManager(
            model, 8, 32, VOCABULARY, config.lora_config, torch.device("cpu"), config
        )
        self._deltas = {0: {name: torch.zeros(shape).double() for name, shape in shapes.items()}}
        for lora_id, rank in RANKS.items():
            self._deltas[lora_id], loras = {}, {}
            for name, (outputs, inputs) in shapes.items():
                a, b = torch.randn(rank, inputs) / 4, torch.randn(outputs, rank) / 4
                self._deltas[lora_id][name] = 2 / rank * b.double() @ a.double()
                loras[name] = LoRALayerWeights(name, rank, 2, a, b)
            self.manager.add_adapter(LoRAModel(lora_id, rank, loras))

    def batches(self):
        """Plans each batch as vLLM's worker does, and yields the adapter id of each token."""
        for ids in BATCHES:
            for lora_id in set(ids) - {0}:
                self.manager.activate_adapter(lora_id)
            self.manager.set_adapter_mapping(lora_layers.LoRAMapping(ids, ids, is_prefill=True))
            yield ids

    def deltas(self, ids, *names):
        """Each token's change to the weights of those modules, one below the other."""
        return torch.stack([torch.cat([self._deltas[i][name] for name in names]) for i in ids])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-5)


def loaded(layer):
    layer.quant_method.process_weights_after_loading(layer)


def test_linear_layers(config):
    model = Model(
        qkv_proj=linear.QKVParallelLinear(WIDTH, 8, 4, 2, bias=False),
        o_proj=linear.RowParallelLinear(WIDTH, 40, bias=False),
    )
    weights = {name: layer.weight.double() for name, layer in model.named_children()}
    for layer in model.children():
        layer.cpu_linear = F.linear
    outputs = {"q_proj": 32, "k_proj": 16, "v_proj": 16, "o_proj": 40}
    adapted = Adapted(model, config, {name: (size, WIDTH) for name, size in outputs.items()})
    for ids in adapted.batches():
        x = torch.randn(len(ids), WIDTH)
        for name, weight in weights.items():
            deltas = adapted.deltas(ids, *Model.packed_modules_mapping.get(name, [name]))
            expected = torch.einsum("toi,ti->to", weight + deltas, x.double())
            assert_close(getattr(model, name)(x)[0], expected)


def test_the_embedding_and_the_logits(config):
    config.lora_config.target_modules = ["embed_tokens", "lm_head"]
    model = Model(
        embed_tokens=VocabParallelEmbedding(VOCABULARY, WIDTH),
        lm_head=ParallelLMHead(VOCABULARY, WIDTH),
        logits_processor=LogitsProcessor(VOCABULARY),
    )
    table, head = model.embed_tokens.weight.double(), model.lm_head.weight.double()
    model.lm_head.cpu_linear = F.linear
    shapes = {"embed_tokens": (WIDTH, VOCABULARY), "lm_head": (VOCABULARY, WIDTH)}
    adapted = Adapted(model, config, shapes)
    for ids in adapted.batches():
        tokens, x = torch.randint(VOCABULARY, (len(ids),)), torch.randn(len(ids), WIDTH)
        rows = adapted.deltas(ids, "embed_tokens")[range(len(ids)), :, tokens]
        assert_close(model.embed_tokens(tokens), table[tokens] + rows)
        expected = torch.einsum("toi,ti->to", head + adapted.deltas(ids, "lm_head"), x.double())
        assert_close(model.logits_processor(model.lm_head, x), expected)


@pytest.mark.skipif(not hasattr(lora_layers, "MLAKVBProjWithLoRA"), reason="vLLM 0.32 lacks it")
@pytest.mark.parametrize("padding", [0, 8], ids=["a dense output", "a slice of a wider one"])
def test_mla_decode_adapts_its_absorbed_projections(config, padding):
    """MLA multiplies each head's query by its keys' weights, and its output by its values'."""
    heads, key_width, value_width = 3, 8, 12
    outputs = heads * (key_width + value_width)
    model = Model(kv_b_proj=linear.ColumnParallelLinear(WIDTH, outputs, bias=False))
    model.kv_b_proj.is_mla_kv_b_proj = True
    adapted = Adapted(model, config, {"kv_b_proj": (outputs, WIDTH)})
    for ids in adapted.batches():
        ids = ids[:3]  # Tokens in decode come first, and the others take another path.
        by_head = adapted.deltas(ids, "kv_b_proj").unflatten(1, (heads, -1))
        of_keys, of_values = by_head.split([key_width, value_width], 2)
        for is_query, deltas in ((True, of_keys.mT), (False, of_values)):
            out_width, in_width = deltas.shape[2:]
            x = torch.randn(heads, len(ids), in_width)
            whole = torch.randn(len(ids), heads, out_width + padding)
            expected = whole.double()
            expected[..., :out_width] += torch.einsum("thoi,hti->tho", deltas, x.double())
            model.kv_b_proj.apply_mla_absorbed_kv_b_lora(
                x, whole[..., :out_width], qk_nope_head_dim=key_width, is_query=is_query
            )
            assert_close(whole, expected)


def route(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.softmax(1).topk(topk)
    return weights, ids.int()


def moe_layer(**options):
    return FusedMoEFactory(
        EXPERTS, TOP_K, WIDTH, EXPERT_WIDTH, custom_routing_function=route, prefix="mlp.experts",
        **options,
    )  # fmt: skip


class MoeModel(Model):
    def get_expert_mapping(self):
        names = ("gate_proj", "down_proj", "up_proj")
        return [("", f"experts.{e}.{name}.", e, "") for e in range(EXPERTS) for name in names]


def expected_of_experts(layer, x, logits, deltas_of):
    """`deltas_of(name)` is [tokens, out, in]."""
    out, x = torch.zeros_like(x).double(), x.double()
    weights, ids = route(x, logits.double(), TOP_K, False)
    up_bias = getattr(layer, "w13_bias", torch.zeros(EXPERTS, 1))
    down_bias = getattr(layer, "w2_bias", torch.zeros(EXPERTS, 1))
    for e in range(EXPERTS):
        names = [f"mlp.experts.{e}.{name}_proj" for name in ("gate", "up", "down")]
        both = (layer.w13_weight[e] + deltas_of(*names[:2])).double() @ x[:, :, None]
        gate, up = (both + up_bias[e, :, None]).chunk(2, 1)
        own = (layer.w2_weight[e] + deltas_of(names[2])).double() @ (F.silu(gate) * up)
        out += (weights * (ids == e)).sum(1, keepdim=True) * (own[..., 0] + down_bias[e])
    return out


@pytest.mark.parametrize("has_lora", [False, True], ids=["bare", "adapted"])
@pytest.mark.parametrize("has_bias", [False, True], ids=["no biases", "biases"])
def test_experts(config, has_bias, has_lora):
    if not has_lora:
        config.lora_config = None
    model = MoeModel(mlp=torch.nn.ModuleDict({"experts": moe_layer(has_bias=has_bias)}))
    layer = model.mlp.experts.routed_experts
    loaded(layer)
    assert isinstance(layer.quant_method.moe_kernel.fused_experts, Ctx2LoraExperts)

    def check(tokens, deltas_of):
        x, logits = torch.randn(tokens, WIDTH), torch.randn(tokens, EXPERTS)
        expected = expected_of_experts(layer, x, logits, deltas_of)
        with set_forward_context(None, config, num_tokens=tokens):
            assert_close(model.mlp.experts(x, logits), expected)

    if not has_lora:
        check(5, lambda *names: 0)
        return
    shapes = {"gate": (EXPERT_WIDTH, WIDTH), "up": (EXPERT_WIDTH, WIDTH)}
    shapes["down"] = WIDTH, EXPERT_WIDTH
    shapes = {f"mlp.experts.{e}.{n}_proj": s for e in range(EXPERTS) for n, s in shapes.items()}
    adapted = Adapted(model, config, shapes)
    for ids in adapted.batches():
        check(len(ids), lambda *names, ids=ids: adapted.deltas(ids, *names))


def test_another_expert_backend_is_refused(config):
    config.kernel_config.moe_backend = "triton"
    with pytest.raises(Ctx2LoraError, match="--moe-backend asks for triton"):
        moe_layer()


def test_an_exchange_that_groups_tokens_by_expert_is_refused(config):
    moe_config = moe_layer().moe_config
    parallel = moe_config.moe_parallel_config
    parallel.dp_size, parallel.use_ep, parallel.all2all_backend = 2, True, "deepep_low_latency"
    with pytest.raises(Ctx2LoraError, match=r"batched_experts.* activation format"):
        UnquantizedFusedMoEMethod(moe_config)


def test_experts_that_never_ask_for_our_kernels_are_refused(config):
    class WithItsOwnKernels(RoutedExperts):
        def _get_quant_method(self, *args):
            method = super()._get_quant_method(*args)
            method.experts_cls = object
            return method

    with pytest.raises(Ctx2LoraError, match="they take only plain floats"):
        moe_layer(routed_experts_cls=WithItsOwnKernels)


def test_a_model_that_finishes_each_experts_output_itself_is_refused(config):
    layer = moe_layer().routed_experts
    loaded(layer)
    with pytest.raises(Ctx2LoraError, match="changes each expert's output"):
        layer.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
