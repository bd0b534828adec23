"""Refusing counts that have the shape of tokens.

Read as tokens, a table of counts gives a flat or a random load, and so a useless plan with no
error. A column's name is no evidence, since people call the counts anything. These checks only
refuse: they never choose a reading.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctx2lora.errors import Ctx2LoraError
from ctx2lora.placement.layouts import Ints, copy_numbers
from ctx2lora.placement.models import MAX_EXPERTS
from ctx2lora.placement.traces.formats.table_rows import SAVE_COUNTS, Columns, cell_values
from ctx2lora.placement.traces.reading import Reading

# A model has at least this many experts, so a shorter row is hardly a count for each of them.
_FEWEST_EXPERTS = 4
_COUNT = re.compile(r"[0-9]+(\.0*)?")
_ROW_NUMBERS = ("", "index", "unnamed:_0")  # as pandas saves them


def check_array(ids: Ints, reading: Reading) -> None:
    """Checks ids of [tokens, layers, k] in a format that could be [steps, layers, experts] too."""
    if ids.shape[2] >= _FEWEST_EXPERTS and _have_equal_totals(ids):
        _require_k("its layers add up to equal totals", ids.shape[2], reading)


class TableCheck:
    """Sees a table's first rows, and then judges them together."""

    def __init__(self, columns: Columns, reading: Reading) -> None:
        self._columns, self._reading = columns, reading
        self.names_tokens = columns.names_tokens
        # The values of each unread column that has so far held a whole number for each expert.
        self._numbers: dict[str, list[float]] = {}
        if columns.names_tokens:
            return
        if not columns.rank:
            self._numbers = {key: [] for name, key in columns.unread if name not in _ROW_NUMBERS}
        if columns.may_be_by_expert and len(columns.experts) >= _FEWEST_EXPERTS:
            cause = f"it has the columns {columns.experts[0]!r} to {columns.experts[-1]!r}"
            _require_k(f"{cause} and none for the token", len(columns.experts), reading)

    def see(self, cells: Mapping[str, Any], experts: int) -> None:
        """`experts` is how many the row names."""
        for key in list(self._numbers):
            values = [str(each) for each in cell_values(cells.get(key)) if each != ""]
            if len(values) == experts and all(map(_COUNT.fullmatch, values)):
                self._numbers[key] += map(float, values)
            else:
                del self._numbers[key]

    def check_lists(self, ids: Ints) -> None:
        """Refuses rows of a count for each expert. `ids` is [tokens, layers, k]."""
        columns, k = self._columns, ids.shape[2]
        is_long_enough = k >= _FEWEST_EXPERTS or len(columns.experts) > 1
        if columns.names_tokens or not columns.may_be_by_expert or not is_long_enough:
            return
        if len(ids) == 1:
            _require_k("it has one row for each layer", k, self._reading)
        if _have_equal_totals(ids):
            _require_k("its layers add up to equal totals", k, self._reading)

    def check_listed_experts(
        self, group: Ints, layer: Ints, expert: Ints, k: int, is_k_stated: bool, is_cut: bool
    ) -> None:
        """Refuses rows that name experts, and have their counts in a column that we do not read.

        The arrays have an entry for each expert that a row names. A group is the rows of one layer
        that no column tells apart. If `is_cut`, more rows follow, and the last group may lack some.
        """
        numbers, self._numbers = self._numbers, {}  # later rows need not be kept
        if not self._columns.unread:
            return
        _, first, group, sizes = np.unique(group, True, return_inverse=True, return_counts=True)
        if np.median(sizes) > k and _is_a_listing(group, layer, expert, first, is_cut):
            raise Ctx2LoraError(
                f"its rows list a layer's experts, and not {k} for a token, so it looks like a "
                f"table of counts; {SAVE_COUNTS}, or add a column 'token' that tells tokens apart"
            )
        has_more_experts = is_k_stated and (self._reading.experts or 0) > k
        if len(np.unique(expert)) == k and not has_more_experts:
            raise _ambiguous(
                f"every token would have the same {k} experts", f"--top-k {k} and --experts"
            )
        suspects = [key for key in numbers if _may_be_counts(np.array(numbers[key]), group, first)]
        if suspects and not is_k_stated:
            cause = f"its column {suspects[0]!r:.40} holds whole numbers"
            raise _ambiguous(f"{cause} and none names the token", f"--top-k {k}")


def _may_be_counts(values: NDArray[np.float64], group: Ints, first: Ints) -> bool:
    """A time or a batch's size is the same for all experts of a group, and their rank counts up."""
    if len(first) == len(values):  # each group has one expert
        return bool(np.ptp(values))
    rise = values - values[first][group]
    return bool(rise.any()) and not np.array_equal(rise, copy_numbers(group))


def _is_a_listing(group: Ints, layer: Ints, expert: Ints, first: Ints, is_cut: bool) -> bool:
    """The choices of many tokens repeat experts, unevenly, and differ from step to step."""
    if len(np.unique(group * MAX_EXPERTS + expert)) == len(expert):
        return True
    _, rows_of_an_expert = np.unique(layer * MAX_EXPERTS + expert, return_counts=True)
    if np.ptp(rows_of_an_expert) <= is_cut:
        return True
    # With copies of experts the rows are uneven, but each step still lists the same ones.
    contents = np.stack([layer[first], np.bincount(group, (expert + 1) ** 2)], 1)
    layers = len(np.unique(layer))
    return len(first) >= 2 * layers and len(np.unique(contents, axis=0)) <= layers + is_cut


def _have_equal_totals(ids: Ints) -> bool:
    """Every layer routes the same tokens, so its counts add up to the same number."""
    totals = ids.sum(2)
    return ids.shape[1] > 1 and bool(len(ids)) and bool((totals == totals[:, :1]).all())


def _require_k(cause: str, k: int, reading: Reading) -> None:
    """Raises unless the user's sizes show that a row of k numbers has no count for each expert."""
    if reading.experts is None and reading.top_k is None:
        raise _ambiguous(cause, "--top-k")
    if reading.experts is not None and reading.experts <= k:
        raise Ctx2LoraError(
            f"a row has a number for each of the {reading.experts} experts, so it is a table of "
            f"counts; {SAVE_COUNTS}"
        )


def _ambiguous(cause: str, options: str) -> Ctx2LoraError:
    return Ctx2LoraError(
        f"{cause}, so it may be a table of counts. If it holds each token's experts, give "
        f"{options}; otherwise {SAVE_COUNTS}"
    )
