"""llama.cpp's LoRA files, read as the PEFT adapters that they were converted from.

For a weight `blk.3.attn_q.weight` the file holds `blk.3.attn_q.weight.lora_a` and `.lora_b`. The
weight changes by `alpha / rank * B A`, or by `B A` if the file's alpha is 0.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.config import LoraConfig
from ctx2lora.adapters.keys import EMBEDDING_A, EMBEDDING_B, KEY_PREFIX, A, B, Parts
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_layout import PAIRED_ROWS, SHIFTED_NORMS, halves_order

if TYPE_CHECKING:
    from ctx2lora.io.gguf_header import Header

# transformers' model types for each of llama.cpp's architectures.
_MODEL_TYPES = {
    "llama": ("llama", "mistral", "mixtral"),
    "qwen2moe": ("qwen2_moe",),
    "qwen3moe": ("qwen3_moe",),
    "qwen35": ("qwen3_5_text",),
    "qwen35moe": ("qwen3_5_moe_text",),
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
} | {
    name: (name,)
    for name in (
        "gemma", "gemma2", "granite", "granitemoe", "olmo2", "olmoe", "phi3", "qwen2", "qwen3",
        "smollm3",
    )
}  # fmt: skip
_EMBEDDING = "model.embed_tokens"
_ENDS = {"token_embd": _EMBEDDING, "output": "lm_head", "output_norm": "model.norm"}
_IN_A_LAYER = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate",
    "ffn_up_exps": "mlp.experts.up",
    "ffn_down_exps": "mlp.experts.down",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_BY_ARCHITECTURE = {
    **{f"gemma{number}": {"ffn_norm": "pre_feedforward_layernorm"} for number in (2, 3, 4)},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router"}
    | {f"ffn_{role}_exps": f"block_sparse_moe.experts.{role}" for role in ("gate", "up", "down")},
}
_NAME = re.compile(r"(blk\.(?P<layer>\d{1,4})\.)?(?P<module>\w+)\.weight(\.lora_(?P<factor>[ab]))?")
_MAX_HEADER_BYTES = 1 << 20  # a model's header is larger, because it holds the vocabulary
_ALPHA = "adapter.lora.alpha"
# The prompt prefix is for the application to use. llama.cpp only reports it, and we ignore it.
_KNOWN_KEYS = ("adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")


class GgufLoraConfig(LoraConfig):
    """The config of an adapter whose q and k may still be in llama.cpp's order of rows.

    Reordering them takes the width of a head, which only the model knows.
    """

    def __init__(self, fields: Mapping[str, Any], architecture: str) -> None:
        super().__init__(fields)
        self.architecture = architecture

    def paired_paths(self, modules: Mapping[str, Parts]) -> list[str]:
        """The modules whose rows are in llama.cpp's order."""
        is_paired = self.architecture in PAIRED_ROWS
        return [path for path in modules if is_paired and path.endswith((".q_proj", ".k_proj"))]

    def for_model(self, modules: Mapping[str, Parts], config: Any) -> dict[str, Parts]:
        """The tensors in transformers' order. `config` is that of the model's text part."""
        if config.model_type not in _MODEL_TYPES[self.architecture]:
            raise Ctx2LoraError(
                f"it is for llama.cpp's architecture {self.architecture!r}, but the model is of "
                f"the type {config.model_type!r}"
            )
        ordered = dict(modules)
        for path in self.paired_paths(modules):
            b, heads = modules[path][B], config.num_attention_heads
            width = getattr(config, "head_dim", None) or config.hidden_size // heads
            if len(b) % width == 0:  # otherwise binding refuses its shape
                ordered[path] = modules[path] | {B: b[halves_order(len(b), width)]}
        return ordered


