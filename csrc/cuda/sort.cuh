// A stable counting sort of (token, choice) pairs by expert. Ids that are no expert's go into one
// more bucket, at the end.
#pragma once

#include "cuda/device.cuh"
#include "route_rule.h"

namespace ctx2lora::cuda {

constexpr int kSortWarps = 8;  // their counters fill 32 KB of a block's default 48 KB

struct SortParams {
  const int64_t* ids;
  int32_t *order, *counts, *offsets;
  int32_t num_pairs, num_experts;
};

// Walks this warp's pairs in order, and increments next[bucket] for each. With kScatter, `next`
// starts as the warp's first position in each bucket, and the pairs are written to `order`.
template <bool kScatter>
__device__ void walk_pairs(const SortParams& p, int32_t* next) {
  const int lane = threadIdx.x % kWarp;
  const int64_t per_warp = ceil_div(p.num_pairs, kSortWarps * kWarp) * kWarp,
                first = threadIdx.x / kWarp * per_warp;
  for (int64_t start = first; start < first + per_warp && start < p.num_pairs; start += kWarp) {
    const int64_t pair = start + lane;
    int bucket = -1;
    if (pair < p.num_pairs)
      bucket = p.ids[pair] >= 0 && p.ids[pair] < p.num_experts ? p.ids[pair] : p.num_experts;
    const unsigned peers = __match_any_sync(kAllLanes, bucket);
    const int peers_before = __popc(peers & ((1u << lane) - 1));
    if (kScatter && bucket >= 0) p.order[next[bucket] + peers_before] = pair;
    __syncwarp();
    if (bucket >= 0 && peers_before == 0) next[bucket] += __popc(peers);
    __syncwarp();
  }
}

// order = stable_argsort(ids), counts = bincount(ids), and offsets is the exclusive cumulative sum
// of counts. ids and order are [pairs], counts is [experts], and offsets is [experts + 1].
//
// Grid: one block. Each warp takes a contiguous range of the pairs, and walks it twice: to count,
// and to scatter.
static __global__ void __launch_bounds__(kSortWarps* kWarp)
    sort_kernel(const __grid_constant__ SortParams p) {
  __shared__ int32_t next[kSortWarps][kMaxExperts + 1];
  __shared__ int32_t totals[kSortWarps * kWarp];
  const int thread = threadIdx.x, warp = thread / kWarp, buckets = p.num_experts + 1;
  for (int bucket = thread % kWarp; bucket < buckets; bucket += kWarp) next[warp][bucket] = 0;
  __syncwarp();
  walk_pairs<false>(p, next[warp]);
  __syncthreads();

  // Each thread turns the counts of a few adjacent buckets into positions.
  const int per_thread = ceil_div(buckets, kSortWarps * kWarp), first = thread * per_thread;
  const int end = first + per_thread < buckets ? first + per_thread : buckets;
  int32_t total = 0, position = 0;
  for (int bucket = first; bucket < end; ++bucket) {
    for (int w = 0; w < kSortWarps; ++w) total += next[w][bucket];
  }
  totals[thread] = total;
  __syncthreads();
  for (int other = 0; other < thread && first < end; ++other) position += totals[other];
  for (int bucket = first; bucket < end; ++bucket) {
    const int32_t offset = p.offsets[bucket] = position;
    for (int w = 0; w < kSortWarps; ++w) {
      const int32_t count = next[w][bucket];
      next[w][bucket] = position;
      position += count;
    }
    if (bucket < p.num_experts) p.counts[bucket] = position - offset;
  }
  __syncthreads();
  walk_pairs<true>(p, next[warp]);
}

inline void launch_sort(const SortParams& p, cudaStream_t stream) {
  launch(sort_kernel, dim3(1), kSortWarps * kWarp, stream, p);
}

}  // namespace ctx2lora::cuda
