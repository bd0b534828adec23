"""The folder that TensorRT-LLM writes under EXPERT_STATISTIC_PATH."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ctx2lora.errors import Ctx2LoraError, prefixed, reported_as
from ctx2lora.io.files import read_json
from ctx2lora.placement.layouts import Ints
from ctx2lora.placement.models import MAX_EXPERTS, MAX_LAYERS, stated_size
from ctx2lora.placement.traces.reading import Reading, TraceEntry
from ctx2lora.placement.traces.records import Counts

META_FILE = "meta_info.json"
_RANK_FILE = re.compile(r"rank(\d{1,6})\.safetensors")
_KEY = re.compile(r"(\d{1,18})_(\d{1,4})")
_MAX_PHYSICAL = 16 * MAX_EXPERTS


def is_part_of_statistics(path: Path) -> bool:
    if path.name == META_FILE:
        return any(path.parent.glob("rank*.safetensors"))
    return _RANK_FILE.fullmatch(path.name) is not None and (path.parent / META_FILE).exists()


def read_statistics(folder: Path, reading: Reading) -> Iterator[TraceEntry]:
    """An entry for each iteration, summed over the ranks."""
    meta = read_json(folder / META_FILE)
    with prefixed(str(folder / META_FILE)):
        width = stated_size(meta, "num_experts", 1, _MAX_PHYSICAL)
        top_k = stated_size(meta, "num_experts_per_token", 1, width)
        _check_width(width, reading)
    files = {int(m[1]): p for p in folder.iterdir() if (m := _RANK_FILE.fullmatch(p.name))}
    if missing := [rank for rank in range(len(files)) if rank not in files]:
        raise Ctx2LoraError(f"{folder}: rank{missing[0]}.safetensors is missing")
    iterations: dict[int, dict[int, Ints]] = defaultdict(dict)
    for _, path in sorted(files.items()):
        with prefixed(str(path)):
            for iteration, layer, counts in _vectors(path, width):
                iterations[iteration][layer] = iterations[iteration].get(layer, 0) + counts
    layers = {layer for step in iterations.values() for layer in step}
    phy2log = reading.phy2log
    if phy2log is not None and (unplanned := layers - phy2log.keys()):
        raise Ctx2LoraError(f"{folder}: the plan that it ran under lacks layer {min(unplanned)}")
    experts = width if phy2log is None else max(int(row.max()) for row in phy2log.values()) + 1
    for iteration in sorted(iterations):
        step = np.zeros((1, max(layers) + 1, experts))
        for layer, counts in iterations.pop(iteration).items():
            step[0, layer] = (
                counts if phy2log is None else np.bincount(phy2log[layer], counts, experts)
            )
        yield TraceEntry(f"{folder}, iteration {iteration}", Counts(step, top_k))


def _check_width(width: int, reading: Reading) -> None:
    if reading.phy2log is not None:
        if (planned := len(next(iter(reading.phy2log.values())))) != width:
            raise Ctx2LoraError(f"it counts {width} slots, but the plan it ran under has {planned}")
    elif width > (reading.experts or MAX_EXPERTS):
        raise Ctx2LoraError(
            f"it counts {width} experts, over {reading.experts or MAX_EXPERTS}. With a load "
            "balancer on it counts slots; give that balancer's plan as --recorded-under"
        )


def _vectors(path: Path, width: int) -> Iterator[tuple[int, int, Ints]]:
    from safetensors.numpy import load_file

    with reported_as("not readable as safetensors", Exception):  # its errors share no base class
        vectors = load_file(path)
    for key, counts in vectors.items():
        if (match := _KEY.fullmatch(key)) is None or int(match[2]) >= MAX_LAYERS:
            raise Ctx2LoraError(f"the key {key!r:.40} is not <iteration>_<layer>")
        if counts.shape != (width,) or counts.dtype.kind not in "iu" or counts.min() < 0:
            raise Ctx2LoraError(f"{key} is not {width} counts, as {META_FILE} has it")
        yield int(match[1]), int(match[2]), counts.astype(np.int64, copy=False)
