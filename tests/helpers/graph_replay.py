"""A CUDA graph's semantics on a CPU: a replay repeats the launches, with no Python between them."""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface


class Graph(TorchDispatchMode):
    """Each launch keeps the tensors and the numbers that it had at the capture."""

    def __init__(self, call):
        super().__init__()
        self.launches, self._replays, launcher = [], [], KernelInterface.__getitem__

        def record(kernel, grid):
            def launch(*args, **kwargs):
                self.launches.append(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}")
                self._replays.append(partial(launcher(kernel, grid), *args, **kwargs))

            return launch

        with patch.object(KernelInterface, "__getitem__", record), self:
            call()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op != torch.ops.aten._local_scalar_dense.default, "a capture cannot read a tensor"
        run = partial(op, *args, **kwargs or {})
        result = run()
        if "empty" in op.__name__:
            result.zero_()  # the kernels do not run yet, but PyTorch's ops do, and may index by it
        elif not op.is_view and op != torch.ops.aten.promote_types.default:
            self.launches.append(op.__name__)
            self._replays.append(partial(_overwrite, result, run))
        return result

    def __call__(self):
        for replay in self._replays:
            replay()


def _overwrite(outputs, run):
    for old, new in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
        old.copy_(new)
