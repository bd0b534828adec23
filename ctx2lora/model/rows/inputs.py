"""The inputs of a probe: four rows, of which the second differs and the others are the same.

A layer sees the rows in order if its input has that pattern too. Putting time first, sorting,
reversing or selecting tokens, and a table that belongs to no row all break the pattern.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ctx2lora.checkpoints.modules import token_tables
from ctx2lora.model.patch.entry_points import Method
from ctx2lora.model.patch.towers import placeholder_ids
from ctx2lora.model.patch.whisper import drops_rows, one_window

ROWS, ODD_ROW = 4, 1
_TEXT_LENGTH = 7  # a prime, so that chunks of the flattened tokens do not end where the rows do
_TEXT_INPUTS = ("input_ids", "inputs_embeds", "encoder_outputs")
_FLOATS_OF_TEXT = {"inputs_embeds", "attention_mask"}

Inputs = dict[str, Any]  # an argument that has no name is under its position, such as "0"


def is_cache(name: str, value: object) -> bool:
    """Whether a call changes this argument in place."""
    is_recurrent_state = name in ("cache_params", "state") and value is not None
    return is_recurrent_state or hasattr(value, "reorder_cache")


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def with_changed_leaves(change: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """A copy of a nested argument. `change` gets each leaf, with the last name that leads to it.

    PyTorch's trees do not look into other mappings than dicts, such as a tokenizer's output.
    """

    def changed(leaf: Any) -> Any:
        if not isinstance(leaf, MutableMapping):
            return change(name, leaf)
        twin = copy.copy(leaf)
        for key, item in leaf.items():
            twin[key] = with_changed_leaves(change, str(key), item)
        return twin

    return tree_map(changed, value, is_leaf=lambda each: isinstance(each, MutableMapping))


def forward_inputs(
    method: Method, args: Sequence[Any], kwargs: Mapping[str, Any], generates: bool
) -> Inputs:
    """A call's arguments by name, without caches, labels and the options of `generate`."""
    model, names = method.module, method.parameter_names
    if generates:
        main = args[0] if args else kwargs.get("inputs")
        given = {} if main is None else {getattr(model, "main_input_name", "0"): main}
        given |= {name: value for name, value in kwargs.items() if name in names}
    elif len(args) > len(names):
        given = {str(position): value for position, value in enumerate(args)} | dict(kwargs)
    else:
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
    return {n: value for n, value in given.items() if n != "labels" and not is_cache(n, value)}


