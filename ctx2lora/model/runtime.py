"""What a model needs to run adapters: its patched layers, their sites, and the adapters' pool."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ctx2lora.adapters.adapter import Adapter, StoredAdapter
from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import AdapterPool, Registration
from ctx2lora.adapters.residents import Fitted
from ctx2lora.adapters.text_files import TextFiles
from ctx2lora.errors import Ctx2LoraError, brief, prefixed
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.bind.binding import Binder
from ctx2lora.model.bind.known_layouts import KnownLayouts
from ctx2lora.model.changes import cast_pool, evict_outdated, single_names
from ctx2lora.model.patch.registry import Patch, ensure_patched
from ctx2lora.model.sites import float_dtype
from ctx2lora.model.stamps import Basis
from ctx2lora.model.training.initial import new_adapter
from ctx2lora.model.training.parameters import TrainableAdapter

Source = str | os.PathLike[str] | Adapter
_publishing = threading.RLock()  # held while a trainable adapter's name gets other weights


class LoraRuntime:
    """Patches the model. `patch.running(batch)` gives a thread's calls their adapters."""

    def __init__(
        self, model: nn.Module, pool_bytes: int | None, adapter_dtype: torch.dtype | None
    ) -> None:
        self.patch = ensure_patched(model)
        self.model: Any = model
        self.sites = self.patch.sites
        devices = [site.device for site in self.sites]
        self.pool = AdapterPool(devices, adapter_dtype or float_dtype(model), pool_bytes)
        self._adapter_dtype, self._layouts = adapter_dtype, KnownLayouts()
        self.trainables: dict[str, TrainableAdapter] = {}

    @property
    def vocabulary(self) -> int:
        """The base model's number of tokens. An adapter may have more."""
        return int(self.model.get_input_embeddings().weight.shape[0])

    def check(self) -> None:
        """Runs before each call, to catch up with what was done to the model since the last."""
        _check_patch(self.patch)
        self.patch.refresh_copies()
        self.follow_dtype()

    def follow_dtype(self) -> None:
        """Casts the pool if the model has been cast, which may have bypassed the wrapper."""
        if self._adapter_dtype is None:
            cast_pool(self.pool, self.model)

    def follow_weights(self, names: Collection[Name | None]) -> None:
        """Brings these adapters up to date with their parameters, and with the model's weights."""
        for name in self.trainables_in(names):
            with _publishing, prefixed(f"cannot update the adapter {name!r}"):
                if (trainable := self.trainables.get(name)) is not None:
                    self._publish(name, trainable)
        evict_outdated(self.pool, names)

    def trainables_in(self, names: Collection[Name | None]) -> dict[str, TrainableAdapter]:
        single = single_names(names) if self.trainables else ()
        return {name: each for name in single if (each := self.trainables.get(name)) is not None}

    def _publish(self, name: str, trainable: TrainableAdapter) -> None:
        """New values are a new load, so running calls keep the old ones and no prefix is shared."""
        if (stamp := (trainable.stamp(), self.pool.dtype)) != trainable.pooled_stamp:
            with torch.inference_mode(False), torch.no_grad(), self.patch.running(None):
                fitted = trainable.fitted(float_dtype(self.model))
            self.pool.put(name, Registration(_PoolOnlyOrigin(trainable.text_files)), fitted)
            trainable.pooled_stamp = stamp

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.patch.restore()

    def load(
        self,
        source: Source,
        name: str,
        subfolder: str | None = None,
        revision: str | None = None,
        *,
        wait: bool = True,
    ) -> None:
        with _adding(name):
            origin = self._origin(_located(source, subfolder, revision))
            fitted = origin.read()
            # The caller's Adapter is kept only if a change of the base weights would need it again.
            is_needless = isinstance(source, Adapter) and origin.basis is None
            kept = _PoolOnlyOrigin(origin.text_files()) if is_needless else origin
            with self._replacing(name):
                self.pool.put(name, Registration(kept), fitted, wait=wait)

    def load_trainable(
        self, source: Source, name: str, subfolder: str | None = None, revision: str | None = None
    ) -> None:
        with _adding(name), torch.inference_mode(False):
            located = _located(source, subfolder, revision)
            adapter = located if isinstance(located, Adapter) else located.read()
            trainable = TrainableAdapter(adapter, self.sites, lambda a: self._origin(a).read())
            with _publishing:
                self._publish(name, trainable)
                if not self.trainables:  # as PEFT does; the user may then unfreeze what they like
                    self.model.requires_grad_(False)
                self.trainables[name] = trainable

    def add_trainable(self, name: str, config: Any, seed: int) -> None:
        if isinstance(name, str) and self.pool.get(name) is not None:
            raise Ctx2LoraError(f"an adapter is already named {name!r}; delete it first")
        self.check()
        with (
            prefixed(f"cannot add the adapter {brief(name)}"),
            torch.inference_mode(False),
            torch.no_grad(),
            self.patch.running(None),
        ):
            adapter = new_adapter(self.model, self.sites, config, seed)
        self.load_trainable(adapter, name)

    def trainable(self, name: str) -> TrainableAdapter:
        if not isinstance(name, str):
            raise Ctx2LoraError(f"{brief(name)} cannot name an adapter")
        if (found := self.trainables.get(name)) is None:
            self.pool.find(name)
            raise Ctx2LoraError(f"the adapter {name!r} is frozen; load it with is_trainable=True")
        return found

    def delete(self, name: str) -> None:
        with self._replacing(name):
            self.pool.delete(name)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[None]:
        """If the name was a trainable adapter's, it is no longer, unless the block fails."""
        if name not in self.trainables:
            yield
            return
        with _publishing:
            yield
            self.trainables.pop(name, None)
            self.patch.current.expects_backward(bool(self.trainables))

    def register(
        self, source: Source, name: str, subfolder: str | None = None, revision: str | None = None
    ) -> None:
        with _adding(name):
            origin = self._origin(_located(source, subfolder, revision))
            with self._replacing(name):
                self.pool.register(name, _checked(origin))

    def stored(self, folder: os.PathLike[str], *, is_dispensable: bool = False) -> Registration:
        """A registration for a folder, which has no name in the pool yet.

        If it `is_dispensable`, it may be evicted even though its files have changed since. The
        caller then registers the folder anew whenever a file's stamp changes.
        """
        origin = self._origin(StoredAdapter(folder, None, None, by_stamps=is_dispensable))
        origin.is_dispensable = is_dispensable
        return _checked(origin)

    def bytes_for(self, adapter: Adapter) -> int:
        return self.pool.bytes_for(self._origin(adapter).read())

    def _origin(self, source: Adapter | StoredAdapter) -> "_SourceOrigin":
        self.follow_dtype()
        return _SourceOrigin(source, self.model, self.patch, self._layouts, self._adapter_dtype)


