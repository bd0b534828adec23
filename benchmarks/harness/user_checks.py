"""What a user's kernel is called with, and the other inputs that it must also get right.

One input cannot show that a kernel reads all its arguments, or that it works in the timed call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from torch import Tensor

Kernel = Callable[..., Any]
Arguments = Sequence[Sequence[Any]]  # of the calls on one copy of the weights


class NextStep(NamedTuple):
    """Values that are new in each step of a model, so that nothing can be prepared from them."""

    names: str  # of those arguments, for a message
    values: Mapping[int, Tensor]  # by the argument's position
    expected: Tensor
    call: int = 0  # which of the timed calls gets them


class OtherBatch(NamedTuple):
    """Arguments that a kernel may plan for, so it prepares again for these."""

    names: str
    arguments: Sequence[Any]
    expected: Tensor


class UserChecks(NamedTuple):
    last_expected: Tensor  # of the last timed call, which may have other arguments than the first
    next_steps: Sequence[NextStep]
    other_batch: OtherBatch | None = None


class UserCall(NamedTuple):
    """Unlike `partial`, this keeps the arguments apart from any that the user has bound."""

    function: Kernel
    arguments: Sequence[Any]

    def run(self) -> Any:
        return self.function(*self.arguments)


def prepared_calls(kernel: Kernel, copies: Sequence[Arguments]) -> list[UserCall]:
    """Makes the calls to time, alternating between the copies.

    A kernel may return a function instead of a result. Then it is called once for each copy, to
    prepare, and that function is what is timed.
    """
    functions = [kernel] * len(copies)
    if callable(first := kernel(*copies[0][0])):
        functions = [first, *(kernel(*each[0]) for each in copies[1:])]
    by_copy = (
        [UserCall(function, arguments) for arguments in each]
        for function, each in zip(functions, copies, strict=True)
    )
    return list(filter(None, chain.from_iterable(zip_longest(*by_copy))))


def output_on(kernel: Kernel, batch: OtherBatch) -> Any:
    arguments = [each.clone() if isinstance(each, Tensor) else each for each in batch.arguments]
    return prepared_calls(kernel, [[arguments]])[0].run()


@contextmanager
def overwritten(call: UserCall, values: Mapping[int, Tensor]) -> Iterator[None]:
    """Writes into the call's own tensors, as an engine does under a captured graph.

    A write through `.data` keeps the address and the version, so no cache can tell by those.
    """
    before = {position: call.arguments[position].clone() for position in values}
    for position, value in values.items():
        call.arguments[position].data.copy_(value)
    try:
        yield
    finally:
        for position, value in before.items():
            call.arguments[position].data.copy_(value)
