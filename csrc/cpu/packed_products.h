// One thread's work with packed weights: products with a layer's input, and single rows.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <tuple>

#include "isa.h"
#include "projection.h"
#include "scratch.h"

namespace ctx2lora::cpu {

class PackedProducts {
 public:
  explicit PackedProducts(const Layer& layer) : isa_(active_isa()), layer_(layer) {}

  // Adds those rows of x times the weight's first `width` rows to `sums`.
  void multiply(const Row* rows, int64_t count, const Packed& weight, float* sums, int64_t stride,
                int64_t width, Prefetcher& afterwards) {
    const Input input = weight.rounds_input        ? kRounded
                        : is_paired(weight, count) ? kPairs
                                                   : kFloats;
    const int64_t summed = input != kRounded && weight.has_offsets() ? weight.group : 0;
    // Consecutive tasks mostly want the same.
    if (const Key key{rows, count, weight.order, input, summed}; key != gathered_) {
      gather(rows, count, weight, input, summed);
      gathered_ = key;
    }
    const PackedProduct products[] = {isa_.packed_nk, isa_.packed_paired_nk, isa_.rounded_nk};
    products[input](
        {x_, x_stride_, x_sums_, rounded_, weight, sums, stride, count, width, &afterwards});
  }

 private:
  enum Input { kFloats, kPairs, kRounded };
  using Key = std::tuple<const Row*, int64_t, const int32_t*, Input, int64_t>;

  bool is_paired(const Packed& weight, int64_t count) const {
    return isa_.packed_paired_nk && !layer_.is_invariant &&
           layer_.x.data.dtype == Dtype::kBFloat16 &&
           (count >= kMinPackedPairedRows || (bits_of(weight.form) == 4 && weight.fits_bf16()));
  }

  // With `summed`, also the sum of each stretch of that many columns.
  void gather(const Row* rows, int64_t count, const Packed& weight, Input input, int64_t summed) {
    thread_local Scratch two_rows, gathered, sums;
    const int64_t in = layer_.in, columns = weight.columns, blocks = columns / kBlockColumns;
    float* unordered = two_rows.reserve(2 * padded(columns));
    x_stride_ = input == kRounded ? blocks * sizeof(RoundedBlock) / sizeof(float)
                                  : padded(input == kPairs ? columns / 2 : columns);
    x_ = gathered.reserve(count * x_stride_), rounded_ = reinterpret_cast<RoundedBlock*>(x_);
    x_sums_ = summed ? sums.reserve(count * weight.groups()) : nullptr;
    for (int64_t i = 0; i < count; ++i) {
      float* x = input == kFloats ? x_ + i * x_stride_ : unordered + padded(columns);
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
