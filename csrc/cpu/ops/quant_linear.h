// One thread's work on quantised weights: the base product of linear.h,
//
//   sums[row] += dequantize(W) x[row]         x is [rows, in] and W is [width, in]
//
// and reading single rows of W, for embeddings.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "cpu/ops/linear.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {

// Chooses a kernel for the product, and prepares x in the form that this kernel takes.
class QuantLinear {
 public:
  explicit QuantLinear(const LinearCall& call) : isa_(active_isa()), call_(call) {}

  // Adds the product of these rows of x and the weight's first `width` rows to `sums`.
  void multiply(const Row* rows, int64_t count, const QuantWeight& weight, float* sums,
                int64_t stride, int64_t width, FactorPrefetcher& factor_prefetcher) {
    const Input input = choose_input(weight, count);
    const int64_t span = std::gcd(std::gcd(weight.group, weight.columns), kMaxSpanColumns);
    const bool needs_sums = is_in_bands(input) && weight.has_offsets();
    const Int8Rule rule{zero_point(weight.form), weight.group < kBlockColumns};
    const Layout layout{rows,
                        count,
                        weight.order,
                        input,
                        needs_sums ? span : 0,
                        input == kInt8 ? rule : Int8Rule{}};
    // Consecutive tasks mostly want the same rows in the same form, so the last copy is reused.
    if (layout != gathered_) gather(weight, layout);
    gathered_ = layout;
    // There is one product for each `Input`, in that order.
    const QuantGemmKernel products[] = {
        isa_.quant_tiles_nk,      isa_.quant_bf16_tiles_nk, isa_.int8_nk,     isa_.quant_panel_nk,
        isa_.quant_bf16_panel_nk, isa_.amx_quant_nk,        isa_.amx_quant_nk};
    products[input]({x_, x_stride_, span, x_sums_, x_sums_stride_, weight, sums, stride, count,
                     width, &factor_prefetcher});
  }

 private:
  // The forms of x: fp32 or pairs of bf16, in bands or in rows, or int8 blocks. AMX takes each bf16
  // value twice, to meet the two bf16 parts of a weight, or once after it has been quantised to
  // int8 and back.
  enum Input { kFloatBands, kPairBands, kInt8, kFloatRows, kPairRows, kAmxDuplicated, kAmxInt8 };

  // All that the copy of x depends on.
  struct Layout {
    const Row* rows;
    int64_t count;
    const int32_t* order;
    Input input;
    int64_t summed_span;  // 0 if the product needs no sums of x
    Int8Rule int8_rule;

    bool operator==(const Layout&) const = default;
  };

  Input choose_input(const QuantWeight& weight, int64_t count) const {
    const bool may_stay_bf16 = !call_.is_invariant && call_.x.data.dtype == Dtype::kBFloat16;
    const bool may_use_amx = may_stay_bf16 && isa_.amx_quant_nk;
    if (weight.int8_activations) {
      return may_use_amx && count >= kMinAmxInt8Rows ? kAmxInt8 : kInt8;
    }
    if (may_use_amx && count >= kMinAmxQuantRows) return kAmxDuplicated;
    if (!may_stay_bf16 || !isa_.quant_bf16_tiles_nk) {
      return count >= kMinQuantPanelRows ? kFloatRows : kFloatBands;
    }
    if (weight.has_bf16_nibbles()) return count >= kMinLookupPanelRows ? kPairRows : kPairBands;
    if (count >= kMinQuantPanelRows) return kPairRows;
    return count >= kMinQuantPairRows ? kPairBands : kFloatBands;
  }

  static bool is_in_bands(Input input) { return input == kFloatBands || input == kPairBands; }

  // The rows are widened a band at a time, and then converted.
  void gather(const QuantWeight& weight, const Layout& layout) {
    thread_local Scratch floats, gathered, sums;
    const Input input = layout.input;
    const int64_t columns = weight.columns, stride = padded(columns), count = layout.count;
    const bool is_in_place = input == kFloatRows || input == kAmxDuplicated;
    const int64_t row_words = is_in_place || input == kFloatBands ? stride : padded(columns / 2);
    x_ = gathered.reserve(round_up(count, kBf16TileRows) * row_words);
    x_stride_ = input == kInt8       ? round_up(count, kBandRows)
                : is_in_bands(input) ? kBandRows * row_words
                                     : row_words;
    x_sums_stride_ = layout.summed_span ? columns / layout.summed_span * kBandRows : 0;
    x_sums_ = x_sums_stride_ ? sums.reserve(ceil_div(count, kBandRows) * x_sums_stride_) : nullptr;
    float* const unordered = floats.reserve((1 + kBandRows) * stride);
    for (int64_t first = 0; first < count; first += kBandRows) {
      float* const to = x_ + first * row_words;
      float* const x = is_in_place ? to : unordered + stride;
      const int64_t height = std::min<int64_t>(kBandRows, count - first);
      for (int64_t i = 0; i < height; ++i) {
        read_row(layout.rows[first + i], weight, unordered, x + i * stride);
      }
      if (input == kInt8) {
        isa_.quantize_band(x, stride, height, columns / kBlockColumns, layout.int8_rule,
                           reinterpret_cast<Int8Block*>(x_) + first, x_stride_);
      }
      if (input == kAmxInt8) fake_quantize(x, stride, columns);
      for (int64_t i = 0; i < height; ++i) {
        float* const row = x + i * stride;
        if (x_sums_) {
          sum_spans(row, columns, layout.summed_span,
                    x_sums_ + first / kBandRows * x_sums_stride_ + i);
        }
        if (input == kFloatBands) copy_into_band(row, columns, to + i * kStepColumns);
        if (input == kPairBands) pair_into_band(row, columns, to + i * kStepColumns / 2);
        if (input == kAmxDuplicated) repeat_halves(row, columns);
        if (input == kPairRows || input == kAmxInt8) {
          isa_.narrow(row, {to + i * row_words, Dtype::kBFloat16}, columns);
        }
      }
    }
  }

