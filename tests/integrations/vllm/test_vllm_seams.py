"""vLLM's real classes around ours, for what an engine on a CPU does not reach."""

import json
import re
from importlib.util import find_spec
from inspect import getsource, isroutine
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm import envs
from vllm.distributed.eplb import policy as policies
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from ctx2lora import Ctx2LoraError, placement
from ctx2lora.integrations.vllm import register
from ctx2lora.placement.plans.engine_flags import loading_flags

IDS = [7, 9, 4]  # of the adapter in each slot
RANK, WIDTH = 8, 16
MOE = "vllm.model_executor.layers.fused_moe"

pytestmark = pytest.mark.usefixtures("plugins")


@pytest.fixture
def wrapper(monkeypatch):
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    kind = resolve_obj_by_qualname(current_platform.get_punica_wrapper())
    assert kind.__module__.startswith("ctx2lora")
    return kind(32, max_batches=8, device="cpu", lora_config=SimpleNamespace(max_loras=len(IDS)))


def plan(wrapper, slots):
    ids = [0 if slot < 0 else IDS[slot] for slot in slots]
    wrapper.update_metadata(LoRAMapping(ids, ids, is_prefill=True), IDS, len(IDS), 100)


def factors(experts=1, outputs=WIDTH):
    return torch.randn(3, experts, RANK, WIDTH) / 4, torch.randn(3, experts, outputs, RANK) / 4


def delta(x, slots, a, b, experts=None):
    rows = zip(x.double(), slots, experts or [0] * len(x), strict=True)
    return torch.stack(
        [(s >= 0) * b[s, e].double() @ a[s, e].double() @ row for row, s, e in rows]
    ).float()


def traced_once(layer):
    """vLLM compiles a model with no guards, so it never traces it again."""
    drop = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    backend = torch._dynamo.lookup_backend("aot_eager")
    return torch.compile(
        layer, backend=lambda graph, inputs: backend(graph, inputs), fullgraph=True, options=drop
    )


def test_the_parts_are_in_the_key_of_the_compile_cache(monkeypatch):
    with_all = envs.compile_factors()
    monkeypatch.setenv("CTX2LORA_PLUGINS", "experts")
    assert envs.compile_factors() != with_all


def test_a_trace_of_a_bare_batch_serves_batches_with_adapters(wrapper):
    (a, b), (other_a, other_b) = factors(), factors(outputs=4)

    def layer(x):
        y = x.new_ones(x.shape[0], WIDTH + 4)
        wrapper.add_lora_linear(y, x, (a, other_a), (b, other_b), 1.0, (WIDTH, 4))
        return y

    compiled = traced_once(layer)
    for slots in ([-1] * 9, [2, -1, 0, 2, 1], [1], [-1, -1]):
        plan(wrapper, slots)
        torch._dynamo.maybe_mark_dynamic(x := torch.randn(len(slots), WIDTH), 0)
        expected = torch.cat([delta(x, slots, a, b), delta(x, slots, other_a, other_b)], 1)
        torch.testing.assert_close(compiled(x), 1 + expected)


def test_a_trace_of_grouped_lora_serves_other_batches(wrapper):
    a, b = factors(experts=2)

    def layer(x):
        y = torch.ones_like(x)
        wrapper.add_lora_grouped_linear(y, x, a, b)
        return y

    compiled = traced_once(layer)
    for slots in ([-1] * 5, [2, -1, 0]):
        plan(wrapper, slots)
        torch._dynamo.maybe_mark_dynamic(x := torch.randn(len(slots), 2, WIDTH), 0)
        by_head = [delta(x[:, head], slots, a, b, [head] * len(slots)) for head in range(2)]
        torch.testing.assert_close(compiled(x), 1 + torch.stack(by_head, 1))


@pytest.mark.parametrize("slots", [[1, -1, 0], [-1]])
def test_a_second_stream_gets_the_deltas_alone(wrapper, slots):
    (a, b), x = factors(), torch.randn(len(slots), WIDTH)
    plan(wrapper, slots)
    y = torch.full_like(x, torch.nan)
    wrapper.add_lora_linear(y, x, (a,), (b,), 1.0, (WIDTH,), add_inputs=False)
    torch.testing.assert_close(y, delta(x, slots, a, b))


def test_a_saved_classifier_replaces_the_models_own(wrapper):
    weight, bias, x = torch.randn(3, 1, 5, WIDTH), torch.randn(3, 5), torch.randn(3, WIDTH)
    plan(wrapper, [2, -1, 0])
    y = torch.ones(3, 5)
    wrapper.apply_lora_full_linear(y, x, weight, bias, torch.tensor([False, True, True]))
    torch.testing.assert_close(y[0], weight[2, 0] @ x[0] + bias[2])
    assert (y[1:] == 1).all()


