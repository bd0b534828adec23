"""The text of Qwen2-VL and Qwen2.5-VL. A text's token has the same position on all three axes."""

from ctx2lora.runner.families.llama import Llama


class Qwen2Vl(Llama):
    narrow_sizes = Llama.narrow_sizes | {"num_attention_heads": 1, "num_key_value_heads": 1}
    heads_span_hidden = True
