"""The keys of a `quantization_config` that cannot change what the stored weights mean.

A format's reader names the keys that it honours. Any other key that is switched on is refused,
because it may ask for work at run time that the tensors do not show, as a rotation does.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ctx2lora.errors import Ctx2LoraError

# These say which layers are quantised, which we see from the tensors.
_WHICH_LAYERS = """
    block_name_to_quantize extra_config ignore ignored_layers llm_int8_skip_modules lm_head
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_convert
    modules_to_not_convert quant_block_list regex_config supported_types targets
    to_quant_block_names
"""
_HOW_IT_WAS_MADE = """
    act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment
    damp_percent data_type dataset enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input global_compression_ratio gradient_accumulate_steps iters
    low_cpu_mem_usage low_gpu_mem_usage lr meta method minmax_lr model_file_base_name model_free
    model_name_or_path model_seqlen mse n_samples nblocks nsamples observer observer_kwargs
    pad_token_id producer provider quant_method quantization_status seed seqlen static_groups
    tokenizer train_bs transformers_version true_sequential use_quant_input
"""
_WHICH_KERNELS = """
    backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_optimized_inference
"""
# These quantise the activations or the KV cache. We quantise neither, which is more exact.
_ROUNDING = """
    act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation
    activation_dtype activation_scheme attention_input_activations input_activations
    kv_cache_scheme llm_int8_threshold output_activations static_attention_dtype
    static_attention_granularity static_kv_dtype static_kv_granularity
"""
# The tensors have their own dtypes, and a reader refuses one that it does not expect.
_DTYPES = "expert_dtype pack_dtype scale_dtype scale_fmt store_dtype zp_dtype"
_HARMLESS = frozenset(
    " ".join([_WHICH_LAYERS, _HOW_IT_WAS_MADE, _WHICH_KERNELS, _ROUNDING, _DTYPES]).split()
)
_ROTATIONS = ("rotation", "rotation_config", "rotation_configs", "transform_config")


def check_settings(settings: Mapping[str, Any], honoured: Collection[str]) -> None:
    for key, value in settings.items():
        if not value or key in honoured or key in _HARMLESS or value == {"config_groups": {}}:
            continue
        if key in _ROTATIONS:
            raise Ctx2LoraError(f"its weights are rotated ({key}), which is not supported")
        raise Ctx2LoraError(
            f"the unknown key {key!r} of its quantization_config is switched on, and may change "
            "the result; if it does not, remove it from config.json"
        )
