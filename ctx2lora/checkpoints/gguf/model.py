"""From a GGUF file's tensors to a transformers model's."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.checkpoints.formats.common import LeftToTransformers
from ctx2lora.checkpoints.gguf.architectures import ARCHITECTURES
from ctx2lora.checkpoints.gguf.config import build_config
from ctx2lora.checkpoints.gguf.file import GgufFile, read_tensor
from ctx2lora.checkpoints.gguf.rope import ROPE_TENSORS
from ctx2lora.checkpoints.gguf.settings import GgufSettings
from ctx2lora.checkpoints.gguf.stored_forms import StoredForm, StoredForms, distinct_tensors
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_header import FLOAT_TYPES, GgufTensor
from ctx2lora_kernels.quant import PackedTensor

# The converter may join these tensors of a layer, in this order, into one.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class _Source(NamedTuple):
    parts: list[list[GgufTensor]]  # each is one tensor, or one for each expert
    form: StoredForm
    shape: torch.Size  # transformers'


class GgufModel:
    def __init__(self, file: GgufFile) -> None:
        self._file, settings = file, GgufSettings(file.fields)
        self._architecture = settings.architecture
        if (kind := file.fields.get("general.type", "model")) == "adapter":
            raise Ctx2LoraError(
                "it is an adapter, not a model; give it to load_adapter or --adapter"
            )
        if kind != "model":
            raise Ctx2LoraError(f"{file.name} holds no model; its general.type is {kind!r}")
        settings.check_other_keys()
        if self._architecture not in ARCHITECTURES:
            raise LeftToTransformers(f"GGUF of the architecture {self._architecture!r}")
        self._blocks = settings.required("block_count")
        if self._blocks > len(file.tensors):
            raise Ctx2LoraError(
                f"its {len(file.tensors)} tensors are too few for {self._blocks} layers"
            )

    def config(self) -> Any:
        return build_config(self._file, self._special_tokens())

    def tensors(self, model: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Reads the value of each tensor of `model`, which is on the meta device."""
        plan, stored = self._plan(model)
        used = {tensor.name for each in plan.values() for part in each.parts for tensor in part}
        if unused := [n for n in stored if n not in used and not self._is_spare(n, model.config)]:
            raise Ctx2LoraError(f"a {type(model).__name__} has no place for {min(unused)}")
        for name, each in plan.items():
            yield name, _read(each, dtype)

    def quantised_parameters(self, model: Any) -> set[str]:
        return {
            name
            for name, each in self._plan(model)[0].items()
            if any(part[0].kind.name not in FLOAT_TYPES for part in each.parts)
        }

    def _plan(self, model: Any) -> tuple[dict[str, _Source], dict[str, GgufTensor]]:
        """Where each of the model's tensors comes from, and the file's, with joined ones apart."""
        forms = StoredForms(self._architecture, model.config, self._file.tensors)
        shapes = {name: tensor.shape for name, tensor in distinct_tensors(model).items()}
        wanted = {name: (shape, forms.of(name, shape)) for name, shape in shapes.items()}
        rows = {form.parts[0]: shape[0] for shape, form in wanted.values() if len(form.parts) == 1}
        stored = self._with_joined_apart(rows)

        def by_expert(name: str, count: int) -> list[GgufTensor]:
            """Mixtral's oldest files have a tensor for each expert."""
            names = [name]
            if "_exps." in name and name.replace("_exps.", ".0.") in stored:
                names = [name.replace("_exps.", f".{number}.") for number in range(count)]
            if missing := [each for each in names if each not in stored]:
                raise Ctx2LoraError(f"{missing[0]} is missing")
            return [stored[each] for each in names]

        plan = {
            name: _Source([by_expert(part, shape[0]) for part in form.parts], form, shape)
            for name, (shape, form) in wanted.items()
        }
        return plan, stored

    def _with_joined_apart(self, rows: Mapping[str, int]) -> dict[str, GgufTensor]:
        """`rows` has the number of rows of each tensor that the model takes whole."""
        stored = dict(self._file.tensors)
        for name, tensor in self._file.tensors.items():
            found = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.\w+)", name)
            parts = (
                [found[1] + each + found[3] for each in _JOINED.get(found[2], ())] if found else []
            )
            if parts and all(each in rows and each not in stored for each in parts):
                stored |= tensor.split({each: rows[each] for each in parts})
                del stored[name]
        return stored

    def _is_spare(self, name: str, config: Any) -> bool:
        """Whether it went into the config, is in a layer that is left out, or is a shared key."""
        if not (found := re.fullmatch(r"blk\.(\d+)\.(.*)", name)):
            return name in ROPE_TENSORS
        layer, layers = int(found[1]), config.num_hidden_layers
        shares_keys = layer >= layers - getattr(config, "num_kv_shared_layers", 0)
        is_key = found[2].startswith(("attn_k.", "attn_k_norm.", "attn_v."))
        return layers <= layer < self._blocks or (shares_keys and is_key)

    def _special_tokens(self) -> dict[str, Any]:
        def token(kind: str) -> Any:
            return self._file.fields.get(f"tokenizer.ggml.{kind}_token_id")

        ends = list(dict.fromkeys(t for t in map(token, ("eos", "eot", "eom")) if t is not None))
        return {
            "bos_token_id": token("bos"),
            "pad_token_id": token("padding"),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        }


def _read(source: _Source, dtype: torch.dtype) -> Tensor:
    parts, form, shape = source
    shape = torch.Size([*shape[:-2], shape[-1], shape[-2]]) if form.is_transposed else shape
    axis = form.row_axis
    is_mixed = len({part[0].kind for part in parts}) > 1
    read = [_read_part(part, shape, axis, len(parts), dtype, is_mixed) for part in parts]
    values = read[0] if len(read) == 1 else torch.cat(read, axis)
    if values.shape != shape:
        raise Ctx2LoraError(
            f"{' and '.join(form.parts)} make {list(values.shape)}, not {list(shape)}"
        )
    if isinstance(values, PackedTensor):
        weight = values.weight if form.rows is None else values.weight.take_rows(form.rows)
        weight = weight if form.columns is None else weight._replace(order=form.columns.int())
        return PackedTensor(weight, dtype, form.is_transposed)
    values = values if form.rows is None else values.index_select(axis, form.rows)
    values = values if form.columns is None else values[:, form.columns.argsort()]
    if form.is_decay:
        return values.float().neg().log()
    if form.is_shifted:
        return values.float() - 1
    return values.mT.contiguous() if form.is_transposed else values


def _read_part(
    tensors: list[GgufTensor],
    whole: torch.Size,
    axis: int,
    count: int,
    dtype: torch.dtype,
    is_mixed: bool,
) -> Tensor:
    """One of `count` parts, in one tensor or in one for each expert."""
    shape = list(whole[1:] if len(tensors) > 1 else whole)
    if count > 1:  # only the sum of the parts' rows is known, and the caller checks that
        axis -= len(tensors) > 1
        shape[axis] = math.prod(tensors[0].shape) * shape[axis] // math.prod(shape)
    read = []
    for tensor in tensors:
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise Ctx2LoraError(f"{tensor.name} is {list(tensor.shape)}, not {shape}")
        read.append(read_tensor(tensor._replace(shape=tuple(shape)), dtype, is_mixed))
    return read[0] if len(read) == 1 else torch.stack(read)