@dataclass(eq=False, slots=True)
class _SourceOrigin:
    """How the pool reads an adapter and fits it to the model, at first and after an eviction.

    It does not hold the runtime: a cycle would keep a dropped model until a collection.
    """

    source: Adapter | StoredAdapter
    model: nn.Module
    patch: Patch
    layouts: KnownLayouts
    adapter_dtype: torch.dtype | None
    is_dispensable: bool = False
    basis: Basis | None = None  # of the last read

    def read(self) -> Fitted:
        _check_patch(self.patch)
        source, dtype = self.source, self.adapter_dtype or float_dtype(self.model)

        def bind(adapter: Adapter) -> Fitted:
            with self.patch.running(None):  # fitting may call a layer, and we may be inside a call
                return Binder(adapter, self.model, self.patch.sites, dtype).bind()

        if isinstance(source, Adapter):
            fitted = bind(source)
        else:
            fitted = self.layouts.fit(source, dtype, bind)
        self.basis = Basis(self.model, fitted.base_tensors) if fitted.base_tensors else None
        self.patch.prepare_for(fitted)
        return fitted

    def can_read_again(self) -> bool:
        source = self.source
        return self.is_dispensable or isinstance(source, Adapter) or source.is_unchanged()

    def text_files(self) -> TextFiles:
        source = self.source
        return source.text_files if isinstance(source, Adapter) else source.text_files()


@dataclass(eq=False)
class _PoolOnlyOrigin:
    """The origin of an adapter whose only copy is the one in the pool."""

    files: TextFiles

    def read(self) -> Fitted:
        raise Ctx2LoraError("it was being replaced, and that failed; load it again")

    def can_read_again(self) -> bool:
        return False

    def text_files(self) -> TextFiles:
        return self.files


def _located(
    source: Source, subfolder: str | None, revision: str | None
) -> Adapter | StoredAdapter:
    if not isinstance(source, Adapter):
        return StoredAdapter(source, subfolder, revision)
    if subfolder or revision:
        raise Ctx2LoraError("an Adapter has no subfolder or revision")
    return source


def _checked(origin: _SourceOrigin) -> Registration:
    if isinstance(origin.source, StoredAdapter):
        origin.source.check()
    return Registration(origin)


@contextmanager
def _adding(name: str) -> Iterator[None]:
    if not isinstance(name, str) or name in ("", BASE_NAME):
        raise Ctx2LoraError(f"{brief(name)} cannot name an adapter")
    with prefixed(f"cannot load the adapter {name!r}"):
        yield


def _check_patch(patch: Patch) -> None:
    if problem := patch.problem():
        raise Ctx2LoraError(f"{problem} after this MultiLoraModel was made; make a new one")
    patch.follow_vocabulary()
