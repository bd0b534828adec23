// A quantised weight. `weight.py` defines the layout, and the meaning of each field.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

enum class Form { kFloat, kInt4, kTable4, kInt8, kFloat8 };

constexpr int kQuantTileRows = 16;  // that lie side by side, a word each
constexpr int kBlockColumns = 32;   // of x that share a scale when it is rounded
constexpr int kUnitColumns = 256;

constexpr int code_bits(Form form) { return form == Form::kInt4 || form == Form::kTable4 ? 4 : 8; }

// Where a column's code lies in its word. The low nibbles come first, so that a mask gives 4 bytes.
constexpr int code_shift(Form form, int column) {
  return column % 4 * 8 + (code_bits(form) == 4 ? column % 8 / 4 * 4 : 0);
}

struct QuantWeight {
  Form form = Form::kFloat;
  const uint32_t* codes = nullptr;
  Pointer scales, offsets;
  // With units, these stand for the scales and offsets.
  const int8_t *int8_scales = nullptr, *int8_offsets = nullptr;
  const uint16_t* units = nullptr;  // fp16
  int unit_shift = 0;               // from a group to its units
  const float* table = nullptr;
  const int32_t* order = nullptr;
  int64_t tiles = 0, columns = 0, group = 0;
  int64_t order_stride = 0;  // between experts
  bool int8_activations = false;

  explicit operator bool() const { return form != Form::kFloat; }
  bool has_offsets() const { return offsets || int8_offsets; }
  int64_t words() const { return columns * code_bits(form) / 32; }
  int64_t groups() const { return ceil_div(columns, group); }
  // Whether its values do, before they are scaled.
  bool fits_bf16() const {
    const auto fits = [](float value) { return (std::bit_cast<uint32_t>(value) & 0xffff) == 0; };
    return !table || std::all_of(table, table + 16, fits);
  }

  // `row` begins a tile.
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

// kBlockColumns values of one row of x, as int8.
struct Int8Block {
  uint32_t words[kBlockColumns / 4];
  float scale;
  float sum, half_sums[2];  // of the rounded values, scaled
};

}  // namespace ctx2lora::cpu
