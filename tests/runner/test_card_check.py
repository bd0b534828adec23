"""The runner's check before its first answer on a GPU, with faults planted in the kernels."""

import re

import pytest
import torch
from engine_cases import Served
from kernel_cases import device_for
from tiny_models import tiny_model

from ctx2lora import Ctx2LoraError, Engine, MultiLoraModel
from ctx2lora_kernels.core import tuning_table
from ctx2lora_kernels.step import program as ops
from ctx2lora_kernels.testing import StepCase, StepProblem, random_packed

jit = pytest.importorskip("triton.runtime.jit")
gpu = pytest.importorskip("ctx2lora_kernels.step.gpu")
witness = pytest.importorskip("ctx2lora_kernels.testing.witness")

pytestmark = [pytest.mark.slow, pytest.mark.card_check]

DEVICE = device_for("triton")
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
LAYER = "model.layers.0"


@pytest.fixture(autouse=True)
def _on_triton(monkeypatch):
    monkeypatch.setattr("ctx2lora_kernels.core.backends._FORCED", "triton")


@pytest.fixture
def plant(monkeypatch):
    """Runs `fault` on a kernel's arguments after each of its launches."""

    def plant(kernel_name, fault):
        launcher = jit.KernelInterface.__getitem__

        def with_fault(kernel, grid):
            def launch(*args, **kwargs):
                launcher(kernel, grid)(*args, **kwargs)
                if kernel.fn.__name__ == kernel_name:
                    fault(kwargs)

            return launch

        monkeypatch.setattr(jit.KernelInterface, "__getitem__", with_fault)

    return plant


def wrapped(architecture="llama", dtype=torch.float32, **options):
    return MultiLoraModel(tiny_model(architecture, dtype, **SMALL | options).to(DEVICE))


def raising(error):
    def fault(_):
        raise error

    return fault


def test_a_sound_runner_is_checked_once_and_nothing_else_changes(plant):
    """The embedding has an outlier, and all the router's scores tie."""
    model, steps = wrapped("qwen3_moe", torch.bfloat16, num_experts=3), []
    model.model.get_input_embeddings().weight.data[:, 3] *= 1e4
    model.model.model.layers[0].mlp.gate.weight.data[:] = 0.1
    plant("embed_norm_kernel", steps.append)
    state = torch.get_rng_state()
    runner, checked_steps = model.runner_choice.get(), len(steps)
    assert not isinstance(runner, str)
    assert model.runner_choice.get() is runner
    assert len(steps) == checked_steps >= 2
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(arena.factors.numel() for arena in model.runtime.pool._arenas)


def test_a_wrong_kernel_is_named_and_the_patched_layers_answer(plant, tmp_path):
    """Only one value of one token is wrong."""
    plant("gated_activation_kernel", lambda arguments: arguments["out_ptr"][1, 5].add_(0.5))
    served = Served(tmp_path, recipes=[{}], device=DEVICE, **SMALL)
    message = f"the op Multiply after {LAYER}.mlp.up_proj is off by .* when it is launched$"
    with pytest.warns(UserWarning, match=message):
        engine = Engine(served.model)
    assert re.match(f"patched layers.*{message}", engine.path)
    served.check(engine, [[5, 6]], ["a"], 1)


FAULTS = {
    f"the op Store after {LAYER}.self_attn.v_proj is not finite": (
        "rope_and_store_kernel",
        lambda arguments: arguments["cache_ptr"][:, :, 1].fill_(torch.nan),
    ),
    f"fails when it is launched, at the op Add after {LAYER}.self_attn.o_proj .*no such tile": (
        "add_norm_kernel",
        raising(RuntimeError("no such tile")),
    ),
}


@pytest.mark.parametrize("message", FAULTS, ids=["a wrong write", "no launch"])
def test_the_message_names_the_op_and_the_tuning_table(message, plant, monkeypatch):
    plant(*FAULTS[message])
    table = tuning_table.Table({"a key": ()}, "1 measured choices from card.json")
    monkeypatch.setattr("ctx2lora.runner.card_check.table_for", lambda card: table)
    monkeypatch.setattr("ctx2lora.runner.card_check._Checks.patched_layers", lambda self: None)
    with pytest.warns(UserWarning, match=f"{message}.*a candidate.*card.json"):
        assert "failed its check" in wrapped().runner_choice.get()


def test_a_wrong_lora_kernel_stops_every_call(plant):
    """The patched layers share the shrink."""
    plant("shrink_kernel", lambda arguments: arguments["args"].shrunk_ptr.mul_(1.1))
    model, product = wrapped(), f"the product of {LAYER}.self_attn.q_proj is off by"
    message = f"wrong on this GPU: {product}.*, and on the patched layers {product}"
    with pytest.raises(Ctx2LoraError, match=message):
        model.generate(torch.tensor([[5]], device=DEVICE), max_new_tokens=1)
    with pytest.raises(Ctx2LoraError, match=message):
        Engine(model)


def test_a_wrong_packed_product_stops_the_call(plant):
    base = tiny_model("llama", **SMALL).to(DEVICE)
    query = base.model.layers[0].self_attn.q_proj
    packed = random_packed("Q4_0", query.weight.shape, torch.float32, DEVICE)
    query.weight = torch.nn.Parameter(packed, requires_grad=False)
    plant("matmul_kernel", lambda arguments: arguments["product"].sums_ptr.mul_(1.1))
    with pytest.raises(Ctx2LoraError, match=f"on the patched layers the product of {LAYER}"):
        MultiLoraModel(base).runner_choice.get()


def test_running_out_of_memory_is_no_verdict(plant):
    plant("embed_norm_kernel", raising(torch.OutOfMemoryError("CUDA out of memory")))
    model = wrapped()
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            model.runner_choice.get()


def test_only_the_first_layer_of_each_kind_is_compared():
    def samples(**changes):
        program = StepProblem(StepCase(**changes), torch.float16, "meta").program
        return len(witness.Witness(gpu.GpuProgram(program)).samples)

    assert samples(layers=2) == samples(layers=9) < samples(layers=9, window=4)


@pytest.mark.parametrize(("flips", "agrees"), [(1, True), (2, False)])
def test_one_token_may_be_routed_otherwise(flips, agrees):
    program = StepProblem(StepCase(experts=3, top_k=1), torch.float16, "meta").program
    route = next(op for op in program.ops if isinstance(op, ops.Route))
    expected = torch.tensor([[0.5, 0]] * 4)
    ours = expected.clone()
    ours[:flips, 1] = 2
    assert (witness.value_error(route, ours, expected, torch.float16) == 0) == agrees
