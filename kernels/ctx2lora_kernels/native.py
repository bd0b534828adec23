"""Loads the compiled library, which declares every op and holds the CPU kernels."""

from importlib.util import find_spec

import torch

_library = find_spec("ctx2lora_kernels._cpu")
if _library is None:
    raise ImportError("ctx2lora's native library is not built: run `make build` or `pip install .`")
torch.ops.load_library(_library.origin)

ops = torch.ops.ctx2lora
CPU_ISA: str = ops.cpu_isa()
