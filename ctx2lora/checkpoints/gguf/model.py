"""From a GGUF file's tensors to a transformers model's."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ctx2lora.checkpoints.formats.common import LeftToTransformers
from ctx2lora.checkpoints.gguf.config import MODEL_TYPES, ROPE_FACTORS, build_config
from ctx2lora.checkpoints.gguf.file import GgufFile, read_tensor
from ctx2lora.checkpoints.gguf.settings import GgufSettings
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.io.gguf_header import FLOAT_TYPES
from ctx2lora.io.gguf_layout import PAIRED_ROWS, SHIFTED_NORMS, halves_order

# The names that the gguf package's table lacks.
_NAMES = {
    r"experts\.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    r"experts\.down_proj": ("ffn_down_exps.weight",),
    r"(gate|router)\.weight": ("ffn_gate_inp.weight",),
}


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
        if self._architecture not in MODEL_TYPES:
            raise LeftToTransformers(f"GGUF of the architecture {self._architecture!r}")
        self._blocks = settings.required("block_count")
        if self._blocks > len(file.tensors):
            raise Ctx2LoraError(
                f"its {len(file.tensors)} tensors are too few for {self._blocks} layers"
            )
        self._names = settings.tensor_names(self._blocks)

    def config(self) -> Any:
        return build_config(self._file, self._special_tokens())

    def tensors(self, model: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Reads the value of each parameter of `model`, which is on the meta device."""
        plan = self._plan(model)
        used = {name for parts in plan.values() for names in parts for name in names}
        layers = range(model.config.num_hidden_layers, self._blocks)
        left_out = (*(f"blk.{layer}." for layer in layers), ROPE_FACTORS)
        if unused := [n for n in self._file.tensors.keys() - used if not n.startswith(left_out)]:
            raise Ctx2LoraError(f"a {type(model).__name__} has no place for {min(unused)}")
        for name, parts in plan.items():
            shape = tuple(model.get_parameter(name).shape)
            if len(parts) > 1:
                shape = (shape[0], shape[1] // len(parts), *shape[2:])
            read = [self._read_part(names, shape, model.config, dtype) for names in parts]
            yield name, read[0] if len(read) == 1 else torch.cat(read, 1)

    def quantised_parameters(self, model: Any) -> set[str]:
        return {
            name
            for name, parts in self._plan(model).items()
            if any(self._file.tensor(names[0]).kind.name not in FLOAT_TYPES for names in parts)
        }

    def _plan(self, model: Any) -> dict[str, list[list[str]]]:
        """Each parameter's parts, such as gate and up, and the file's tensors for each part."""
        return {
            name: [self._by_expert(source, len(parameter)) for source in self._sources(name)]
            for name, parameter in model.named_parameters()
        }

    def _sources(self, name: str) -> list[str]:
        for pattern, sources in _NAMES.items():
            if found := re.fullmatch(rf"model\.layers\.(\d+)\.\w+\.{pattern}", name):
                return [f"blk.{found[1]}.{each}" for each in sources]
        if (source := self._names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise Ctx2LoraError(f"GGUF has no name for {name}")
        return [source]

    def _by_expert(self, name: str, count: int) -> list[str]:
        """The tensors that make up a stack. Mixtral's oldest files have one for each expert."""
        if "_exps." in name and name.replace("_exps.", ".0.") in self._file.tensors:
            return [name.replace("_exps.", f".{number}.") for number in range(count)]
        return [name]

    def _read_part(
        self, names: list[str], shape: tuple[int, ...], config: Any, dtype: torch.dtype
    ) -> Tensor:
        if len(names) == 1:
            return self._read(names[0], shape, config, dtype)
        return torch.stack([self._read(name, shape[1:], config, dtype) for name in names])

    def _read(self, name: str, shape: tuple[int, ...], config: Any, dtype: torch.dtype) -> Tensor:
        tensor, rows = self._file.tensor(name), None
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise Ctx2LoraError(f"{name} is {list(tensor.shape)}, not {list(shape)}")
        if self._architecture in PAIRED_ROWS and re.search(r"attn_[qk]\.", name):
            rows = halves_order(shape[0], config.head_dim)
        values = read_tensor(tensor._replace(shape=shape), dtype, rows)
        is_shifted = self._architecture in SHIFTED_NORMS and name.endswith("norm.weight")
        return values.float() - 1 if is_shifted else values

    def _special_tokens(self) -> dict[str, Any]:
        def token(kind: str) -> Any:
            return self._file.fields.get(f"tokenizer.ggml.{kind}_token_id")

        ends = list(dict.fromkeys(t for t in map(token, ("eos", "eot", "eom")) if t is not None))
        return {
            "bos_token_id": token("bos"),
            "pad_token_id": token("padding"),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        }
