"""Our expert kernels in vLLM's modular MoE layer, which routes and exchanges the tokens."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.activation import (
    MoEActivation,
    apply_moe_activation_supported,
)
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ctx2lora.integrations.activation import refusal
from ctx2lora.integrations.seams import check_overrides, check_parameters
from ctx2lora.integrations.vllm.expert_lora import ExpertDeltas
from ctx2lora_kernels import experts
from ctx2lora_kernels.expert_mlp import Hook

Shape = tuple[int, ...]
_STANDARD = modular_kernel.FusedMoEActivationFormat.Standard


class Ctx2LoraExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    @staticmethod
    def activation_format() -> Any:
        return _STANDARD

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: object, activation_key: object) -> bool:
        return weight_key is None and activation_key is None

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return bool(apply_moe_activation_supported(activation))

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """Those that hand over plain rows of tokens."""
        return not (
            moe_parallel_config.use_batched_activation_format
            or moe_parallel_config.use_moonep_kernels
            or moe_parallel_config.use_fi_nvl_two_sided_kernels
            or moe_parallel_config.use_fi_nvl_one_sided_kernels
        )

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int,
        expert_tokens_meta: object, activation: object,
    ) -> tuple[Shape, Shape, Shape]:  # fmt: skip
        return (0,), (0,), (M, K)

    def apply(
        self, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor,
        topk_ids: Tensor, activation: Any, global_num_experts: int, expert_map: Tensor | None,
        a1q_scale: None, a2_scale: None, workspace13: Tensor, workspace2: Tensor,
        expert_tokens_meta: object, apply_router_weight_on_input: bool,
    ) -> None:  # fmt: skip
        if apply_router_weight_on_input:  # which vLLM has done
            topk_weights = torch.ones_like(topk_weights)
        is_swiglu = activation == MoEActivation.SILU and self.activation_config.clamp_limit is None
        after_up, after_down = self._lora_hooks(topk_ids, expert_map, activation)
        result = experts(
            hidden_states,
            topk_ids,
            topk_weights,
            w1,
            w2,
            up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            activation="swiglu" if is_swiglu else partial(self._activated, activation),
            expert_map=expert_map,
            after_up=after_up,
            after_down=after_down,
        )
        output.copy_(result)

    def _activated(self, activation: Any, up: Tensor) -> Tensor:
        hidden = up.new_empty(len(up), self.adjust_N_for_activation(up.shape[1], activation))
        self.activation(activation, hidden, up)
        return hidden

    def _lora_hooks(
        self, topk_ids: Tensor, expert_map: Tensor | None, activation: Any
    ) -> tuple[Hook, Hook] | tuple[None, None]:
        lora = self._lora_context
        deltas = lora and ExpertDeltas.of(
            lora.punica_wrapper,
            lora.local_token_lora_mapping,
            lora.adapter_enabled,
            topk_ids,
            expert_map,
            lora.local_num_experts,
        )
        if deltas is None:
            return None, None

        def after_up(y: Tensor, x: Tensor) -> None:
            is_interleaved = lora.w13_num_slices == 2 and activation == MoEActivation.SWIGLUOAI
            halves = torch.zeros_like(y) if is_interleaved else y
            factors = lora.w13_lora_a_stacked, lora.w13_lora_b_stacked
            deltas.add_up(halves, x, *factors, lora.fully_sharded)
            if is_interleaved:
                y.unflatten(1, (-1, 2)).mT.add_(halves.unflatten(1, (2, -1)))

        def after_down(y: Tensor, x: Tensor) -> None:
            shard = lora.tp_rank if lora.fully_sharded else None
            deltas.add_down(y, x, lora.w2_lora_a_stacked, lora.w2_lora_b_stacked, shard)

        return after_up, after_down


def _select_backend(moe_config: Any) -> tuple[Any, type]:
    if moe_config.moe_backend != "auto":
        raise refusal("experts", f"--moe-backend asks for {moe_config.moe_backend}")
    ours = Ctx2LoraExperts
    is_supported, cause = ours.is_supported_config(ours, moe_config, None, None, _STANDARD)
    if not is_supported:
        raise refusal("experts", f"our {cause}")
    return UnquantizedMoeBackend.TRITON, ours  # the one that leaves the weights as they are


def install() -> str:
    check_overrides(Ctx2LoraExperts)
    check_parameters(unquantized_fused_moe_method.select_unquantized_moe_backend, ["moe_config"])
    choose = RoutedExperts._get_quant_method

    @wraps(choose)
    def get_quant_method(*args: Any, **kwargs: Any) -> Any:
        method = choose(*args, **kwargs)
        if getattr(method, "experts_cls", None) is not Ctx2LoraExperts:
            raise refusal(
                "experts", f"they take only floats, and these use {type(method).__name__}"
            )
        return method

    unquantized_fused_moe_method.select_unquantized_moe_backend = _select_backend
    RoutedExperts._get_quant_method = get_quant_method
    return "our kernels run the experts"
