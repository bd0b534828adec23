// Software prefetching of memory that will be needed soon, a cache line at a time.
//
// A compute-bound loop calls `step` as it goes, which hides the memory traffic behind its
// arithmetic. The same prefetches issued at once would stall the core when its queue of cache
// misses fills.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

constexpr int64_t kCacheLine = 64;

struct Region {
  Matrix matrix;
  int64_t rows, columns;
};

// Prefetches into the L2 cache. A prefetch cannot fault, so the address need not be valid.
__attribute__((always_inline)) inline void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

struct Lines {
  uintptr_t first, end;
};

// Walks through a list of regions, row by row. The list must outlive it.
class Prefetcher {
 public:
  Prefetcher(const Region* regions, int64_t count) : region_(regions), last_(regions + count) {}

  // Prefetches the next line. Returns false once there is none left.
  __attribute__((always_inline)) bool step() {
    if (line_ >= row_end_ && !next_row()) return false;
    prefetch_line(line_);
    line_ += kCacheLine;
    return true;
  }

  // Hands out up to `count` adjacent lines for the caller to prefetch itself. This is for inner
  // loops that cannot afford the branches of `step`.
  __attribute__((always_inline)) Lines take(int64_t count) {
    if (line_ >= row_end_ && !next_row()) return {0, 0};
    const uintptr_t first = line_;
    line_ += count * kCacheLine;
    return {first, line_ < row_end_ ? line_ : row_end_};
  }

 private:
  __attribute__((always_inline)) bool next_row() {
    for (; region_ != last_; ++region_, row_ = 0) {
      if (row_ == region_->rows) continue;
      const auto start = reinterpret_cast<uintptr_t>(region_->matrix.row(row_++).address);
      line_ = start / kCacheLine * kCacheLine;
      row_end_ = start + region_->columns * element_size(region_->matrix.data.dtype);
      return true;
    }
    return false;
  }

  const Region *region_, *last_;
  int64_t row_ = 0;
  uintptr_t line_ = 0, row_end_ = 0;
};

}  // namespace ctx2lora::cpu
