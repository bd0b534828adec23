// Computes the formula of sample.h, without sorting the vocabulary.
#include "cpu/ops/sample.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <vector>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/tuning.h"

namespace ctx2lora::cpu {
namespace {

// Keeps the k largest logits so far in a heap, which few of the later ones enter.
float kth_largest(const float* row, int64_t count, int64_t k) {
  thread_local std::vector<float> heap;
  heap.assign(row, row + k);
  std::ranges::make_heap(heap, std::greater{});
  const auto enters = [least = heap.data()](float logit) { return logit > *least; };
  for (const float *next = row + k, *end = row + count;
       (next = std::find_if(next, end, enters)) != end; ++next) {
    std::ranges::pop_heap(heap, std::greater{});
    heap.back() = *next;
    std::ranges::push_heap(heap, std::greater{});
  }
  return heap.front();
}

// The smallest logit that min_p and top_k keep.
float logit_floor(const float* row, int64_t count, float peak, const Sampling& settings) {
  const float floor = settings.min_p > 0
                          ? peak + float(settings.temperature * std::log(settings.min_p))
                          : -INFINITY;
  const bool has_top_k = settings.top_k >= 1 && settings.top_k < count;
  return has_top_k ? std::max(floor, kth_largest(row, count, settings.top_k)) : floor;
}

// Moves the logits that reach `floor` to the front of the row, and lists their ids.
void keep_at_least(float* row, int64_t count, float floor, std::vector<int64_t>& ids) {
  const auto is_kept = [floor](float logit) { return logit >= floor; };
  for (float *next = row, *end = row + count; (next = std::find_if(next, end, is_kept)) != end;
       ++next) {
    row[ids.size()] = *next;
    ids.push_back(next - row);
  }
}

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

// The index at which the running sum of the probabilities that reach `floor` passes `uniform` times
// their total. If rounding lets none pass, it is the last of them.
int64_t draw(const Isa& isa, const float* probabilities, int64_t count, float floor,
             double uniform) {
  const auto block_sum = [&](int64_t first) {
    return isa.sum_at_least(probabilities + first, std::min(kDrawBlock, count - first), floor);
  };
  double total = 0, passed = 0;
  for (int64_t first = 0; first < count; first += kDrawBlock) total += block_sum(first);
  int64_t first = 0;
  for (; first + kDrawBlock < count; first += kDrawBlock) {
    const double next = passed + block_sum(first);
    if (next > uniform * total || next == total) break;
    passed = next;
  }
  int64_t chosen = first;
  for (int64_t i = first; i < std::min(first + kDrawBlock, count); ++i) {
    if (probabilities[i] < floor || probabilities[i] == 0) continue;
    chosen = i;
    if ((passed += probabilities[i]) > uniform * total) break;
  }
  return chosen;
}

}  // namespace

int64_t sample(Pointer logits, int64_t count, const Sampling& settings, double uniform) {
  const Isa& isa = active_isa();
  thread_local Scratch scratch;
  float* row = scratch.reserve(padded(count));
  isa.widen(logits, row, count);
  int64_t best = isa.argmax(row, count);
  if (best < 0 || !std::isfinite(row[best])) return -1;
  if (!(settings.temperature > 0)) return best;

  // After min_p or top_k, few tokens are left for the rest of the work.
  thread_local std::vector<int64_t> kept_ids;
  kept_ids.clear();
  const float peak = row[best];
  if (const float floor = logit_floor(row, count, peak, settings); floor > -INFINITY) {
    keep_at_least(row, count, std::min(floor, peak), kept_ids);
    count = kept_ids.size(), best = isa.argmax(row, count);
  }
  // With a scale of zero, a barred token's -inf would become NaN.
  const float scale = 1 / float(std::clamp<double>(settings.temperature, FLT_MIN, 1e30));
  const float top_p = settings.top_p;
  for (int64_t i = 0; i < count; ++i) row[i] = (row[i] - peak) * scale;
  isa.softmax(row, count);
  const float floor = top_p < 1 ? nucleus_floor(isa, row, count, row[best], top_p) : 0;
  const int64_t chosen = draw(isa, row, count, floor, uniform);
  return kept_ids.empty() ? chosen : kept_ids[chosen];
}

}  // namespace ctx2lora::cpu
