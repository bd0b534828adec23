"""transformers' `rope_parameters` for a GGUF file."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ctx2lora.checkpoints.gguf.file import GgufFile, read_tensor
from ctx2lora.checkpoints.gguf.settings import GgufSettings
from ctx2lora.errors import Ctx2LoraError

# These tensors have a divisor for each frequency, and become settings of the config.
FACTORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
ROPE_TENSORS = (FACTORS, *LONG_ROPE_FACTORS.values())

_YARN = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


def rope_parameters(settings: GgufSettings, file: GgufFile, head_dim: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 1e4)}
    kind = settings.get("rope.scaling.type", "linear")
    old_factor = settings.get("rope.scale_linear")
    factor = settings.get("rope.scaling.factor") or old_factor or 1.0
    trained = settings.get("rope.scaling.original_context_length")
    yarn = settings.present(_YARN)
    if kind not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type")
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    if stored := next((name for name in ROPE_TENSORS if name in file.tensors), None):
        if is_scaled:
            raise Ctx2LoraError(f"{stored} together with {kind} scaling is not supported")
        if stored != FACTORS:
            return rope | _long_rope(settings, file)
        rule = _proportional_rope if settings.architecture == "gemma4" else _llama3_rope
        return rule(rope, _factors(file, FACTORS), head_dim)
    if kind == "yarn":
        rope |= yarn
        rope["original_max_position_embeddings"] = trained or settings.required("context_length")
        if all_dimensions := settings.get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": all_dimensions}
    return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope


def _factors(file: GgufFile, name: str) -> Tensor:
    return read_tensor(file.tensor(name), torch.float32).float()


def _long_rope(settings: GgufSettings, file: GgufFile) -> dict[str, Any]:
    trained = settings.required("rope.scaling.original_context_length")
    return {field: _factors(file, name).tolist() for field, name in LONG_ROPE_FACTORS.items()} | {
        "rope_type": "longrope",
        "original_max_position_embeddings": trained,
        "factor": settings.required("context_length") / trained,
        "attention_factor": settings.get("rope.scaling.attn_factor", 1.0),
    }


def _proportional_rope(plain: dict[str, Any], factors: Tensor, head_dim: int) -> dict[str, Any]:
    """Gemma 4 turns only the first pairs of a head. The file stops the others by a huge divisor."""
    turning = int((factors == 1).sum())
    if factors.shape != (head_dim // 2,) or (factors[turning:] < 1e20).any():
        raise Ctx2LoraError(f"{FACTORS} does not follow Gemma 4's rule")
    return plain | {"rope_type": "proportional", "partial_rotary_factor": turning / len(factors)}


def _llama3_rope(plain: dict[str, Any], factors: Tensor, head_dim: int) -> dict[str, Any]:
    """Recovers Llama 3's RoPE settings from the file, which has a divisor for each frequency."""
    rope = plain | {"rope_type": "llama3", "factor": float(factors.max())}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        head_dim=head_dim, rope_parameters=dict(rope), max_position_embeddings=1 << 20
    )
    unscaled = plain["rope_theta"] ** -(torch.arange(0, head_dim, 2, device="cpu") / head_dim)
    expected = unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    if factors.shape != expected.shape or not torch.allclose(factors, expected, rtol=1e-4):
        raise Ctx2LoraError(f"{FACTORS} does not follow Llama 3's rule")
    return rope
