"""Runs of Llama-style decoder layers in one call, on the CPU.

The model's own loop still calls every layer. The first computes those after it too, and each of
them hands over its result if it gets what the one before returned, untouched, with the same
options. Otherwise it computes for itself, and from then on begins a run of its own.
"""

from collections.abc import Iterable, Iterator, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from ctx2lora.model.batch import Ahead, Batch, CurrentBatch
from ctx2lora.model.patch.attention import Pages, is_plain_sdpa, packing_of
from ctx2lora.model.patch.decoder_parts import DecoderParts, recognise
from ctx2lora.model.patch.overrides import ForwardOverride, kernels_can_replace
from ctx2lora.model.patch.watch import Watch
from ctx2lora_kernels.backends import choose_backend
from ctx2lora_kernels.decoder import Layers, decoder_layers, paged_decoder_layers_
from ctx2lora_kernels.tuning import torch_is_faster

# With more new tokens in a row, PyTorch's blocked attention is the faster one.
MAX_TOKENS = 32
# A run's results exist side by side with the old cache. Longer ones would save little.
RUN_BYTES = 4 * 2**20

_UPDATES = {kind: kind.update for kind in (DynamicCache, DynamicLayer)}

Options = Mapping[str, Any]
# The layers that a run may take in, each with its keys and values if it has any.
Candidates = Iterator[tuple["_FusedLayer", list[Tensor]]]


def fuse_decoder_layers(
    modules: Iterable[nn.Module], current: CurrentBatch
) -> list[ForwardOverride]:
    layers: list[_FusedLayer] = []
    for module in modules:
        if parts := recognise(module):
            layer = _FusedLayer(module, parts, current)
            if layers and parts.can_follow(layers[-1].parts):
                layers[-1].next = layer
            layers.append(layer)
    return [layer.override for layer in layers]


