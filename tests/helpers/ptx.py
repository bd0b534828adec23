"""Gives Triton's interpreter the PTX that our kernels inline, and the rule of dependent launch."""

from types import SimpleNamespace

import numpy as np
from triton.language.extra import cuda
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def _prmt(a, b, selector):
    """Each of the low four nibbles names a byte of b:a. Its top bit asks for that byte's sign."""
    both = a.astype(np.int64) & 0xFFFFFFFF | b.astype(np.int64) << 32
    result = 0
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = both >> 8 * (nibble & 7) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return [result]


def _divide(a, b):
    """Subnormal operands count as zero. The result is off by the 2 ulp that the manual allows."""
    a, b = (np.where(abs(each) < 2.0**-126, each * 0, each) for each in (a, b))
    with np.errstate(all="ignore"):
        return [(a / b * (1 - 2.0**-23)).astype(np.float32)]


# By the text of the assembly: a function from NumPy arrays to one array for each output.
DEFINITIONS = {
    "prefetch.global.L2 [$1]; mov.u32 $0, 0;": lambda address: [np.zeros_like(address)],
    "prmt.b32 $0, $1, $2, $3;": _prmt,
    "mov.b32 {$0, $1}, $2;": lambda word: [word & 0xFFFF, word >> 16],
    "div.approx.ftz.f32 $0, $1, $2;": _divide,
}
program = SimpleNamespace(is_chained=False, has_waited=True)


def install():
    InterpreterBuilder.create_inline_asm = _run_assembly
    _enforce_waiting()


def _run_assembly(builder, text, constraints, operands, types, is_pure, pack):
    results = DEFINITIONS[text](*(each.data for each in operands))
    handles = []
    for result, kind in zip(results, types, strict=True):
        storage = f"{'i' if kind.scalar.is_int() else 'f'}{kind.scalar.itemsize}"
        handles.append(TensorHandle(result.astype(storage), kind.scalar))
    return SimpleNamespace(get_result=handles.__getitem__)


def _enforce_waiting():
    """On a card, a chained program that touched memory before its wait would be a race."""
    launch, start = GridExecutor.__call__, InterpreterBuilder.set_grid_idx

    def launch_programs(self, *args, **kwargs):
        program.is_chained, program.has_waited = kwargs.get("launch_pdl", False), True
        launch(self, *args, **kwargs)
        assert program.has_waited, "a chained program ended without waiting"

    def start_program(self, *index):
        assert program.has_waited, "a chained program ended without waiting"
        program.has_waited = not program.is_chained
        start(self, *index)

    def after_waiting(access):
        def checked(self, *args, **kwargs):
            assert program.has_waited, "a chained program touched memory before it waited"
            return access(self, *args, **kwargs)

        return checked

    GridExecutor.__call__, InterpreterBuilder.set_grid_idx = launch_programs, start_program
    for name in ("create_masked_load", "create_masked_store", "create_atomic_rmw"):
        setattr(InterpreterBuilder, name, after_waiting(getattr(InterpreterBuilder, name)))
    cuda.gdc_wait = lambda: setattr(program, "has_waited", True)
    cuda.gdc_launch_dependents = lambda: None
