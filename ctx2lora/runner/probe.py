"""Whether a model computes what its records say.

A narrow twin is built from the model's config, with all of its layers and with random weights. The
twin's own forward must give what the step's reference gives for the twin's records.
"""

import copy
from typing import Any

import torch
from torch import nn

from ctx2lora.model.patch.registry import Patch
from ctx2lora.runner.reading import Unsupported, read_decoder
from ctx2lora_kernels.step.batch import Chunk, new_cache, packed
from ctx2lora_kernels.step.decoder import reference

FLASH_ATTENTION = ("flash_attention_2", "flash_attention_3")  # they compute what "eager" does

_TOKENS, _WINDOW = 7, 3
_SIZES = {
    "vocab_size": _TOKENS,
    "hidden_size": 12,
    "intermediate_size": 10,
    "moe_intermediate_size": 6,
    "shared_expert_intermediate_size": 4,
}
# Large values show a clamp. The projection after them hides them from the rest.
_GAINS = {"q_proj": 3, "v_proj": 1e3, "o_proj": 3e-4, "gate_proj": 10, "gate_up_proj": 10}
_GAINS |= {"down_proj": 1e-2}


def confirm(model: Any, head_dim: int) -> None:
    try:
        with torch.inference_mode(False), torch.no_grad():
            agrees = _agrees(_twin_of(model, head_dim))
    except Unsupported:
        raise
    except Exception as error:  # it takes other arguments or sizes
        raise Unsupported(f"a narrow {type(model).__name__} does not run") from error
    if not agrees:
        raise Unsupported(f"{type(model).__name__} computes something else")


def _agrees(twin: Any) -> bool:
    ids, generator = list(range(_TOKENS)), torch.Generator().manual_seed(0)
    for module in twin.get_decoder(), twin.get_output_embeddings():
        for name, parameter in module.named_parameters():
            gain = next((gain for part, gain in _GAINS.items() if part in name.split(".")), 1)
            width = parameter.shape[-1] if parameter.dim() > 1 else 1
            parameter.normal_(std=gain * width**-0.5, generator=generator)
    patch = Patch(twin)
    decoder = read_decoder(twin, patch)
    patch.remove()

    # Some models treat far positions differently.
    first = max(twin.config.get_text_config().max_position_embeddings - _TOKENS, 0)
    step = packed([Chunk(ids, 0, [0])])
    step = step._replace(positions=step.positions + first, logit_indices=step.token_ids)
    ours = reference(
        new_cache(decoder, 1, twin.config.get_text_config().head_dim), decoder, step, None
    )
    inputs = {"input_ids": step.token_ids[None].long(), "position_ids": step.positions[None].long()}
    theirs = twin(**inputs, use_cache=False, return_dict=True).logits[0].double()
    # transformers computes norms and softmaxes in fp32 whatever the model's dtype.
    return bool((ours - theirs).norm() < 3e-5 * theirs.norm())


def _twin_of(model: Any, head_dim: int) -> Any:
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    sizes = {name: size for name, size in _SIZES.items() if hasattr(text, name)}
    sizes |= {"sliding_window": _WINDOW} if getattr(text, "sliding_window", None) else {}
    vars(text).update(sizes, head_dim=head_dim, pad_token_id=None)
    config._experts_implementation = "eager"
    if text._attn_implementation in FLASH_ATTENTION:
        config._attn_implementation = "eager"
    with torch.device("meta"):
        twin = type(model)(config).eval()
    for get in ("get_decoder", "get_output_embeddings"):
        originals = dict(getattr(model, get)().named_modules())
        part = getattr(twin, get)().to(torch.float64).to_empty(device="cpu")
        for path, module in part.named_modules():
            _take_settings(module, originals[path])
    return twin


def _take_settings(twin: nn.Module, original: nn.Module) -> None:
    """Whatever was changed after the model was built, except sizes."""
    if type(twin) is not type(original):
        raise Unsupported(f"a {type(original).__name__} stands where a {type(twin).__name__} did")
    for name, value in vars(original).items():
        if isinstance(value, float | bool | str) and not name.startswith("_"):
            vars(twin)[name] = value
    for name, buffer in original.named_buffers(recurse=False):
        ramp = torch.linspace(0, 1, buffer.numel(), device="cpu").view(buffer.shape)
        setattr(
            twin, name, buffer.to("cpu", copy=True) if buffer.any() else ramp
        )  # zeros would hide a bias
