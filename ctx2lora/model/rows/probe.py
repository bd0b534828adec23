"""Running a probe once for each kind of call, and checking adapters against its result."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ctx2lora.adapters.pool import Pinned
from ctx2lora.adapters.residents import EXTRA_LORA, Fitted, Resident
from ctx2lora.checkpoints.loading import cache_keyword
from ctx2lora.errors import Ctx2LoraError, first_line
from ctx2lora.model.layout import TOKENS, RowLayout
from ctx2lora.model.patch.entry_points import Method
from ctx2lora.model.patch.registry import Patch
from ctx2lora.model.patch.watch import without_foreign_hooks
from ctx2lora.model.rows import inputs as probes
from ctx2lora.model.rows.observer import ProbeBatch
from ctx2lora.model.rows.outputs import BACKBONE, MODEL, with_backbone

_LAYOUTS_KEPT = 256

_probing = threading.RLock()
_layouts: WeakKeyDictionary[Patch, dict[Hashable, RowLayout]] = WeakKeyDictionary()
_unfollowed: WeakKeyDictionary[RowLayout, WeakKeyDictionary[Resident, list[str]]] = (
    WeakKeyDictionary()
)


def text_layout(model: Any, patch: Patch) -> RowLayout:
    """The layout of a decoder that is given text. It holds at any sizes."""
    key = _model_state(model, patch)
    return _cached(patch, key, key, lambda: _probe(Method(model), patch, None, 0, probes.ROWS))


def probed_layout(
    method: Method,
    patch: Patch,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    rows: int,
    *,
    generates: bool,
    needs_rows: bool,
) -> RowLayout:
    """The layout of this call. Without `needs_rows`, the probe only looks for bypassed weights."""
    model, inputs = method.module, probes.forward_inputs(method, args, kwargs, generates)
    if probes.is_text(method, inputs, patch.towers is not None):
        return text_layout(model, patch)
    # An encoder may drop its padding under one kind of attention and keep it under another.
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    choices, name = probes.choice_count(inputs), "forward" if method.is_forward else method.name
    state = _model_state(model, patch), name, attention, needs_rows, choices
    rounded, exact = ((state, each, probes.size_key(inputs, rows, each)) for each in (True, False))
    count = probes.ROWS if needs_rows else 1
    probe = partial(_probe, method, patch, inputs, rows, count)
    return _cached(patch, rounded, exact, probe, choices)


def _cached(
    patch: Patch,
    rounded: Hashable,
    exact: Hashable,
    probe: Callable[[], RowLayout],
    choices: int = 1,
) -> RowLayout:
    """The layout that is kept under either key, or else that of a new probe."""

    def kept() -> RowLayout | None:
        layouts = _layouts.get(patch, {})
        return layouts.get(rounded) or layouts.get(exact)

    if (layout := kept()) is None:
        with _probing:
            layout = kept() or probe()
            # Windows and chunks that stay within the rows at one size may cross them at another, so
            # such a layout holds only for the exact sizes.
            has_windows = any(
                set(shares) - {1, choices, TOKENS} for shares in layout.shares.values()
            )
            layouts = _layouts.setdefault(patch, {})
            layouts[exact if has_windows else rounded] = layout
            if len(layouts) > _LAYOUTS_KEPT:
                del layouts[next(iter(layouts))]
    return layout


def forget_failure(patch: Patch, layout: RowLayout) -> None:
    """Drops a failed probe if its call has failed too, as the inputs may have been at fault."""
    if layout.failure is not None:
        with _probing:
            kept = _layouts.get(patch, {})
            _layouts[patch] = {key: each for key, each in kept.items() if each is not layout}


def unfollowed_paths(layout: RowLayout, patch: Patch, pinned: Pinned) -> list[str]:
    """The adapted modules whose rows are not known. It raises if an adapter would do nothing."""
    known = _unfollowed.get(layout)
    if known is None:
        known = _unfollowed[layout] = WeakKeyDictionary()
    paths = []
    for resident in pinned.residents:
        if resident not in known:
            sites = zip(patch.sites, resident.shapes, strict=True)
            adapted = [site.path for site, shape in sites if shape] + list(resident.extras)
            if bypassed := [path for path in adapted if path in layout.bypassed]:
                _check_unchanged(bypassed, patch, resident.read_back(pinned.factors, pinned.homes))
            known[resident] = [path for path in adapted if path not in layout.shares]
        paths += known[resident]
    return paths


def _check_unchanged(paths: list[str], patch: Patch, adapter: Fitted) -> None:
    """Refuses an adapter that changes a weight which the model uses without calling its layer.

    PEFT's training leaves a factor of such a layer at zero, and that adapter is fine.
    """
    sites = zip(patch.sites, adapter.sites, strict=True)
    factors = {site.path: (weights.a, weights.b) for site, weights in sites if weights is not None}
    down, up, _ = EXTRA_LORA
    for path, extra in adapter.extras.items():
        if extra.tensors.keys() == set(EXTRA_LORA):
            factors[path] = extra.tensors[down], extra.tensors[up]
    for path in paths:
        if path not in factors or all(factor.any() for factor in factors[path]):
            raise Ctx2LoraError(
                f"{path}: the model uses this layer's weight without calling the layer, so its "
                "adapter would have no effect; merge the adapter into the model, or remove this "
                "layer from it"
            )


def _model_state(model: Any, patch: Patch) -> Hashable:
    """What a layout depends on.

    The model may be a network within the patched one. A new hook adds a module to watch, and
    training takes other paths.
    """
    return id(model), len(patch.hooks), model.training


@torch.no_grad()
@torch.compiler.disable
def _probe(
    method: Method, patch: Patch, like: probes.Inputs | None, rows: int, count: int
) -> RowLayout:
    """Runs `count` rows that are like a call's, or else made-up text."""
    model, takes_text = method.module, like is None or probes.has_text(like)
    observer = ProbeBatch([*patch.sites, *patch.hooked_sites()], takes_text or method.is_forward)

    def backbone(forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        observer.note_output(BACKBONE, output := forward(*args, **kwargs))
        return output

    try:
        with patch.running(observer), without_foreign_hooks(model):
            if like is None:
                inputs = probes.text_inputs(model)
            else:
                inputs = probes.inputs_like(method, like, rows, count)
            output = observer.watch(method.on(with_backbone(model, backbone)), inputs)
            observer.note_output(MODEL, output)
            cache = getattr(output, keyword := cache_keyword(model), None)
            if like is None and cache is not None and not probes.is_encoder_decoder(model):
                # Some models take their cache back only through `generate`.
                with suppress(Exception):
                    observer.watch(model, probes.next_text_inputs(inputs) | {keyword: cache})
    except Exception as error:  # the call itself will show whether its inputs are at fault
        failure = first_line(error)
    else:
        return observer.layout()
    if like is None or count == 1:
        return RowLayout(failure=failure)
    # The call's first row, alone and unchanged, may still show the weights that are used.
    return RowLayout(bypassed=_probe(method, patch, like, rows, 1).bypassed, failure=failure)
