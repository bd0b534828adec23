"""Sampling in Triton, with a program for each *split* of a row's logits, and no sort.

A logit's *weight* is exp((logit - peak) / temperature), where the peak is the row's largest logit.
A *mass* is a sum of weights. Without cutoffs, one pass finds each split's peak and mass, and the
draw reads only the split that it falls in.

The cutoffs come down to one threshold, below which logits are dropped. Two more passes find it:

    pivots:  floor ... |    |    |    |    |    | peak     how much lies above each pivot?
    band:                   [####)                         copy the logits between these two
    threshold:                 ^                           bisect over that copy alone

The band is short for any usual distribution. A long one only takes more time.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx2lora_kernels.core import tuning
from ctx2lora_kernels.core.transfers import tensor_of, uploaded
from ctx2lora_kernels.core.triton_common import as_matrix, on_device_of
from ctx2lora_kernels.layers.sampling import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    Sampling,
    scratch_like,
)

NUM_SETTINGS = tl.constexpr(len(Sampling._fields))
TEMPERATURE, MIN_P, TOP_K, TOP_P = map(tl.constexpr, range(NUM_SETTINGS))
# The statistics that each split leaves for later kernels. One for each pivot follows them.
PEAK, MASS, BAND_SIZE, BAND_LOW, BAND_HIGH, TARGET, ABOVE_PIVOT = map(tl.constexpr, range(7))
PIVOTS = tl.constexpr(tuning.SAMPLE_PIVOTS)
NUM_STATS = tl.constexpr(ABOVE_PIVOT.value + PIVOTS.value)
# The pivots lie this far apart: in logits for `top_k`, and in temperatures for `top_p`.
TOP_K_SPACING, TOP_P_SPACING = tl.constexpr(64 / PIVOTS.value), tl.constexpr(16 / PIVOTS.value)
TINY, HUGE = tl.constexpr(MIN_TEMPERATURE), tl.constexpr(MAX_TEMPERATURE)
NO_ID = tl.constexpr(2**31 - 1)


class _Batch(NamedTuple):
    logits_ptr: Tensor  # [rows, vocab_size]
    logits_row_stride: int
    vocab_size: int
    stats_ptr: Tensor  # [rows, NUM_STATS, SPLITS]


class _Row(NamedTuple):
    """A row's settings, and what the first pass has found."""

    peak: tl.tensor
    temperature: tl.tensor
    floor: tl.tensor  # the least logit that `min_p` keeps
    top_k: tl.tensor  # 0 if it keeps all
    top_p: tl.tensor
    is_cut: tl.tensor  # whether it has a cutoff, and is neither greedy nor broken


def sample(
    logits: Tensor, settings: Sequence[Sampling], uniforms: Sequence[float], out: Tensor | None
) -> Tensor:
    logits = as_matrix(logits)
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int64) if out is None else out
    block, warps = tuning.SAMPLE_BLOCK, tuning.SAMPLE_WARPS
    num_splits = tuning.cdiv(vocab_size, block)
    splits = tuning.next_power_of_2(num_splits)
    stats = logits.new_empty(rows, NUM_STATS.value, splits, dtype=torch.float32)
    batch = _Batch(logits, logits.stride(0), vocab_size, stats)
    table = band = None
    if drawing := [each for each in set(settings) if each.temperature]:
        numbers = tensor_of([*chain.from_iterable(settings)], uniforms, dtype=torch.float64)
        table = uploaded(numbers, logits.device)
    with on_device_of(logits):
        summarise_kernel[rows, num_splits](
            batch=batch, settings_ptr=table, SPLITS=splits, BLOCK=block, num_warps=warps
        )
        if any(each != Sampling(each.temperature) for each in drawing):
            band = scratch_like(logits)
            pivots_kernel[rows, num_splits](
                batch=batch, settings_ptr=table, SPLITS=splits, BLOCK=block, num_warps=warps
            )
            band_kernel[rows, num_splits](
                batch=batch, settings_ptr=table, band_ptr=band,
                SPLITS=splits, BLOCK=block, num_warps=tuning.DRAW_WARPS,
            )  # fmt: skip
        draw_kernel[(rows,)](
            batch=batch, settings_ptr=table, band_ptr=band, out_ptr=out,
            SPLITS=splits, BLOCK=block, num_warps=tuning.DRAW_WARPS,
        )  # fmt: skip
    return out


