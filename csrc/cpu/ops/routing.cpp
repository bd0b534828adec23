// Computes the routing of routing.h. Experts are ranked by "keys": their scores plus the bias, or
// their logits where those rank alike, since scores can round into ties.
#include "cpu/ops/routing.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {
namespace {

float lowest_if_nan(float value) { return std::isnan(value) ? -INFINITY : value; }

// Keeps the `capacity` highest keys that it is offered, best first. The first offer wins a tie.
class TopK {
 public:
  explicit TopK(int capacity) : capacity_(capacity) {}

  void offer(float key, int32_t id) {
    if (size_ == capacity_ && key <= keys_[size_ - 1]) return;
    int index = size_ < capacity_ ? size_++ : size_ - 1;
    for (; index > 0 && key > keys_[index - 1]; --index) {
      keys_[index] = keys_[index - 1], ids[index] = ids[index - 1];
    }
    keys_[index] = key, ids[index] = id;
  }

  int32_t ids[kMaxExperts];

 private:
  float keys_[kMaxExperts];
  int capacity_, size_ = 0;
};

float group_key(const float* keys, int size, bool top2) {
  float best = -INFINITY, second = -INFINITY;
  for (int i = 0; i < size; ++i) {
    second = std::max(second, std::min(best, keys[i]));
    best = std::max(best, keys[i]);
  }
  return top2 ? lowest_if_nan(best + second) : best;
}

// A row that is all -inf has no softmax. It gets NaN, as in PyTorch and on the other back ends.
void softmax_or_nan(const Isa& isa, float* row, int count) {
  if (isa.softmax(row, count) == -INFINITY) std::fill_n(row, count, NAN);
}

}  // namespace

void route_token(const RouteRule& rule, Pointer logits, const float* bias, float* weights,
                 int64_t* ids) {
  const Isa& isa = active_isa();
  float scores[kMaxExperts], keys[kMaxExperts];
  isa.widen(logits, keys, rule.experts);
  std::copy_n(keys, round_up(rule.experts, kMaxLanes), scores);
  if (rule.scoring == Scoring::kSoftmax) softmax_or_nan(isa, scores, rule.experts);
  if (rule.scoring == Scoring::kSigmoid) isa.sigmoid(scores, rule.experts);
  if (bias || rule.group_by_top2) {
    for (int e = 0; e < rule.experts; ++e) keys[e] = scores[e] + (bias ? bias[e] : 0);
  }
  for (int e = 0; e < rule.experts; ++e) keys[e] = lowest_if_nan(keys[e]);

  const int size = rule.experts / rule.groups;
  TopK groups(rule.top_groups), experts(rule.k);
  for (int g = 0; g < rule.groups; ++g) {
    groups.offer(rule.groups == 1 ? 0 : group_key(keys + g * size, size, rule.group_by_top2), g);
  }
  std::sort(groups.ids, groups.ids + rule.top_groups);
  for (int g = 0; g < rule.top_groups; ++g) {
    const int first = groups.ids[g] * size;
    for (int e = first; e < first + size; ++e) experts.offer(keys[e], e);
  }

  float chosen[kMaxTopK], total = 0;
  for (int i = 0; i < rule.k; ++i) chosen[i] = scores[ids[i] = experts.ids[i]];
  if (rule.scoring == Scoring::kTopkSoftmax) softmax_or_nan(isa, chosen, rule.k);
  for (int i = 0; i < rule.k; ++i) total += chosen[i];
  const float divisor = rule.renormalize ? total + 1e-20f : 1;
  for (int i = 0; i < rule.k; ++i) weights[i] = chosen[i] / divisor * rule.scale;
}

void sort_by_expert(const int64_t* ids, int32_t pairs, int32_t experts, int32_t* order,
                    int32_t* counts, int32_t* offsets) {
  const auto bucket = [&](int32_t pair) {
    return ids[pair] >= 0 && ids[pair] < experts ? ids[pair] : experts;
  };
  std::vector<int32_t> next(experts + 1, 0);
  for (int32_t pair = 0; pair < pairs; ++pair) ++next[bucket(pair)];
  std::copy_n(next.data(), experts, counts);
  offsets[0] = 0;
  for (int32_t e = 0; e < experts; ++e) offsets[e + 1] = offsets[e] + counts[e];
  std::copy_n(offsets, experts + 1, next.data());
  for (int32_t pair = 0; pair < pairs; ++pair) order[next[bucket(pair)]++] = pair;
}

}  // namespace ctx2lora::cpu
