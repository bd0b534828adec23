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
#include <tuple>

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
                int64_t stride, int64_t width, Prefetcher& factor_prefetcher) {
    const Input input = choose_input(weight, count);
    const bool needs_sums = (input == kFloats || input == kBf16Pairs) && weight.has_offsets();
    const int64_t sum_group = needs_sums ? weight.group : 0;
    // Consecutive tasks mostly want the same rows in the same form, so the last copy is reused.
    if (const Key key{rows, count, weight.order, input, sum_group}; key != gathered_) {
      gather(rows, count, weight, input, sum_group);
      gathered_ = key;
    }
    const QuantGemmKernel products[] = {isa_.quant_nk, isa_.quant_bf16_dot_nk, isa_.int8_nk,
                                        isa_.amx_quant_nk, isa_.amx_quant_nk};
    products[input]({x_, x_stride_, x_sums_, int8_blocks_, weight, sums, stride, count, width,
                     &factor_prefetcher});
  }

 private:
  // The forms of x: fp32, pairs of bf16, or int8 blocks. AMX takes each bf16 value twice, to meet
  // the two bf16 parts of a weight, or once after it has been quantised to int8 and back.
  enum Input { kFloats, kBf16Pairs, kInt8, kAmxDuplicated, kAmxInt8 };
  using Key = std::tuple<const Row*, int64_t, const int32_t*, Input, int64_t>;

  Input choose_input(const QuantWeight& weight, int64_t count) const {
    const bool may_stay_bf16 = !call_.is_invariant && call_.x.data.dtype == Dtype::kBFloat16;
    const bool may_use_amx = may_stay_bf16 && isa_.amx_quant_nk;
    if (weight.int8_activations) {
      return may_use_amx && count >= kMinAmxInt8Rows ? kAmxInt8 : kInt8;
    }
    if (may_use_amx && count >= kMinAmxQuantRows) return kAmxDuplicated;
    const bool is_faster =
        count >= kMinQuantBf16PanelRows || (code_bits(weight.form) == 4 && weight.fits_bf16());
    return may_stay_bf16 && isa_.quant_bf16_dot_nk && is_faster ? kBf16Pairs : kFloats;
  }

  // If `sum_group` is not 0, this also sums each group of that many columns into `x_sums_`.
  void gather(const Row* rows, int64_t count, const QuantWeight& weight, Input input,
              int64_t sum_group) {
    thread_local Scratch two_rows, gathered, sums;
    const int64_t in = call_.in_features, columns = weight.columns,
                  blocks = columns / kBlockColumns;
    const bool is_in_place = input == kFloats || input == kAmxDuplicated;
    float* unordered = two_rows.reserve(2 * padded(columns));
    x_stride_ = input == kInt8 ? blocks * sizeof(Int8Block) / sizeof(float)
                               : padded(is_in_place ? columns : columns / 2);
    x_ = gathered.reserve((input >= kAmxDuplicated ? round_up(count, kBf16TileRows) : count) *
                          x_stride_);
    int8_blocks_ = reinterpret_cast<Int8Block*>(x_);
    x_sums_ = sum_group ? sums.reserve(count * weight.groups()) : nullptr;
    for (int64_t i = 0; i < count; ++i) {
      float* x = is_in_place ? x_ + i * x_stride_ : unordered + padded(columns);
      isa_.widen(call_.x.row(rows[i].input), weight.order ? unordered : x, in);
      for (int64_t k = 0; weight.order && k < in; ++k) {
        x[k] = unordered[std::clamp<int64_t>(weight.order[k], 0, in - 1)];
      }
      std::fill(x + in, x + columns, 0.0f);
      for (int64_t k = 0; sum_group && k < columns; k += sum_group) {
        x_sums_[i * weight.groups() + k / sum_group] =
            sum_floats(x + k, std::min(sum_group, columns - k));
      }
      if (input == kInt8) isa_.quantize_row(x, blocks, int8_blocks_ + i, count);
      if (input == kBf16Pairs) pair_up(x, columns, x_ + i * x_stride_);
      if (input == kAmxDuplicated) repeat_halves(x, columns);
      if (input == kAmxInt8) {
        fake_quantize(x, columns);
        isa_.narrow(x, {x_ + i * x_stride_, Dtype::kBFloat16}, columns);
      }
    }
  }

  // Turns each float, which is exact in bf16, into a pair of that value.
  static void repeat_halves(float* x, int64_t count) {
    for (int64_t k = 0; k < count; ++k) {
      const auto bits = std::bit_cast<uint32_t>(x[k]);
      x[k] = std::bit_cast<float>(bits | bits >> 16);
    }
  }

  // Rounds x as the int8 kernel does, so that a row's result hardly changes when a larger batch
  // moves to AMX.
  void fake_quantize(float* x, int64_t count) const {
    for (const float* end = x + count; x < end; x += kBlockColumns) {
      Int8Block block;
      isa_.quantize_row(x, 1, &block, 1);
      const auto codes = std::bit_cast<std::array<int8_t, kBlockColumns>>(block.words);
      for (int i = 0; i < kBlockColumns; ++i) x[i] = codes[i] * block.scale;
    }
  }

  // `count` is a multiple of 8.
  static float sum_floats(const float* x, int64_t count) {
    float sums[8] = {};
    for (int64_t k = 0; k < count; k += 8) {
      for (int i = 0; i < 8; ++i) sums[i] += x[k + i];
    }
    return std::accumulate(sums, sums + 8, 0.0f);
  }

  // Packs columns (0, 2) and (1, 3) of every four into pairs, the order in which codes are decoded.
  static void pair_up(const float* x, int64_t count, float* to) {
    const auto bits = [&](int64_t k) { return std::bit_cast<uint32_t>(x[k]); };
    for (int64_t k = 0; k < count; k += 4) {
      const uint32_t pairs[] = {bits(k) >> 16 | bits(k + 2), bits(k + 1) >> 16 | bits(k + 3)};
      std::memcpy(to + k / 2, pairs, sizeof(pairs));
    }
  }

  const Isa& isa_;
  const LinearCall& call_;
  Key gathered_{};
  float *x_ = nullptr, *x_sums_ = nullptr;
  int64_t x_stride_ = 0;
  Int8Block* int8_blocks_ = nullptr;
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
