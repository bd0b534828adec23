from collections.abc import Iterator
from contextlib import contextmanager


class Ctx2LoraError(Exception):
    """The base of every error that ctx2lora raises on purpose."""


@contextmanager
def prefixed(subject: str) -> Iterator[None]:
    """Say what an error in the block is about."""
    try:
        yield
    except Ctx2LoraError as error:
        error.args = (f"{subject}: {error}",)
        raise


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
