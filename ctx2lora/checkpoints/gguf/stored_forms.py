"""How llama.cpp's converter stores each of transformers' tensors."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_layout import PAIRED_ROWS, SHIFTED_NORMS, halves_order

# Within a layer, the names that the gguf package's table lacks or has for another architecture.
# Files differ in some, so these are alternatives, and a plus sign joins the rows of two tensors.
_NAMES = {
    r".*experts\.gate_up_proj": "ffn_gate_exps.weight+ffn_up_exps.weight ffn_gate_up_exps.weight",
    r".*experts\.gate_up_proj_bias": "ffn_gate_exps.bias+ffn_up_exps.bias ffn_gate_up_exps.bias",
    r".*experts\.down_proj": "ffn_down_exps.weight",
    r".*experts\.down_proj_bias": "ffn_down_exps.bias",
    r"\w+\.(gate|router)\.weight": "ffn_gate_inp.weight",
    r".*(e_score_correction|expert)_bias": "exp_probs_b.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_shexp.weight+ffn_up_shexp.weight",
    r"self_attn\.qkv_proj\.weight": "attn_qkv.weight attn_q.weight+attn_k.weight+attn_v.weight",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"layer_scalar": "layer_output_scale.weight",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.in_proj_qkvz\.weight": "attn_qkv.weight+attn_gate.weight ssm_in.weight",
}


class StoredForm(NamedTuple):
    parts: list[str]  # the file's tensors, whose rows follow each other
    rows: Tensor | None = None  # for each of transformers' rows, the one of those that holds it
    columns: Tensor | None = None  # for each of the file's columns, transformers'
    is_transposed: bool = False  # transformers has [..., in, out]
    is_shifted: bool = False  # the file holds one plus the value
    is_decay: bool = False  # the file holds -exp(value)

    @property
    def row_axis(self) -> int:
        return int("_exps." in self.parts[0])


def distinct_tensors(model: Any) -> dict[str, Tensor]:
    """What a file must hold. A tied tensor goes by its first name, which is the embedding's."""
    names: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def tensor_names(architecture: str, layers: int) -> gguf.TensorNameMap:
    """The gguf package's table from transformers' names to the file's."""
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(numbers[architecture], layers)


class StoredForms:
    """`present` has the names in a file, and decides among alternatives."""

    def __init__(self, architecture: str, config: Any, present: Container[str] = ()) -> None:
        self._architecture, self._config, self._present = architecture, config, present
        self._names = tensor_names(architecture, config.num_hidden_layers)

    def of(self, name: str, shape: torch.Size) -> StoredForm:
        form, architecture = StoredForm(self._parts(name)), self._architecture
        first = form.parts[0]
        if ".linear_attn." in name:
            return self._of_delta_rule(name, form)._replace(is_decay=name.endswith("A_log"))
        if architecture in PAIRED_ROWS and re.search(r"attn_[qk]\.", first):
            heads = "num_attention_heads" if "attn_q" in first else "num_key_value_heads"
            head_dim = shape[0] // getattr(self._config, heads)
            return form._replace(rows=halves_order(shape[0], head_dim))
        if architecture == "gpt-oss" and ".experts." in name:  # its gate and up alternate
            rows = _indices(2, shape[-1] // 2).T.flatten() if "gate_up" in name else None
            return form._replace(rows=rows, is_transposed=len(shape) == 3)
        return form._replace(
            is_shifted=architecture in SHIFTED_NORMS and first.endswith("norm.weight")
        )

    def _parts(self, name: str) -> list[str]:
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
            spellings = (each for rule, each in _NAMES.items() if re.fullmatch(rule, found[2]))
            alternatives = [
                [f"blk.{found[1]}.{part}" for part in each.split("+")]
                for each in next(spellings, "").split()
            ]
            if alternatives:
                return next(
                    (each for each in alternatives if each[0] in self._present), alternatives[0]
                )
        if (source := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise Ctx2LoraError(f"GGUF has no name for {name}")
        return [source]

    def _of_delta_rule(self, name: str, form: StoredForm) -> StoredForm:
        config, part = self._config, name.split(".")[4]
        key_heads, group = (
            config.linear_num_key_heads,
            config.linear_num_value_heads // config.linear_num_key_heads,
        )
        keys, width = key_heads * config.linear_key_head_dim, config.linear_value_head_dim
        if part == "in_proj_qkvz" and len(form.parts) > 1:
            # The file has all of q, k, v and z in turn, and transformers has them by key head.
            values = key_heads * group * width
            pieces = _indices(2 * keys + 2 * values).split([keys, keys, values, values])
            return form._replace(
                rows=torch.cat([p.view(key_heads, -1) for p in pieces], 1).flatten()
            )
        if self._architecture == "qwen3next" or group == 1 or part == "norm":
            return form
        # In the file, consecutive value heads have different key heads.
        heads = _indices(group, key_heads).T.flatten()
        features = (heads[:, None] * width + _indices(width)).flatten()
        if part == "out_proj":
            return form._replace(columns=features.argsort())
        if part in ("in_proj_qkv", "conv1d"):
            return form._replace(rows=torch.cat([_indices(2 * keys), 2 * keys + features]))
        return form._replace(rows=features if part == "in_proj_z" else heads)


def _indices(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)