# In all of these kernels, the grid's first axis is the row.
@triton.jit
def _row_index() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def _load_split(batch: _Batch, split: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    ids = split * BLOCK + tl.arange(0, BLOCK)
    ptrs = batch.logits_ptr + _row_index() * batch.logits_row_stride + ids
    return tl.load(ptrs, mask=ids < batch.vocab_size, other=-float("inf")).to(tl.float32)


@triton.jit
def _stat_ptr(batch: _Batch, stat: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    return batch.stats_ptr + (_row_index() * NUM_STATS + stat) * SPLITS + split


@triton.jit
def _load_stat(
    batch: _Batch, stat: tl.tensor, other: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A statistic of every split. SPLITS is a power of two, and spare splits have `other`."""
    splits = tl.arange(0, SPLITS)
    ptrs = _stat_ptr(batch, stat, splits, SPLITS)
    return tl.load(ptrs, mask=splits * BLOCK < batch.vocab_size, other=other)


@triton.jit
def _load_setting(settings_ptr: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(settings_ptr + _row_index() * NUM_SETTINGS + field)


@triton.jit
def _load_temperature(settings_ptr: tl.tensor) -> tl.tensor:
    """0 for a greedy row. Any other is kept where it and its inverse are normal numbers."""
    temperature = _load_setting(settings_ptr, TEMPERATURE)
    bounded = tl.maximum(tl.minimum(temperature, HUGE).to(tl.float32), TINY)
    return tl.where(temperature > 0, bounded, 0)


@triton.jit
def _load_row(
    batch: _Batch, settings_ptr: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> _Row:
    peak = tl.max(_load_stat(batch, PEAK, -float("inf"), SPLITS, BLOCK))
    temperature = _load_temperature(settings_ptr)
    min_p = _load_setting(settings_ptr, MIN_P).to(tl.float32)
    top_k = _load_setting(settings_ptr, TOP_K).to(tl.float32)
    top_k = tl.where(top_k < batch.vocab_size, top_k, 0)
    top_p = _load_setting(settings_ptr, TOP_P).to(tl.float32)
    # Without `min_p`, the floor drops only weights that fp32 cannot hold. The kernels must agree on
    # it to the last bit, so it is not left to the compiler whether to fuse.
    floor = tl.fma(temperature, tl.log(tl.maximum(min_p, TINY)), peak)
    has_cutoff = (min_p > 0) | (top_k > 0) | (top_p < 1)
    is_cut = has_cutoff & (temperature > 0) & (tl.abs(peak) < float("inf"))
    return _Row(peak, temperature, floor, top_k, top_p, is_cut)


@triton.jit
def _weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((logits - peak) * (1 / temperature))


@triton.jit
def _pivot(row: _Row, index: tl.tensor) -> tl.tensor:
    """The pivots fall from just below the peak, and the last is the floor."""
    spacing = tl.where(row.top_k > 0, TOP_K_SPACING, TOP_P_SPACING * row.temperature)
    pivot = tl.fma(-spacing, tl.cast(index + 1, tl.float32), row.peak)
    return tl.where(index < PIVOTS - 1, tl.maximum(pivot, row.floor), row.floor)


@triton.jit
def summarise_kernel(
    batch: _Batch, settings_ptr: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """PEAK = the split's largest logit, or inf if it holds NaN; MASS = its mass under that peak.

    settings: [rows, fields of Sampling], and then a uniform number for each row. None is greedy
    Grid: (row, split)
    """
    split = tl.program_id(1)
    logits = _load_split(batch, split, BLOCK)
    peak = tl.max(tl.where(logits == logits, logits, float("inf")))
    tl.store(_stat_ptr(batch, PEAK, split, SPLITS), peak)
    if settings_ptr is not None:
        temperature, mass = _load_temperature(settings_ptr), 0.0
        if (temperature > 0) & (tl.abs(peak) < float("inf")):
            mass = tl.sum(_weights(logits, peak, temperature))
        tl.store(_stat_ptr(batch, MASS, split, SPLITS), mass)


@triton.jit
def pivots_kernel(
    batch: _Batch, settings_ptr: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """ABOVE_PIVOT[i] = the mass of the split's logits from pivot i up; with `top_k`, their number.

    Grid: (row, split)
    """
    split, row = tl.program_id(1), _load_row(batch, settings_ptr, SPLITS, BLOCK)
    if row.is_cut & ((row.top_k > 0) | (row.top_p < 1)):
        logits = _load_split(batch, split, BLOCK)
        amounts = tl.where(row.top_k > 0, 1.0, _weights(logits, row.peak, row.temperature))
        for index in range(PIVOTS):
            above = tl.sum(tl.where(logits >= _pivot(row, index), amounts, 0))
            tl.store(_stat_ptr(batch, ABOVE_PIVOT + index, split, SPLITS), above)


@triton.jit
def band_kernel(
    batch: _Batch, settings_ptr: tl.tensor, band_ptr: tl.tensor,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """band = the split's logits in [BAND_LOW, BAND_HIGH), where the threshold must lie.

    It also leaves their number, the MASS above them, and the TARGET: the number or the mass to
    keep. With `top_k` the band reaches the peak, since `top_p` then cuts what `top_k` has kept.

    band: [rows, vocab_size]. A split fills the start of its own columns
    Grid: (row, split)
    """
    split, row = tl.program_id(1), _load_row(batch, settings_ptr, SPLITS, BLOCK)
    if row.is_cut:
        low, high, target = row.floor, row.floor, row.top_k
        if (row.top_k > 0) | (row.top_p < 1):
            pivots = tl.arange(0, PIVOTS)
            above = tl.sum(_load_stat(batch, ABOVE_PIVOT + pivots[:, None], 0, SPLITS, BLOCK), 1)
            target = tl.where(row.top_k > 0, row.top_k, row.top_p * tl.max(above))
            first = tl.min(tl.where(above >= target, pivots, PIVOTS - 1))
            low = _pivot(row, first)
            high = tl.where((row.top_k > 0) | (first == 0), float("inf"), _pivot(row, first - 1))
        logits = _load_split(batch, split, BLOCK)
        is_in_band = (logits >= low) & (logits < high)
        places = tl.cumsum(is_in_band.to(tl.int32))
        band_ptr += _row_index() * batch.vocab_size + split * BLOCK
        tl.store(band_ptr + places - 1, logits, mask=is_in_band)
        mass = tl.sum(tl.where(logits >= high, _weights(logits, row.peak, row.temperature), 0))
        tl.store(_stat_ptr(batch, MASS, split, SPLITS), mass)
        tl.store(_stat_ptr(batch, BAND_SIZE, split, SPLITS), tl.max(places).to(tl.float32))
        tl.store(_stat_ptr(batch, BAND_LOW, split, SPLITS), low)
        tl.store(_stat_ptr(batch, BAND_HIGH, split, SPLITS), high)
        tl.store(_stat_ptr(batch, TARGET, split, SPLITS), target)


class _Band(NamedTuple):
    """A row's band, as a tile with a row for each split, which slides along the columns."""

    ptrs: tl.tensor  # [SPLITS, columns]
    sizes: tl.tensor  # [SPLITS]
    largest_size: tl.tensor


@triton.jit
def _band_from(band: _Band, row: _Row, threshold: tl.tensor, COUNTS: tl.constexpr) -> tl.tensor:
    """The mass or the number of the band's logits from `threshold` up, as a tile to be summed."""
    sums, columns = tl.zeros(band.ptrs.shape, tl.float32), tl.arange(0, band.ptrs.shape[1])
    for first in range(0, band.largest_size, band.ptrs.shape[1]):
        mask = first + columns[None, :] < band.sizes[:, None]
        logits = tl.load(band.ptrs + first, mask=mask, other=-float("inf"))
        amounts = 1.0 if COUNTS else _weights(logits, row.peak, row.temperature)
        sums += tl.where(logits >= threshold, amounts, 0.0)
    return sums


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _bisect(
    band: _Band, row: _Row, low: tl.tensor, high: tl.tensor, target: tl.tensor,
    COUNTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest threshold in [low, high] from which the band reaches `target`, or else `low`."""
    enough = _flip(low.to(tl.int32, bitcast=True)).to(tl.int64)
    too_high = _flip(high.to(tl.int32, bitcast=True)).to(tl.int64) + 1
    while too_high - enough > 1:
        middle = (enough + too_high) >> 1
        threshold = _flip(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        is_enough = tl.sum(_band_from(band, row, threshold, COUNTS)) >= target
        enough = tl.where(is_enough, middle, enough)
        too_high = tl.where(is_enough, too_high, middle)
    return _flip(enough.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _cut(
    batch: _Batch, row: _Row, band_ptr: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The least logit that the cutoffs keep, and the mass that each split keeps."""
    sizes = _load_stat(batch, BAND_SIZE, 0, SPLITS, BLOCK).to(tl.int32)
    offsets = tl.arange(0, SPLITS)[:, None] * BLOCK + tl.arange(0, max(BLOCK // SPLITS, 1))[None, :]
    band = _Band(band_ptr + _row_index() * batch.vocab_size + offsets, sizes, tl.max(sizes))
    above = _load_stat(batch, MASS, 0, SPLITS, BLOCK)
    threshold = tl.load(_stat_ptr(batch, BAND_LOW, 0, SPLITS))
    high = tl.minimum(tl.load(_stat_ptr(batch, BAND_HIGH, 0, SPLITS)), row.peak)
    target = tl.load(_stat_ptr(batch, TARGET, 0, SPLITS))
    if row.top_k > 0:
        threshold = _bisect(band, row, threshold, high, target, COUNTS=True)
        target = row.top_p * tl.sum(_band_from(band, row, threshold, COUNTS=False))
    if row.top_p < 1:
        threshold = _bisect(band, row, threshold, high, target - tl.sum(above), COUNTS=False)
    return threshold, above + tl.sum(_band_from(band, row, threshold, COUNTS=False), 1)


@triton.jit
def _find(masses: tl.tensor, goal: tl.tensor) -> tl.tuple:
    """The last place with mass before which at most `goal` lies, and how much lies before it.

    However the sums round, it never gives a place without mass.
    """
    places, before = tl.arange(0, masses.shape[0]), tl.cumsum(masses) - masses
    last = tl.max(tl.where((masses > 0) & (before <= goal), places, 0))
    place = tl.maximum(last, tl.min(tl.where(masses > 0, places, NO_ID)))
    return place, tl.sum(tl.where(places == place, before, 0))


@triton.jit
def _draw(
    batch: _Batch, settings_ptr: tl.tensor, band_ptr: tl.tensor, peaks: tl.tensor,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row, threshold = _load_row(batch, settings_ptr, SPLITS, BLOCK), -float("inf")
    masses = _load_stat(batch, MASS, 0, SPLITS, BLOCK) * _weights(peaks, row.peak, row.temperature)
    if band_ptr is not None and row.is_cut:
        threshold, masses = _cut(batch, row, band_ptr, SPLITS, BLOCK)
    uniform = tl.load(settings_ptr + tl.num_programs(0) * NUM_SETTINGS + _row_index())
    goal = uniform * tl.sum(masses.to(tl.float64))
    split, before = _find(masses.to(tl.float64), goal)
    logits = _load_split(batch, split, BLOCK)
    weights = tl.where(logits >= threshold, _weights(logits, row.peak, row.temperature), 0)
    place, _ = _find(weights, (goal - before).to(tl.float32))
    return split * BLOCK + place


@triton.jit
def draw_kernel(
    batch: _Batch, settings_ptr: tl.tensor, band_ptr: tl.tensor, out_ptr: tl.tensor,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = the id at which the running sum of the kept weights passes uniform * their mass.

    A greedy row gets the first id of its peak, and a row whose peak is not finite gets -1.

    band: None if no row has a cutoff
    out:  [rows]
    Grid: (row,)
    """
    peaks = _load_stat(batch, PEAK, -float("inf"), SPLITS, BLOCK)
    peak, token = tl.max(peaks), tl.full((), -1, tl.int32)
    if tl.abs(peak) < float("inf"):
        split = tl.min(tl.where(peaks == peak, tl.arange(0, SPLITS), NO_ID))
        is_peak = _load_split(batch, split, BLOCK) == peak
        token = split * BLOCK + tl.min(tl.where(is_peak, tl.arange(0, BLOCK), NO_ID))
        if settings_ptr is not None and _load_temperature(settings_ptr) > 0:
            token = _draw(batch, settings_ptr, band_ptr, peaks, SPLITS, BLOCK)
    tl.store(out_ptr + _row_index(), token)