class _Lora(NamedTuple):
    a: Tensor  # [rank, in], or a stack of them
    b: Tensor  # [out, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def read_gguf_lora(path: Path) -> tuple[GgufLoraConfig, dict[str, Tensor]]:
    """The config, and the tensors under PEFT's keys."""
    (fields, stored), architecture, alpha = read_lora_header(path)
    floats = {name: each.floats(each.read_blocks()) for name, each in stored.items()}
    loras, norms = _by_module(floats, architecture, alpha)
    loras = _with_gate_and_up_joined(loras)
    tensors = {f"{module}.weight": tensor for module, tensor in norms.items()}
    for target, lora in loras.items():
        tensors |= _in_pefts_form(target, lora, loras)
    config = _config(loras, list(norms), fields)
    return GgufLoraConfig(config, architecture), {KEY_PREFIX + k: v for k, v in tensors.items()}


def read_lora_header(path: Path) -> "tuple[Header, str, float]":
    """The header, the architecture and alpha. It refuses what it can without reading tensors."""
    from ctx2lora.io.gguf_header import read_header  # `make gpu-check` runs without gguf

    fields = (header := read_header(path, _MAX_HEADER_BYTES)).fields
    if (kind := fields.get("general.type", "model")) != "adapter":
        raise Ctx2LoraError(f"{path.name} is no adapter; its general.type is {kind!r:.40}")
    if (kind := fields.get("adapter.type")) != "lora":
        raise Ctx2LoraError(f"adapter.type is {kind!r:.40}; only 'lora' is supported")
    if fields.get("adapter.alora.invocation_tokens"):
        raise Ctx2LoraError("adapter.alora.invocation_tokens (activated LoRA) is not supported")
    keys = (key for key, value in fields.items() if value and key.startswith("adapter."))
    if unknown := [key for key in keys if key not in _KNOWN_KEYS]:
        raise Ctx2LoraError(f"the unknown key {unknown[0]!r:.80} may change the result")
    architecture, alpha = fields.get("general.architecture"), fields.get(_ALPHA, 0.0)
    if not isinstance(architecture, str) or architecture not in _MODEL_TYPES:
        raise Ctx2LoraError(
            f"llama.cpp's adapters for the architecture {architecture!r:.40} are not supported; "
            "load the PEFT adapter that it was converted from"
        )
    if type(alpha) not in (int, float):
        raise Ctx2LoraError(f"{_ALPHA} must be a number, not {alpha!r:.40}")
    return header, architecture, alpha


def _by_module(
    stored: Mapping[str, Tensor], architecture: str, alpha: float
) -> tuple[dict[str, _Lora], dict[str, Tensor]]:
    """The factors, and the norms that the adapter replaces, by transformers' paths."""
    in_a_layer = _IN_A_LAYER | _BY_ARCHITECTURE.get(architecture, {})
    loras, norms = {}, {}
    for name, tensor in stored.items():
        found = _NAME.fullmatch(name)
        module = found and (in_a_layer if found["layer"] else _ENDS).get(found["module"])
        if not found or not module or module.endswith("norm") == bool(found["factor"]):
            raise Ctx2LoraError(f"the tensor {name!r:.80} belongs to no module that we know")
        path = f"model.layers.{found['layer']}.{module}" if found["layer"] else module
        if found["factor"]:
            loras[path] = _pair(stored, name.rpartition(".")[0], path, alpha)
        else:  # llama.cpp ignores these norms, but the adapter was trained with them
            norms[path] = tensor.float() - 1 if architecture in SHIFTED_NORMS else tensor
    return loras, norms


def _pair(stored: Mapping[str, Tensor], name: str, path: str, alpha: float) -> _Lora:
    if missing := [key for key in (f"{name}.lora_a", f"{name}.lora_b") if key not in stored]:
        raise Ctx2LoraError(f"{missing[0]} is missing")
    a, b = stored[f"{name}.lora_a"], stored[f"{name}.lora_b"]
    shapes, dimensions = f"{list(a.shape)} and {list(b.shape)}", 3 if ".experts." in path else 2
    if path == _EMBEDDING and a.dim() == 2:  # llama.cpp looks up its rows, one for each token
        a = a.T.contiguous()
    is_pair = a.dim() == b.dim() == dimensions and a.shape[:-1] == (*b.shape[:-2], b.shape[-1])
    if not is_pair:
        raise Ctx2LoraError(f"the factors of {name}, {shapes}, do not fit each other")
    return _Lora(a, b, alpha or b.shape[-1])


