"""Reading a value once, while `torch.compile` traces, with no guard on it.

Import this module only while tracing. Its decorator loads the compiler, which takes a second.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


@torch.compiler.assume_constant_result
def at_trace_time(function: Callable[..., Result], *arguments: Any) -> Result:
    """The arguments are constants, or inputs of the graph, whose present values are passed."""
    return function(*arguments)
