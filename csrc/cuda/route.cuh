// MoE routing for small batches. `moe/routing.py` has the reference. Experts are ranked by "keys":
// their scores plus the bias, or their logits where those rank alike.
#pragma once

#include "cuda/device.cuh"
#include "route_rule.h"

namespace ctx2lora::cuda {

struct RouteParams {
  const void* logits;
  int64_t logits_row_stride;
  const float* bias;  // may be null
  float* weights;
  int64_t* ids;
  RouteRule rule;
};

// A NaN key becomes -inf, which frees NaN to mark the keys that are chosen already or excluded.
__device__ inline float lowest_if_nan(float key) { return key == key ? key : -INFINITY; }

// Returns the lowest index that has the highest key, and marks that key as chosen. Each lane
// touches only the keys at its index modulo kWarp, so no barrier is needed.
__device__ inline int take_best(float* keys, int count) {
  float best = -INFINITY;
  int index = kMaxExperts;
  for (int i = threadIdx.x; i < count; i += kWarp) {
    if (keys[i] > best || (keys[i] == best && i < index)) best = keys[i], index = i;
  }
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    const float other = __shfl_xor_sync(kAllLanes, best, gap);
    const int other_index = __shfl_xor_sync(kAllLanes, index, gap);
    if (other > best || (other == best && other_index < index)) best = other, index = other_index;
  }
  if (index % kWarp == static_cast<int>(threadIdx.x)) keys[index] = NAN;
  return index;
}

// Excludes the experts that are not in one of the `top_groups` best groups.
__device__ inline void mask_other_groups(const RouteRule& rule, float* keys) {
  __shared__ float group_keys[kMaxExperts];
  const int size = rule.experts / rule.groups;
  for (int group = threadIdx.x; group < rule.groups; group += kWarp) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = fmaxf(second, fminf(best, keys[e]));
      best = fmaxf(best, keys[e]);
    }
    group_keys[group] = rule.group_by_top2 ? lowest_if_nan(best + second) : best;
  }
  for (int choice = 0; choice < rule.top_groups; ++choice) take_best(group_keys, rule.groups);
  __syncwarp();
  for (int e = threadIdx.x; e < rule.experts; e += kWarp) {
    const bool group_was_taken = group_keys[e / size] != group_keys[e / size];
    if (!group_was_taken) keys[e] = NAN;
  }
}

// ids = top_k(scores + bias) and weights = scale * scores[ids], where the scores are the softmax or
// the sigmoid of the logits. logits is [tokens, experts], and ids and weights are [tokens, k].
//
// Grid: (tokens). A block is one warp.
template <class T>
__global__ void __launch_bounds__(kWarp) route_kernel(const __grid_constant__ RouteParams p) {
  __shared__ float scores[kMaxExperts], keys[kMaxExperts];
  const RouteRule& rule = p.rule;
  const int lane = threadIdx.x;
  const int64_t token = blockIdx.x;
  const T* logits = static_cast<const T*>(p.logits) + token * p.logits_row_stride;

  float peak = -INFINITY, total = 0;
  for (int e = lane; e < rule.experts; e += kWarp) {
    keys[e] = static_cast<float>(logits[e]);
    peak = fmaxf(peak, keys[e]);
  }
  if (rule.scoring == Scoring::kSoftmax) {
    peak = warp_max(peak);
    for (int e = lane; e < rule.experts; e += kWarp) total += scores[e] = expf(keys[e] - peak);
    total = warp_sum(total);
  }
  for (int e = lane; e < rule.experts; e += kWarp) {
    scores[e] = rule.scoring == Scoring::kSoftmax   ? scores[e] / total
                : rule.scoring == Scoring::kSigmoid ? 1 / (1 + expf(-keys[e]))
                                                    : keys[e];
    keys[e] = lowest_if_nan(p.bias               ? scores[e] + p.bias[e]
                            : rule.group_by_top2 ? scores[e]
                                                 : keys[e]);
  }
  __syncwarp();
  if (rule.groups > 1) mask_other_groups(rule, keys);

  // Lane i keeps the i-th choice.
  int id = 0;
  for (int choice = 0; choice < rule.k; ++choice) {
    const int best = take_best(keys, rule.experts);
    if (choice == lane) id = best;
  }
  const bool is_chosen = lane < rule.k;
  float weight = is_chosen ? scores[id] : 0;
  if (rule.scoring == Scoring::kTopkSoftmax) {
    const float top = warp_max(is_chosen ? weight : -INFINITY);
    weight = is_chosen ? expf(weight - top) : 0;
    weight /= warp_sum(weight);
  }
  if (rule.renormalize) weight /= warp_sum(weight) + 1e-20f;
  if (!is_chosen) return;
  p.weights[token * rule.k + lane] = weight * rule.scale;
  p.ids[token * rule.k + lane] = id;
}

template <class T>
void launch_route(const RouteParams& p, int64_t tokens, cudaStream_t stream) {
  if (tokens > 0) launch(route_kernel<T>, dim3(tokens), kWarp, stream, p);
}

}  // namespace ctx2lora::cuda