def _with_gate_and_up_joined(loras: Mapping[str, _Lora]) -> dict[str, _Lora]:
    """Joins the experts' gate and up, and keys all factors by PEFT's targets.

    For the experts and the router, PEFT targets a parameter and not a module.
    """
    joined: dict[str, _Lora] = {}
    halves: dict[str, dict[str, _Lora]] = defaultdict(dict)
    for path, lora in loras.items():
        parent, _, name = path.rpartition(".")
        if not parent.endswith(".experts"):
            joined[f"{path}.weight" if name in ("gate", "router") else path] = lora
        elif name == "down":
            joined[f"{parent}.down_proj"] = lora
        else:
            halves[f"{parent}.gate_up_proj"][name] = lora
    return joined | {target: _block_diagonal(target, pair) for target, pair in halves.items()}


def _block_diagonal(target: str, halves: Mapping[str, _Lora]) -> _Lora:
    """One pair of factors for gate and up together. A half that the file lacks adds zero."""
    parts = list(halves.values())
    if len({(each.a.shape[-1], *each.b.shape[:-1]) for each in parts}) > 1:
        raise Ctx2LoraError(f"the factors for the gate and for up of {target} differ in shape")
    scale, rank = parts[0].alpha / parts[0].rank, sum(each.rank for each in parts)
    blocks = []
    for role, lora in halves.items():
        b = lora.b if (ratio := lora.alpha / lora.rank / scale) == 1 else lora.b.float() * ratio
        zeros = torch.zeros_like(b)
        blocks.append(torch.cat([b, zeros] if role == "gate" else [zeros, b], dim=1))
    return _Lora(torch.cat([each.a for each in parts], 1), torch.cat(blocks, 2), scale * rank)


def _in_pefts_form(target: str, lora: _Lora, targets: Mapping[str, _Lora]) -> dict[str, Tensor]:
    if target == _EMBEDDING:
        return {f"{target}.{EMBEDDING_A}": lora.a, f"{target}.{EMBEDDING_B}": lora.b}
    if lora.a.dim() == 2:
        module = target.removesuffix(".weight")
        return {f"{module}.{A}": lora.a, f"{module}.{B}": lora.b}
    module, _, parameter = target.rpartition(".")
    if parameter == "gate_up_proj" and f"{module}.down_proj" in targets:
        module += ".base_layer"  # PEFT wraps the module once for each parameter, in their order
    # PEFT's A has the experts in blocks, and its B has them interleaved.
    return {
        f"{module}.{A}": lora.a.flatten(0, 1),
        f"{module}.{B}": lora.b.permute(1, 2, 0).flatten(1),
    }


def _config(
    loras: Mapping[str, _Lora], norms: list[str], fields: Mapping[str, Any]
) -> dict[str, Any]:
    if not loras:
        raise Ctx2LoraError("it holds no LoRA factors")
    rank, alpha = Counter((each.rank, each.alpha) for each in loras.values()).most_common(1)[0][0]
    parameters = [t for t, each in loras.items() if each.a.dim() == 3 or t.endswith(".weight")]
    base = re.fullmatch(
        r"https://huggingface\.co/([\w.-]+/[\w.-]+)",
        str(fields.get("general.base_model.0.repo_url")),
    )
    return {
        "peft_type": "LORA",
        "peft_version": "0.20.0",  # this tells how the factors of square experts are oriented
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base and base[1],
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(t): each.rank for t, each in loras.items() if each.rank != rank},
        "alpha_pattern": {re.escape(t): e.alpha for t, e in loras.items() if e.alpha != alpha},
        "target_modules": sorted(loras.keys() - parameters),
        "target_parameters": parameters or None,
        "modules_to_save": norms or None,
    }
