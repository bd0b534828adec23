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
constexpr int zero_point(Form form) {
  return form == Form::kInt4 ? 8 : form == Form::kInt8 ? 128 : 0;
}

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
  // Whether it has 4-bit codes whose values are exact in bf16 until they are scaled. NF4's are not.
  bool has_bf16_nibbles() const {
    const auto fits = [](float value) { return (std::bit_cast<uint32_t>(value) & 0xffff) == 0; };
    return form == Form::kInt4 || (form == Form::kTable4 && std::all_of(table, table + 16, fits));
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

// Rows of x are interleaved in bands; see `QuantGemm`. A group is a whole number of steps.
constexpr int kBandRows = 4, kStepColumns = 8;

// kBlockColumns values of one row of x, quantised to int8: x is about code * scale.
struct Int8Block {
  uint32_t words[kBlockColumns / 4];
  float scale;
  float sum;  // of code * scale, for a weight's offsets
  // A weight's codes are multiplied with their zero point still in them. To cancel that, the sum
  // for each of its groups in the block starts from -zero_point * sum(code).
  int32_t starts[2];
};

// What an `Int8Block` needs to know of the weight that it will meet.
struct Int8Rule {
  int zero_point;
  bool has_halves;  // two groups in a block, as in Q6_K
  bool operator==(const Int8Rule&) const = default;
};

}  // namespace ctx2lora::cpu
