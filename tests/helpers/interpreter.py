"""Makes Triton's interpreter treat bf16 as a GPU does, and takes out work that it repeats.

It holds bf16 as uint16, computes on those integers, and truncates when it casts. It also rounds the
product inside `tl.fma`.
"""

from dataclasses import replace

import flash_attention
import numpy as np
import ptx
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def install():
    mend_bf16()
    mend_arithmetic()
    save_time()
    ptx.install()
    flash_attention.install()


def save_time():
    # It computes every integer sum twice, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It patches the language again at each call of a device function.
    call, seen = interpreter.InterpretedFunction.__call__, set()

    def call_patched_once(self, *args, **kwargs):
        is_new = self.fn not in seen
        seen.add(self.fn)
        return call(self, *args, **kwargs) if is_new else self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_patched_once


def rounded_once(exact, dtype):
    """From float64 to the nearest even value of a 16-bit dtype, without passing through fp32."""
    info = torch.finfo(torch.bfloat16 if dtype == tl.bfloat16 else torch.float16)
    step = np.maximum(np.ldexp(0.5, np.frexp(exact)[1]), info.tiny) * info.eps
    nearest = (np.rint(exact / step) * step).astype(np.float32)
    if dtype == tl.bfloat16:
        return TensorHandle((nearest.view(np.uint32) >> 16).astype(np.uint16), dtype)
    return TensorHandle(nearest.astype(np.float16), dtype)


def mend_arithmetic():
    def mend(name, formula):
        plain = getattr(InterpreterBuilder, name)

        def mended(self, *operands):
            dtype = operands[0].dtype.scalar
            if dtype.primitive_bitwidth != 16:
                return plain(self, *operands)
            exact = formula(*(widened(each).data.astype(np.float64) for each in operands))
            return rounded_once(exact, dtype)

        setattr(InterpreterBuilder, name, mended)

    mend("create_fsub", np.subtract)
    mend("create_fma", lambda a, b, c: a * b + c)
    # Triton 3.6's passes a NaN on, where a GPU takes the other operand.
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)


def mend_bf16():
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.tensor(np.array(widened(source).data, dtype=np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    InterpreterBuilder.cast_impl = rounding_cast
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, widened(a), widened(b), *rest
    )
