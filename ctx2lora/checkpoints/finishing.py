"""The last step of a load: checking that the kernels can take each packed weight where it is."""

import logging
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ctx2lora.checkpoints.destinations import parameter_holders, takes_transposed
from ctx2lora.errors import Ctx2LoraError
from ctx2lora_kernels.quant import PackedTensor

logger = logging.getLogger("ctx2lora")


def settle(model: nn.Module, quantised: Collection[str], int8_activations: bool) -> None:
    """Unpacks the weights that no kernel takes, and warns of floats among the `quantised` paths."""
    settled: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    widened, unrounded = [], []
    for path, module, name in list(parameter_holders(model)):
        weight, wanted = getattr(module, name), takes_transposed(module, name)
        if isinstance(weight, PackedTensor):
            if weight not in settled:
                settled[weight] = _settled(weight, wanted, int8_activations)
            setattr(module, name, weight := settled[weight])
        if isinstance(weight, PackedTensor):
            if _save_as_floats not in module._state_dict_hooks.values():
                module.register_state_dict_post_hook(_save_as_floats)
            unrounded += [path] * (int8_activations and not weight.weight.int8_activations)
        elif path in quantised and (wanted is not None or weight.dim() == 3):
            widened.append(path)
    if widened:
        logger.warning(
            "%d weights, such as %s, are offloaded or have a layout that no kernel takes. They are "
            "held as floats, which takes more memory and time",
            len(widened),
            widened[0],
        )
    if unrounded:
        logger.warning(
            "%d weights, such as %s, are not integers in groups of 32 or a multiple of that, so "
            "their activations are not rounded",
            len(unrounded),
            unrounded[0],
        )
    elif int8_activations and not settled:
        raise Ctx2LoraError("int8 activations need quantised weights, and none is packed")


def describe_weights(model: nn.Module) -> str:
    """Words on the model's weights, to be appended to the name of the back end."""
    packed = [each for each in model.parameters() if isinstance(each, PackedTensor)]
    if not any(each.weight.int8_activations for each in packed):
        return " with packed weights" if packed else ""
    return f" with packed weights and {'int8' if packed[0].is_cpu else 'unrounded'} activations"


def _settled(
    weight: PackedTensor, takes_transposed: bool | None, int8_activations: bool
) -> nn.Parameter:
    if weight.is_transposed is not takes_transposed:
        return nn.Parameter(weight.floats())
    record = weight.weight._replace(
        int8_activations=int8_activations and weight.weight.supports_int8_activations
    )
    return nn.Parameter(PackedTensor(record, weight.dtype, weight.is_transposed), False)


def _save_as_floats(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` hook, since no other library reads our layout. `keep_vars` turns it off."""
    for name, weight in module._parameters.items():
        if isinstance(weight, PackedTensor) and state.get(prefix + name, weight) is not weight:
            state[prefix + name] = weight.floats()
