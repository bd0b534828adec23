"""What a model needs to run adapters: its sites, their pool, and the batch in hand."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.adapters.adapter import Adapter, StoredAdapter
from ctx2lora.adapters.pool import AdapterPool, Registration
from ctx2lora.adapters.residents import Fitted
from ctx2lora.errors import Ctx2LoraError, prefixed
from ctx2lora.io.prompts import BASE_NAME
from ctx2lora.model.batch import AxisProbe
from ctx2lora.model.bind.binding import bind
from ctx2lora.model.patch.registry import Patch, patch_of
from ctx2lora.model.runner.runner import RunnerChoice
from ctx2lora.model.sites import dtype_of

Source = str | os.PathLike[str] | Adapter


class LoraRuntime:
    """Patches the model. `patch.running(batch)` gives a thread's calls their adapters."""

    def __init__(
        self, model: nn.Module, pool_bytes: int | None, adapter_dtype: torch.dtype | None
    ) -> None:
        self.patch = patch_of(model)
        self.model: Any = model
        self.sites = self.patch.sites
        devices = [site.device for site in self.sites]
        self.pool = AdapterPool(devices, adapter_dtype or dtype_of(model), pool_bytes)
        self.runner = RunnerChoice(model, self.patch)
        self._hooks_when_probed: int | None = None

    def check(self) -> None:
        _check_patch(self.patch)

    def load(self, source: Source, name: str, subfolder: str | None, revision: str | None) -> None:
        with _adding(name):
            registration = self._registration(source, subfolder, revision)
            fitted = registration.read()
            if isinstance(source, Adapter):  # not kept, so that it costs only its place in the pool
                registration = Registration(_forgotten, lambda: False)
            self.pool.put(name, registration, fitted)

    def register(
        self, source: Source, name: str, subfolder: str | None, revision: str | None
    ) -> None:
        with _adding(name):
            self.pool.register(name, self._registration(source, subfolder, revision, check=True))

    def probe_axes_if_square(self, main_input: Tensor | None, copies: int) -> None:
        """With as many rows as tokens, shapes cannot show a model that puts time first."""
        hooks = len(self.patch.hooks)
        if self._hooks_when_probed == hooks or main_input is None:
            return
        # The length of a decoder's input is not known here.
        has_decoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if has_decoder or main_input.shape[1] in (len(main_input), len(main_input) * copies):
            device = next(self.model.parameters()).device
            ids = torch.ones(AxisProbe.ROWS, AxisProbe.LENGTH, dtype=torch.long, device=device)
            # A model that needs more than token ids stops early, having shown what it could.
            with suppress(Exception), self.patch.running(AxisProbe()):
                self.model(input_ids=ids, **{"decoder_input_ids": ids} if has_decoder else {})
            self._hooks_when_probed = hooks

    def _registration(
        self, source: Source, subfolder: str | None, revision: str | None, check: bool = False
    ) -> Registration:
        # Not a method of self: a cycle would keep a dropped model's memory until a collection.
        fit = partial(_fit, self.model, self.patch, self.pool.dtype)
        if isinstance(source, Adapter):
            if subfolder or revision:
                raise Ctx2LoraError("an Adapter has no subfolder or revision")
            return Registration(partial(fit, lambda: source), lambda: True)
        stored = StoredAdapter(source, subfolder, revision)
        if check:
            stored.check()
        return Registration(partial(fit, stored.read), stored.is_unchanged)


@contextmanager
def _adding(name: str) -> Iterator[None]:
    if not isinstance(name, str) or name in ("", BASE_NAME):
        raise Ctx2LoraError(f"{name!r} cannot name an adapter")
    with prefixed(f"cannot load the adapter {name!r}"):
        yield


def _check_patch(patch: Patch) -> None:
    if problem := patch.problem():
        raise Ctx2LoraError(f"{problem} after this MultiLoraModel was made; make a new one")


def _fit(model: nn.Module, patch: Patch, dtype: torch.dtype, read: Callable[[], Adapter]) -> Fitted:
    _check_patch(patch)
    with patch.running(None):  # fitting may call a layer, and this thread may be inside a call
        fitted = bind(read(), model, patch.sites, dtype)
    patch.hook(fitted.extras)
    return fitted


def _forgotten() -> Fitted:
    raise Ctx2LoraError("it was being replaced, and that failed; load it again")
