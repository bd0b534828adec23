"""Keeps the pool's adapters in step with the model, when its weights change or it is cast."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress

from torch import nn

from ctx2lora.adapters.mixture import Mixture, Name
from ctx2lora.adapters.pool import AdapterPool, Origin, Registration
from ctx2lora.adapters.saved_copy import SavedCopy
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.sites import float_dtype
from ctx2lora.model.stamps import Basis


def single_names(names: Iterable[Name | None]) -> set[str]:
    """The adapters that these names use, alone or in mixtures."""
    single: set[str] = set()
    for name in filter(None, names):
        single.update(dict(name) if isinstance(name, Mixture) else [name])
    return single


def evict_outdated(pool: AdapterPool, names: Iterable[Name | None]) -> None:
    """Evicts the adapters that were computed from weights which have changed since.

    They are fitted again on their next use. Most adapters take nothing from the base weights, and
    then no weight is read here.
    """
    based = _with_bases(pool, single_names(names))
    changed = Basis.have_changed([basis for *_, basis in based]) if based else []
    for name, registration, _ in compress(based, changed):
        if not _can_fit_again(registration.origin):
            raise Ctx2LoraError(
                f"the model's weights have changed since the adapter {name!r} was fitted to them, "
                "and its files are changed or gone; load it again"
            )
        pool.evict(registration)


@contextmanager
def converting(pool: AdapterPool) -> Iterator[None]:
    """Wraps a cast of the model, which only rounds its weights.

    An adapter that could not be fitted again stays valid, though the weights' stamps change.
    """
    based = _with_bases(pool, pool.names)
    bases = [basis for _, registration, basis in based if not _can_fit_again(registration.origin)]
    changed = Basis.have_changed(bases)
    yield
    for basis, was_outdated in zip(bases, changed, strict=True):
        if not was_outdated:
            basis.renew()


def cast_pool(pool: AdapterPool, model: nn.Module) -> None:
    """Gives the pool the model's dtype.

    The adapters are read again, since their files may be more precise than the pool was.
    """
    if (dtype := float_dtype(model)) == pool.dtype:
        return
    for name in pool.empty_as(dtype):
        # One that overflows the dtype or no longer fits gives its error when it is used.
        with suppress(Ctx2LoraError), pool.pin([name]):
            pass


def _with_bases(pool: AdapterPool, names: Iterable[str]) -> list[tuple[str, Registration, Basis]]:
    """An origin has a `basis` once it has been fitted with the help of the model's tensors."""
    return [
        (name, registration, basis)
        for name in names
        if (registration := pool.get(name))
        and (basis := getattr(registration.origin, "basis", None))
    ]


def _can_fit_again(origin: Origin) -> bool:
    return not isinstance(origin, SavedCopy) and origin.can_read_again()
