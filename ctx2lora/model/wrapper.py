"""A transformers model whose every row can use its own adapter."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ctx2lora.adapters.mixture import Name, mixture_of
from ctx2lora.errors import Ctx2LoraError, require_whole
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.call import Call
from ctx2lora.model.compiled import Compiled
from ctx2lora.model.loading import load_model
from ctx2lora.model.patch.whisper import drops_rows
from ctx2lora.model.runner import generation
from ctx2lora.model.runner.runner import Runner
from ctx2lora.model.runtime import LoraRuntime, Source
from ctx2lora.model.sites import dtype_of
from ctx2lora_kernels.backends import KERNEL_DTYPES

AdapterNames = Sequence[str | Mapping[str, float] | None] | None
_SETTINGS_METHODS = ("can_generate", "_prepare_generation_config")


class MultiLoraModel(nn.Module):
    """Wraps and patches a loaded model, for inference. Any thread may call any method.

    `pool_bytes` reserves that much for adapters on each of the model's devices, and the least
    recently used ones make room for others; without it the pool grows as needed.
    `adapter_dtype` is the pool's dtype, by default the model's.
    """

    def __init__(
        self,
        model: nn.Module,
        pool_bytes: int | None = None,
        adapter_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, str | os.PathLike):
            raise Ctx2LoraError("expected a loaded model; for a name, use from_pretrained")
        if hasattr(model, "peft_config"):
            raise Ctx2LoraError(
                "the model holds PEFT adapters; wrap the base model and use load_adapter"
            )
        pool_bytes = None if pool_bytes is None else require_whole("pool_bytes", pool_bytes)
        if adapter_dtype not in (None, *KERNEL_DTYPES):
            raise Ctx2LoraError(
                f"adapter_dtype must be one of {KERNEL_DTYPES}, not {adapter_dtype!r}"
            )
        self._runtime = LoraRuntime(model, pool_bytes, adapter_dtype)
        self.model: Any = model
        self.training = model.training
        self._compiled: Compiled | None = None

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        pool_bytes: int | None = None,
        adapter_dtype: torch.dtype | None = None,
        quantize: Literal["int8", "int4"] | None = None,
        activations: Literal["int8"] | None = None,
        **transformers_kwargs: Any,
    ) -> Self:
        """Load a model as the class that it was saved from, and wrap it.

        A quantised checkpoint stays packed, and `quantize` packs a float one. `activations` rounds
        the input of the packed weights on a CPU, which is faster and no longer exact.
        """
        model = load_model(name, quantize=quantize, activations=activations, **transformers_kwargs)
        return cls(model, pool_bytes, adapter_dtype)

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self.model.generation_config = config

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self)

    @property
    def adapters(self) -> tuple[str, ...]:
        """Every name that a call may use."""
        return self._runtime.pool.names

    @property
    def loaded_adapters(self) -> tuple[str, ...]:
        """Those that are in the pool now."""
        return self._runtime.pool.resident_names

    def load_adapter(
        self,
        source: Source,
        adapter_name: str,
        *,
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> None:
        """Load a PEFT folder, hub id or `Adapter`, replacing any adapter of that name.

        An adapter that cannot be applied in full is refused, and nothing changes.
        """
        self._runtime.load(source, adapter_name, subfolder, revision)

    def register_adapter(
        self,
        source: Source,
        adapter_name: str,
        *,
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> None:
        """Like `load_adapter`, but the weights are read and checked on first use."""
        self._runtime.register(source, adapter_name, subfolder, revision)

    def delete_adapter(self, adapter_name: str) -> None:
        """Forget an adapter. Calls that are using it finish with it."""
        self._runtime.pool.delete(adapter_name)

    def compile(
        self,
        *,
        fullgraph: bool = True,
        dynamic: bool | None = None,
        backend: str | Callable[..., Any] = "inductor",
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Compile the inner forward, and `generate`'s decode step with a static cache.

        The arguments are `torch.compile`'s; mode="reduce-overhead" replays CUDA graphs. Which rows
        use which adapters never causes a recompilation, and sizes that vary soon turn symbolic.
        """
        given = {"fullgraph": fullgraph, "dynamic": dynamic, "backend": backend, "mode": mode}
        self._compiled = Compiled(self.model, given | {"options": options})

    def forward(self, *args: Any, adapter_names: AdapterNames = None, **kwargs: Any) -> Any:
        """The model's forward. Each row names an adapter, weighs several, or has None."""
        if adapter_names is None and _is_called_by_a_pipeline() and self.adapters:
            warnings.warn(
                "this pipeline does not pass adapter_names on, so the base model answers; call "
                "the model directly to use an adapter",
                stacklevel=1,
            )
        main_input = self._main_input(args, kwargs)
        compiled = self._compiled
        with self._using(adapter_names, main_input, may_compile=compiled is not None) as batch:
            call = Call(self._runtime, batch, main_input, kwargs, compiled is not None)
            if compiled is not None and call.is_plain:
                return compiled.forward(args, kwargs)
            return call.forward(args, kwargs)

    def generate(self, *args: Any, adapter_names: AdapterNames = None, **kwargs: Any) -> Any:
        """The model's `generate`, with one adapter name a prompt, however many beams it gets."""
        if not hasattr(self.model, "generate"):
            raise Ctx2LoraError(f"a {type(self.model).__name__} cannot generate")
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")

        def setting(name: str) -> Any:
            default = getattr(self.model.generation_config, name, None)
            return kwargs.get(name) or getattr(config, name, None) or default

        if "paged" in (setting("cache_implementation") or "") and adapter_names is not None:
            raise Ctx2LoraError(
                "paged generation regroups the rows, so it cannot take adapter_names"
            )
        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        if (compiled := self._compiled) and not {"cache", "past_key_values"} & kwargs.keys():
            kwargs.setdefault("cache_implementation", "static")
        # Given a static cache, transformers may compile the decode step of its own accord.
        main_input = self._main_input(args, kwargs)
        with self._using(adapter_names, main_input, copies, may_compile=True) as batch:
            call = Call(self._runtime, batch, main_input, kwargs, compiled is not None)
            if not call.is_plain or (batch.is_mixed and drops_rows(self.model)):
                return call.generate(args, kwargs, setting("num_return_sequences") or 1)
            may_use_runner = generation.applies(args, kwargs, setting)
            if may_use_runner and isinstance(runner := self._runtime.runner.get(), Runner):
                return generation.generate(
                    self.model, runner, batch.pinned, batch.ids, *args, **kwargs
                )
            if compiled is not None:
                return compiled.generate(args, kwargs)
            return self.model.generate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The model's settings, which pipelines read. Its methods would run with no adapter."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("__") or not hasattr(self.model, name):
                raise
            if callable(found := getattr(self.model, name)) and name not in _SETTINGS_METHODS:
                raise
            return found

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._runtime.pool.move(fn)
        return self

    @contextmanager
    def _using(
        self, names: AdapterNames, main_input: Tensor | None, copies: int = 1, *, may_compile: bool
    ) -> Iterator[AdaptedBatch]:
        self._runtime.check()
        rows = checked_names(names, None if main_input is None else len(main_input))
        slots = {name: slot for slot, name in enumerate(dict.fromkeys(filter(None, rows)))}
        if slots and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Ctx2LoraError(
                "a call's tables do not outlive it; "
                'for CUDA graphs, use compile(mode="reduce-overhead")'
            )
        with torch.no_grad(), self._runtime.pool.pin(list(slots)) as pinned:
            if len(set(rows)) > 1:
                self._runtime.probe_axes_if_square(main_input, copies)
            ids = [-1 if name is None else slots[name] for name in rows]
            with self._runtime.patch.running(
                batch := AdaptedBatch(pinned, ids, copies, may_compile)
            ):
                yield batch

    def _main_input(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        names = (
            getattr(self.model, "main_input_name", ""),
            "inputs",
            "inputs_embeds",
            "attention_mask",
        )
        candidates = [*args[:1], *map(kwargs.get, names), *kwargs.values()]
        return next((c for c in candidates if isinstance(c, Tensor) and c.dim() > 1), None)


def _is_called_by_a_pipeline() -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("transformers.pipelines.") for name in islice(callers, 6))


def runtime_of(model: MultiLoraModel) -> LoraRuntime:
    """For our other packages. An attribute would be public for good."""
    return model._runtime


def checked_names(names: AdapterNames, rows: int | None) -> list[Name | None]:
    if names is None:
        return [None] * (1 if rows is None else rows)
    # An iterator would be used up by the check, and a set has no order.
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(
        isinstance(name, str | Mapping | None) and name != "" for name in names
    ):
        raise Ctx2LoraError(
            f"adapter_names must list a name, a mixture or None for each row, not {names!r}"
        )
    if rows is not None and len(names) != rows:
        raise Ctx2LoraError(f"got {len(names)} adapter_names for a batch of {rows} rows")
    named = (mixture_of(name) if isinstance(name, Mapping) else name for name in names)
    return [None if name == BASE_NAME else name for name in named]
