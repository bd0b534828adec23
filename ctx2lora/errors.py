"""The package's error, and helpers for checking arguments and wording messages."""

import logging
import reprlib
import textwrap
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Number
from os import PathLike

_MAX_MESSAGE = 1000


class Ctx2LoraError(Exception):
    """The base of every error that ctx2lora raises on purpose."""

    def __str__(self) -> str:
        """Cuts the middle out of a long message, since a name in a user's file has any length."""
        text, half = super().__str__(), _MAX_MESSAGE // 2
        return text if len(text) <= _MAX_MESSAGE else f"{text[:half]} ... {text[-half:]}"


@contextmanager
def prefixed(subject: str) -> Iterator[None]:
    """Say what an error in the block is about."""
    try:
        yield
    except Ctx2LoraError as error:
        error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def reported_as(cause: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns other libraries' errors of these kinds into ours, with `cause` before their gist."""
    try:
        yield
    except kinds as error:
        raise Ctx2LoraError(f"{cause}: {first_line(error)}") from error


@contextmanager
def only_errors_logged(package: str) -> Iterator[None]:
    """For work on a model that is not the user's, where that package's warnings would mislead."""
    logger = logging.getLogger(package)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def is_failure(error: BaseException) -> bool:
    """False for an interrupt. A panic in a Rust library is a failure, but no `Exception`."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class _Brief(reprlib.Repr):
    def repr_instance(self, x: object, level: int) -> str:
        """Only plain values are shown. Any other object may hold someone's weights."""
        is_plain = (
            x is None or isinstance(x, Number | str | PathLike) or type(x).__name__ == "dtype"
        )
        return super().repr_instance(x, level) if is_plain else f"<{type(x).__name__}>"


def brief(value: object) -> str:
    """A user's value for a message: short, and without the contents of tensors."""
    shown = _Brief()
    shown.maxlevel, shown.maxstring, shown.maxother = 2, 120, 120
    return textwrap.shorten(shown.repr(value), 200, placeholder=" ...")


def require_whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise Ctx2LoraError(f"{name} must be a whole number, {least} or more, not {brief(value)}")
    return int(value)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise Ctx2LoraError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}")


def require_version(found: object, known: int) -> None:
    """Checks a stored file's version. A format that changes must still read the older ones."""
    if require_whole("the version", found) > known:
        raise Ctx2LoraError(f"version {found} needs a newer ctx2lora")
