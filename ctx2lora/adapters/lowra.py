"""LoWRA-Bench: parquet files in which a row is one weight matrix with all of its fine-tunes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.adapters.adapter import Adapter, adapter_from_factors
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.tables import checked_text, open_parquet
from ctx2lora.io.writing import file_name, new_folder

Row = dict[str, Any]
_FIELDS = ("name", "A_weight", "B_weight", "rank", "alpha")
# In Stable Diffusion 1.5 these are 1x1 convolutions, which the data set stores as matrices.
_CONVOLUTION = re.compile(r"attentions\.\d+\.proj_(in|out)$")


class FineTune(NamedTuple):
    a: Tensor
    b: Tensor
    alpha: float


class Subset:
    """The folder of one of the data set's subsets, or one of its files."""

    def __init__(self, path: Path) -> None:
        self._files = sorted(path.glob("*.parquet")) if path.is_dir() else [path]
        if not self._files:
            raise Ctx2LoraError(f"{path} holds no parquet files; name one subset's folder")
        with open_parquet(self._files[0]) as file:
            names = file.schema_arrow.names
        self.size = len(list(takewhile(lambda i: f"lora_{i}_A_weight" in names, count())))
        if not self.size:
            raise Ctx2LoraError(f"{self._files[0]}: there is no column 'lora_0_A_weight'")

    def count_rows(self) -> int:
        total = 0
        for path in self._files:
            with open_parquet(path) as file:
                total += file.metadata.num_rows
        return total

    def rows(self, columns: Sequence[str], adapters: Iterable[int]) -> Iterator[tuple[str, Row]]:
        """Yields each row's position, for messages, and the row. Only these columns are read.

        Matrices come as tensors, and the `FineTune` of adapter i is under the key `str(i)`.
        """
        adapters = list(adapters)
        columns = [*columns, *(f"lora_{i}_{field}" for i in adapters for field in _FIELDS)]
        for path in self._files:
            with open_parquet(path) as file:
                if missing := [name for name in columns if name not in file.schema_arrow.names]:
                    raise Ctx2LoraError(f"{path}: there is no column {missing[0]!r}")
                batches = file.iter_batches(1, columns=columns, use_threads=False)
                for number, batch in enumerate(batches, 1):
                    with prefixed(place := f"{path}, row {number}"):
                        row = {name: _value(name, batch[name]) for name in columns}
                        row |= {str(i): _fine_tune(row, i) for i in adapters}
                    yield place, row


def import_subset(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    progress: Callable[[Sequence[int]], Iterable[int]] = iter,
) -> list[Path]:
    """Write a PEFT folder for each fine-tune, in a pass over its own columns."""
    subset, folders = Subset(Path(source)), []
    with new_folder(Path(output)) as temporary:
        for index in progress(range(subset.size)):
            for folder, adapter in _adapters(subset, index):
                adapter.save(temporary / folder)
                folders.append(Path(output, folder))
        if not folders:
            raise Ctx2LoraError(f"{source} holds no rows")
    return folders


def _adapters(subset: Subset, index: int) -> Iterator[tuple[Path, Adapter]]:
    """The adapters of one fine-tune, one for each component of the model, with their folders."""
    components: dict[str, dict[str, FineTune]] = defaultdict(dict)
    for place, row in subset.rows(["layer_model", "layer_name", "pre_ft_name"], [index]):
        with prefixed(place):
            path = checked_text(row["layer_name"], "layer_name").removesuffix(".weight")
            layers = components[file_name(str(row["layer_model"]))]
            if layers.setdefault(path, row[str(index)]) is not row[str(index)]:
                raise Ctx2LoraError(f"{path} comes twice; import one subset at a time")
    for component, layers in components.items():
        name = f"{index:02}-{file_name(str(row[f'lora_{index}_name']))}"
        folder = Path(component if len(components) > 1 else "", name)
        yield folder, _adapter(layers, row["pre_ft_name"])


def _value(name: str, column: Any) -> Any:
    if not name.endswith("weight"):
        return column[0].as_py()
    try:
        rows = column.flatten()
        lengths, values = rows.value_lengths().to_numpy(), rows.flatten().to_numpy()
        if lengths.min() == lengths.max() and values.dtype.kind == "f":
            return torch.from_numpy(values.copy()).view(len(lengths), -1)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    raise Ctx2LoraError(f"{name} is not a matrix of floats")


def _fine_tune(row: Row, index: int) -> FineTune:
    _, a, b, rank, alpha = (row[f"lora_{index}_{field}"] for field in _FIELDS)
    if not len(a) == b.shape[1] == require_whole(f"lora_{index}_rank", rank):
        raise Ctx2LoraError(
            f"lora_{index} has rank {rank}, but factors of {list(a.shape)} and {list(b.shape)}"
        )
    if not isinstance(alpha, int | float):
        raise Ctx2LoraError(f"lora_{index}_alpha is {alpha!r}, not a number")
    return FineTune(a, b, alpha)


def _adapter(layers: dict[str, FineTune], base: object) -> Adapter:
    factors = {
        path: (a[..., None, None], b[..., None, None]) if _CONVOLUTION.search(path) else (a, b)
        for path, (a, b, _) in layers.items()
    }
    fields: dict[str, Any] = {}
    for usual, pattern, values in (
        ("r", "rank_pattern", {path: len(layer.a) for path, layer in layers.items()}),
        ("lora_alpha", "alpha_pattern", {path: layer.alpha for path, layer in layers.items()}),
    ):
        fields[usual] = Counter(values.values()).most_common(1)[0][0]
        fields[pattern] = {f"^{re.escape(p)}": v for p, v in values.items() if v != fields[usual]}
    return adapter_from_factors(factors, base, fields)
