"""Programmatic dependent launch, which lets a kernel start before the previous one has ended.

A *chained* kernel is launched early, and its programs wait in `await_input` until the kernel before
has finished. That hides the launch, and gives a product time to ask for its first weights:

    plain:    | norm |--launch--| fetch weights | product ... |
    chained:  | norm |
                | fetch weights, and wait | product ... |

One rule keeps this free of races: **every program calls `await_input` before its first load or
store, and before it returns.** Until then it may only `prefetch`. So a chained kernel may follow
any other kernel, and no program can outrun one that is two launches back.

It needs sm_90 or later, and runs only where `tuning.is_chained` says that it has won.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda


def chaining(is_chained: bool) -> dict[str, Any]:
    """A launch's `CHAINED` and its compiler option, which AMD's compiler does not take."""
    return {"CHAINED": True, "launch_pdl": True} if is_chained else {"CHAINED": False}


@triton.jit
def await_input(CHAINED: tl.constexpr) -> None:
    """Waits for the previous kernel's results, and then lets the next kernel start."""
    if CHAINED:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(ptrs: tl.tensor) -> None:
    """Asks the L2 cache for the line at each pointer. That cannot fault, or read a stale value."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [ptrs.to(tl.int64)], tl.int32,
        is_pure=False, pack=1,
    )  # fmt: skip
