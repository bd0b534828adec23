"""DoRA and replaced biases, as the LoRA op's `gain * (base + delta) + bias`."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ctx2lora.adapters.keys import Parts
from ctx2lora.adapters.residents import check_finite
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.bind.base_tensors import is_plain
from ctx2lora_kernels.lora import LoraWeights
from ctx2lora_kernels.quant import PackedTensor

ROWS_AT_ONCE = 1024


def folded(
    module: nn.Module,
    lora: LoraWeights,
    magnitude: Tensor | None,
    replaced: Parts,
    *,
    base_is_replaced: bool,
    model_dtype: torch.dtype,
    pool_dtype: torch.dtype,
) -> LoraWeights:
    """Gives `lora` the gain and bias that stand for DoRA's magnitude and for a replaced bias.

    With `base_is_replaced`, the base output will be computed from the replaced tensors.
    """
    weight, old_bias = _affine_form(module, lora.shape[1], model_dtype)
    gain, bias = None, lora.bias
    if magnitude is not None:
        if "weight" in replaced:
            weight = _as_outputs_by_inputs(module, replaced["weight"])
        gain = magnitude.float().flatten() / _row_norms(weight, lora).cpu()
        check_finite("DoRA's gain", gain, pool_dtype)
    if old_bias is not None:
        # The op scales the bias with the rest of the base output, and DoRA does not.
        wanted = replaced.get("bias", old_bias).float().cpu()
        present = wanted if base_is_replaced else old_bias.float().cpu()
        change = wanted - (present if gain is None else present * gain)
        bias = change if bias is None else bias + change
        check_finite("the bias", bias, pool_dtype)
    return replace(lora, gain=gain, bias=bias)


def dora_terms(
    module: nn.Module, lora: LoraWeights, model_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """What DoRA takes from a layer: the norms of the merged weight's rows, and the bias."""
    weight, bias = _affine_form(module, lora.shape[1], model_dtype)
    return _row_norms(weight, lora), bias


def _as_outputs_by_inputs(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(module, Conv1D | nn.Embedding) else weight.flatten(1)


def _affine_form(
    module: nn.Module, inputs: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """The weight as [out, in], and the bias. `dtype` is what the layer computes in."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if weight is not None and is_plain(weight):
        # Packed values are not rounded to the model's dtype in the product, so not here either.
        exact = weight.float() if isinstance(weight, PackedTensor) else weight
        return _as_outputs_by_inputs(module, exact), bias
    if isinstance(module, nn.modules.conv._ConvNd | nn.Embedding):
        raise Ctx2LoraError("DoRA and biases need its weight, which is offloaded or quantised")
    # However a layer stores its weight, its outputs for zero and for the unit vectors reveal it.
    device = next(iter([*module.parameters(), *module.buffers()])).device
    device = torch.device("cpu") if device.type == "meta" else device
    units = torch.eye(inputs + 1, inputs, dtype=dtype, device=device)
    answers = torch.cat([module(part).float() for part in units.split(ROWS_AT_ONCE)])
    return (answers[:-1] - answers[-1]).T, answers[-1]


def _row_norms(weight: Tensor, lora: LoraWeights) -> Tensor:
    """Of the merged weight. DoRA's gain is each output's magnitude over its norm."""
    a, b = lora.a.to(weight.device, torch.float32), lora.b.to(weight.device, torch.float32)
    norms = [
        torch.addmm(rows.float(), b_rows, a, alpha=lora.scale).norm(dim=1)
        for rows, b_rows in zip(weight.split(ROWS_AT_ONCE), b.split(ROWS_AT_ONCE), strict=True)
    ]
    return torch.cat(norms)
