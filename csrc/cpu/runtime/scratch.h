// Working memory for one thread.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {

// Grows and never shrinks: a decode step must not pay for page faults.
class Scratch {
 public:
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
