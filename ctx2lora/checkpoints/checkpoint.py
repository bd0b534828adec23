"""Finding a checkpoint's files, and reading each tensor when it is needed."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from ctx2lora.checkpoints.origin import hub_options
from ctx2lora.errors import Ctx2LoraError, first_line

HOLDS_AN_ADAPTER = "it holds an adapter too; move that to a folder of its own"
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = dict(zip(("F32", "BF16", "F16"), FLOATS, strict=True)) | {
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "BOOL": torch.bool,
}


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a dtype that nobody tests before reading
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.clone)


def read_checkpoint(name: str, config: Any, options: dict[str, Any]) -> dict[str, Stored]:
    """Lists the tensors. `options` are `from_pretrained`'s."""
    tensors: dict[str, Stored] = {}
    for path in checkpoint_files(name, config, options):
        if path.suffix != ".safetensors":
            state = load_state_dict(str(path), weights_only=True)
            tensors |= {key: Stored.of(tensor) for key, tensor in state.items()}
            continue
        with _reading(path):  # a mapped file would count as our memory
            file = safe_open(path, "pt", backend="pread")
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            dtype, read = _DTYPES.get(header.get_dtype()), partial(_read, file, path, key)
            tensors[key] = Stored(tuple(header.get_shape()), dtype, read)
    return tensors


def checkpoint_files(name: str, config: Any, options: dict[str, Any]) -> list[Path]:
    hub = hub_options(options)
    find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False, **hub)
    if find("adapter_config.json"):  # transformers would apply it, and we would not
        raise Ctx2LoraError(HOLDS_AN_ADAPTER)
    infix = f".{variant}" if (variant := options.get("variant")) else ""
    kinds = {True: ("model", "safetensors"), False: ("pytorch_model", "bin")}
    wanted = [kind for key, kind in kinds.items() if options.get("use_safetensors") in (None, key)]
    files = [
        file
        for stem, suffix in wanted
        for file in (f"{stem}{infix}.{suffix}", f"{stem}.{suffix}.index{infix}.json")
    ]
    if named := getattr(config, "transformers_weights", None):
        if Path(named).is_absolute() or ".." in Path(named).parts:
            raise Ctx2LoraError(f"transformers_weights leads outside its folder, to {named}")
        files = [named]
    if (path := next(filter(None, map(find, files)), None)) is None:
        raise Ctx2LoraError(f"it has no {files[0]}")
    shards = get_checkpoint_shard_files(name, path, **hub)[0] if path.endswith(".json") else [path]
    return [Path(each) for each in shards]


def _read(file: Any, path: Path, key: str) -> Tensor:
    with _reading(path):
        tensor: Tensor = file.get_tensor(key)
    return tensor


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise Ctx2LoraError(f"{path.name} is cut short or damaged ({first_line(error)})") from error


class StoredLayer:
    """The tensors of one quantised weight, which share a prefix. Its bias is not among them.

    The prefix of a stack of experts is its name and "_", and its name alone is the part "weight".
    """

    def __init__(self, prefix: str, tensors: Mapping[str, Stored], names: list[str]) -> None:
        """`names` are the keys of `tensors`, sorted."""
        self._prefix, self._tensors, self.is_stack = prefix, tensors, prefix.endswith("_")
        self.name = prefix[:-1] if self.is_stack else f"{prefix}weight"
        self.is_transposed = False  # whether transformers expects [..., in, out]
        start = bisect_left(names, prefix)
        found = takewhile(lambda name: name.startswith(prefix), islice(names, start, None))
        self.parts = {name.removeprefix(prefix): name for name in found if name != f"{prefix}bias"}
        if self.name in tensors:
            self.parts["weight"] = self.name
        self._unread = set(self.parts)

    def shape(self, part: str, dimensions: int | None = None) -> tuple[int, ...]:
        if part not in self.parts:
            raise Ctx2LoraError(f"{self._prefix}{part} is missing")
        shape = self._tensors[self.parts[part]].shape
        if dimensions is not None and (len(shape) != dimensions or 0 in shape):
            raise self.error(part, f"is {list(shape)}, not {dimensions}-dimensional and filled")
        return shape

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        """Reads a part, and checks `dtypes` and `shape` if given. Axes of size 1 are ignored."""
        found = self.shape(part)
        if shape and [n for n in found if n != 1] != [n for n in shape if n != 1]:
            raise self.error(part, f"is {list(found)}, not {list(shape)}")
        tensor = self._tensors[self.parts[part]].read()
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(part, f"holds {tensor.dtype}, not {dtypes[0]}")
        self._unread.discard(part)
        return tensor.reshape(shape or found)

    def check_all_read(self, unneeded: tuple[str, ...]) -> None:
        if unknown := self._unread.difference(unneeded):
            raise self.error(min(unknown), "belongs to a scheme that is not supported")

    def error(self, part: str, cause: str) -> Ctx2LoraError:
        return Ctx2LoraError(f"{self.parts[part]} {cause}")
