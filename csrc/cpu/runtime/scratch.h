// Working memory for one thread.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {

// A buffer that grows and never shrinks, so that a decode step pays for no page faults. It is meant
// to be `thread_local`.
class Scratch {
 public:
  // Room for `count` floats, aligned to a cache line. Growing discards the contents.
  float* reserve(int64_t count) {
    if (static_cast<int64_t>(lines_.size()) * kMaxLanes < count) {
      lines_ = std::vector<Line>(ceil_div(count, kMaxLanes));
    }
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    float values[kMaxLanes];
  };
  std::vector<Line> lines_;
};

}  // namespace ctx2lora::cpu
