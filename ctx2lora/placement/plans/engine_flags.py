"""How each engine loads a plan, and for which models it does."""

from typing import NamedTuple


class EngineSupport(NamedTuple):
    name: str
    file: str
    flags: str
    # Prefixes of the architectures for which the engine loads a plan, or None for all.
    models: tuple[str, ...] | None
    # The limit of an engine that stops with an error outside it. The others ignore the plan.
    limit: str | None = None


_BOTH = (
    *("DeepseekV3", "DeepseekV4", "GlmMoeDsa", "GptOss", "KimiK25", "NemotronH"),
    *("Qwen2Moe", "Qwen3Moe", "Qwen3VLMoe", "Qwen3_5Moe", "Qwen4Exp"),
)
ENGINES = {
    # These are the models that have get_model_config_for_expert_location in SGLang 1.0.1.
    "sglang": EngineSupport(
        "SGLang",
        "plan.json",
        "--ep-size {gpus} --ep-num-redundant-experts {spare} --init-expert-location {path}",
        (
            *_BOTH,
            *("Bailing", "DeepseekV2", "Dots3", "DotsVLM", "ExaoneMo", "Flint", "Glm4Moe"),
            *("Glm5Next", "InternS1Pro", "InternS2", "K2Horizon", "KimiK3", "LLaDA2Moe"),
            *("LongcatFlash", "Mellum", "MiMoV2", "MiniMaxM2", "MiniMaxM3", "MistralLarge"),
            *("Qwen3Next", "SDARMoe", "Sarvam", "Step3", "Step5", "Xing4", "Xllm"),
        ),
    ),
    # These are the models in TensorRT-LLM's moe_model_arch_list.
    "tensorrt-llm": EngineSupport(
        "TensorRT-LLM",
        "plan.yaml",
        "moe_expert_parallel_size: {gpus} and moe_config.load_balancer: {path}, in --config",
        (*_BOTH, "Mixtral", "Llama4ForConditionalGeneration"),
    ),
    "vllm": EngineSupport(
        "vLLM",
        "plan.npz",
        "--enable-expert-parallel --enable-eplb --eplb-config.initial_placement {path} "
        "--eplb-config.rebalance false",
        ("DeepseekV41",),
        "vLLM 0.36 takes a plan only for DeepSeek V4.1, with AITER's MegaMoE on AMD GPUs.",
    ),
    "vllm-ascend": EngineSupport(
        "vllm-ascend",
        "plan.json",
        "eplb_config.expert_map_path: {path}, in --additional-config",
        None,
    ),
}
_SGLANG_DISPATCH = {"even": "dynamic", "nearest": "static", "lp": "lp"}
_MODELS_WITH_LP = ("DeepseekV2", "DeepseekV3", "MistralLarge3", "Glm4MoeLite", "GlmMoeDsa")


def loading_flags(engine: str, gpus: int, spare: int, dispatch: str, path: str) -> str:
    flags = ENGINES[engine].flags.format(gpus=gpus, spare=spare, path=path)
    if engine != "sglang" or not spare:
        return flags
    backend = "" if dispatch == "even" else " --moe-a2a-backend deepep"
    return f"{flags}{backend} --ep-dispatch-algorithm {_SGLANG_DISPATCH[dispatch]}"


def ignoring(engine: str, architecture: str | None) -> str | None:
    """Returns a warning if the engine would leave the plan unused."""
    name, _, _, models, limit = ENGINES[engine]
    if architecture is None or models is None or architecture.startswith(models):
        return None
    return (
        limit
        or f"{name} silently ignores a plan for {architecture}, which is not on its list of models."
    )


def other_dispatch(engine: str, dispatch: str, nodes: int, architecture: str | None) -> str | None:
    """Returns a warning if the engine may split an expert's tokens otherwise than was planned."""
    name = ENGINES[engine].name
    if engine != "sglang":
        return None if dispatch == "even" else f"{name} has no {dispatch} dispatch."
    if dispatch == "even" and nodes > 1:
        return f"With an all-to-all back end {name} picks the nearest copy; see --dispatch nearest."
    if dispatch == "lp" and architecture and not architecture.startswith(_MODELS_WITH_LP):
        return f"{name} refuses lp dispatch for {architecture}."
    return None
