"""Putting our kernels into a model, and taking them out."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

from torch import nn

from ctx2lora.adapters.residents import Fitted
from ctx2lora.checkpoints.modules import label_head, token_count, token_tables
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.batch import Batch, CurrentBatch
from ctx2lora.model.patch.attention import fuse_attention, restore_attention_table, unfuse_attention
from ctx2lora.model.patch.convolution import PointwiseForward, is_pointwise
from ctx2lora.model.patch.entry_points import EntryPoint, entry_methods
from ctx2lora.model.patch.experts import (
    ExpertsForward,
    find_experts,
    is_patched_experts,
    stacked_weights,
    weight_names,
)
from ctx2lora.model.patch.extras import SIZE, ExtrasHook, NewTokensForward
from ctx2lora.model.patch.linear import SHARED_INPUT_NAMES, LinearForward
from ctx2lora.model.patch.long_rope import LongRopeForward, UnpaddedPositions, find_long_ropes
from ctx2lora.model.patch.loss import fuse_loss, unfuse_loss
from ctx2lora.model.patch.norm import fuse_rms_norm
from ctx2lora.model.patch.overrides import ForwardOverride, is_installed
from ctx2lora.model.patch.router import RouterForward, find_routers
from ctx2lora.model.patch.stray_names import StrayNamesHook, keyword_takers
from ctx2lora.model.patch.towers import Towers, tower_prefixes
from ctx2lora.model.patch.watch import OptionalHook
from ctx2lora.model.sites import Site, weight_shape

_ATTRIBUTE = "_ctx2lora_patch"
_hooking = threading.Lock()
_applied: "WeakSet[Patch]" = WeakSet()  # the last to go restores transformers' attention


def patch(model: nn.Module) -> None:
    """Run the model on our kernels, in place. Doing it twice changes nothing.

    Parameters, classes and `state_dict` stay as they are. A call that needs gradients, or runs
    under autocast, takes the layers' own forward.
    """
    ensure_patched(model)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A `MultiLoraModel` around this model stops working."""
    if (applied := vars(model).pop(_ATTRIBUTE, None)) is not None:
        applied.remove()


def is_patched(model: nn.Module) -> bool:
    return _ATTRIBUTE in vars(model)


def patch_of(model: nn.Module) -> "Patch | None":
    applied: Patch | None = vars(model).get(_ATTRIBUTE)
    return applied


def without_adapters(model: nn.Module) -> AbstractContextManager[None]:
    """A context for running the bare model, even if this thread is in a call with adapters."""
    applied = patch_of(model)
    return nullcontext() if applied is None else applied.running(None)


def ensure_patched(model: nn.Module) -> "Patch":
    """The model's patch. It is applied anew if there is none, or if it no longer holds."""
    _check_patchable(model)
    applied = patch_of(model)
    if applied is None or applied.problem() is not None:
        unpatch(model)
        _check_no_overlap(model)
        applied = vars(model)[_ATTRIBUTE] = Patch(model)
    return applied


