"""Our expert kernels in vLLM's modular MoE layer, which routes and exchanges the tokens."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.activation import (
    MoEActivation,
    apply_moe_activation_supported,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ctx2lora.integrations.activation import refusal
from ctx2lora.integrations.seams import check_overrides, check_parameters, check_uses
from ctx2lora.integrations.vllm import uses
from ctx2lora.integrations.vllm.expert_lora import ExpertDeltas
from ctx2lora_kernels import experts
from ctx2lora_kernels.moe import Hook

Shape = tuple[int, ...]
_CONFIG_HAS_FORMAT = hasattr(FusedMoEConfig, "activation_format")  # from vLLM 0.35 on


class Ctx2LoraExperts(LoRAExpertsMixin, FusedMoEExpertsModular):
    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: object, activation_key: object) -> bool:
        return weight_key is None and activation_key is None

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return bool(apply_moe_activation_supported(activation))

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """These all-to-all back ends work only with their own expert kernels."""
        return not (
            moe_parallel_config.use_moonep_kernels
            or moe_parallel_config.use_fi_nvl_two_sided_kernels
            or moe_parallel_config.use_fi_nvl_one_sided_kernels
        )

    @property
    def post_gemm2_hook(self) -> None:
        """A model sets this to finish the experts' outputs itself. We must not just ignore it."""
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: object) -> None:
        if hook is not None:
            raise refusal("experts", "this model changes each expert's output before their sum")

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
        if apply_router_weight_on_input:  # vLLM has weighted the input already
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
        deltas = lora and ExpertDeltas.for_batch(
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


def _format_of_tokens(moe_config: Any) -> Any:
    """The layout in which the all-to-all exchange hands tokens to the experts."""
    if _CONFIG_HAS_FORMAT:
        return moe_config.activation_format
    if moe_config.moe_parallel_config.use_batched_activation_format:
        return FusedMoEActivationFormat.BatchedExperts
    return FusedMoEActivationFormat.Standard


def _select_backend(moe_config: Any) -> tuple[Any, type]:
    if moe_config.moe_backend != "auto":
        raise refusal("experts", f"--moe-backend asks for {moe_config.moe_backend}")
    ours = Ctx2LoraExperts
    token_format = _format_of_tokens(moe_config)
    is_supported, cause = ours.is_supported_config(ours, moe_config, None, None, token_format)
    if not is_supported:
        raise refusal("experts", f"our {cause}")
    return UnquantizedMoeBackend.TRITON, ours  # this back end does not repack the weights


def install() -> str:
    check_uses(uses.EXPERTS)
    check_uses(uses.EXPERTS_FROM_0_35 if _CONFIG_HAS_FORMAT else uses.EXPERTS_IN_0_32)
    check_overrides(
        Ctx2LoraExperts, optional=["_activated", "_lora_hooks", "_supports_expert_bias"]
    )
    check_parameters(unquantized_fused_moe_method.select_unquantized_moe_backend, ["moe_config"])
    build = RoutedExperts.__init__

    @wraps(build)
    def build_and_check(layer: Any, *args: Any, **kwargs: Any) -> None:
        """A quantised layer, or a model with kernels of its own, never asks for our experts."""
        build(layer, *args, **kwargs)
        if getattr(layer.quant_method, "experts_cls", None) is not Ctx2LoraExperts:
            method = type(layer.quant_method).__name__
            raise refusal("experts", f"they take only plain floats, and these use {method}")

    unquantized_fused_moe_method.select_unquantized_moe_backend = _select_backend
    RoutedExperts.__init__ = build_and_check
    return "our kernels run the experts"