  // Widens a row of x into the weight's order of columns.
  void read_row(const Row& row, const QuantWeight& weight, float* unordered, float* x) const {
    const int64_t in = call_.in_features;
    isa_.widen(call_.x.row(row.input), weight.order ? unordered : x, in);
    for (int64_t k = 0; weight.order && k < in; ++k) {
      x[k] = unordered[std::clamp<int64_t>(weight.order[k], 0, in - 1)];
    }
    std::fill(x + in, x + weight.columns, 0.0f);
  }

  // Turns each float, which is exact in bf16, into a pair of that value.
  static void repeat_halves(float* x, int64_t count) {
    for (int64_t k = 0; k < count; ++k) {
      const auto bits = std::bit_cast<uint32_t>(x[k]);
      x[k] = std::bit_cast<float>(bits | bits >> 16);
    }
  }

  // Rounds a band as the int8 kernel does, so that a row's result hardly changes when a larger
  // batch moves to AMX.
  void fake_quantize(float* x, int64_t stride, int64_t columns) const {
    for (const float* end = x + columns; x < end; x += kBlockColumns) {
      Int8Block blocks[kBandRows];
      isa_.quantize_band(x, stride, kBandRows, 1, {}, blocks, 0);
      for (int row = 0; row < kBandRows; ++row) {
        const auto codes = std::bit_cast<std::array<int8_t, kBlockColumns>>(blocks[row].words);
        for (int k = 0; k < kBlockColumns; ++k) x[row * stride + k] = codes[k] * blocks[row].scale;
      }
    }
  }

  static void sum_spans(const float* x, int64_t columns, int64_t span, float* to) {
    for (const float* end = x + columns; x < end; x += span, to += kBandRows) {
      float sums[kStepColumns] = {};
      for (int64_t k = 0; k < span; k += kStepColumns) {
        for (int i = 0; i < kStepColumns; ++i) sums[i] += x[k + i];
      }
      *to = std::accumulate(sums, sums + kStepColumns, 0.0f);
    }
  }

  static void copy_into_band(const float* x, int64_t columns, float* to) {
    for (int64_t k = 0; k < columns; k += kStepColumns) {
      std::memcpy(to + k * kBandRows, x + k, kStepColumns * sizeof(float));
    }
  }

  // Packs columns (0, 2) and (1, 3) of every four into pairs, the order in which codes are decoded.
  static void pair_into_band(const float* x, int64_t columns, float* to) {
    typedef uint32_t Words __attribute__((vector_size(16)));
    for (int64_t k = 0; k < columns; k += kStepColumns) {
      Words step[2];
      std::memcpy(step, x + k, sizeof(step));
      const Words pairs = __builtin_shufflevector(step[0], step[1], 0, 1, 4, 5) >> 16 |
                          __builtin_shufflevector(step[0], step[1], 2, 3, 6, 7);
      std::memcpy(to + k / 2 * kBandRows, &pairs, sizeof(pairs));
    }
  }

  const Isa& isa_;
  const LinearCall& call_;
  Layout gathered_{};
  float *x_ = nullptr, *x_sums_ = nullptr;
  int64_t x_stride_ = 0, x_sums_stride_ = 0;
};

// Reads rows of a quantised matrix as floats. It dequantises a whole tile, so that the other rows
// of that tile then cost only a copy.
class QuantRowReader {
 public:
  QuantRowReader(const QuantWeight& weight, int64_t in) : weight_(weight), in_(in) {}

  void read(int64_t row, float* to) {
    thread_local Scratch scratch;
    float* tile = scratch.reserve(weight_.columns * kQuantTileRows);
    const int64_t lane = row % kQuantTileRows;
    if (row - lane != tile_first_row_) {
      active_isa().dequantize_tile(weight_.from(0, tile_first_row_ = row - lane), tile);
    }
    if (weight_.order) std::fill_n(to, in_, 0.0f);
    for (int64_t k = 0; k < in_; ++k) {
      const int64_t column = weight_.order ? std::clamp<int64_t>(weight_.order[k], 0, in_ - 1) : k;
      to[column] = tile[k * kQuantTileRows + lane];
    }
  }

 private:
  QuantWeight weight_;
  int64_t in_, tile_first_row_ = -1;
};

}  // namespace ctx2lora::cpu
