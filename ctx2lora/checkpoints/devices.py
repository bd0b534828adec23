"""Working out a `device_map` from the packed size of each weight, and not from its shape."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from accelerate.utils import get_balanced_memory, infer_auto_device_map

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def device_map_for(
    empty: Any, dtype: torch.dtype, sizes: Mapping[str, int], options: Mapping[str, Any]
) -> Any:
    """`sizes` are the packed parameters' bytes. It alters `empty`, the model on the meta device."""
    if (asked := options.get("device_map")) not in _STRATEGIES:
        return asked
    empty.to(dtype).requires_grad_(False)
    for path, size in sizes.items():
        empty.get_parameter(path).data = torch.empty(size, dtype=torch.uint8, device="meta")
    whole, room = list(empty._no_split_modules or ()), options.get("max_memory")
    if asked != "sequential":
        room = get_balanced_memory(empty, room, whole, low_zero=asked == "balanced_low_0")
    return infer_auto_device_map(empty, room, whole)


def offloaded(device_map: Any, paths: Collection[str]) -> set[str]:
    """The weights that accelerate would fetch for each call, which it can do only with floats."""
    if not isinstance(device_map, Mapping):
        return set()
    devices = {f"{module}.".lstrip("."): str(device) for module, device in device_map.items()}
    idle = {"disk"} if set(devices.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
    prefixes = tuple(prefix for prefix, device in devices.items() if device in idle)
    return {path for path in paths if f"{path}.".startswith(prefixes)}