class Patch:
    """All that we have changed in one model, and the sites at which adapters can act."""

    def __init__(self, model: nn.Module) -> None:
        self.sites: list[Site] = []
        self.current = CurrentBatch()
        self._linears: dict[int, LinearForward] = {}
        self.is_removed = False
        _applied.add(self)
        self._modules = modules = dict(model.named_modules())
        self._tower_prefixes = tower_prefixes(model)
        # The sites are numbered in this order: linear layers, experts, routers, convolutions.
        for paths in _linear_groups(modules):
            self._add_linears(paths)
        self.overrides: list[ForwardOverride] = [*self._linears.values()]
        self._experts = self._add_experts(experts := find_experts(modules))
        self.unfused_routers: list[int] = []  # their sites
        for path, router in find_routers(modules, experts).items():
            site = self._add_site(path, "weight", modules[path].get_parameter("weight").shape)
            self.overrides.append(RouterForward(site, router, self.current))
            if router is None:
                self.unfused_routers.append(site.index)
        for path, module in modules.items():
            if is_pointwise(module):
                site = self._add_site(path, "weight", module.get_parameter("weight").shape[:2])
                self.overrides.append(PointwiseForward(site, self.current))
        self.overrides += filter(None, (fuse_rms_norm(m, self.current) for m in modules.values()))
        # Our layers replace these classes' forwards, and would not follow a later change of them.
        kinds = {type(each.module) for each in self.overrides}
        self._class_forwards = {kind: kind.forward for kind in kinds}
        self.long_ropes = list(find_long_ropes(modules))
        self.overrides += [LongRopeForward(modules[p], self.current) for p in self.long_ropes]
        self._attention_layers = fuse_attention(modules.values(), self.current)
        fuse_loss(model, self.current)
        self.hooks: dict[str, ExtrasHook] = {}
        self._call_hooks: list[OptionalHook] = []
        self._entry_points: list[EntryPoint] = []
        self.towers = Towers.of(model, self.current)
        self.label_head = label_head(model)
        adapted = {site.path for site in self.sites}
        watched = (p for p, module in modules.items() if p and (p in adapted or module._modules))
        self._links = list(map(self._link, watched))
        # If the head is tied to the embedding, transformers resizes both without replacing them.
        self._tables = token_tables(model)
        self._head_sites = [site for site in self.sites if site.path in self._tables]
        self._adapted_table_sizes: list[int] | None = None  # set once an adapter changes a table

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs for a copy, whose modules may not be complete yet. `restore` does the rest."""
        vars(self).update(state)
        if not self.is_removed:
            _applied.add(self)

    def restore(self) -> None:
        """Wraps transformers' attention again, for a model that another process unpickles."""
        if not self.is_removed:
            fuse_attention(self._attention_layers, self.current)

    def refresh_copies(self) -> None:
        """Updates the packed copies on which bitsandbytes' layers run on a CPU."""
        for linear in self._linears.values():
            if linear.packed_copy is not None:
                linear.packed_copy.follow_writes()

    def follow_vocabulary(self) -> None:
        """Gives the head's site its new size, if the vocabulary has been resized."""
        for site in self._head_sites:
            site.shape = weight_shape(site.module) or site.shape

    def problem(self) -> str | None:
        """Why the model would now run without our layers, or with adapters that no longer fit."""
        if self.is_removed:
            return "the model was unpatched"
        if not all(experts.is_selected for experts in self._experts):
            return "another experts implementation was selected"
        for children, name, path, module in self._links:
            if children.get(name) is not module:
                return f"the module {path} was replaced"
        for kind, forward in self._class_forwards.items():
            if kind.forward is not forward:
                return f"the forward of {kind.__name__} was replaced"
        if self._adapted_table_sizes not in (None, self._table_sizes()):
            return "the vocabulary was resized"
        return None

    def prepare_for_calls(self) -> None:
        """Adds the hooks that a model needs only inside a `MultiLoraModel`."""
        with _hooking:
            if not self._call_hooks:
                above = (
                    UnpaddedPositions.above(path, self._modules, self.current)
                    for path in self.long_ropes
                )
                self._call_hooks += map(StrayNamesHook, keyword_takers(self._modules[""]))
                self._call_hooks += {hook.module: hook for hook in above if hook}.values()
            for hook in self._call_hooks:
                hook.install()

    def prepare_for_using(self) -> None:
        """Adds the entry points. A model that is only called through its wrapper needs none."""
        with _hooking:
            if not self._entry_points:
                methods = entry_methods(self._modules[""])
                self._entry_points = [EntryPoint(*method, self.current) for method in methods]

    def hooked_sites(self) -> list[Site]:
        with _hooking:
            return [hook.site for hook in self.hooks.values()]

    def prepare_for(self, fitted: Fitted) -> None:
        """Hooks the modules that the adapter changes in ways that the LoRA op cannot."""
        with _hooking:
            for path, (_, tensors) in fitted.extras.items():
                if path not in self.hooks:
                    self._links.append(self._link(path))
                    self.hooks[path] = ExtrasHook(self._site(-1, path, "", ()), self.current)
                self.hooks[path].install()
                self.hooks[path].is_resized |= SIZE in tensors
                self.hooks[path].gives_labels = path == self.label_head
                module = self._modules[path]
                if SIZE in tensors and isinstance(module, nn.Embedding):
                    self._pass_over_new_tokens(module)
            adapted = (s.path for s, w in zip(self.sites, fitted.sites, strict=True) if w)
            paths = [*adapted, *fitted.extras]
            if self.towers and any(map(self.towers.may_hold, paths)):
                self.towers.install()
            if not self._tables.keys().isdisjoint(paths):
                self._adapted_table_sizes = self._table_sizes()

    @contextmanager
    def running(self, batch: Batch | None) -> Iterator[None]:
        """Makes `batch` this thread's.

        Afterwards, siblings whose output went unused are ungrouped.
        """
        with self.current.set(batch):
            yield
        for index in batch.ahead if batch else ():
            self._linears[index].dissolve_group()

    def remove(self) -> None:
        self.is_removed = True
        for entry_point in self._entry_points:
            entry_point.remove_from(entry_point.module)
        for override in reversed(self.overrides):  # a module may have two, one around the other
            override.remove()
        for hook in (*self.hooks.values(), *self._call_hooks):
            hook.remove()
        if self.towers is not None:
            self.towers.remove()
        for experts in self._experts:
            experts.remove()
        unfuse_attention(self._attention_layers)
        unfuse_loss(self._modules[""])
        _applied.discard(self)
        if not _applied:
            restore_attention_table()

    def _link(self, path: str) -> tuple[dict[str, Any], str, str, nn.Module]:
        """What `problem` needs in order to notice that a module was replaced in its parent."""
        parent, _, name = path.rpartition(".")
        return self._modules[parent]._modules, name, path, self._modules[path]

    def _table_sizes(self) -> list[int]:
        return list(map(token_count, self._tables.values()))

    def _pass_over_new_tokens(self, embedding: nn.Embedding) -> None:
        if not is_installed(NewTokensForward, embedding):
            self.overrides.append(NewTokensForward(embedding, self.current))

    def _site(self, index: int, path: str, parameter: str, shape: Sequence[int]) -> Site:
        site = Site(index, path, self._modules[path], parameter, tuple(shape))
        site.is_in_tower = path.startswith(self._tower_prefixes)
        return site

    def _add_site(self, path: str, parameter: str, shape: Sequence[int]) -> Site:
        self.sites.append(self._site(len(self.sites), path, parameter, shape))
        return self.sites[-1]

    def _add_experts(self, modules: dict[str, Any]) -> list[ExpertsForward]:
        # Read first, because the modules share configs.
        previous = {path: m.config._experts_implementation for path, m in modules.items()}
        forwards = []
        for path, module in modules.items():
            stacks = stacked_weights(module)
            named = zip(weight_names(module), (stacks.up, stacks.down), strict=True)
            sites = [self._add_site(path, name, stack.shape) for name, stack in named]
            forwards.append(ExpertsForward(module, sites, self.current, previous[path]))
        return forwards

    def _add_linears(self, paths: list[str]) -> None:
        sites = [self._add_site(p, "weight", weight_shape(self._modules[p]) or ()) for p in paths]
        group = [LinearForward(site, self.current) for site in sites]
        self._linears |= {layer.site.index: layer for layer in group}
        if all(layer.is_plain for layer in group):
            for layer in group:
                layer.group = group


