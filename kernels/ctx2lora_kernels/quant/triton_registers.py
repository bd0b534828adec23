"""The candidate packed product, whose weights go from their codes to the tensor cores in registers.

The plain product sends each dequantised weight through shared memory. Here the weight is the left
operand, which tensor cores take from registers. On an H100, four threads share a row and hold runs
of two columns in turn. The stored words do not have that order, but a dot product may add its terms
in any order. So each thread decodes one whole *quarter* of a step's columns, for which it needs few
scales, and the far smaller tile of x is reordered to match:

    stored:          | 0 1 2 3 ... 31 | 32 33 ... 63 | 64 65 ... 95 | 96 97 ... 127 |
    the dot's order: | 0 1 | 32 33 | 64 65 | 96 97 | 2 3 | 34 35 | 66 67 | 98 99 | ...

Triton keeps the weight in registers only if nothing but loads of tensors, constants, elementwise
operations and views lead to the operand, and if each thread loads at least 4 bytes of each part.
Otherwise the result is right, but slow. tests/gpu_code/test_compiled_packed.py checks the code.
"""

import math

import triton
import triton.language as tl

from ctx2lora_kernels.quant.triton_dequant import (
    FLOAT8,
    TABLE4,
    TILE_ROWS,
    TiledRows,
    WeightArgs,
    load_group_part,
    load_tiled,
)


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.jit
def add_product_in_registers(
    sums: tl.tensor, x_ptrs: tl.tensor, token_mask: tl.tensor, weight: WeightArgs, tiles: tl.tensor,
    num_inputs: tl.tensor, first_step: tl.tensor, end_step: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """sums + x @ weight[rows].T, over the given blocks of BLOCK_K inputs.

    sums:               [tokens, tiles * TILE_ROWS], in fp32
    x_ptrs, token_mask: [tokens, 1]
    tiles:              [tiles, 1], the weight's tiles of rows. Each must exist
    """
    TOKENS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    PER_WORD: tl.constexpr = weight.PER_WORD
    word_rows, word_k = _places(tiles, PER_WORD, BLOCK_K)
    scale_rows, scale_k = _places(tiles, _gcd(weight.GROUP, BLOCK_K // 4), BLOCK_K)
    table = _load_table(weight.table_ptr, DTYPE) if weight.FORM == TABLE4 else ()
    # The sums are transposed, and their rows follow `_by_thread`'s order.
    sums = sums.reshape(TOKENS, ROWS // TILE_ROWS, TILE_ROWS // 2, 2).permute(1, 3, 2, 0)
    sums = sums.reshape(ROWS, TOKENS)
    for step in range(first_step, end_step):
        first, k = step * BLOCK_K, tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptrs + first + k, mask=token_mask & (k < num_inputs - first), other=0)
        # Reordering x here also makes an H100 finish the dot before the next step. It must:
        # otherwise CUDA 12's ptxas reuses the operand's registers while they are still being read.
        x = _in_dot_order(x, weight.RUN)
        word, mask = word_k // PER_WORD + step * (BLOCK_K // PER_WORD), word_k < num_inputs - first
        words = _by_thread(load_tiled(weight.values_ptr, word_rows, word, weight.num_words, mask))
        columns, mask = first + scale_k, scale_k < num_inputs - first
        scale = _by_thread(load_group_part(weight, weight.scales_ptr, 0, scale_rows, columns, mask))
        offset = None
        if weight.offsets_ptr is not None:
            offset = load_group_part(weight, weight.offsets_ptr, 1, scale_rows, columns, mask)
            offset = _by_thread(offset)
        if PER_WORD == 4:
            values = _decode_bytes(words, scale, offset, weight.FORM).to(DTYPE)
        else:
            values = _decode_nibbles(
                words, scale, offset, table, weight.scales_ptr, weight.FORM, DTYPE
            )
        sums = tl.dot(_in_dot_order(values, weight.RUN), tl.trans(x), sums)
    sums = sums.reshape(ROWS // TILE_ROWS, 2, TILE_ROWS // 2, TOKENS).permute(3, 0, 2, 1)
    return sums.reshape(TOKENS, ROWS)


@triton.jit
def _places(tiles: tl.tensor, SPAN: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The rows and first columns of a step's fields, each of which serves SPAN columns.

    They are ordered [tile, field of a quarter, quarter, row], so that the threads that share a row
    read neighbouring banks of shared memory.
    """
    index = tl.arange(0, BLOCK_K // SPAN * TILE_ROWS)[None, :]
    field, quarter = index // (4 * TILE_ROWS), index // TILE_ROWS % 4
    return TiledRows(tiles, index % TILE_ROWS), quarter * (BLOCK_K // 4) + field * SPAN


@triton.jit
def _by_thread(fields: tl.tensor) -> tl.tensor:
    """From the order of `_places` to [rows, quarter, field, 1], with a tile's even rows first.

    A thread holds the operand's rows i and i + 8. They are now neighbours, and take one read.
    """
    TILES: tl.constexpr = fields.shape[0]
    FIELDS: tl.constexpr = fields.shape[1] // (4 * TILE_ROWS)
    fields = fields.reshape(TILES, FIELDS, 4, TILE_ROWS // 2, 2).permute(0, 4, 3, 2, 1)
    return fields.reshape(TILES * TILE_ROWS, 4, FIELDS, 1)


@triton.jit
def _by_scale(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The values as [rows, quarter, scale, column], over which `scale` broadcasts."""
    return values.reshape(scale.shape[0], 4, scale.shape[2], values.numel // scale.numel)


@triton.jit
def _in_dot_order(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """[rows, columns], with RUN columns from each quarter in turn, or all that it has."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.numel // ROWS
    LENGTH: tl.constexpr = _gcd(RUN, COLUMNS // 4)
    runs = values.reshape(ROWS, 4, COLUMNS // (4 * LENGTH), LENGTH)
    return runs.permute(0, 2, 1, 3).reshape(ROWS, COLUMNS)


@triton.jit
def _decode_bytes(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """8-bit codes arrive slowly enough for fp32 arithmetic, with the tricks of `dequantize`."""
    if FORM == FLOAT8:
        even = _halves(_pick(words, words, 0xA280) << 7 & ~0x407F407F, tl.float16)
        odd = _halves(_pick(words, words, 0xB391) << 7 & ~0x407F407F, tl.float16)
        values = tl.join(even.to(tl.float32), odd.to(tl.float32))
        scale *= 256
    else:
        base = tl.full(words.shape, 0x4B000000, tl.int32)
        floats = _join4(
            _pick(base, words, 0x3214), _pick(base, words, 0x3215),
            _pick(base, words, 0x3216), _pick(base, words, 0x3217),
        )  # fmt: skip
        values = floats.to(tl.float32, bitcast=True) - (8388608.0 + (128 if offset is None else 0))
    values = _by_scale(values, scale)
    return values * scale if offset is None else values * scale + offset


@triton.jit
def _decode_nibbles(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, table: tl.tuple, scales_ptr: tl.tensor,
    FORM: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """4-bit codes are decoded in DTYPE, where one instruction serves two.

    A scale or an offset that was rounded to DTYPE would add an error as large as the weight's own
    rounding. So integers are first centred on the code that is nearest to zero, which leaves little
    of the offset, or nothing for GPTQ and AWQ. The scale is the sum of two terms:

        weight = value * high + (value * low + rest)

    With offsets that are not whole zero points, as in Q4_K, or with fp32 scales, the error is about
    1.05 times the plain product's.
    """
    rest = tl.zeros(scale.shape, tl.float32) if offset is None else offset
    if FORM == TABLE4:
        values = _by_scale(_halves(_look_up(words, table), DTYPE), scale)
    else:
        # From BASE on, values of DTYPE are 1 apart, so a code in their low bits is BASE + code.
        BASE: tl.constexpr = 128.0 if DTYPE.is_bf16() else 1024.0
        base = tl.full(words.shape, 0x4300 if DTYPE.is_bf16() else 0x6400, tl.int32)
        first, last = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F  # four columns each
        pairs = _join4(
            _pick(base, first, 0x1514), _pick(base, first, 0x1716),
            _pick(base, last, 0x1514), _pick(base, last, 0x1716),
        )  # fmt: skip
        if offset is None:
            centre = tl.full(scale.shape, BASE + 8, tl.float32).to(DTYPE)
        else:
            zero_point = tl.minimum(tl.maximum(_divide_roughly(-offset, scale), 0), 15)
            centre = (BASE + zero_point).to(DTYPE)  # rounds to a whole number
            rest += (centre.to(tl.float32) - BASE) * scale
        values = _by_scale(_halves(pairs, DTYPE), scale) - centre
    high, rest = scale.to(DTYPE), rest.to(DTYPE)
    if scales_ptr.dtype.element_ty != DTYPE:  # otherwise `high` is the whole scale
        rest = tl.fma(values, (scale - high.to(tl.float32)).to(DTYPE), rest)
    return tl.fma(values, high, rest)


@triton.jit
def _load_table(table_ptr: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The table rounded to DTYPE: four words of its entries' low bytes, and four of high bytes.

    That rounding makes NF4's error 1.3 to 1.4 times the plain product's.
    """
    table: tl.tuple = ()
    for byte in tl.static_range(2):
        for first in tl.static_range(0, 16, 4):
            word = tl.zeros((1, 1, 1, 1), tl.int32)
            for i in tl.static_range(4):
                entry = tl.load(table_ptr + tl.full(word.shape, first + i, tl.int32)).to(DTYPE)
                word |= (entry.to(tl.int16, bitcast=True).to(tl.int32) >> 8 * byte & 255) << 8 * i
            table += (word,)
    return table


@triton.jit
def _look_up(words: tl.tensor, table: tl.tuple) -> tl.tensor:
    """A word's eight entries, in pairs. Three bits of a code pick one from each half of the table,
    and the fourth picks the half.
    """
    index, half = words & 0x77777777, words >> 1 & 0x44444444 | 0x32103210
    columns_01, columns_45 = _look_up_four(index, half, table)
    columns_23, columns_67 = _look_up_four(index >> 16, half >> 16, table)
    return _join4(columns_01, columns_23, columns_45, columns_67)


@triton.jit
def _look_up_four(index: tl.tensor, half: tl.tensor, table: tl.tuple) -> tl.tuple:
    low = _pick(_pick(table[0], table[1], index), _pick(table[2], table[3], index), half)
    high = _pick(_pick(table[4], table[5], index), _pick(table[6], table[7], index), half)
    return _pick(low, high, 0x6240), _pick(low, high, 0x7351)


@triton.jit
def _join4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _pick(a: tl.tensor, b: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Four bytes, each named by a nibble of `selector`: 0 to 3 are a's, and 4 to 7 are b's.

    Adding 8 gives that byte's sign in all its bits.
    """
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two halves of each word along a new axis. Shifts would make LLVM take the pairs apart."""
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1
    )
    return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def _divide_roughly(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1
    )
