// A quantised weight [out, in]. `quant/weight.py` packs it, and has the reference.
//
//   weight[row, column] = value(code[row, column]) * scale[row, g] + offset[row, g]
//   where g = column / group
//
// If a row's codes were contiguous, a SIMD vector would run along the dot product, and its lanes
// would have to be summed for each output. So weights are interleaved in tiles of 16 output rows. A
// vector then holds 16 outputs, an element of x is broadcast, and no sum crosses lanes. One tile,
// in memory order, with a 32-bit word in each cell:
//
//   word 0:   | row 0 | row 1 | ... | row 15 |     columns 0-7 with 4 bits, 0-3 with 8 bits
//   word 1:   | row 0 | row 1 | ... | row 15 |     columns 8-15, or 4-7
//   ...
//
// The codes are [experts, tiles, words(), 16]. Scales and offsets are interleaved in the same way,
// as [experts, tiles, groups(), 16]. Rows are padded to whole tiles, and columns to a multiple of
// kBlockColumns.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

// What a code stands for: an unsigned integer, an index into a table of 16 values, or an FP8 E4M3.
enum class Form { kFloat, kInt4, kTable4, kInt8, kFloat8 };

constexpr int kQuantTileRows = 16;  // output rows in a tile
constexpr int kBlockColumns = 32;   // int8 activations have one scale for this many columns
// GGUF's K-quants store scales and offsets as int8 multiples of an fp16 "unit", which is shared by
// this many columns (a super-block, in llama.cpp's words).
constexpr int kUnitColumns = 256;

constexpr int code_bits(Form form) { return form == Form::kInt4 || form == Form::kTable4 ? 4 : 8; }

// The position of a column's code in its word. With 4 bits, columns 0-3 take the low nibbles and
// 4-7 the high ones, so that one mask leaves four consecutive columns as bytes:
//
//   bit 31   | 7 3 | 6 2 | 5 1 | 4 0 |   bit 0
constexpr int code_shift(Form form, int column) {
  return column % 4 * 8 + (code_bits(form) == 4 ? column % 8 / 4 * 4 : 0);
}

struct QuantWeight {
  Form form = Form::kFloat;
  const uint32_t* codes = nullptr;
  Pointer scales, offsets;
  // A weight with units has these in place of `scales` and `offsets`.
  const int8_t *int8_scales = nullptr, *int8_offsets = nullptr;
  // fp16 [experts, tiles, columns / kUnitColumns, 2, 16]: the scales' unit, then the offsets'.
  const uint16_t* units = nullptr;
  int unit_shift = 0;  // log2 of the number of groups that share a unit
  // [16]: the values of kTable4.
  const float* table = nullptr;
  // [experts, in], or null: the input that each column multiplies. GPTQ's act-order scatters a
  // group's columns. They are brought together at load time, and x is gathered to match.
  const int32_t* order = nullptr;
  int64_t tiles = 0, columns = 0, group = 0;
  int64_t order_stride = 0;  // between experts
  bool int8_activations = false;

  explicit operator bool() const { return form != Form::kFloat; }
  bool has_offsets() const { return offsets || int8_offsets; }
  int64_t words() const { return columns * code_bits(form) / 32; }
  int64_t groups() const { return ceil_div(columns, group); }
  // Whether the codes' values are exact in bf16 before they are scaled. NF4's are not.
  bool fits_bf16() const {
    const auto fits = [](float value) { return (std::bit_cast<uint32_t>(value) & 0xffff) == 0; };
    return !table || std::all_of(table, table + 16, fits);
  }

  // The weight of one expert from `row` on, which must be the first row of a tile.
  QuantWeight from(int64_t expert, int64_t row) const {
    const int64_t rows = expert * tiles * kQuantTileRows + row;
    QuantWeight moved = *this;
    moved.codes += rows * words();
    if (scales) moved.scales = scales + rows * groups();
    if (offsets) moved.offsets = offsets + rows * groups();
    if (int8_scales) moved.int8_scales += rows * groups();
    if (int8_offsets) moved.int8_offsets += rows * groups();
    if (units) moved.units += 2 * rows * (columns / kUnitColumns);
    if (order) moved.order += expert * order_stride;
    return moved;
  }
};

// kBlockColumns values of one row of x, quantised to int8: x is about code * scale.
struct Int8Block {
  uint32_t words[kBlockColumns / 4];
  float scale;
  // The sum of code * scale over the block, and over each half of it. A product needs them for the
  // weight's offsets and zero point.
  float sum, half_sums[2];
};

}  // namespace ctx2lora::cpu
