// Fetches memory that will be needed soon, a cache line at a time.
//
// A loop that is bound by arithmetic calls `step` as it goes, and gets the traffic for free. The
// same prefetches issued at once would stall it when the core's queue of misses fills.
#pragma once

#include <cstdint>

#include "matrix.h"

namespace ctx2lora::cpu {

constexpr int64_t kCacheLine = 64;

struct Region {
  Matrix matrix;
  int64_t rows, columns;
};

class Prefetcher {
 public:
  Prefetcher(const Region* regions, int64_t count) : region_(regions), last_(regions + count) {}

  // False once everything is fetched.
  __attribute__((always_inline)) bool step() {
    if (line_ >= row_end_ && !next_row()) return false;
    __builtin_prefetch(reinterpret_cast<const void*>(line_), 0, 2);
    line_ += kCacheLine;
    return true;
  }

 private:
  __attribute__((always_inline)) bool next_row() {
    for (; region_ != last_; ++region_, row_ = 0) {
      if (row_ == region_->rows) continue;
      const auto start = reinterpret_cast<uintptr_t>(region_->matrix.row(row_++).address);
      line_ = start / kCacheLine * kCacheLine;
      row_end_ = start + region_->columns * size_of(region_->matrix.data.dtype);
      return true;
    }
    return false;
  }

  const Region *region_, *last_;
  int64_t row_ = 0;
  uintptr_t line_ = 0, row_end_ = 0;
};

}  // namespace ctx2lora::cpu
