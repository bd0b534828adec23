"""The public ops on one layer's weights, as the patched layers and the plug-ins call them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctx2lora.bench.gpu.tune.case import input_names
from ctx2lora.bench.gpu.tune.sketch import Sketch, with_weights
from ctx2lora_kernels import RowTable, SlotTable, batched_lora, experts, stacked_lora_
from ctx2lora_kernels.core.backends import Backend
from ctx2lora_kernels.lora.batched import lora_reference
from ctx2lora_kernels.quant.linear import reference_product
from ctx2lora_kernels.quant.packed_tensor import as_weight
from ctx2lora_kernels.testing.cases import EXPERT_TOLERANCE
from ctx2lora_kernels.testing.random_adapters import RANK

# Each row is held to it on its own, so that a few wrong rows cannot hide among many.
ROW_TOLERANCE = {dtype: 2 * error for dtype, error in EXPERT_TOLERANCE.items()}


class RowsAndSlots(NamedTuple):
    rows: int
    length: int
    slots: int  # 0 for a call that takes no adapters


class _OpCase:
    """A subclass makes one call for each of the layer's groups of weights."""

    def __init__(
        self, sketch: Sketch, device: torch.device, batch: RowsAndSlots, is_timed: bool
    ) -> None:
        self._layer, self._adapters = with_weights(sketch, device)
        self._batch, self.is_timed = batch, is_timed
        self.inputs = input_names(batch.slots > 0, is_timed)
        whole = self._adapters.pool
        table = whole.table.new_zeros(max(batch.slots, 1), *whole.table.shape[1:])
        self._pool = whole.with_table(table, RANK)
        self._rows = RowTable.from_ids([-1] * batch.rows, self._pool)
        self._generator = torch.Generator(device)
        self._normals: list[Tensor] = []
        self._outs: list[Tensor] = []
        self._prepare()
        self.load(self.inputs[0])

    def __str__(self) -> str:
        return f"{self._batch.rows} rows of {self._batch.length} tokens"

    def load(self, name: str) -> None:
        self._generator.manual_seed(self.inputs.index(name))
        for each in self._normals:
            each.normal_(generator=self._generator)
        self._mix = mix = self._adapters.mix(name, self._batch.rows, self._batch.slots)
        self._pool.table[: len(mix.adapters)].copy_(self._adapters.table(mix))
        planned = RowTable.from_ids(mix.slots, self._pool)
        for buffer, values in zip(self._rows.segments, planned.segments, strict=True):
            assert buffer is not None and values is not None  # noqa: PT018
            buffer.copy_(values)

    def outputs(self) -> list[Tensor]:
        return self._outs

    def difference(self) -> str | None:
        for out, expected in zip(self._outs, self._expected(), strict=True):
            errors = (out.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1).mean()
            # A narrow row's error varies more.
            limit = ROW_TOLERANCE[out.dtype] * (1 if out.shape[-1] >= 16 else 4)
            if not (error := float(errors.max())) <= limit:
                return f"an output of {out.shape[-1]} columns is off by {error:.2g}"
        return None

    def _is_timed_input(self, name: str) -> bool:
        return self.is_timed and name == self.inputs[0]

    def _normal(self, width: int) -> Tensor:
        """[rows, length, width], which each load fills anew."""
        self._normals.append(self._pool.factors.new_empty(*self._batch[:2], width))
        return self._normals[-1]

    def _prepare(self) -> None:
        self._xs = [self._normal(group[0].weight.shape[1]) for group in self._layer.groups]

    def _expected(self) -> Iterator[Tensor]:
        raise NotImplementedError


