// A stable counting sort by expert, in one block. Each warp owns a stretch of the pairs.
#pragma once

#include "cuda/device.cuh"
#include "route_rule.h"

namespace ctx2lora::cuda {

constexpr int kSortWarps = 8;  // their counters fill 32 KB of the 48 that a block gets unasked

struct SortParams {
  const int64_t* ids;
  int32_t *order, *counts, *offsets;
  int32_t pairs, experts;
};

// Walks this warp's pairs in order and counts each into `next`. With kPlace, `next` held the
// positions of the warp's first pairs, and the pairs are written there.
template <bool kPlace>
__device__ void walk_pairs(const SortParams& p, int32_t* next) {
  const int lane = threadIdx.x % kWarp;
  const int64_t stretch = ceil_div(p.pairs, kSortWarps * kWarp) * kWarp,
                first = threadIdx.x / kWarp * stretch;
  for (int64_t start = first; start < first + stretch && start < p.pairs; start += kWarp) {
    const int64_t pair = start + lane;
    int bucket = -1;
    if (pair < p.pairs)
      bucket = p.ids[pair] >= 0 && p.ids[pair] < p.experts ? p.ids[pair] : p.experts;
    const unsigned peers = __match_any_sync(kAllLanes, bucket);
    const int earlier = __popc(peers & ((1u << lane) - 1));
    if (kPlace && bucket >= 0) p.order[next[bucket] + earlier] = pair;
    __syncwarp();
    if (bucket >= 0 && earlier == 0) next[bucket] += __popc(peers);
    __syncwarp();
  }
}

static __global__ void __launch_bounds__(kSortWarps* kWarp)
    sort_kernel(const __grid_constant__ SortParams p) {
  __shared__ int32_t next[kSortWarps][kMaxExperts + 1];
  __shared__ int32_t totals[kSortWarps * kWarp];
  const int thread = threadIdx.x, warp = thread / kWarp, buckets = p.experts + 1;
  for (int bucket = thread % kWarp; bucket < buckets; bucket += kWarp) next[warp][bucket] = 0;
  __syncwarp();
  walk_pairs<false>(p, next[warp]);
  __syncthreads();

  // Each thread turns the counts of a few adjacent buckets into positions.
  const int share = ceil_div(buckets, kSortWarps * kWarp), first = thread * share;
  const int end = first + share < buckets ? first + share : buckets;
  int32_t total = 0, position = 0;
  for (int bucket = first; bucket < end; ++bucket) {
    for (int w = 0; w < kSortWarps; ++w) total += next[w][bucket];
  }
  totals[thread] = total;
  __syncthreads();
  for (int earlier = 0; earlier < thread && first < end; ++earlier) position += totals[earlier];
  for (int bucket = first; bucket < end; ++bucket) {
    const int32_t offset = p.offsets[bucket] = position;
    for (int w = 0; w < kSortWarps; ++w) {
      const int32_t count = next[w][bucket];
      next[w][bucket] = position;
      position += count;
    }
    if (bucket < p.experts) p.counts[bucket] = position - offset;
  }
  __syncthreads();
  walk_pairs<true>(p, next[warp]);
}

inline void launch_sort(const SortParams& p, cudaStream_t stream) {
  launch(sort_kernel, dim3(1), kSortWarps * kWarp, stream, p);
}

}  // namespace ctx2lora::cuda
