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

  // The cache lines that it covers, if all its rows are aligned as the first is.
  int64_t lines() const {
    const int64_t skipped = reinterpret_cast<uintptr_t>(matrix.data.address) % kCacheLine;
    return rows * ceil_div(skipped + columns * element_size(matrix.data.dtype), kCacheLine);
  }
};

// Prefetches into the L2 cache. A prefetch cannot fault, so the address need not be valid.
__attribute__((always_inline)) inline void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

inline void prefetch_row(Pointer first, int64_t count) {
  const auto start = reinterpret_cast<uintptr_t>(first.address);
  const uintptr_t end = start + count * element_size(first.dtype);
  for (uintptr_t line = start / kCacheLine * kCacheLine; line < end; line += kCacheLine) {
    prefetch_line(line);
  }
}

// Asks for the right to write `count` elements. A store that misses the cache holds up the stores
// after it, so without this their waits for memory, or for another core, would add up.
inline void prefetch_for_writing(Pointer first, int64_t count) {
  const auto start = reinterpret_cast<uintptr_t>(first.address);
  const uintptr_t end = start + count * element_size(first.dtype);
  for (uintptr_t line = start / kCacheLine * kCacheLine; line < end; line += kCacheLine) {
#if defined(__x86_64__)
    asm volatile("prefetchw (%0)" : : "r"(line));  // the builtin needs a flag to choose this one
#else
    __builtin_prefetch(reinterpret_cast<const void*>(line), 1);
#endif
  }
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

 protected:
  void restart(const Region* regions) {
    region_ = last_ = regions;
    row_ = line_ = row_end_ = 0;
  }

  const Region *region_, *last_;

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

  int64_t row_ = 0;
  uintptr_t line_ = 0, row_end_ = 0;
};

// What a product's loops do for the LoRA factors. See ops/lora_deltas.h. An object of this class
// itself has no factors.
class FactorPrefetcher : public Prefetcher {
 public:
  FactorPrefetcher() : Prefetcher(nullptr, 0) {}

  // Prefetches the share of the factors that goes with so much of the product's work. An inner loop
  // calls this every 50 to 200 cycles. It makes no call and uses no vector register.
  __attribute__((always_inline)) void advance(int64_t multiply_adds) {
    const uint64_t due = fraction_ + multiply_adds * pace_;
    fraction_ = due % kWholeLine;
    for (int64_t left = due / kWholeLine; left > 0;) {
      const Lines lines = take(left);
      if (lines.first == lines.end) break;
      // Into the L1 cache, since they are used so soon.
      for (uintptr_t line = lines.first; line < lines.end; line += kCacheLine, --left) {
        __builtin_prefetch(reinterpret_cast<const void*>(line));
      }
    }
  }

  // Runs the shrinks and expands whose factors have been prefetched. An outer loop calls this every
  // few microseconds, where it has no sums in registers.
  __attribute__((always_inline)) void use_arrived() {
    if (region_ > unused_) use_before(region_);
  }

 protected:
  virtual void use_before(const Region*) {}

  void set_pace(int64_t lines, int64_t multiply_adds) {
    pace_ = multiply_adds > 0 ? lines * kWholeLine / multiply_adds : 0;
  }

  void prefetch_through(const Region* region) {
    while (region_ <= region && step()) continue;
  }

  const Region* unused_ = nullptr;  // the first region that has yet to be used
  int64_t pace_ = 0;                // lines for each multiply-add, in units of 1 / kWholeLine

 private:
  static constexpr uint64_t kWholeLine = uint64_t{1} << 32;
  uint64_t fraction_ = 0;
};

}  // namespace ctx2lora::cpu