class ProjectionsCall(_OpCase):
    """`batched_lora`, or the base products alone."""

    def run(self) -> None:
        self._outs = []
        for x, group in zip(self._xs, self._layer.groups, strict=True):
            weights, biases, (site, *_) = zip(*group, strict=True)
            if self._batch.slots:
                outs = batched_lora(x, weights, self._pool, self._rows, bias=biases, site=site)
            else:
                outs = [F.linear(x, each.weight, each.bias) for each in group]
            self._outs += outs

    def _expected(self) -> Iterator[Tensor]:
        lora = self._adapters.compact(self._mix)
        for x, group in zip(self._xs, self._layer.groups, strict=True):
            for weight, bias, site in group:
                yield lora_reference(reference_product(x, as_weight(weight), bias), x, lora, site)


class StackedCall(_OpCase):
    """`stacked_lora_`, whose stacks have no gains or biases. Its slots differ in rank and scale."""

    def _prepare(self) -> None:
        super()._prepare()
        like, slots, groups = self._pool.factors, self._batch.slots, self._layer.groups

        def stack(rows: int, columns: int) -> Tensor:
            return like.new_empty(slots, 1, rows, columns).normal_(std=columns**-0.5)

        self._a = [[stack(RANK, each.weight.shape[1]) for each in group] for group in groups]
        self._b = [[stack(len(each.weight), RANK) for each in group] for group in groups]
        self._outs = [self._normal(sum(len(each.weight) for each in group)) for group in groups]
        self._table = SlotTable(self._batch.rows * self._batch.length, slots, device=like.device)

    def load(self, name: str) -> None:
        super().load(name)
        self._bases = [each.clone() for each in self._outs]
        lowest = RANK if self._is_timed_input(name) else 1
        self._table.ranks.random_(lowest, RANK + 1, generator=self._generator)
        self._table.scales.uniform_(0.5, 1, generator=self._generator)
        self._table.plan([slot for slot in self._mix.slots for _ in range(self._batch.length)])

    def run(self) -> None:
        self._add_to(self._outs, None)

    def _expected(self) -> Iterator[Tensor]:
        outs = [base.to(torch.float32, copy=True) for base in self._bases]
        self._add_to(outs, "reference")
        return iter(outs)

    def _add_to(self, outs: list[Tensor], backend: Backend | None) -> None:
        for out, x, a, b in zip(outs, self._xs, self._a, self._b, strict=True):
            stacked_lora_(out.flatten(0, 1), x.flatten(0, 1), a, b, self._table, backend=backend)


class ExpertsCall(_OpCase):
    """`experts`"""

    def _prepare(self) -> None:
        first, tokens = self._layer.experts[0], self._batch.rows * self._batch.length
        self._x = self._normal(first.up.weight.shape[2])
        self._scores = self._normal(len(first.up.weight)).flatten(0, 1)
        self._ids = self._x.new_empty(tokens, first.top_k, dtype=torch.int64)
        self._weights = self._x.new_empty(tokens, first.top_k, dtype=torch.float32)

    def load(self, name: str) -> None:
        super().load(name)
        # The timed routing is even. The others crowd the first experts, and leave some empty.
        slope = 0 if self._is_timed_input(name) else 6 / self._scores.shape[1]
        favour = -slope * torch.arange(self._scores.shape[1], device=self._x.device)
        scores, ids = (self._scores + favour).topk(self._ids.shape[1])
        self._ids.copy_(ids)
        self._weights.copy_(scores.sigmoid().softmax(1))

    def run(self) -> None:
        self._outs = list(self._results(None))

    def _expected(self) -> Iterator[Tensor]:
        return self._results("reference")

    def _results(self, backend: Backend | None) -> Iterator[Tensor]:
        pool, rows = (self._pool, self._rows) if self._batch.slots else (None, None)
        if backend == "reference" and self._batch.slots:
            lora = self._adapters.compact(self._mix)
            pool = self._pool.with_table(lora.table, RANK)
            rows = RowTable.from_ids(lora.rows.ids, pool)
        for up, down, _ in self._layer.experts:
            yield experts(
                self._x, self._ids, self._weights, up.weight, down.weight,
                up_bias=up.bias, down_bias=down.bias,
                pool=pool, rows=rows, site=up.site, backend=backend,
            )  # fmt: skip
