"""What each of llama.cpp's architectures adds to the config that all of them share.

A function here fills in the fields that its architecture has, and returns transformers' model type.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ctx2lora.checkpoints.gguf.settings import GgufSettings
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_header import GgufTensor

_SIGMOID = 2  # as `expert_gating_func` has it
# The number of layers in the largest Gemma of each generation, which scales its attention scores by
# another width.
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}
_EXPERTS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
}
_DELTA_RULE = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


class Description(NamedTuple):
    settings: GgufSettings
    tensors: Mapping[str, GgufTensor]
    fields: dict[str, Any]  # of the config so far

    def has(self, tensor: str) -> bool:
        """Whether any layer has it."""
        return any(name.endswith(f".{tensor}") for name in self.tensors)

    def each_layer(self, key: str, default: Any = None) -> list[Any]:
        value, layers = self.settings.by_layer(key, default), self.fields["num_hidden_layers"]
        if value is None:
            raise Ctx2LoraError(f"{self.settings.name(key)} is missing")
        if isinstance(value, list) and len(value) < layers:
            raise self.settings.unsupported(key)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def add_experts(self, count_field: str) -> None:
        self.settings.required("expert_used_count")
        for name, tensor in self.tensors.items():  # older files do not state the experts' width
            if name.endswith("ffn_down_exps.weight"):
                self.fields["moe_intermediate_size"] = tensor.shape[-1]
        self.fields.update({name: n for name, n in self.settings.present(_EXPERTS).items() if n})
        self.fields[count_field] = self.settings.required("expert_count")

    def add_windows(self, window: int, usual_period: int) -> None:
        """The file has a flag for each layer, or a period whose last layer is a global one."""
        key = "attention.sliding_window_pattern"
        are_local = self.each_layer(key, usual_period)
        if not isinstance(period := self.settings.by_layer(key, usual_period), list):
            are_local = [period == 0 or (n + 1) % period != 0 for n in range(len(are_local))]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in are_local]
        length = window or self.fields["max_position_embeddings"]
        self.fields.update(sliding_window=length, layer_types=kinds)

    def add_local_rope(self, usual_base: float) -> None:
        """The layers with a window have frequencies of their own, which are never scaled."""
        base, rope = (
            self.settings.get("rope.freq_base_swa", usual_base),
            self.fields["rope_parameters"],
        )
        local = {"rope_type": "default", "rope_theta": base}
        self.fields["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}

    def add_partial_rope(self) -> None:
        width = self.fields["head_dim"]
        rotated = self.settings.get("rope.dimension_count", width)
        self.fields["rope_parameters"]["partial_rotary_factor"] = rotated / width

    def read_the_rest(self) -> None:
        """Gives the keys that the architecture has not read their usual meaning."""
        settings, fields, unread = self.settings, self.fields, self.settings.unused()
        if "num_key_value_heads" not in fields:
            heads = fields["num_attention_heads"]
            fields["num_key_value_heads"] = settings.get("attention.head_count_kv", heads)
        if "intermediate_size" not in fields:
            fields.update(settings.present({"intermediate_size": "feed_forward_length"}))
        usual = {
            "rope.dimension_count": fields["head_dim"],
            "attention.scale": fields["head_dim"] ** -0.5,
        }
        for key in usual.keys() & unread.keys():
            settings.require(key, usual[key])
        settings.by_layer("attention.sliding_window")  # llama.cpp gives the others no window


def _llama(model: Description) -> str:
    if not model.settings.get("expert_count"):
        return "llama"
    model.settings.require("expert_weights_norm", True)
    model.add_experts("num_local_experts")
    return "mixtral"


def _mistral3(model: Description) -> str:
    if not (rate := model.settings.get("attention.temperature_scale")):
        return _llama(model)
    period = model.settings.required("rope.scaling.original_context_length")
    growth = {"llama_4_scaling_beta": rate, "original_max_position_embeddings": period}
    model.fields["rope_parameters"] |= growth
    return "ministral3"


def _softmax_experts(model_type: str, normalises: bool) -> Callable[[Description], str]:
    def read(model: Description) -> str:
        model.add_experts("num_experts")
        model.fields["norm_topk_prob"] = model.settings.get("expert_weights_norm", normalises)
        return model_type

    return read


def _granite(model: Description) -> str:
    settings = model.settings
    if settings.get("rope.scaling.finetuned") is False:
        raise Ctx2LoraError("a Granite without a rotary embedding is not supported")
    model.fields.update(
        attention_multiplier=settings.get("attention.scale") or model.fields["head_dim"] ** -0.5,
        embedding_multiplier=settings.get("embedding_scale") or 1.0,
        residual_multiplier=settings.get("residual_scale") or 1.0,
        logits_scaling=settings.get("logit_scale") or 1.0,
    )
    if settings.architecture == "granite":
        return "granite"
    settings.require("expert_weights_norm", True)
    model.add_experts("num_local_experts")
    if not model.has("ffn_up_shexp.weight"):
        return "granitemoe"
    model.fields["shared_intermediate_size"] = settings.required(
        "expert_shared_feed_forward_length"
    )
    return "granitemoeshared"


def _gemma(model: Description) -> str:
    settings, fields = model.settings, model.fields
    is_third = settings.architecture == "gemma3"
    is_largest = fields["num_hidden_layers"] == _LARGEST_GEMMAS[settings.architecture]
    width = fields["hidden_size"] // fields["num_attention_heads"]
    fields["query_pre_attn_scalar"] = scalar = width if is_largest else fields["head_dim"]
    settings.require("attention.scale", scalar**-0.5)
    window = settings.get("attention.sliding_window", 0 if is_third else 4096)
    model.add_windows(window, usual_period=6 if is_third else 2)
    final_cap = settings.get("final_logit_softcapping", 0 if is_third else 30.0)
    fields["final_logit_softcapping"] = final_cap or None
    if is_third:
        model.add_local_rope(1e4)
        return "gemma3_text"
    settings.require("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    fields["attn_logit_softcapping"] = settings.get("attn_logit_softcapping", 50.0) or None
    return "gemma2"


def _gemma4(model: Description) -> str:
    """The file's usual keys describe its global layers, and those that end in `swa` the others."""
    settings, fields = model.settings, model.fields
    model.add_windows(settings.required("attention.sliding_window"), usual_period=6)
    model.add_local_rope(1e4)
    global_width, width = fields["head_dim"], settings.required("attention.key_length_swa")
    settings.require("attention.value_length_swa", width)
    settings.require("rope.dimension_count_swa", width)
    settings.require("rope.dimension_count", global_width)
    settings.require("attention.scale", 1.0)
    key_heads = dict(
        zip(fields["layer_types"], model.each_layer("attention.head_count_kv"), strict=True)
    )
    mlp_widths, inputs = (
        model.each_layer("feed_forward_length"),
        model.tensors.get("per_layer_token_embd.weight"),
    )
    first = (
        f"blk.{fields['layer_types'].index('full_attention')}"
        if "full_attention" in key_heads
        else ""
    )
    fields.update(
        head_dim=width,
        global_head_dim=global_width,
        num_key_value_heads=key_heads.get("sliding_attention", max(key_heads.values())),
        num_global_key_value_heads=key_heads.get("full_attention"),
        attention_k_eq_v=f"{first}.attn_k.weight" in model.tensors
        and f"{first}.attn_v.weight" not in model.tensors,
        num_kv_shared_layers=settings.get("attention.shared_kv_layers", 0),
        intermediate_size=mlp_widths[0],
        use_double_wide_mlp=mlp_widths[-1] != mlp_widths[0],
        hidden_size_per_layer_input=settings.get("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=inputs.shape[0] if inputs else fields["vocab_size"],
        final_logit_softcapping=settings.get("final_logit_softcapping") or None,
    )
    if settings.get("expert_count"):
        model.add_experts("num_experts")
        fields.update(enable_moe_block=True, top_k_experts=fields.pop("num_experts_per_tok"))
    return "gemma4_text"


def _phi3(model: Description) -> str:
    model.add_partial_rope()
    trained = model.settings.get("rope.scaling.original_context_length")
    model.fields["original_max_position_embeddings"] = (
        trained or model.fields["max_position_embeddings"]
    )
    return "phi3"


def _glm4(model: Description) -> str:
    if any(model.settings.by_layer("rope.dimension_sections", [])):  # GLM-4V's rows are reordered
        raise model.settings.unsupported("rope.dimension_sections")
    model.add_partial_rope()
    return "glm4"


def _glm4_moe(model: Description) -> str:
    settings = model.settings
    settings.require("expert_gating_func", _SIGMOID)
    model.add_partial_rope()
    model.add_experts("n_routed_experts")
    model.fields.update(
        n_shared_experts=settings.required("expert_shared_count"),
        first_k_dense_replace=settings.get("leading_dense_block_count", 0),
        n_group=settings.get("expert_group_count") or 1,
        topk_group=settings.get("expert_group_used_count") or 1,
        routed_scaling_factor=settings.get("expert_weights_scale") or 1.0,
        norm_topk_prob=settings.get("expert_weights_norm", False),
        use_qk_norm=model.has("attn_q_norm.weight"),
    )
    return "glm4_moe"


def _olmo2(model: Description) -> str:
    if not (window := model.settings.get("attention.sliding_window")):
        model.settings.by_layer("attention.sliding_window_pattern")
        return "olmo2"
    model.add_windows(window, usual_period=4)
    model.add_local_rope(model.fields["rope_parameters"]["rope_theta"])
    return "olmo3"


def _minimax_m2(model: Description) -> str:
    model.settings.require("expert_gating_func", _SIGMOID)
    model.settings.require("expert_weights_norm", True)
    model.add_partial_rope()
    model.add_experts("num_local_experts")
    return "minimax_m2"


def _gpt_oss(model: Description) -> str:
    model.settings.require("rope.freq_base_swa", model.fields["rope_parameters"]["rope_theta"])
    model.add_windows(model.settings.required("attention.sliding_window"), usual_period=2)
    model.add_experts("num_local_experts")
    return "gpt_oss"


def _qwen_with_delta_rule(model: Description) -> str:
    settings, fields = model.settings, model.fields
    fields.update({name: settings.required(key) for name, key in _DELTA_RULE.items()})
    values = settings.required("ssm.inner_size")
    fields["linear_value_head_dim"] = values // fields["linear_num_value_heads"]
    interval = settings.get("full_attention_interval") or 4
    usual = [(layer + 1) % interval != 0 for layer in range(fields["num_hidden_layers"])]
    are_recurrent = model.each_layer("attention.recurrent_layers", usual)
    fields["layer_types"] = ["linear_attention" if n else "full_attention" for n in are_recurrent]
    model.add_partial_rope()
    if sections := settings.by_layer("rope.dimension_sections"):
        fields["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if settings.architecture == "qwen35":
        return "qwen3_5_text"
    settings.require("expert_weights_norm", True)
    model.add_experts("num_experts")
    return "qwen3_next" if settings.architecture == "qwen3next" else "qwen3_5_moe_text"


def _lfm2(model: Description) -> str:
    """A layer without key heads is a convolution."""
    settings, fields, key_heads = (
        model.settings,
        model.fields,
        model.each_layer("attention.head_count_kv"),
    )
    settings.require("attention.sliding_window", 0)
    fields.update(
        layer_types=["full_attention" if each else "conv" for each in key_heads],
        num_key_value_heads=max(key_heads),
        conv_L_cache=settings.required("shortconv.l_cache"),
        norm_eps=fields.pop("rms_norm_eps"),
        block_auto_adjust_ff_dim=False,
    )
    if settings.architecture == "lfm2":
        return "lfm2"
    settings.require("expert_gating_func", _SIGMOID)
    settings.require("expert_weights_norm", True)
    model.add_experts("num_experts")
    fields.update(
        num_dense_layers=settings.get("leading_dense_block_count", 0),
        use_expert_bias=model.has("exp_probs_b.bias"),
        routed_scaling_factor=settings.get("expert_weights_scale") or 1.0,
    )
    return "lfm2_moe"


ARCHITECTURES: dict[str, Callable[[Description], str]] = {
    "gemma2": _gemma,
    "gemma3": _gemma,
    "gemma4": _gemma4,
    "glm4": _glm4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "olmoe": _softmax_experts("olmoe", normalises=False),
    "phi3": _phi3,
    "qwen2": lambda _: "qwen2",
    "qwen2moe": _softmax_experts("qwen2_moe", normalises=False),
    "qwen2vl": lambda _: "qwen2",  # on text, its three axes of positions are one
    "qwen3": lambda _: "qwen3",
    "qwen35": _qwen_with_delta_rule,
    "qwen35moe": _qwen_with_delta_rule,
    "qwen3moe": _softmax_experts("qwen3_moe", normalises=True),
    "qwen3next": _qwen_with_delta_rule,
}
