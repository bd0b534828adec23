"""From a GGUF file's names and settings to transformers'."""

import re
from collections.abc import Iterator
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.weights.formats import LeftToTransformers
from ctx2lora.model.weights.gguf_file import FLOAT_TYPES, GgufFile, GgufTensor

_MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "granite")}
_MODEL_TYPES |= {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "granitemoe": "granitemoe"}
_MODEL_TYPES |= {"gemma3": "gemma3_text"}
_ROTATES_NEIGHBOURS = ("llama", "granite", "granitemoe")  # transformers rotates halves
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # by their layers; their scores are scaled otherwise
_ROPE_FACTORS = "rope_freqs.weight"

_REQUIRED = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# What gguf's own table lacks.
_NAMES = {
    r"experts\.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    r"experts\.down_proj": ("ffn_down_exps.weight",),
    r"(gate|router)\.weight": ("ffn_gate_inp.weight",),
}


class GgufModel:
    def __init__(self, file: GgufFile) -> None:
        self._file, self._architecture = file, file.fields.get("general.architecture", "")
        if file.fields.get("general.type", "model") != "model":
            raise Ctx2LoraError(f"{file.name} holds no model but a {file.fields['general.type']}")
        if self._architecture not in _MODEL_TYPES:
            raise LeftToTransformers(f"GGUF of the architecture {self._architecture!r}")
        if (layers := self._required("block_count")) > len(file.tensors):
            raise Ctx2LoraError(f"its {len(file.tensors)} tensors are too few for {layers} layers")
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(numbers[self._architecture], layers)

    def config(self) -> Any:
        kind, tensors = self._architecture, self._file.tensors
        fields = {name: self._required(key) for name, key in _REQUIRED.items()}
        fields |= {name: value for name, key in _OPTIONAL.items() if (value := self._get(key))}
        heads, hidden = fields["num_attention_heads"], fields["hidden_size"]
        head_dim = self._get("attention.key_length", hidden // heads)
        if self._get("rope.dimension_count", head_dim) != head_dim:
            raise Ctx2LoraError(
                "rope.dimension_count is not the head's size, which is not supported"
            )
        stored = {each.kind.name for each in tensors.values()}
        stored = stored if stored <= FLOAT_TYPES.keys() else {"F32"}
        fields |= {
            "head_dim": head_dim,
            "num_key_value_heads": self._get("attention.head_count_kv", heads),
            "vocab_size": self._tensor("token_embd.weight").shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "rope_parameters": self._rope(head_dim),
            "dtype": next(dtype for name, dtype in FLOAT_TYPES.items() if name in stored),
        }
        model_type = _MODEL_TYPES[kind]
        if experts := self._get("expert_count"):
            model_type = "mixtral" if kind == "llama" else model_type
            fields["num_experts" if kind.startswith("qwen") else "num_local_experts"] = experts
            fields |= {"norm_topk_prob": True} if kind == "qwen3moe" else {}
        if kind in _LARGEST_GEMMAS:
            is_largest = fields["num_hidden_layers"] == _LARGEST_GEMMAS[kind]
            fields["query_pre_attn_scalar"] = hidden // heads if is_largest else head_dim
        else:  # llama.cpp gives the others no window
            fields.pop("sliding_window", None)
        if kind == "gemma3":
            local = {"rope_type": "default", "rope_theta": self._get("rope.freq_base_swa", 1e4)}
            whole = fields["rope_parameters"]
            fields["rope_parameters"] = {"full_attention": whole, "sliding_attention": local}
        return transformers.AutoConfig.for_model(model_type, **fields, **self._special_tokens())

    def tensors(self, model: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Each parameter of a model that is on the meta device."""
        plan = {name: self._sources(name) for name, _ in model.named_parameters()}
        used = {source for sources in plan.values() for source in sources}
        layers = range(model.config.num_hidden_layers, self._required("block_count"))
        left_out = (*(f"blk.{layer}." for layer in layers), _ROPE_FACTORS)
        if unused := [
            name for name in self._file.tensors.keys() - used if not name.startswith(left_out)
        ]:
            raise Ctx2LoraError(f"a {type(model).__name__} has no place for {min(unused)}")
        for name, sources in plan.items():
            shape = model.get_parameter(name).shape
            parts = [self._read(each, shape, len(sources), model.config, dtype) for each in sources]
            yield name, parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def quantised_parameters(self, model: Any) -> set[str]:
        return {
            name
            for name, _ in model.named_parameters()
            if any(self._tensor(each).kind.name not in FLOAT_TYPES for each in self._sources(name))
        }

    def _sources(self, name: str) -> list[str]:
        for pattern, sources in _NAMES.items():
            if found := re.fullmatch(rf"model\.layers\.(\d+)\.\w+\.{pattern}", name):
                return [f"blk.{found[1]}.{each}" for each in sources]
        if (source := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise Ctx2LoraError(f"GGUF has no name for {name}")
        return [source]

    def _read(
        self, name: str, shape: torch.Size, parts: int, config: Any, dtype: torch.dtype
    ) -> Tensor:
        wanted = (shape[0], shape[1] // parts, *shape[2:]) if parts > 1 else tuple(shape)
        tensor, rows = self._tensor(name), None
        if [n for n in tensor.shape if n != 1] != [n for n in wanted if n != 1]:
            raise Ctx2LoraError(f"{name} is {list(tensor.shape)}, not {list(wanted)}")
        if self._architecture in _ROTATES_NEIGHBOURS and re.search(r"attn_[qk]\.", name):
            rows = (
                torch.arange(shape[0], device="cpu").view(-1, config.head_dim // 2, 2).mT.flatten()
            )
        try:
            values = tensor._replace(shape=wanted).read(dtype, rows)
        except NotImplementedError as error:
            raise Ctx2LoraError(f"{name} is {tensor.kind.name}, which is not supported") from error
        is_shifted = self._architecture in _LARGEST_GEMMAS and name.endswith("norm.weight")
        return values.float() - 1 if is_shifted else values

    def _rope(self, head_dim: int) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": self._get("rope.freq_base", 1e4)}
        kind = self._get("rope.scaling.type", "linear")
        factor = self._get("rope.scaling.factor") or self._get("rope.scale_linear") or 1.0
        if kind not in ("none", "linear", "yarn") or self._get("rope.scaling.attn_factor", 1) != 1:
            raise Ctx2LoraError(f"its rotary embedding is scaled by {kind}, which is not supported")
        if (
            self._architecture.startswith("granite")
            and self._get("rope.scaling.finetuned") is False
        ):
            raise Ctx2LoraError("a Granite without a rotary embedding is not supported")
        if _ROPE_FACTORS in self._file.tensors:
            return self._llama3_rope(rope, head_dim)
        if kind == "yarn":
            trained = self._get("rope.scaling.original_context_length")
            rope["original_max_position_embeddings"] = trained or self._required("context_length")
        is_scaled = kind != "none" and (factor != 1 or kind == "yarn")
        return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope

    def _llama3_rope(self, plain: dict[str, Any], head_dim: int) -> dict[str, Any]:
        """The file has only what each frequency is divided by."""
        factors = self._tensor(_ROPE_FACTORS).read(torch.float32).float()
        rope = plain | {"rope_type": "llama3", "factor": float(factors.max())}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope |= {"original_max_position_embeddings": 8192}
        config = transformers.LlamaConfig(
            head_dim=head_dim, rope_parameters=dict(rope), max_position_embeddings=1 << 20
        )
        unscaled = plain["rope_theta"] ** -(torch.arange(0, head_dim, 2, device="cpu") / head_dim)
        expected = unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        if factors.shape != expected.shape or not torch.allclose(factors, expected, rtol=1e-4):
            raise Ctx2LoraError(f"{_ROPE_FACTORS} does not follow Llama 3's rule")
        return rope

    def _special_tokens(self) -> dict[str, Any]:
        def token(kind: str) -> Any:
            return self._file.fields.get(f"tokenizer.ggml.{kind}_token_id")

        ends = list(dict.fromkeys(t for t in map(token, ("eos", "eot", "eom")) if t is not None))
        return {
            "bos_token_id": token("bos"),
            "pad_token_id": token("padding"),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        }

    def _get(self, key: str, default: Any = None) -> Any:
        value = self._file.fields.get(f"{self._architecture}.{key}", default)
        if isinstance(value, list):
            raise Ctx2LoraError(f"{key} differs by layer, which is not supported")
        return value

    def _required(self, key: str) -> Any:
        if not (value := self._get(key)):
            raise Ctx2LoraError(f"{self._architecture}.{key} is missing")
        return value

    def _tensor(self, name: str) -> GgufTensor:
        if name not in self._file.tensors:
            raise Ctx2LoraError(f"{name} is missing")
        return self._file.tensors[name]
