"""Our expert kernels as a core of SGLang's MoE runner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import (
    get_moe_a2a_backend,
    get_moe_runner_backend,
    resolve_moe_runner_backend,
)
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.lora.lora_moe_runners import get_is_capture_mode
from torch import Tensor

from ctx2lora.integrations.activation import refusal
from ctx2lora.integrations.seams import check_overrides, check_uses
from ctx2lora.integrations.sglang import uses
from ctx2lora.integrations.sglang.hooks import follow, replace
from ctx2lora_kernels import experts
from ctx2lora_kernels.core import Segments, choose_backend
from ctx2lora_kernels.lora import SlotArgs, fused_op, pair_args
from ctx2lora_kernels.moe import ExpertActivation, Hook

NAME = "ctx2lora"
Hooks = tuple[Hook, Hook]
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


class RunnerCore(DispatchMoeRunnerCore):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.no_combine or config.apply_router_weight_on_input:
            raise refusal("experts", "this model does not weigh and sum their outputs")
        self._activation = _read_activation(config)

    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(NAME)

    def run_from_dispatch(
        self,
        dispatch_output: Any,
        quant_info: Any,
        runner_config: Any,
        hooks: Hooks | None = None,
    ) -> Any:
        x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
        weights, scale = chosen.topk_weights, runner_config.routed_scaling_factor
        b13, b2 = quant_info.b13, quant_info.b2  # SGLang keeps these biases in float32
        after_up, after_down = hooks or (None, None)
        output = experts(
            x,
            chosen.topk_ids,
            weights if scale in (None, 1) else weights * scale,
            quant_info.w13_weight,
            quant_info.w2_weight,
            activation=self._activation,
            up_bias=None if b13 is None else b13.to(x.dtype),
            down_bias=None if b2 is None else b2.to(x.dtype),
            after_up=after_up,
            after_down=after_down,
        )
        # Some models read the result from the input.
        return StandardCombineInput(x.copy_(output) if runner_config.inplace else output)


def _read_activation(config: Any) -> ExpertActivation:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    is_clamped = None not in (alpha, limit) and config.gemm1_beta in (None, 1)
    if name == "silu" and config.is_gated and is_clamped:
        return partial(_clamped_swiglu, alpha, limit, config.gate_up_interleaved)
    if name not in _FUNCTIONS or (alpha, limit, config.swiglu_limit) != (None, None, None):
        raise refusal("experts", f"we do not have this model's form of the activation {name}")
    function = _FUNCTIONS[name]
    if not config.is_gated:
        return function

    def gated(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, 1)
        return function(gate) * up

    return "swiglu" if name == "silu" else gated


def _clamped_swiglu(alpha: float, limit: float, is_interleaved: bool, both: Tensor) -> Tensor:
    """The activation of gpt-oss."""
    gate, up = both.unflatten(1, (-1, 2)).unbind(2) if is_interleaved else both.chunk(2, 1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _lora_hooks(hidden_states: Tensor, lora_info: Any, topk_ids: Tensor) -> Hooks | None:
    """Hooks that add the experts' deltas. SGLang has folded the scales into their B."""
    lora, rank = lora_info, lora_info.max_lora_rank
    if rank == 0 or not (lora.has_active_lora or get_is_capture_mode()):
        return None
    ranks, local_experts = lora.lora_ranks.int(), lora.down_lora_a_weights.shape[1]
    tokens = SlotArgs(Segments(lora.token_lora_mapping), ranks, None, len(ranks))
    pairs = pair_args(tokens, topk_ids, local_experts)

    def hook(a: Tensor, b: Tensor) -> Hook:
        slices = [*a.split(rank, 2)], [*b.chunk(a.shape[2] // rank, 2)]
        return lambda y, x: fused_op(choose_backend(y), y, x, *slices, 0, pairs)

    after_up = hook(lora.gate_up_lora_a_weights, lora.gate_up_lora_b_weights)
    return after_up, hook(lora.down_lora_a_weights, lora.down_lora_b_weights)


def _create_runner(self: Any, layer: Any, moe_runner_config: Any) -> None:
    runner, exchange = get_moe_runner_backend(), get_moe_a2a_backend()
    if runner.value not in ("auto", "triton", NAME):
        raise refusal("experts", f"--moe-runner-backend is {runner.value}, and must be triton")
    if not exchange.is_none():
        raise refusal("experts", f"--moe-a2a-backend is {exchange.value}, and must be none")
    self.moe_runner_config = moe_runner_config
    self.runner = MoeRunner(resolve_moe_runner_backend(NAME), moe_runner_config)


def _quant_info(self: Any, layer: Any, runner_backend: Any) -> Any:
    return self.get_triton_quant_info(layer)


def _check_layer(_: None, layer: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(method := layer.quant_method, UnquantizedFusedMoEMethod):
        raise refusal("experts", f"they take only floats, and these use {type(method).__name__}")


def install() -> str:
    check_uses(uses.EXPERTS)
    check_overrides(RunnerCore)
    register_moe_runner_core(NAME, RunnerCore)
    # That method ignores the names that a plug-in registers.
    method = "layers.quantization.unquant.UnquantizedFusedMoEMethod"
    replace(f"{method}.create_moe_runner", _create_runner)
    replace(f"{method}.get_moe_quant_info", _quant_info)
    replace("lora.lora_moe_runners.build_lora_hooks", _lora_hooks)
    follow("layers.moe.fused_moe_triton.layer.FusedMoE.__init__", _check_layer)
    return "our kernels run the experts"
