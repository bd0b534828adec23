// One thread's work on float weights: the base product of linear.h, or a shrink,
//
//   sums[row] += W x[row]         x is [rows, in] and W is [width, in]
#pragma once

#include "cpu/ops/linear.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {

// Chooses a kernel for the product, and prepares x in the form that this kernel takes.
class FloatLinear {
 public:
  // Shrinks run in the middle of a base product. So they have their own `FloatLinear`, with other
  // scratch memory, which borrows the rows of x from `base` when it can.
  explicit FloatLinear(const LinearCall& call, const FloatLinear* base = nullptr)
      : isa_(active_isa()), call_(call), base_(base), memory_(thread_memory(base != nullptr)) {}

  // Adds the product of these rows of x and `width` of the weight's `full_width` outputs to `sums`.
  void multiply(const Row* rows, int64_t count, Matrix weight, bool is_transposed, float* sums,
                int64_t stride, int64_t width, int64_t full_width,
                FactorPrefetcher& factor_prefetcher) {
    const Input input = choose_input(count, weight, is_transposed);
    const bool is_borrowed = base_ && base_->x_.holds(rows, count, input);
    if (!is_borrowed && !x_.holds(rows, count, input)) gather(rows, count, input);
    const Gathered& x = is_borrowed ? base_->x_ : x_;
    Gemm g{x.row(rows), x.stride, weight, sums, stride, count, width, call_.in_features};
    g.factor_prefetcher = &factor_prefetcher, g.full_n = full_width;
    if (input == kBf16Tiles) return isa_.bf16_tiled_nk(g);
    if (is_transposed) {
      return (input == kFloats ? isa_.gemm_kn : isa_.amx_kn ? isa_.amx_kn : isa_.bf16_dot_kn)(g);
    }
    g.scratch = memory_.kernel.reserve(gemm_scratch(g.m, g.k));
    (input == kFloats ? isa_.gemm_nk : isa_.bf16_dot_nk)(g);
  }

 private:
  // How a kernel wants x: as fp32 rows, as rows of bf16 pairs, or as transposed bf16 tiles.
  enum Input { kFloats, kBf16Pairs, kBf16Tiles };

  // A copy of some rows of x. Consecutive tasks often want the same rows, or some of them.
  struct Gathered {
    const Row* rows = nullptr;
    int64_t count = 0;
    Input input = kFloats;
    float* data = nullptr;
    int64_t stride = 0;

    bool covers(const Row* first, int64_t wanted, Input form) const {
      return rows && form == input && first >= rows && first + wanted <= rows + count;
    }
    // Whether a kernel can read them here. In tiles, it can begin only where a tile does.
    bool holds(const Row* first, int64_t wanted, Input form) const {
      return covers(first, wanted, form) &&
             (form != kBf16Tiles || (first - rows) % kBf16TileRows == 0);
    }
    const float* row(const Row* first) const { return data + (first - rows) * stride; }
  };

  struct Memory {
    Scratch x, kernel;
  };

  static Memory& thread_memory(bool is_for_shrinks) {
    thread_local Memory memory[2];
    return memory[is_for_shrinks];
  }

  Input choose_input(int64_t rows, Matrix weight, bool is_transposed) const {
    if (call_.x.data.dtype != Dtype::kBFloat16 || weight.data.dtype != Dtype::kBFloat16) {
      return kFloats;
    }
    const bool has_pairs = call_.in_features % 2 == 0;
    if (is_transposed) {
      const bool is_faster =
          isa_.amx_kn ? rows >= kMinAmxKnRows : isa_.bf16_dot_kn && rows >= kMinBf16DotKnRows;
      return has_pairs && is_faster && !call_.is_invariant ? kBf16Pairs : kFloats;
    }
    // Batch invariance needs one kernel for any number of rows. A base product takes the one that
    // suits many, and a shrink the one that suits few.
    const bool wants_tiles = call_.is_invariant ? !base_ : rows >= kMinBf16TiledRows;
    if (isa_.bf16_tiled_nk && wants_tiles) return kBf16Tiles;
    return has_pairs && weight.stride % 2 == 0 && isa_.bf16_dot_nk ? kBf16Pairs : kFloats;
  }

  void gather(const Row* rows, int64_t count, Input input) {
    const int64_t words = input == kFloats ? call_.in_features : ceil_div(call_.in_features, 2);
    const int64_t stride = input == kBf16Tiles ? round_up(words, kMaxLanes) : padded(words);
    float* data = memory_.x.reserve((count + (input == kFloats ? 0 : kBf16TileRows)) * stride);
    x_ = {rows, count, input, data, stride};
    if (input == kBf16Tiles && base_ && base_->x_.covers(rows, count, input)) {
      return isa_.slice_tiles(base_->x_.data, stride, rows - base_->x_.rows, count, data);
    }
    if (input == kBf16Tiles) {
      Pointer from[kMaxBlockRows];
      for (int64_t i = 0; i < count; ++i) from[i] = call_.x.row(rows[i].input);
      return isa_.transpose_rows(from, count, call_.in_features, data);
    }
    for (int64_t i = 0; i < count; ++i) {
      Pointer from = call_.x.row(rows[i].input);
      // Read as a float, a pair keeps its bits in `widen`.
      if (input == kBf16Pairs) from.dtype = Dtype::kFloat32;
      isa_.widen(from, data + i * stride, words);
    }
  }

  const Isa& isa_;
  const LinearCall& call_;
  const FloatLinear* base_;
  Memory& memory_;
  Gathered x_;
};

}  // namespace ctx2lora::cpu
