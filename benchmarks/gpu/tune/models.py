"""From a model to a sketch of it, without loading more weights than that takes."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ctx2lora.bench.gpu.tune.sketch import ExpertLayer, Sketch, first_rows
from ctx2lora.checkpoints.loading import empty_model, load_config, load_model, stored_kinds
from ctx2lora.errors import Ctx2LoraError, only_errors_logged
from ctx2lora.io.locations import is_gguf
from ctx2lora.model.patch.experts import stacked_weights
from ctx2lora.model.patch.linear import LinearForward
from ctx2lora.model.patch.registry import Patch
from ctx2lora.runner.families import family_for
from ctx2lora.runner.tuned import model_kind, weight_kind
from ctx2lora_kernels.quant import PackedTensor
from ctx2lora_kernels.step.program import Linear, Program, Unsupported

MIN_LAYERS = 2  # so that a layer has a neighbour
_IN_LAYER = re.compile(r"(blk|.*\blayers)\.(\d+)\.(.*)")


def load_shapes(name: str, dtype: torch.dtype | None, quantize: str | None) -> Any:
    """A model with the shapes and forms that `load_model` gives, and perhaps with no values.

    A float model follows from its config. Only the files say how a quantised one is packed.
    """
    config = load_config(name)
    owners = config, config.get_text_config()
    if quantize or is_gguf(name) or any(hasattr(each, "quantization_config") for each in owners):
        try:
            _keep_first_layers(config.get_text_config(), stored_kinds(name))
            with only_errors_logged("transformers"):  # or it would list the later layers' tensors
                return load_model(name, config=config, dtype=dtype or "auto", quantize=quantize)
        except Ctx2LoraError as error:
            if quantize:
                raise
            warnings.warn(f"{error}; it is tuned as if it were not quantised", stacklevel=1)
    return empty_model(name, None, None, dtype or config.dtype or torch.bfloat16)


def on_meta(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _keep_first_layers(config: Any, stored: dict[str, object]) -> None:
    """Cuts the config after the last layer that is of a new kind. GGUF files mix their types."""
    layers: dict[tuple[str, int], set[object]] = defaultdict(set)
    for name, kind in stored.items():
        if (found := _IN_LAYER.fullmatch(name)) and int(found[2]) < config.num_hidden_layers:
            layers[found[1], int(found[2])].add((found[1], found[3], kind))
    types = getattr(config, "layer_types", None) or []
    kinds = [(index, frozenset(tensors)) for (_, index), tensors in layers.items()]
    if layers:
        depth = 1 + max(MIN_LAYERS - 1, *_firsts(kinds), *_firsts(enumerate(types)))
        _keep_in_config(config, list(range(min(depth, config.num_hidden_layers))))


def _firsts(kinds: Iterable[tuple[int, object]]) -> set[int]:
    """The lowest index of each kind."""
    descending = sorted(kinds, key=lambda each: each[0], reverse=True)
    return set({kind: index for index, kind in descending}.values())


def _keep_in_config(config: Any, kept: list[int]) -> None:
    config.num_hidden_layers = len(kept)
    if types := vars(config).get("layer_types"):  # some configs derive them instead
        config.layer_types = [types[index] for index in kept]


def sketch_of(model: Any) -> Sketch:
    """The model stays as it is. It may be on any device, and must not be patched."""
    tensors = list(chain(model.parameters(), model.buffers()))
    stand_ins = {id(each): _stand_in(each) for each in tensors}
    packed_rows = {
        stand_ins[id(each)]: first_rows(each.weight)
        for each in tensors
        if isinstance(each, PackedTensor) and not each.is_transposed
    }
    kinds = {stand_ins[id(each)]: weight_kind(each) for each in tensors}
    twin = copy.deepcopy(model, stand_ins)
    for name, vector in chain(twin.named_parameters(), twin.named_buffers()):
        if "bias" in name and not vector.is_meta:
            vector.sub_(1)
    _keep_distinct_layers(twin, kinds)
    patch = Patch(twin)
    try:
        program = _program(twin, patch)
        groups, experts = _groups(twin, patch, kinds), _experts(twin, patch, kinds)
    finally:
        patch.remove()
    return Sketch(model_kind(model), model.dtype, program, groups, experts, packed_rows)


def _stand_in(tensor: Tensor) -> Tensor:
    """A matrix keeps only its shape. A vector gets values around 1."""
    if tensor.dim() > 1:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    else:
        made = (1 + 0.1 * torch.randn(tensor.shape, device="cpu")).to(tensor.dtype)
    return nn.Parameter(made, requires_grad=False) if isinstance(tensor, nn.Parameter) else made


def _keep_distinct_layers(model: Any, kinds: dict[Tensor, str]) -> None:
    decoder, config = model.get_decoder(), model.config.get_text_config()
    if not isinstance(layers := getattr(decoder, "layers", None), nn.ModuleList):
        return
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    kept = _firsts(
        (index, (types[index], *map(kinds.get, layer.parameters())))
        for index, layer in enumerate(layers)
    )
    if len(kept) < MIN_LAYERS:
        kept = set(range(min(MIN_LAYERS, len(layers))))
    decoder.layers = nn.ModuleList(layers[index] for index in sorted(kept))
    _keep_in_config(config, sorted(kept))


def _program(model: Any, patch: Patch) -> Program | None:
    """None for a model that takes the patched layers on a GPU."""
    from ctx2lora_kernels.step.gpu import GpuProgram  # which needs triton

    try:
        return GpuProgram(family_for(model.config)(model, patch).read()).program
    except Unsupported:
        return None


def _groups(model: Any, patch: Patch, kinds: dict[Tensor, str]) -> list[list[Linear]]:
    """Each kind of call that the decoder's patched linear layers make."""
    in_decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    groups = {}
    for layer in patch.overrides:
        if isinstance(layer, LinearForward) and layer.module in in_decoder:
            group = [_linear(each) for each in layer.group]
            groups[tuple(kinds.get(each.weight) or each.weight.shape for each in group)] = group
    return list(groups.values())


def _linear(layer: LinearForward) -> Linear:
    """Another library's layer is timed as a float one, since our op only adds its adapters."""
    site, weight = layer.site, getattr(layer.module, "weight", None)
    if not layer.is_plain or weight is None:
        return Linear(torch.empty(site.shape, device="meta"), None, site.index)
    bias = getattr(layer.module, "bias", None)
    return Linear(weight.T if layer.is_conv1d else weight, bias, site.index)


def _experts(model: Any, patch: Patch, kinds: dict[Tensor, str]) -> list[ExpertLayer]:
    settings = vars(model.config.get_text_config())
    top_k = settings.get("num_experts_per_tok") or settings.get("top_k_experts")
    found = {}
    for site in patch.sites:
        if top_k and site.parameter == "gate_up_proj":
            w = stacked_weights(site.module)
            up, down = (
                Linear(w.up, w.up_bias, site.index),
                Linear(w.down, w.down_bias, site.index + 1),
            )
            found[kinds.get(w.up), kinds.get(w.down)] = ExpertLayer(up, down, top_k)
    return list(found.values())
