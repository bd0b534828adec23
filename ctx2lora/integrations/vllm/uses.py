"""Every name of vLLM's that each part uses. A part checks its table when it starts.

tests/integrations/test_uses.py fails if a part uses a name that its table lacks.
"""

from ctx2lora.integrations.seams import Uses

_MOE = "vllm.model_executor.layers.fused_moe"
_WRAPPERS = "vllm.lora.punica_wrapper"

_EXPERT_DELTAS: Uses = {
    "vllm.distributed": [
        "tensor_model_parallel_all_gather(input_)",
        "tensor_model_parallel_all_reduce(input_)",
    ],
    f"{_WRAPPERS}.punica_base.PunicaWrapperBase": ["token_lora_indices"],
    f"{_WRAPPERS}.punica_gpu.PunicaWrapperGPU": ["token_mapping_meta"],
    "vllm.lora.ops.triton_ops.lora_kernel_metadata.LoRAKernelMeta": [
        "no_lora_flag_cpu",
        "token_lora_mapping",
    ],
}

LORA: Uses = {
    **_EXPERT_DELTAS,
    f"{_WRAPPERS}.PunicaWrapperBase": [
        "__init__(max_num_batched_tokens, max_batches, device)",
        "_select_full_linear_output(y, adapter_y, bias_stacked, module_enabled)",
        "is_prefill",
        "no_lora",
        "update_metadata(mapping, lora_index_to_id, max_loras, vocab_size)",
    ],
    "vllm.config.lora.LoRAConfig": ["max_loras"],
    "vllm.lora.layers.LoRAMapping": ["index_mapping", "is_prefill", "prompt_mapping"],
    "vllm.lora.lora_model.LoRAModel": ["loras", "modules_to_save", "rank"],
    "vllm.lora.lora_weights.LoRALayerWeights": ["lora_a"],
    "vllm.lora.model_manager.LoRAModelManager": [
        "activate_adapter(lora_id)",
        "get_adapter(adapter_id)",
        "is_pooling_model",
        "lora_index_to_id",
        "punica_wrapper_mapping",
    ],
    "vllm.platforms.interface.Platform": ["get_punica_wrapper"],
}

EXPERTS: Uses = {
    **_EXPERT_DELTAS,
    f"{_MOE}.activation": ["apply_moe_activation_supported(activation)"],
    f"{_MOE}.activation.ApplyMoEActivationConfig": ["clamp_limit"],
    f"{_MOE}.activation.MoEActivation": ["SILU", "SWIGLUOAI"],
    f"{_MOE}.config.FusedMoEConfig": ["moe_backend", "moe_parallel_config"],
    f"{_MOE}.config.FusedMoEParallelConfig": [
        "use_fi_nvl_one_sided_kernels",
        "use_fi_nvl_two_sided_kernels",
        "use_moonep_kernels",
    ],
    f"{_MOE}.experts.lora_context.MoELoRAContext": [
        "adapter_enabled",
        "fully_sharded",
        "local_num_experts",
        "local_token_lora_mapping",
        "punica_wrapper",
        "tp_rank",
        "w13_lora_a_stacked",
        "w13_lora_b_stacked",
        "w13_num_slices",
        "w2_lora_a_stacked",
        "w2_lora_b_stacked",
    ],
    f"{_MOE}.experts.lora_experts_mixin.LoRAExpertsMixin": ["_lora_context"],
    f"{_MOE}.modular_kernel.FusedMoEActivationFormat": ["BatchedExperts", "Standard"],
    f"{_MOE}.modular_kernel.FusedMoEExpertsModular": [
        "activation(activation, output, input)",
        "activation_config",
        "adjust_N_for_activation(N, activation)",
        "is_supported_config(cls, moe_config, weight_key, activation_key, activation_format)",
        "w1_bias",
        "w2_bias",
    ],
    f"{_MOE}.oracle.unquantized.UnquantizedMoeBackend": ["TRITON"],
    f"{_MOE}.routed_experts.RoutedExperts": ["__init__", "quant_method"],
    f"{_MOE}.topk_weight_and_reduce": ["TopKWeightAndReduceNoOP()"],
    f"{_MOE}.unquantized_fused_moe_method": ["select_unquantized_moe_backend"],
    f"{_MOE}.unquantized_fused_moe_method.UnquantizedFusedMoEMethod": ["experts_cls"],
}
EXPERTS_IN_0_32: Uses = {f"{_MOE}.config.FusedMoEParallelConfig": ["use_batched_activation_format"]}
EXPERTS_FROM_0_35: Uses = {f"{_MOE}.config.FusedMoEConfig": ["activation_format"]}

PLACEMENT: Uses = {"vllm.distributed.eplb.policy.AbstractEplbPolicy": ["rebalance_experts"]}
PLACEMENT_FROM_0_35: Uses = {
    "vllm.distributed.eplb.policy.EplbStats": [
        "global_expert_load_window",
        "num_gpus",
        "num_groups",
        "num_nodes",
        "num_replicas",
    ],
}