def test_vllms_own_experts_get_their_deltas_from_our_wrapper(wrapper):
    slots, ids = [1, -1, 0, 2], torch.tensor([[0, 3], [1, 2], [3, 2], [1, 0]])
    expert_map, enabled = torch.tensor([1, -1, 2, 0]), torch.tensor([1, 1, 0, 0], dtype=torch.int32)
    gate, up, down = factors(3), factors(3), factors(3)
    context = MoELoRAContext(
        *zip(gate, up, strict=True), *zip(down), enabled, 3, 2, 2, False, 0, 1, 3, wrapper, False
    )
    stock = LoRAExpertsMixin()
    stock.moe_config = SimpleNamespace(activation=MoEActivation.SILU)
    plan(wrapper, slots)
    x, hidden, weights = torch.randn(4, WIDTH), torch.randn(8, WIDTH), torch.rand(4, 2)
    first, second = torch.zeros(4, 2, 2 * WIDTH), torch.zeros(4, 2, WIDTH)
    common = {"topk_weights": weights, "w1": None, "w2": None, "num_tokens": 4, "top_k_num": 2}
    handed = stock.apply_w13_lora(
        context, y=first, x=x, topk_ids=ids, expert_map=expert_map, **common
    )
    names = "sorted_token_ids_lora expert_ids_lora num_tokens_post_padded_lora token_lora_mapping"
    handed = dict(zip(names.split(), handed, strict=True))
    stock.apply_w2_lora(context, y=second, x=hidden, **handed, **common)

    local = expert_map[ids].flatten().tolist()
    pairs = [
        slots[i // 2] if e >= 0 and enabled[slots[i // 2]] else -1 for i, e in enumerate(local)
    ]
    halves = [delta(x.repeat_interleave(2, 0), pairs, *own, local) for own in (gate, up)]
    torch.testing.assert_close(first.flatten(0, 1), torch.cat(halves, 1))
    expected = weights.view(-1, 1) * delta(hidden, pairs, *down, local)
    torch.testing.assert_close(second.flatten(0, 1), expected)


def test_our_wrapper_has_all_that_vllm_asks_of_a_wrapper(wrapper):
    """The base class has methods that are not abstract and yet only raise."""
    files = Path(vllm.__file__).parent.rglob("*.py")
    text = "".join(file.read_text() for file in files if "punica_wrapper" not in file.parts)
    names = set(re.findall(r"\.punica_wrapper\.(?!punica_)(\w+)", text))
    assert {"add_lora_linear", "token_mapping_meta"} <= names
    found = {name: getattr(wrapper, name) for name in names}
    methods = {name: getsource(each) for name, each in found.items() if isroutine(each)}
    assert [name for name, code in methods.items() if "raise NotImplementedError" in code] == []


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("lora", "vllm.lora.punica_wrapper.PunicaWrapperBase._select_full_linear_output"),
        ("lora", "vllm.lora.model_manager.LoRAModelManager.get_adapter"),
        ("experts", f"{MOE}.config.FusedMoEParallelConfig.use_moonep_kernels"),
        ("experts", f"{MOE}.modular_kernel.FusedMoEExperts._supports_no_act_and_mul"),
    ],
)
def test_a_name_that_has_gone_stops_the_start(part, name, monkeypatch):
    monkeypatch.setenv("CTX2LORA_PLUGINS", part)
    monkeypatch.delattr(name)
    with pytest.raises(Ctx2LoraError, match=f"no longer has {name.rpartition('.')[2]}"):
        register()


def test_a_private_method_with_other_parameters_stops_the_start(monkeypatch):
    monkeypatch.setattr(PunicaWrapperBase, "_select_full_linear_output", lambda self, y: y)
    with pytest.raises(Ctx2LoraError, match=r"_select_full_linear_output takes \(y\)"):
        register()


def test_the_policy_balances_with_few_moves():
    load = torch.ones(2, 16, dtype=torch.int32)
    load[0, :2] = 4  # on the first of 4 GPUs
    old, policy = torch.arange(16).repeat(2, 1), policies.EPLB_POLICIES["default"]
    if find_spec("vllm.distributed.eplb.policy_process"):
        from vllm.distributed.eplb.policy.abstract import EplbStats
        from vllm.distributed.eplb.policy_process import EplbPolicyProcess

        stats = EplbStats(load, num_replicas=16, num_groups=1, num_nodes=1, num_gpus=4)
        new = EplbPolicyProcess(policy()).rebalance_experts(stats, old)
    else:
        new = policy.rebalance_experts(load, 16, 1, 1, 4, old)
    assert torch.equal(new.sort().values, old)
    assert load.gather(1, new).view(2, 4, 4).sum(2).amax(1).tolist() == [7, 4]
    assert (new != old).sum(1).tolist() == [2, 0]


@pytest.mark.skipif(
    not find_spec("vllm.distributed.eplb.initial_placement"), reason="vLLM reads plans from 0.36 on"
)
def test_vllm_loads_our_plan_by_the_flags_that_we_print(tmp_path):
    from vllm.config import EPLBConfig, ParallelConfig
    from vllm.distributed.eplb import initial_placement
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    config = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "n_routed_experts": 6}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    counts = [[0] * 6, [9, 1, 1, 2, 3, 4], [1, 1, 9, 8, 1, 1], [0] * 6]
    (tmp_path / "counts.json").write_text(json.dumps({"logical_count": counts}))
    made = placement.plan(
        placement.Trace.load(tmp_path / "counts.json", model=tmp_path), 2, slots=8
    )
    made.save(path := str(tmp_path / "plan.npz"), "vllm")

    flags = loading_flags("vllm", 2, 2, "even", path).split()
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    assert (parsed.enable_eplb, parsed.enable_expert_parallel) == (True, True)
    assert parsed.eplb_config == EPLBConfig(initial_placement=path, rebalance=False)
    parallel = ParallelConfig()  # a CPU refuses EPLB when the config is made
    vars(parallel).update(enable_eplb=True, tensor_parallel_size=2, eplb_config=parsed.eplb_config)
    parallel.compute_eplb_num_redundant_experts(6)
    assert parallel.eplb_config.num_redundant_experts == 2
    rows = [initial_placement.load(path).row(layer, 6, 8, 2).tolist() for layer in (1, 2, 3)]
    assert rows == [*made.layout.tolist(), [0, 1, 2, 3, 4, 5, 0, 1]]

    shipped = initial_placement.load(initial_placement.resolve("expert_plan_S49.npz"))
    ours = placement.Plan.load(shipped.path)
    assert ours.gpus == shipped.world
    assert ours.layout.tolist() == [shipped.layers[layer].tolist() for layer in ours.layers]
