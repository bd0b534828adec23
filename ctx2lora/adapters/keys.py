"""The names of an adapter's tensors, as PEFT writes them and as other trainers leave them."""

import re
from collections.abc import Mapping

from torch import Tensor

from ctx2lora.errors import Ctx2LoraError

KEY_PREFIX = "base_model.model."
A, B, B_BIAS = "lora_A.weight", "lora_B.weight", "lora_B.bias"
EMBEDDING_A, EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
MAGNITUDE = "lora_magnitude_vector"
TOKENS = "token_adapter.trainable_tokens_delta"
# A *part* is what follows the module's path in a key. Any part but these names one of the module's
# tensors, perhaps after `base_layer.`.
LORA_PARTS = (A, B, B_BIAS, EMBEDDING_A, EMBEDDING_B, MAGNITUDE)

Parts = dict[str, Tensor]

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_NAME = r"(?:\.(?P<name>(?!weight$|bias$)[^.]+))?"  # the adapter's, which PEFT usually removes
_FORMS = [
    re.compile(rf"\.(lora_[AB]){_NAME}(?P<end>\.weight|\.bias)$"),
    re.compile(rf"\.(lora_embedding_[AB]|{MAGNITUDE}|{TOKENS}){_NAME}(\.weight)?$"),
    re.compile(r"\.((?:token_adapter\.)?base_layer\.(?:weight|bias))$"),
    re.compile(r"\.([^.]+)$"),
]
_SAVED_COPY = re.compile(r"\.modules_to_save\.(?:(?P<name>[^.]+)\.)?(?=.)")
# These keys hold the original of a module in `modules_to_save`, or state that only training uses.
_UNUSED = re.compile(r"\.(original_module|lora_velora_[a-z_]+|lora_monteclora_sampler)(\.|$)")


def by_module(tensors: Mapping[str, Tensor]) -> dict[str, Parts]:
    """The tensors by module path, and then by the rest of their key."""
    modules: dict[str, Parts] = {}
    names: set[str | None] = {None}
    for written, tensor in tensors.items():
        key = _WRAPPERS.sub("", written).rpartition(KEY_PREFIX)[2]
        if _UNUSED.search(key):
            continue
        if copy := _SAVED_COPY.search(key):
            names.add(copy["name"])
            key = f"{key[: copy.start()]}.{key[copy.end() :]}"
        if (found := next(filter(None, (form.search(key) for form in _FORMS)), None)) is None:
            raise Ctx2LoraError(f"the tensor {written!r} belongs to no module")
        groups = found.groupdict()
        path, part = key[: found.start()], found[1] + groups.get("end", "")
        names.add(groups.get("name"))
        if len(names) > 2:
            listed = " and ".join(sorted(map(repr, filter(None, names))))
            raise Ctx2LoraError(f"it holds the adapters {listed}; save each on its own")
        if part in (*LORA_PARTS, TOKENS) and not tensor.is_floating_point():
            raise Ctx2LoraError(f"the tensor {written!r} holds {tensor.dtype}, not floats")
        if part in (A, B, EMBEDDING_A, EMBEDDING_B) and (tensor.dim() < 2 or not tensor.numel()):
            raise Ctx2LoraError(
                f"the tensor {written!r} is {list(tensor.shape)}, which is no matrix: DeepSpeed "
                "ZeRO-3 and FSDP leave that unless the weights are gathered for saving"
            )
        parts = modules.setdefault(path, {})
        if part in parts and not tensor.equal(parts[part]):  # PEFT saves some biases twice
            raise Ctx2LoraError(f"the tensor {written!r} is there under two names")
        parts[part] = tensor.detach() if tensor.requires_grad else tensor
    return modules
