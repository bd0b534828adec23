"""Running bitsandbytes' layers on our kernels, in a model that transformers has loaded."""

from typing import Any

import torch
from torch import Tensor, nn

from ctx2lora.checkpoints.checkpoint import Stored, StoredLayer
from ctx2lora.checkpoints.formats.bitsandbytes import Bitsandbytes
from ctx2lora.checkpoints.formats.common import as_tensor
from ctx2lora.model.stamps import Stamp, take_stamps
from ctx2lora_kernels.quant import PackedTensor


class PackedCopy:
    """A bitsandbytes layer's weight in our layout, since their product on a CPU is not exact."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._packed: PackedTensor | None = None
        self._source: tuple[Tensor | None, int] = None, 0
        self._stamps: list[Stamp] = []
        self.get()

    @staticmethod
    def suits(module: nn.Module) -> bool:
        is_theirs = type(module).__module__.startswith("bitsandbytes.")
        return is_theirs and isinstance(module, nn.Linear)

    def get(self) -> PackedTensor | None:
        """The packed weight, or None where the layer has to run its own forward."""
        if torch.compiler.is_compiling():
            return self._packed
        weight, state, scales = self._stored()
        version = 0 if scales is None or scales.is_inference() else scales._version
        if scales is not self._source[0] or version != self._source[1]:
            # After bitsandbytes has repacked a weight for the CPU, its scales are rounded, and
            # `state_dict` would change them.
            is_readable = weight.is_cpu and not getattr(state, "packing_format_for_cpu", False)
            self._packed, self._source = self._read() if is_readable else None, (scales, version)
        return self._packed

    def follow_writes(self) -> None:
        """Reads the weight again after a write that PyTorch did not count.

        It is too slow for `get`.
        """
        if self._packed is not None and self._stamps != self._current_stamps():
            self._source = None, 0
            self.get()

    def _stored(self) -> tuple[Any, Any, Any]:
        """The codes, the state of a 4-bit layer, and the scales."""
        weight: Any = self._module.weight
        state = getattr(weight, "quant_state", None)
        return weight, state, getattr(weight, "SCB", None) if state is None else state.absmax

    def _current_stamps(self) -> list[Stamp]:
        weight, _, scales = self._stored()
        return take_stamps([[weight] if scales is None else [weight, scales]])[0]

    def _read(self) -> PackedTensor | None:
        self._stamps = self._current_stamps()
        tensors = {name: Stored.of(tensor) for name, tensor in self._module.state_dict().items()}
        (matrix,) = Bitsandbytes({}).read(StoredLayer("", tensors, sorted(tensors)))
        packed = as_tensor(matrix, torch.float32)
        return packed if isinstance(packed, PackedTensor) else None
