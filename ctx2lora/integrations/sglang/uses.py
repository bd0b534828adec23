"""Every name of SGLang's that each part uses. A part checks its table when it starts.

tests/integrations/test_uses.py fails if a part uses a name that its table lacks.
"""

from ctx2lora.integrations.seams import Uses

_LORA = "sglang.srt.lora"
_MOE = "sglang.srt.layers.moe"

_HOOKS: Uses = {
    "sglang.srt.plugins.hook_registry.HookRegistry": ["register(target, hook, hook_type)"],
    "sglang.srt.plugins.hook_registry.HookType": ["AFTER", "REPLACE"],
}

LORA: Uses = {
    f"{_LORA}.backend.triton_backend.TritonLoRABackend": [
        "batch_info",
        "device",
        "get_batch_info()",
        "global_batch_info",
        "max_device_loras",
        "name",
        "prefill_cuda_graph_batch_info",
        "prefill_cuda_graph_max_tokens",
        "prepare_global_lora_batch(forward_batch)",
        "prepare_lora_batch(forward_batch, weight_indices, lora_ranks, scalings, use_cuda_graph, "
        "use_prefill_cuda_graph)",
        "uses_max_rank_spaced_lora_layout",
    ],
    f"{_LORA}.layers.ColumnParallelLinearWithLoRA": ["apply_lora(base_output, x)"],
    f"{_LORA}.layers.VocabParallelEmbeddingWithLoRA": ["apply_lora(base_output, input_)"],
    f"{_LORA}.utils.LoRABatchInfo": [
        "expected_tokens",
        "lora_ranks",
        "num_segments",
        "scalings",
        "seg_indptr",
        "use_cuda_graph",
        "weight_indices",
    ],
}

EXPERTS: Uses = {
    **_HOOKS,
    f"{_LORA}.lora_moe_runners": ["get_is_capture_mode()"],
    f"{_LORA}.lora_moe_runners.LoRAInfo": [
        "down_lora_a_weights",
        "down_lora_b_weights",
        "gate_up_lora_a_weights",
        "gate_up_lora_b_weights",
        "has_active_lora",
        "lora_ranks",
        "max_lora_rank",
        "token_lora_mapping",
    ],
    f"{_MOE}.fused_moe_triton.layer.FusedMoE": ["quant_method"],
    f"{_MOE}.moe_runner.base.DispatchMoeRunnerCore": ["__init__(config)"],
    f"{_MOE}.moe_runner.base.MoeRunnerConfig": [
        "activation",
        "apply_router_weight_on_input",
        "gate_up_interleaved",
        "gemm1_alpha",
        "gemm1_beta",
        "gemm1_clamp_limit",
        "inplace",
        "is_gated",
        "no_combine",
        "routed_scaling_factor",
        "swiglu_limit",
    ],
    f"{_MOE}.moe_runner.runner": [
        "MoeRunner(runner_backend, config)",
        "register_moe_runner_core(backend_name, factory)",
    ],
    f"{_MOE}.moe_runner.triton.TritonMoeQuantInfo": ["b13", "b2", "w13_weight", "w2_weight"],
    f"{_MOE}.token_dispatcher.standard": ["StandardCombineInput(hidden_states)"],
    f"{_MOE}.token_dispatcher.standard.StandardDispatchOutput": ["hidden_states", "topk_output"],
    f"{_MOE}.topk.StandardTopKOutput": ["topk_ids", "topk_weights"],
    f"{_MOE}.utils": [
        "get_moe_a2a_backend()",
        "get_moe_runner_backend()",
        "resolve_moe_runner_backend(backend)",
    ],
    f"{_MOE}.utils.MoeA2ABackend": ["is_none()"],
    "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod": [
        "get_triton_quant_info(layer)",
        "moe_runner_config",
        "runner",
    ],
}

PLACEMENT: Uses = {
    **_HOOKS,
    "sglang.srt.eplb.expert_location": ["get_global_expert_location_metadata()"],
    "sglang.srt.eplb.expert_location.ExpertLocationMetadata": ["physical_to_logical_map_cpu"],
}
