// One thread's work with packed weights: products with a layer's input, and single rows.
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

class PackedProducts {
 public:
  explicit PackedProducts(const Layer& layer) : isa_(active_isa()), layer_(layer) {}

  // Adds those rows of x times the weight's first `width` rows to `sums`.
  void multiply(const Row* rows, int64_t count, const Packed& weight, float* sums, int64_t stride,
                int64_t width, Prefetcher& afterwards) {
    const Input input = input_for(weight, count);
    const bool needs_sums = (input == kFloats || input == kPairs) && weight.has_offsets();
    const int64_t summed = needs_sums ? weight.group : 0;
    // Consecutive tasks mostly want the same.
    if (const Key key{rows, count, weight.order, input, summed}; key != gathered_) {
      gather(rows, count, weight, input, summed);
      gathered_ = key;
    }
    const PackedProduct products[] = {isa_.packed_nk, isa_.packed_paired_nk, isa_.rounded_nk,
                                      isa_.amx_packed_nk, isa_.amx_packed_nk};
    products[input](
        {x_, x_stride_, x_sums_, rounded_, weight, sums, stride, count, width, &afterwards});
  }

 private:
  enum Input { kFloats, kPairs, kRounded, kAmxTwice, kAmxRounded };
  using Key = std::tuple<const Row*, int64_t, const int32_t*, Input, int64_t>;

  Input input_for(const Packed& weight, int64_t count) const {
    const bool may_stay_bf16 = !layer_.is_invariant && layer_.x.data.dtype == Dtype::kBFloat16;
    const bool may_use_amx = may_stay_bf16 && isa_.amx_packed_nk;
    if (weight.rounds_input) {
      return may_use_amx && count >= kMinAmxRoundedRows ? kAmxRounded : kRounded;
    }
    if (may_use_amx && count >= kMinAmxPackedRows) return kAmxTwice;
    const bool pays =
        count >= kMinPackedPairedRows || (bits_of(weight.form) == 4 && weight.fits_bf16());
    return may_stay_bf16 && isa_.packed_paired_nk && pays ? kPairs : kFloats;
  }

  // With `summed`, also the sum of each stretch of that many columns.
  void gather(const Row* rows, int64_t count, const Packed& weight, Input input, int64_t summed) {
    thread_local Scratch two_rows, gathered, sums;
    const int64_t in = layer_.in, columns = weight.columns, blocks = columns / kBlockColumns;
    const bool is_in_place = input == kFloats || input == kAmxTwice;
    float* unordered = two_rows.reserve(2 * padded(columns));
    x_stride_ = input == kRounded ? blocks * sizeof(RoundedBlock) / sizeof(float)
                                  : padded(is_in_place ? columns : columns / 2);
    x_ = gathered.reserve((input >= kAmxTwice ? round_up(count, kTiledRows) : count) * x_stride_);
    rounded_ = reinterpret_cast<RoundedBlock*>(x_);
    x_sums_ = summed ? sums.reserve(count * weight.groups()) : nullptr;
    for (int64_t i = 0; i < count; ++i) {
      float* x = is_in_place ? x_ + i * x_stride_ : unordered + padded(columns);
      isa_.widen(layer_.x.row(rows[i].input), weight.order ? unordered : x, in);
      for (int64_t k = 0; weight.order && k < in; ++k) {
        x[k] = unordered[std::clamp<int64_t>(weight.order[k], 0, in - 1)];
      }
      std::fill(x + in, x + columns, 0.0f);
      for (int64_t k = 0; summed && k < columns; k += summed) {
        x_sums_[i * weight.groups() + k / summed] = sum_of(x + k, std::min(summed, columns - k));
      }
      if (input == kRounded) isa_.round_row(x, blocks, rounded_ + i, count);
      if (input == kPairs) pair_up(x, columns, x_ + i * x_stride_);
      if (input == kAmxTwice) repeat_halves(x, columns);
      if (input == kAmxRounded) {
        round_in_place(x, columns);
        isa_.narrow(x, {x_ + i * x_stride_, Dtype::kBFloat16}, columns);
      }
    }
  }

  static void repeat_halves(float* x, int64_t count) {
    for (int64_t k = 0; k < count; ++k) {
      const auto bits = std::bit_cast<uint32_t>(x[k]);
      x[k] = std::bit_cast<float>(bits | bits >> 16);
    }
  }

  // As for an integer product, so that a row's result hardly changes with the size of its batch.
  void round_in_place(float* x, int64_t count) const {
    for (const float* end = x + count; x < end; x += kBlockColumns) {
      RoundedBlock block;
      isa_.round_row(x, 1, &block, 1);
      const auto codes = std::bit_cast<std::array<int8_t, kBlockColumns>>(block.words);
      for (int i = 0; i < kBlockColumns; ++i) x[i] = codes[i] * block.scale;
    }
  }

  // Of a multiple of eight.
  static float sum_of(const float* x, int64_t count) {
    float sums[8] = {};
    for (int64_t k = 0; k < count; k += 8) {
      for (int i = 0; i < 8; ++i) sums[i] += x[k + i];
    }
    return std::accumulate(sums, sums + 8, 0.0f);
  }

  static void pair_up(const float* x, int64_t count, float* to) {
    const auto bits = [&](int64_t k) { return std::bit_cast<uint32_t>(x[k]); };
    for (int64_t k = 0; k < count; k += 4) {
      const uint32_t pairs[] = {bits(k) >> 16 | bits(k + 2), bits(k + 1) >> 16 | bits(k + 3)};
      std::memcpy(to + k / 2, pairs, sizeof(pairs));
    }
  }

  const Isa& isa_;
  const Layer& layer_;
  Key gathered_{};
  float *x_ = nullptr, *x_sums_ = nullptr;
  int64_t x_stride_ = 0;
  RoundedBlock* rounded_ = nullptr;
};

// Rows of a packed matrix as floats. A row's neighbours then cost only a copy.
class PackedRows {
 public:
  PackedRows(const Packed& weight, int64_t in) : weight_(weight), in_(in) {}

  void read(int64_t row, float* to) {
    thread_local Scratch scratch;
    float* tile = scratch.reserve(weight_.columns * kPackedRows);
    const int64_t lane = row % kPackedRows;
    if (row - lane != unpacked_) {
      active_isa().unpack_tile(weight_.from(0, unpacked_ = row - lane), tile);
    }
    if (weight_.order) std::fill_n(to, in_, 0.0f);
    for (int64_t k = 0; k < in_; ++k) {
      const int64_t column = weight_.order ? std::clamp<int64_t>(weight_.order[k], 0, in_ - 1) : k;
      to[column] = tile[k * kPackedRows + lane];
    }
  }

 private:
  Packed weight_;
  int64_t in_, unpacked_ = -1;
};

}  // namespace ctx2lora::cpu
