"""A family reads one kind of transformers decoder into a program. This is their registry."""

from typing import Any

from ctx2lora.runner.families.gemma import Gemma2
from ctx2lora.runner.families.gemma4 import Gemma4
from ctx2lora.runner.families.glm4 import Glm4
from ctx2lora.runner.families.glm4_moe import Glm4Moe
from ctx2lora.runner.families.gpt_oss import GptOss
from ctx2lora.runner.families.granite import Granite
from ctx2lora.runner.families.lfm2 import Lfm2
from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.families.minimax_m2 import MiniMaxM2
from ctx2lora.runner.families.ministral3 import Ministral3
from ctx2lora.runner.families.olmo import Olmo2, Olmoe
from ctx2lora.runner.families.phi3 import Phi3
from ctx2lora.runner.families.qwen2_moe import Qwen2Moe
from ctx2lora.runner.families.qwen2_vl import Qwen2Vl
from ctx2lora.runner.families.qwen3_5 import Qwen35
from ctx2lora.runner.families.qwen3_next import Qwen3Next
from ctx2lora.runner.reader import Reader

# By the `model_type` of the text config.
FAMILIES: dict[str, type[Reader]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma2,
    "gemma4_text": Gemma4,
    "glm": Glm4,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": Granite,
    "granitemoehybrid": Granite,
    "granitemoeshared": Granite,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2,
    "minimax_m2": MiniMaxM2,
    "ministral3": Ministral3,
    "olmo2": Olmo2,
    "olmo3": Olmo2,
    "olmoe": Olmoe,
    "phi3": Phi3,
    "qwen2_5_vl_text": Qwen2Vl,
    "qwen2_moe": Qwen2Moe,
    "qwen2_vl_text": Qwen2Vl,
    "qwen3_5_moe_text": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_next": Qwen3Next,
}


def family_for(config: Any) -> type[Reader]:
    """Any other model is read as a Llama, and the probe says whether it is one."""
    return FAMILIES.get(config.get_text_config().model_type, Llama)