def as_arguments(inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
    args = [value for name, value in inputs.items() if name.isdigit()]
    return args, {name: value for name, value in inputs.items() if not name.isdigit()}


def has_text(inputs: Inputs) -> bool:
    return any(inputs.get(name) is not None for name in _TEXT_INPUTS)


def is_text(method: Method, inputs: Inputs, has_towers: bool) -> bool:
    """Whether a few made-up tokens can stand for these inputs, as they can for a decoder.

    Towers are run apart from the text, unless the text model attends to their output.
    """
    model = method.module
    if not method.is_forward or getattr(model, "main_input_name", None) != "input_ids":
        return False
    if has_towers and inputs.get("cross_attention_mask") is None:
        return True
    floats = {n for n, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()}
    is_decoder = hasattr(model, "generate") and not is_encoder_decoder(model)
    return is_decoder and floats <= _FLOATS_OF_TEXT


def choice_count(inputs: Inputs) -> int:
    """The number of texts in a row, which is more than 1 for multiple choice."""
    ids = inputs.get("input_ids")
    return ids.shape[1] if isinstance(ids, Tensor) and ids.dim() == 3 else 1


def size_key(inputs: Inputs, rows: int, is_rounded: bool) -> Hashable:
    """A key for the calls that can share a probe. Rounded sizes agree within a factor of two."""

    def described(value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return value if isinstance(value, bool) else None
        sizes = tuple(size.bit_length() if is_rounded else size for size in value.shape[1:])
        return value.shape[:1] == (rows,), sizes

    def leaves(value: Any) -> list[Any]:
        if value is None or isinstance(value, Tensor):
            return [value]
        if isinstance(value, Mapping):
            return [leaf for item in value.values() for leaf in leaves(item)]
        return tree_leaves(value)

    return tuple((name, *map(described, leaves(inputs[name]))) for name in sorted(inputs))


def text_inputs(model: Any) -> Inputs:
    """Made-up tokens for a probe. The odd row has other tokens, and padding on the left."""
    ids = _made_up_ids(model, ROWS)
    mask = torch.ones_like(ids)
    mask[ODD_ROW, 0] = 0
    optional = {"attention_mask": mask, "position_ids": _positions(ids), "decoder_input_ids": ids}
    names = Method(model).parameter_names
    return {"input_ids": ids} | {name: each for name, each in optional.items() if name in names}


def next_text_inputs(inputs: Inputs) -> Inputs:
    """The decode step that follows `text_inputs`."""
    step = {name: tensor[:, -1:] for name, tensor in inputs.items()}
    if "attention_mask" in step:
        step["attention_mask"] = torch.cat([inputs["attention_mask"], step["attention_mask"]], 1)
    if "position_ids" in step:
        step["position_ids"] = step["position_ids"] + 1
    return step


def inputs_like(method: Method, inputs: Inputs, rows: int, count: int) -> Inputs:
    """`count` copies of a call's first row, at its own sizes, with the odd row changed.

    Some models choose their arithmetic by the length, and BigBird does so for good.
    """
    model, names = method.module, method.parameter_names

    def copied(name: str, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (rows,):
            return tensor
        tensor = tensor[:1].repeat_interleave(count, 0)
        if name == "attention_mask" and tensor.dim() == 2:
            tensor.fill_(1)
        elif name.endswith("input_ids") and (tables := token_tables(model)):
            # An adapter's own tokens do not exist in a probe, which runs the base model.
            tensor.clamp_(max=min(len(table.weight) for table in tables.values()) - 1)
        if count > ODD_ROW:
            tensor[ODD_ROW] = _changed(method, name, tensor[ODD_ROW])
        return tensor

    # A classifier makes its decoder's input from the encoder's, and needs them equally long.
    generates = hasattr(model, "generate")
    needs_decoder_ids = generates or any(name.startswith("decoder_") for name in inputs)
    if is_encoder_decoder(model):
        inputs = {name: each for name, each in inputs.items() if not name.startswith("decoder_")}
    if drops_rows(model):
        inputs = one_window(model, inputs)
    inputs = {n: with_changed_leaves(copied, n, value) for n, value in inputs.items()}
    if is_encoder_decoder(model) and needs_decoder_ids and "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = _made_up_ids(model, count)
    # BLIP generates from an image alone, but its forward needs text.
    if generates and "input_ids" in names and not has_text(inputs):
        inputs["input_ids"] = _made_up_ids(model, count)
    ids = inputs.get("input_ids")
    if "position_ids" in names and isinstance(ids, Tensor) and ids.dim() == 2:
        inputs["position_ids"] = _positions(ids)
    return inputs


def _changed(method: Method, name: str, row: Tensor) -> Tensor:
    """Other data of the same kind. Tensors that may describe the layout stay as they are."""
    model = method.module
    if name == "attention_mask" and row.dim() == 1 and len(row) > 1:
        return torch.cat([row[:-1], torch.zeros_like(row[-1:])])
    if row.is_floating_point() and "mask" not in name:
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(row.shape, generator=generator, device="cpu").to(row)
        return row + noise * (float(row.abs().mean()) or 1.0)
    if name.endswith("input_ids") or name in ("0", *method.parameter_names[:1]):
        counted, other = row.new_tensor(_counted_ids(model)), (row - 1).abs()
        is_kept = torch.isin(row, counted) | torch.isin(other, counted)
        other = torch.where(is_kept, row, other)
        if row.dim() == 1 and len(row) > 1 and not is_kept[-1] and not is_encoder_decoder(model):
            # Some models find a row's length from its padding.
            other[-1] = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
        return other
    return row


def _counted_ids(model: Any) -> list[int]:
    """The tokens whose number in a row must not change, such as BART's end tokens."""
    end = getattr(model.config, "eos_token_id", None) if is_encoder_decoder(model) else None
    return placeholder_ids(model) + ([end] if isinstance(end, int) else [])


def _made_up_ids(model: Any, count: int) -> Tensor:
    """Token ids that are small enough for any vocabulary, and are not the usual special tokens."""
    ordinary = [each for each in range(3, 16) if each not in placeholder_ids(model)]
    rows = [ordinary[int(row == ODD_ROW) :][:_TEXT_LENGTH] for row in range(count)]
    size = min((len(table.weight) for table in token_tables(model).values()), default=16)
    device = next(model.parameters()).device
    # Offloaded weights have no device, and accelerate then moves the inputs itself.
    return torch.tensor(rows, device="cpu" if device.type == "meta" else device) % size


def _positions(ids: Tensor) -> Tensor:
    """Positions that differ in the odd row, so that a position embedding shows the pattern too."""
    positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    positions[ODD_ROW : ODD_ROW + 1].sub_(1).clamp_(min=0)
    return positions
