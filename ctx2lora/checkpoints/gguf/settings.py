"""The settings of a GGUF file. It records which were read, so that the rest can be refused."""

import math
from typing import Any

import gguf

from ctx2lora.errors import Ctx2LoraError

# Keys with these prefixes describe the file, its tokenizer, its training or its vision tower.
_NOTES = ("general", "tokenizer", "split", "quantize", "imatrix", "training", "clip")
# Keys of an architecture that change nothing, or only what the tensors' shapes show too.
_HARMLESS = (
    "attention.layer_norm_epsilon", "attention.value_length", "deepstack_mapping",
    "expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_used_count",
    "pooling_type", "rope.dimension_sections", "rope.scaling.finetuned", "ssm.conv_kernel",
    "ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank",
    "tensor_data_layout", "use_parallel_residual", "vocab_size",
)  # fmt: skip
# A file of a text model may still describe its towers. Their tensors are refused if it has them.
_TOWERS = ("audio.", "mm.", "vision.")
# The value with which a key changes nothing. For any other key, that is zero or false.
_NEUTRAL: dict[str, Any] = {
    "attention.causal": True,
    "attention.rope_pattern": True,
    "embedding_scale": 1,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "residual_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class GgufSettings:
    """Its methods take a key without the architecture's name, which is its prefix in the file."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.architecture = str(fields.get("general.architecture", ""))
        self._fields, prefix = fields, f"{self.architecture}."
        self._values = {
            k.removeprefix(prefix): v for k, v in fields.items() if k.startswith(prefix)
        }
        self._used = {*_HARMLESS, *(key for key in self._values if key.startswith(_TOWERS))}

    def by_layer(self, key: str, default: Any = None) -> Any:
        """The value as it is stored, which may be a list."""
        self._used.add(key)
        return self._values.get(key, default)

    def get(self, key: str, default: Any = None) -> Any:
        value = _if_uniform(self.by_layer(key, default))
        if isinstance(value, list):
            raise Ctx2LoraError(f"{self.name(key)} differs by layer, which is not supported")
        return value

    def required(self, key: str) -> Any:
        if not (value := self.get(key)):
            raise Ctx2LoraError(f"{self.name(key)} is missing")
        return value

    def present(self, keys: dict[str, str]) -> dict[str, Any]:
        """The value of each key that the file has, under the name that leads to it in `keys`."""
        return {name: value for name, key in keys.items() if (value := self.get(key)) is not None}

    def require(self, key: str, wanted: float) -> None:
        """Refuses any value but `wanted`, for a key that the model's class has no setting for."""
        if not math.isclose(self.get(key, wanted), wanted, rel_tol=1e-6):
            raise self.unsupported(key)

    def name(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def unsupported(self, key: str) -> Ctx2LoraError:
        return Ctx2LoraError(
            f"{self.name(key)} is {self._values[key]!r:.40}, which is not supported"
        )

    def unused(self) -> dict[str, Any]:
        """The architecture's keys that nobody has asked for, and that may change the result."""
        rest = {
            key: _if_uniform(self._values[key]) for key in self._values if key not in self._used
        }
        return {key: value for key, value in rest.items() if value != _NEUTRAL.get(key, 0)}

    def check_other_keys(self) -> None:
        """Refuses keys with an unknown prefix, unless they hold text.

        Forks of llama.cpp keep settings under such keys, as in prism.hadamard. Publishers leave
        notes in the same way, but those are text.
        """
        known = {*_NOTES, *gguf.MODEL_ARCH_NAMES.values(), self.architecture}
        for key, value in self._fields.items():
            if key.partition(".")[0] not in known and value and not isinstance(value, str):
                raise Ctx2LoraError(
                    f"the unknown key {key} may change the result; if it does not, remove it with "
                    "gguf-new-metadata --remove-metadata"
                )


def _if_uniform(value: Any) -> Any:
    """A list with the same value for every layer is that value."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value
