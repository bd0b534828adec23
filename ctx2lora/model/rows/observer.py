"""Watching a probe's forward passes: what each layer gets, and which weights are used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ctx2lora.model.batch import Batch, Index
from ctx2lora.model.layout import TOKENS, OutputKey, RowLayout
from ctx2lora.model.rows.inputs import ODD_ROW, ROWS, Inputs, as_arguments
from ctx2lora.model.rows.outputs import tensors_in
from ctx2lora.model.sites import Site

aten = torch.ops.aten
# Equal rows may differ by rounding. The odd row must differ from them this many times more.
_CONTRAST = 8
_SELECTIONS = (aten.nonzero, aten.masked_select)


def has_pattern(tensor: Tensor, axis: int) -> bool:
    """Whether equal parts of this axis repeat as the probe's rows do."""
    if not tensor.numel() or tensor.shape[axis] % ROWS or tensor.is_complex():
        return False
    first, *others = tensor.float().nan_to_num(0, 0, 0).chunk(ROWS, axis)
    gaps = torch.stack([(other - first).norm(dim=-1).max() for other in others]).tolist()
    odd_gap = gaps.pop(ODD_ROW - 1)
    return bool(max(gaps) * _CONTRAST < odd_gap)


def _are_copies(tensor: Tensor) -> bool:
    """Whether it holds the same for each row. Its size alone may match theirs by chance."""
    return tensor.shape[:1] == (ROWS,) and tensor.allclose(tensor[:1], rtol=1e-2, equal_nan=True)


class OpWatcher(TorchDispatchMode):
    """Sees every op of this thread, also those that a module runs on its children's weights."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[int] = set()  # the ids of the parameters that ops have read
        # The latest tensor whose size depended on data, as after `nonzero`. It is cleared when a
        # layer gets the rows again.
        self.selection: Tensor | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = func.overloadpacket, kwargs or {}
        # In this mode, `where` and `dropout` arrive undecomposed.
        if torch.is_inference_mode_enabled():
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        self.used.update(id(each) for each in tensors if isinstance(each, torch.nn.Parameter))
        # Noise would make equal rows differ, and drawing it would advance the user's generator.
        if op in (aten.rand, aten.randn):
            kwargs.pop("generator", None)
            return aten.ones(*args, **kwargs)
        if op in (aten.bernoulli_, aten.uniform_, aten.normal_):
            return args[0].fill_(1)
        if op in (aten.rand_like, aten.randn_like):
            return aten.ones_like(*args, **kwargs)
        if op is aten.native_dropout:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **kwargs)
        is_masked = op is aten.index and any(each.dtype == torch.bool for each in tensors[1:])
        if is_masked or op in _SELECTIONS:
            self.selection = result
        elif op is aten.view and args[0] is self.selection and result.shape[:-2] == (ROWS,):
            # The model itself gives each row an equal part, as BART does with its end tokens.
            self.selection = None
        return result


class ProbeBatch(Batch):
    """A batch with no adapters, which records the input that each layer gets.

    If the call `takes_text`, a row may have any number of images, whatever the probe's rows have.
    """

    def __init__(self, sites: Iterable[Site], takes_text: bool) -> None:
        super().__init__()
        self._takes_text = takes_text
        self._sites, self._ops = list(sites), OpWatcher()
        self._shares: dict[str, set[int]] = defaultdict(set)
        self._calls: Counter[str] = Counter()
        self._lost: set[str] = set()
        self._bypassed: set[str] = set()
        self._output_axes: dict[OutputKey, int | None] = {}
        # All axes but the last, of the latest input that had the rows first.
        self._leading = torch.Size([0])
        self._sequences = 0  # in the latest input that had several for each row, such as choices

    def watch(self, model: Any, inputs: Inputs) -> Any:
        """Runs one forward pass, and returns its output."""
        self._calls, self._ops = Counter(), OpWatcher()
        args, kwargs = as_arguments(inputs)
        with self._ops:
            output = model(*args, **kwargs)
        # An output that a sibling has computed ahead, and that nobody took, was no call.
        self._calls.subtract(site.path for site in self._sites if site.index in self.ahead)
        called = [site for site in self._sites if self._calls[site.path] > 0]
        unexplained = self._ops.used.difference(*map(_weight_ids, called))
        self._bypassed.update(site.path for site in self._sites if unexplained & _weight_ids(site))
        return output

    def note_output(self, root: str, output: Any) -> None:
        for names, tensor in tensors_in(output, (root,)):
            axes = [axis for axis in range(tensor.dim()) if has_pattern(tensor, axis)]
            if len(axes) == 1:
                self._output_axes.setdefault((names, tensor.dim()), axes[0])
            elif axes or not _are_copies(tensor):
                self._output_axes[names, tensor.dim()] = None

    def layout(self) -> RowLayout:
        followed = self._shares.keys() - self._lost
        shares = {path: tuple(sorted(self._shares[path])) for path in followed}
        return RowLayout(
            shares, frozenset(self._lost), frozenset(self._bypassed), self._output_axes
        )

    def lora_for(self, sites: Sequence[Site], x: Tensor) -> None:
        share = self._share_in(x, self._shares.get(sites[0].path, ()))
        for site in sites:
            self._calls[site.path] += 1
            may_vary = site.is_in_tower and (self._takes_text or share != 1)
            if share is None or may_vary or not site.may_see_rows:
                self._lost.add(site.path)
            else:
                self._shares[site.path].add(share)

    def has_extras(self, path: str) -> bool:
        return True

    def extras_for(self, site: Site, x: Tensor) -> list[tuple[Index, dict[str, Tensor]]]:
        self.lora_for([site], x)
        return []

    def _share_in(self, x: Tensor, known_shares: Iterable[int]) -> int | None:
        """Each row's number of entries on the first axis, or TOKENS, or None if rows are lost."""
        if x.dim() < 2 or x.is_nested:
            return None
        if not has_pattern(x, 0):
            return self._share_of_copies(x)
        share = len(x) // ROWS
        if share == 1 and x.dim() > 2:
            self._leading, self._ops.selection = x.shape[:-1], None
            return share
        # A decode step has as many tokens as rows, so there the prompt's pass decides.
        if (
            x.dim() == 2
            and len(x) == self._leading.numel()
            and (share > 1 or TOKENS in known_shares)
        ):
            return TOKENS
        # After a selection, the rows may have had equally many entries only by chance.
        if self._ops.selection is not None and share not in known_shares:
            return None
        if x.dim() > 2:
            self._sequences = len(x)
        # A matrix may hold a pooled vector for each of those sequences.
        return share if share == 1 or len(x) == self._sequences else None

    def _share_of_copies(self, x: Tensor) -> int | None:
        """The share of an input that is the same in all rows, such as DETR's queries.

        A model would not pass four equal copies to a layer, unless there is one for each row.
        """
        if len(x) != ROWS or ROWS in x.shape[1 : max(x.dim() - 1, 2)] or (x != x[:1]).any():
            return None
        if x.dim() == 2:  # the ids of an embedding, or else tokens that happen to be equal
            return 1 if x.shape == self._leading else None
        self._leading = x.shape[:-1]
        return 1


def _weight_ids(site: Site) -> set[int]:
    return {id(tensor) for name, tensor in site.module.named_parameters() if name != "bias"}