class _FusedLayer:
    def __init__(self, module: Any, parts: DecoderParts, current: CurrentBatch) -> None:
        self._module, self.parts, self._current = module, parts, current
        self.next: _FusedLayer | None = None
        self._begins_a_run = False
        self.override = ForwardOverride(module)
        self.override.install(self.forward)
        self._watch = Watch(module)

    def forward(self, *args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and len(args) == 1:
            x, batch = args[0], self._current.batch
            if result := self._handed_over(x, options, batch) or self._run(x, options, batch):
                if result.grown:
                    _store(options[self.parts.cache_keyword], self.parts.index, *result.grown)
                return result.out
        return type(self._module).forward(self._module, *args, **options)

    def _handed_over(self, x: Tensor, options: Options, batch: Batch | None) -> Ahead | None:
        if batch is None or (ahead := batch.layers_ahead.pop(self, None)) is None:
            return None
        if (
            x is ahead.x
            and x._version == 0
            and list(options) == list(ahead.options)
            and all(map(is_, options.values(), ahead.options.values()))
        ):
            return ahead
        batch.layers_ahead.clear()
        self._begins_a_run = True
        return None

    def _run(self, x: Tensor, options: Options, batch: Batch | None) -> Ahead | None:
        if not self._takes(x, options):
            return None
        packing = packing_of(mask := options.get("attention_mask"))
        candidates = self._on_pages(x, packing.pages) if packing else self._on_cache(x, options)
        run, cache, sites = [], [], []
        layers = Layers([], [], [], self.parts.epsilon, self.parts.scale)
        for layer, own_cache in candidates:
            if not layer._watch.is_quiet() or (own := layer.parts.tensors(x.dtype)) is None:
                break
            run.append(layer)
            layers.extend(own)
            cache += own_cache or _empty_cache(x, own, self.parts.head_width)
            sites += layer.parts.sites
            if batch is None:  # outside a call of ours, anything may happen between two layers
                break
        if not run:
            return None
        lora = None if batch is None else batch.lora_for(sites, x)
        arguments = x, layers, options["position_embeddings"], lora, cache
        grown: list[Tensor] = []
        # Tensors of inference mode have no version, which shows a change in place.
        with torch.inference_mode(False), torch.no_grad():
            if packing and packing.pages:
                places = packing.pages.writes, packing.pages.reads, packing.spans
                outs = paged_decoder_layers_(*arguments, *places)
            else:
                outs, grown = decoder_layers(*arguments, mask)
        first, *rest = (
            Ahead(before, options, out, grown[2 * i : 2 * i + 2])
            for i, (before, out) in enumerate(zip([x, *outs], outs, strict=False))
        )
        if batch is not None:
            batch.layers_ahead = dict(zip(run[1:], rest, strict=True))
        return first

    def _takes(self, x: Any, options: Options) -> bool:
        cos_sin = options.get("position_embeddings")
        if type(x) is not Tensor or not x.is_cpu or x.dim() != 3 or type(cos_sin) is not tuple:
            return False
        rows, tokens, _ = x.shape
        own = ("attention_mask", "position_embeddings", self.parts.cache_keyword)
        others = {name: option for name, option in options.items() if name not in own}
        return (
            not torch.is_grad_enabled()
            and x.numel() > 0
            and len(cos_sin) == 2
            and cos_sin[0].shape == cos_sin[1].shape
            and cos_sin[0].dtype == cos_sin[1].dtype == x.dtype
            and _is_for_rows(cos_sin[0], rows, (tokens, self.parts.head_width))
            and kernels_can_replace(x)
            and choose_backend(x) == "cpp"
            and not torch_is_faster(x)
            and is_plain_sdpa(self.parts.config, options.get("attention_mask"), others)
        )

    def _and_following(self, bytes_per_layer: int) -> Iterator["_FusedLayer"]:
        yield (layer := self)
        for _ in range(RUN_BYTES // bytes_per_layer - 1):
            if layer.next is None or layer.next._begins_a_run:
                return
            yield (layer := layer.next)

    def _on_cache(self, x: Tensor, options: Options) -> Candidates:
        cache: Any = options.get(self.parts.cache_keyword)
        rows, tokens, _ = x.shape
        if not _is_plain(cache, DynamicCache) or cache.offloading or tokens > MAX_TOKENS:
            return
        stores = cache.layers[self.parts.index :]
        if not stores or not _is_plain(stores[0], DynamicLayer):
            return
        if not _is_usual_mask(options, rows, tokens, past := stores[0].get_seq_length()):
            return
        width = self.parts.sites[1].shape[0]
        size = x.nbytes + 2 * rows * (past + tokens) * width * x.itemsize
        for layer, store in zip(self._and_following(size), stores, strict=False):
            if not _is_plain(store, DynamicLayer):
                return
            if not store.is_initialized and past == 0:
                yield layer, []
            elif (
                store.get_seq_length() == past > 0
                and store.keys.dtype == store.values.dtype == x.dtype
            ):
                yield layer, [store.keys, store.values]
            else:
                return

    def _on_pages(self, x: Tensor, pages: Pages | None) -> Candidates:
        if pages is not None:
            for layer in self._and_following(x.nbytes):
                yield layer, pages.by_layer[layer.parts.index]


def _is_usual_mask(options: Options, rows: int, tokens: int, past: int) -> bool:
    if (mask := options.get("attention_mask")) is None:
        # After a past, SDPA would align its causal mask with the first keys and not the last.
        return tokens == 1 or (past == 0 and options.get("is_causal") is None)
    return mask.dtype == torch.bool and _is_for_rows(mask, rows, (1, tokens, past + tokens))


def _is_for_rows(tensor: Tensor, rows: int, shape: tuple[int, ...]) -> bool:
    return tensor.shape in ((rows, *shape), (1, *shape))


def _is_plain(cache: Any, kind: Any) -> bool:
    """The op appends to the cache itself, so nobody may have given it another `update`."""
    return type(cache) is kind and getattr(cache.update, "__func__", None) is _UPDATES[kind]


def _empty_cache(x: Tensor, layer: Layers, head_width: int) -> list[Tensor]:
    return [x.new_empty(len(x), len(w) // head_width, 0, head_width) for w in layer.weights[1:3]]


def _store(cache: Any, index: int, keys: Tensor, values: Tensor) -> None:
    if (store := cache.layers[index]).is_initialized:
        store.keys, store.values = keys, values
    else:
        cache.update(keys, values, index)
