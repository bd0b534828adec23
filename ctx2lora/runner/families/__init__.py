"""A family reads one kind of transformers decoder into a program. This is their registry."""

from typing import Any

from ctx2lora.runner.families.gemma import Gemma2
from ctx2lora.runner.families.gemma4 import Gemma4
from ctx2lora.runner.families.glm4_moe import Glm4Moe
from ctx2lora.runner.families.granite import Granite
from ctx2lora.runner.families.llama import Llama
from ctx2lora.runner.families.phi3 import Phi3
from ctx2lora.runner.families.qwen2_moe import Qwen2Moe
from ctx2lora.runner.families.qwen3_5 import Qwen35
from ctx2lora.runner.reader import Reader

# By the `model_type` of the text config.
FAMILIES: dict[str, type[Reader]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma2,
    "gemma4_text": Gemma4,
    "glm4_moe": Glm4Moe,
    "granite": Granite,
    "granitemoe": Granite,
    "granitemoeshared": Granite,
    "phi3": Phi3,
    "qwen2_moe": Qwen2Moe,
    "qwen3_5_moe_text": Qwen35,
    "qwen3_5_text": Qwen35,
}


def family_for(config: Any) -> type[Reader]:
    """Any other model is read as a Llama, and the probe says whether it is one."""
    return FAMILIES.get(config.get_text_config().model_type, Llama)
