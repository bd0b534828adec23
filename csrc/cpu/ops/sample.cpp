// Computes the formula of sample.h, without sorting the vocabulary.
#include "cpu/ops/sample.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

// The smallest probability in the nucleus. Positive floats are ordered as their bits are, so a
// binary search over the bits finds it.
float nucleus_floor(const Isa& isa, const float* probabilities, int64_t count, float largest,
                    float top_p) {
  const float wanted = top_p * isa.sum_at_least(probabilities, count, 0);
  uint32_t enough = 0, too_high = std::bit_cast<uint32_t>(largest) + 1;
  while (too_high - enough > 1) {
    const uint32_t middle = enough + (too_high - enough) / 2;
    (isa.sum_at_least(probabilities, count, std::bit_cast<float>(middle)) >= wanted ? enough
                                                                                    : too_high) =
        middle;
  }
  return std::bit_cast<float>(enough);
}

}  // namespace

int64_t sample(Pointer logits, int64_t count, float temperature, float top_p, double uniform) {
  const Isa& isa = active_isa();
  thread_local Scratch scratch;
  float* row = scratch.reserve(padded(count));
  isa.widen(logits, row, count);
  const int64_t best = isa.argmax(row, count);
  if (best < 0 || !std::isfinite(row[best])) return -1;
  if (!(temperature > 0)) return best;

  const float peak = row[best], scale = 1 / std::max(temperature, FLT_MIN);
  for (int64_t i = 0; i < count; ++i) row[i] = (row[i] - peak) * scale;
  isa.softmax(row, count);
  const float floor = top_p < 1 ? nucleus_floor(isa, row, count, row[best], top_p) : 0;
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += row[i] = row[i] >= floor ? row[i] : 0;
  double passed = 0;
  for (int64_t i = 0; i < count; ++i) {
    if ((passed += row[i]) > uniform * total) return i;
  }
  return best;
}

}  // namespace ctx2lora::cpu
