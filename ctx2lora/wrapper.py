"""A transformers model whose every row can use its own adapter."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.mixture import Mixture, Name, checked_mixture
from ctx2lora.checkpoints.loading import load_model
from ctx2lora.errors import Ctx2LoraError, brief, require_whole
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.batch import AdaptedBatch
from ctx2lora.model.call import Call
from ctx2lora.model.changes import converting, single_names
from ctx2lora.model.compiled import CompiledModel
from ctx2lora.model.labels import label_count
from ctx2lora.model.layout import UNKNOWN
from ctx2lora.model.patch.entry_points import EntryPoint, Method
from ctx2lora.model.patch.registry import is_patched
from ctx2lora.model.patch.stray_names import STRAY_NAMES
from ctx2lora.model.patch.watch import foreign_hooks
from ctx2lora.model.pipelines import let_pipelines_take_names
from ctx2lora.model.rows.probe import forget_failure, probed_layout
from ctx2lora.model.runtime import LoraRuntime, Source
from ctx2lora.model.sites import float_dtype
from ctx2lora.model.training.calls import follow_checkpoints, held_for_backward, trainable_by_site
from ctx2lora.model.training.parameters import TrainableAdapter
from ctx2lora.model.using import Held, UsingBlock, brought_up_to_date
from ctx2lora.runner.choice import RunnerChoice
from ctx2lora.runner.generate import try_on_runner
from ctx2lora_kernels.core import KERNEL_DTYPES

AdapterNames = Sequence[str | Mapping[str, float] | None] | None
_SETTINGS_METHODS = ("can_generate", "_prepare_generation_config")


class MultiLoraModel(nn.Module):
    """Wraps and patches a loaded model. Any thread may call any method.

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
                f"adapter_dtype must be one of {KERNEL_DTYPES}, not {brief(adapter_dtype)}"
            )
        self.runtime = LoraRuntime(model, pool_bytes, adapter_dtype)
        self.runtime.patch.prepare_for_calls()
        self.runner_choice = RunnerChoice(model, self.runtime.patch, adapter_dtype)
        self.model: Any = model
        self.training = model.training
        self._compiled: CompiledModel | None = None
        self._default_names: AdapterNames = None  # only in the copy that a pipeline gets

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
        return float_dtype(self)

    @property
    def adapters(self) -> tuple[str, ...]:
        """Every name that a call may use."""
        return self.runtime.pool.names

    @property
    def loaded_adapters(self) -> tuple[str, ...]:
        """The adapters whose weights are in the pool now."""
        return self.runtime.pool.resident_names

    def load_adapter(
        self,
        source: Source,
        adapter_name: str,
        *,
        subfolder: str | None = None,
        revision: str | None = None,
        is_trainable: bool = False,
    ) -> None:
        """Load a PEFT folder, hub id or `Adapter`, replacing any adapter of that name.

        An adapter that cannot be applied in full is refused, and nothing changes.
        """
        load = self.runtime.load_trainable if is_trainable else self.runtime.load
        load(source, adapter_name, subfolder, revision)

    def add_adapter(self, adapter_name: str, config: Any, seed: int = 0) -> None:
        """Make a trainable adapter, initialised as in PEFT, from a `peft.LoraConfig` or a dict."""
        self.runtime.add_trainable(adapter_name, config, require_whole("seed", seed, 0) % 2**64)

    def adapter_parameters(self, adapter_name: str) -> list[nn.Parameter]:
        """A trainable adapter's parameters, in fp32. Each call uses their values at its start."""
        return list(self.runtime.trainable(adapter_name).parameters)

    def get_adapter(self, adapter_name: str) -> Adapter:
        """A copy of a trainable adapter as it is now, to save or to load elsewhere."""
        return self.runtime.trainable(adapter_name).snapshot()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of the model and of all trainable adapters."""
        adapters = list(self.runtime.trainables.values())
        nn.ParameterList(p for each in adapters for p in each.parameters).zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def register_adapter(
        self,
        source: Source,
        adapter_name: str,
        *,
        subfolder: str | None = None,
        revision: str | None = None,
    ) -> None:
        """Like `load_adapter`, but the weights are read and checked on first use."""
        self.runtime.register(source, adapter_name, subfolder, revision)

    def delete_adapter(self, adapter_name: str) -> None:
        """Forget an adapter. Calls that are using it finish with it."""
        if not isinstance(adapter_name, str):
            raise Ctx2LoraError(f"{brief(adapter_name)} cannot name an adapter")
        self.runtime.delete(adapter_name)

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

        On a GPU the kernels suit the highest rank that is loaded when the model compiles. Higher
        ranks are right but slower.
        """
        given = {"fullgraph": fullgraph, "dynamic": dynamic, "backend": backend, "mode": mode}
        self._compiled = CompiledModel(self.model, given | {"options": options})

    @contextmanager
    def using(self, adapter_names: str | Mapping[str, float] | AdapterNames) -> Iterator[None]:
        """Choose the adapters for whatever calls the wrapped model in this thread.

        One name or mixture serves any call. A list needs a name for each row of every forward pass.
        Blocks nest, and keep their frozen adapters even if those are deleted or replaced meanwhile.
        An `Engine` takes only the block's names, and looks them up anew.

        Methods other than `forward`, `generate`, `get_*_features`, `embed`, `encode` and `decode`
        have no probe, so LoRA on a weight that is used without a call goes unnoticed there. A model
        that was compiled with `torch.compile` runs eagerly inside a block.
        """
        is_by_row = not isinstance(adapter_names, str | Mapping | None)
        names: Any = adapter_names if is_by_row else [adapter_names]
        names, patch = checked_names(names, None), self.runtime.patch
        self.runtime.check()
        patch.prepare_for_using()
        with (
            self._holding(names) as held,
            UsingBlock(held, is_by_row, self._receive).opened(patch.current),
        ):
            yield

    def forward(self, *args: Any, adapter_names: AdapterNames = None, **kwargs: Any) -> Any:
        """The model's forward. Each row names an adapter, a mixture of several, or None."""
        adapter_names = self._default_names if adapter_names is None else adapter_names
        with self._calling(Method(self.model), adapter_names, args, kwargs) as call:
            return call.forward()

    def generate(self, *args: Any, adapter_names: AdapterNames = None, **kwargs: Any) -> Any:
        """The model's `generate`, with one adapter name a prompt, however many beams it gets."""
        if not hasattr(self.model, "generate"):
            raise Ctx2LoraError(f"a {type(self.model).__name__} cannot generate")
        adapter_names = self._default_names if adapter_names is None else adapter_names
        return self._generate(adapter_names, args, kwargs)

    def _generate(self, names: AdapterNames, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")

        def setting(name: str) -> Any:
            configs = (config, self.model.generation_config)
            values = (kwargs.get(name), *(getattr(each, name, None) for each in configs))
            return next((value for value in values if value is not None), None)

        has_names = names is not None or isinstance(self.runtime.patch.current.batch, UsingBlock)
        if "paged" in (setting("cache_implementation") or "") and has_names:
            raise Ctx2LoraError(
                "paged generation regroups the rows, so it cannot take adapter_names"
            )
        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        if self._compiled and not {"cache", "past_key_values"} & kwargs.keys():
            kwargs.setdefault("cache_implementation", "static")
        on_runner = partial(try_on_runner, self.runner_choice, args, kwargs, setting)
        method = Method(self.model)
        with self._calling(method, names, args, kwargs, generates=True, copies=copies) as call:
            return call.generate(setting, on_runner)

    def __getattr__(self, name: str) -> Any:
        """Forwards the model's settings, which pipelines read.

        Its methods are not forwarded, since they would run with no adapter.
        """
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("__") or not hasattr(self.model, name):
                raise
            if callable(found := getattr(self.model, name)) and name not in _SETTINGS_METHODS:
                raise
            return found

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like come through here, so the pool follows the model."""
        with converting(self.runtime.pool):
            super()._apply(fn, recurse)
        self.runtime.pool.move(fn)
        self.runtime.follow_dtype()
        for trainable in list(self.runtime.trainables.values()):
            trainable.follow_devices()
        return self

    def _receive(self, method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a call that reached the wrapped model in a `using` block."""
        if method.name == "generate":
            return self._generate(None, args, kwargs)
        with self._calling(method, None, args, kwargs) as call:
            return call.forward()

    @contextmanager
    def _holding(self, names: list[Name | None]) -> Iterator[Held]:
        slots = {name: slot for slot, name in enumerate(dict.fromkeys(filter(None, names)))}
        self.runtime.follow_weights(slots)
        trainables = self.runtime.trainables_in(slots)
        with self.runtime.pool.pin(list(slots)) as pinned:
            ids = [-1 if name is None else slots[name] for name in names]
            yield Held(pinned, names, ids, list(slots), trainables)

    def _adapters_of_call(
        self, names: AdapterNames, rows: int | None
    ) -> AbstractContextManager[Held]:
        """Those that the call names, or else those of this thread's `using` block."""
        block = self.runtime.patch.current.batch
        if names is None and isinstance(block, UsingBlock):
            held = block.for_rows(rows)
            return brought_up_to_date(held, self.runtime) if held.trainables else nullcontext(held)
        return self._holding(checked_names(names, rows))

    def _trained_by_slot(self, held: Held) -> list[TrainableAdapter | None]:
        """The adapters that get gradients from a call. It is empty if none does."""
        trainables = held.trainables
        if not trainables or not torch.is_grad_enabled():
            return []
        names = held.by_slot
        for mixture in (name for name in names if isinstance(name, Mixture)):
            if trained := single_names([mixture]) & trainables.keys():
                raise Ctx2LoraError(
                    f"a mixture passes no gradients to {min(trained)!r}; call it under "
                    "torch.no_grad(), or give the row that adapter alone"
                )
        return [trainables.get(name) if isinstance(name, str) else None for name in names]

    @contextmanager
    def _calling(
        self,
        method: Method,
        names: AdapterNames,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        generates: bool = False,
        copies: int = 1,
    ) -> Iterator[Call]:
        """Holds a call's adapters in the pool, and makes them this thread's batch.

        `copies` is the number of rows that `generate` makes of each prompt.
        """
        runtime, patch = self.runtime, self.runtime.patch
        runtime.check()
        is_whole = method.module is self.model and method.is_forward
        # The compiled call includes the model's hooks, which have run before an entry point.
        reruns_hooks = isinstance(method, EntryPoint) and any(foreign_hooks(method.module))
        compiled = self._compiled if is_whole and not reruns_hooks else None
        main_input = _main_input(method, args, kwargs)
        rows = None if main_input is None else len(main_input)
        with self._adapters_of_call(names, rows) as held:
            pinned, ids = held.pinned, held.ids
            trainable_at = None
            if not generates and (trained := self._trained_by_slot(held)):
                pinned, compiled = held_for_backward(runtime.pool, pinned), None
                trainable_at = trainable_by_site(trained, pinned)
                follow_checkpoints(self.model, patch)
            if pinned.residents and _is_capturing():
                raise Ctx2LoraError(
                    "a call's tables do not outlive it; "
                    'for CUDA graphs, use compile(mode="reduce-overhead")'
                )
            head = patch.label_head if is_whole else None
            labels = None if head is None else label_count(head, self.model, held)
            # Given a static cache, transformers may compile the decode step of its own accord.
            may_compile = generates or compiled is not None
            # One graph serves every mix of adapters, so even a bare batch needs to know its rows.
            needs_rows = len(set(ids)) > 1 or compiled is not None
            layout = UNKNOWN
            if pinned.residents or needs_rows:
                options = {"generates": generates, "needs_rows": needs_rows}
                layout = probed_layout(method, patch, args, kwargs, len(ids), **options)
            batch = AdaptedBatch(pinned, ids, copies, may_compile, layout, trainable_at)
            try:
                with torch.set_grad_enabled(batch.is_training), patch.running(batch):
                    yield Call(runtime, method, batch, main_input, args, kwargs, compiled, labels)
            except Exception:
                forget_failure(patch, layout)
                raise


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _main_input(method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The argument whose first axis gives the number of rows."""
    main = getattr(method.module, "main_input_name", "") if method.is_forward else ""
    names = (main, *method.parameter_names[:1], "inputs", "inputs_embeds", "attention_mask")
    candidates = [*args[:1], *map(kwargs.get, names), *kwargs.values(), *args[1:]]
    found = next((c for c in candidates if isinstance(c, Tensor) and c.dim() > 1), None)
    # Some models take all their tensors in one mapping, as SentenceTransformer does.
    inner = (_main_input(method, (), each) for each in candidates if isinstance(each, Mapping))
    return next((each for each in inner if each is not None), None) if found is None else found


def _with_default_names(model: Any, names: AdapterNames) -> MultiLoraModel | None:
    """A transformers pipeline would drop `adapter_names`, so it gets a wrapper that has them."""
    if not isinstance(model, MultiLoraModel):
        if isinstance(model, nn.Module) and is_patched(model) and not hasattr(model, "peft_config"):
            raise Ctx2LoraError(STRAY_NAMES)
        return None
    twin = copy.copy(model)  # it shares the model and the adapters
    twin._default_names = names
    return twin


let_pipelines_take_names(_with_default_names)


def checked_names(names: AdapterNames, rows: int | None) -> list[Name | None]:
    """Each row's adapter as the pool names it, or None for the base model."""
    if names is None:
        return [None] * (1 if rows is None else rows)
    # An iterator would be used up by the check, and a set has no order.
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(
        isinstance(name, str | Mapping | None) and name != "" for name in names
    ):
        raise Ctx2LoraError(
            f"adapter_names must list a name, a mixture or None for each row, not {brief(names)}"
        )
    if rows is not None and len(names) != rows:
        raise Ctx2LoraError(f"got {len(names)} adapter_names for a batch of {rows} rows")
    named = (checked_mixture(name) if isinstance(name, Mapping) else name for name in names)
    return [None if name == BASE_NAME else name for name in named]
