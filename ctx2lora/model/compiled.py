"""The wrapped model under `torch.compile`, with the static caches of its `generate`."""

import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from transformers import CompileConfig

from ctx2lora.model.patch.overrides import shallow_copy

# PyTorch's default is 8. Sizes turn symbolic once they vary, but each static cache has a fixed
# address, and so a graph.
RECOMPILE_LIMIT = 256
CACHE_STEP, CACHES_KEPT = 128, 4  # calls of about one length share a static cache
_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


class CompiledModel:
    """`options` are `torch.compile`'s."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self._model, self._options, self._thread = model, options, threading.get_ident()
        self._with_graphs = self._without_graphs = self._compile(options)
        if options["mode"] in _WITHOUT_GRAPHS:
            self._without_graphs = self._compile(
                {**options, "mode": _WITHOUT_GRAPHS[options["mode"]]}
            )
        self._idle_caches: dict[Hashable, Any] = {}  # the least recently used first

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModel, (self._model, self._options)

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _dynamo_settings():
            return self._for_this_thread()[1](*args, **kwargs)

    def generate(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`model` is the compiled model, or a shallow copy of it with the same forward."""
        twin, taken = shallow_copy(model), {}
        config, call = self._for_this_thread()

        def static_cache(
            cache_implementation: str, batch_size: int, max_cache_len: int, **others: Any
        ) -> Any:
            sizes = (cache_implementation, batch_size, max_cache_len + -max_cache_len % CACHE_STEP)
            key = (*sizes, model.device, model.dtype)
            if (cache := self._idle_caches.pop(key, None)) is None:
                cache = type(model)._prepare_static_cache(twin, *sizes, **others)
            else:
                cache.reset()
            taken[key] = cache
            return cache

        # An encoder-decoder's cache also depends on the input's length, so it is not reused.
        if not model.config.is_encoder_decoder:
            twin._prepare_static_cache = static_cache
        if "compile_config" not in kwargs:
            kwargs, twin.get_compiled_call = kwargs | {"compile_config": config}, lambda _: call
        with _dynamo_settings():
            result = twin.generate(*args, **kwargs)
        if not isinstance(result, Mapping):  # a mapping has given the cache to the caller
            self._idle_caches.update(taken.items())
            for key in list(self._idle_caches)[:-CACHES_KEPT]:
                self._idle_caches.pop(key, None)
        return result

    def _compile(self, options: Mapping[str, Any]) -> tuple[Any, Callable[..., Any]]:
        config = CompileConfig(**options)
        config._compile_all_devices = True
        return config, torch.compile(self._model.__call__, **config.to_dict())

    def _for_this_thread(self) -> tuple[Any, Callable[..., Any]]:
        if threading.get_ident() == self._thread or self._without_graphs is self._with_graphs:
            return self._with_graphs
        warnings.warn(
            "PyTorch's CUDA graphs serve only the thread that called compile(); this one runs "
            "without them. The Engine's graphs serve any thread",
            stacklevel=1,
        )
        return self._without_graphs


def _dynamo_settings() -> Any:
    config = torch._dynamo.config
    return config.patch(
        # The layers reach the batch through the model, and dynamo would treat its sizes as
        # constants.
        force_nn_module_property_static_shapes=False,
        allow_unspec_int_on_nn_module=True,
        recompile_limit=max(config.recompile_limit, RECOMPILE_LIMIT),
        accumulated_recompile_limit=max(config.accumulated_recompile_limit, RECOMPILE_LIMIT),
    )