def _check_patchable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise Ctx2LoraError(f"expected a loaded model, not {type(model).__name__}")
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise Ctx2LoraError("tensor-parallel models are not supported; spread it with device_map")


def _check_no_overlap(model: nn.Module) -> None:
    """Refuses a second patch on a layer, which would hide the first patch's adapters from it."""
    for path, module in model.named_modules():
        if is_patched_experts(module) or is_installed(LinearForward, module):
            raise Ctx2LoraError(
                f"{path or 'this module'} is patched already, as part of another model"
            )


def _linear_groups(modules: dict[str, nn.Module]) -> Iterator[list[str]]:
    """The paths of all linear layers, with siblings that probably share an input together."""
    # MultiheadAttention reads its out_proj's weight and never calls it.
    shapes = {
        path: shape
        for path, module in modules.items()
        if (shape := weight_shape(module))
        and not isinstance(modules[path.rpartition(".")[0]], nn.MultiheadAttention)
    }
    while shapes:
        path, (_, inputs) = next(iter(shapes.items()))
        parent, dot, name = path.rpartition(".")
        names = next((names for names in SHARED_INPUT_NAMES if name in names), [name])
        siblings = [parent + dot + name for name in names]
        group = [path for path in siblings if path in shapes and shapes[path][1] == inputs]
        for path in group:
            del shapes[path]
        yield group
