// LoRA for decode, where each token may have another adapter. It updates finished base products in
// place, for up to kMaxProjections projections that share x:
//
//   out[token] = gain * (out[token] + scale * B A x[token]) + bias
//
// x is [tokens, inputs] and out is [tokens, width]. A [rank, inputs], B (stored as [rank, width]),
// the scale, the gain and the bias come from the token's slot in the pool.
//
// Low ranks take one launch, `lora_fused`. Higher ones take `lora_shrink` and then `lora_expand`.
// Grids depend on shapes alone, so a captured graph replays with other adapters.
#pragma once

#include <algorithm>

#include "cuda/device.cuh"
#include "lora_table.h"

namespace ctx2lora::cuda {

constexpr int kMaxProjections = 4;
constexpr int kMaxSplits = 8;
constexpr int kLoraWarps = 8;
constexpr int kRanksPerWarp = 2;  // they share each load of x
constexpr int kRankBlock = kLoraWarps * kRanksPerWarp;
// Loads are issued in batches before their first use. Past the end, a batch loads its first element
// again, since a branch between the loads would make each wait for the one before.
constexpr int kShrinkBatch = 4, kExpandBatch = 8;
constexpr int64_t kTargetBlocks = 256;  // about two for each multiprocessor of a large GPU
// Without this bound, ptxas aims at more resident blocks, and saves registers by breaking up the
// batches.
constexpr int kResidentBlocks = 2;

// x, the outputs and the pool have one dtype.
struct LoraParams {
  const void* x;
  int64_t x_row_stride, num_inputs, num_tokens, tokens_per_row;
  const int32_t* ids;  // [num_tokens / tokens_per_row], the slot of each row of the batch
  const void* factors;
  int64_t pool_size;
  const LoraEntry* entries;  // slot 0's entry for the first projection
  int64_t num_slots, entry_slot_stride;
  int num_projections;
  void* outs[kMaxProjections];
  int64_t out_row_strides[kMaxProjections], widths[kMaxProjections];
  float* partial;  // [tokens, projections, kMaxSplits, kMaxRank]; null for the fused kernel
  int num_splits;
};

// One block's token (blockIdx.x) and projection (blockIdx.z). A load moves kCount elements: 16
// bytes if everything is aligned, and otherwise one element.
template <class T, int kCount>
class LoraBlock {
 public:
  using Vector = Packet<T, kCount>;
  static constexpr int kTile = kWarp * kCount;

  const int64_t width;
  LoraEntry entry{0, 0, 0, -1, -1, 0};  // stays empty if the slot or the entry is out of range

  __device__ explicit LoraBlock(const LoraParams& p)
      : width(p.widths[blockIdx.z]),
        p_(p),
        token_(blockIdx.x),
        factors_(static_cast<const T*>(p.factors)) {
    const int32_t slot = p.ids[token_ / p.tokens_per_row];
    if (slot < 0 || slot >= p.num_slots) return;
    const LoraEntry found = p.entries[slot * p.entry_slot_stride + blockIdx.z];
    if (found.fits(p.pool_size, p.num_inputs, width)) entry = found;
  }

  // Writes this warp's share of the kRankBlock ranks of A x from `first_rank` on. The sums cover
  // the tiles of inputs numbered split, split + splits, and so on.
  __device__ void shrink(int first_rank, int split, int splits, float* to) const {
    const int rank = first_rank + threadIdx.x / kWarp * kRanksPerWarp, lane = threadIdx.x % kWarp;
    if (rank >= entry.rank) return;
    const T* x = static_cast<const T*>(p_.x) + token_ * p_.x_row_stride;
    const T* rows[kRanksPerWarp];
    // Past the last rank the first row is read again, which keeps branches out of the loop.
    for (int r = 0; r < kRanksPerWarp; ++r) {
      rows[r] = at(entry.a) + (rank + r < entry.rank ? rank + r : rank) * p_.num_inputs;
    }
    float sums[kRanksPerWarp] = {};
    const int64_t step = splits * kTile;
    for (int64_t first = split * kTile + lane * kCount; first < p_.num_inputs;
         first += kShrinkBatch * step) {
      Vector inputs[kShrinkBatch], factors[kShrinkBatch][kRanksPerWarp];
#pragma unroll
      for (int n = 0; n < kShrinkBatch; ++n) {
        const int64_t k = first + n * step < p_.num_inputs ? first + n * step : first;
        inputs[n] = Vector::load(x + k);
        for (int r = 0; r < kRanksPerWarp; ++r) factors[n][r] = Vector::load(rows[r] + k);
      }
#pragma unroll
      for (int n = 0; n < kShrinkBatch; ++n) {
        for (int r = 0; r < kRanksPerWarp; ++r) {
          float sum = sums[r];
          for (int i = 0; i < kCount; ++i) sum += inputs[n][i] * factors[n][r][i];
          sums[r] = first + n * step < p_.num_inputs ? sum : sums[r];
        }
      }
    }
    for (int r = 0; r < kRanksPerWarp; ++r) {
      const float sum = warp_sum(sums[r]);
      if (lane == 0 && rank + r < entry.rank) to[rank + r] = sum;
    }
  }

  // delta += shrunk[r] * B[r, column : column + kCount], for r = first, first + step, and so on.
  __device__ void expand(const float* shrunk, int first, int step, int64_t column,
                         float (&delta)[kCount]) const {
    for (; first < entry.rank; first += kExpandBatch * step) {
      Vector factors[kExpandBatch];
#pragma unroll
      for (int n = 0; n < kExpandBatch; ++n) {
        const int rank = first + n * step < entry.rank ? first + n * step : first;
        factors[n] = Vector::load(at(entry.b) + rank * width + column);
      }
#pragma unroll
      for (int n = 0; n < kExpandBatch; ++n) {
        const float weight = first + n * step < entry.rank ? shrunk[first + n * step] : 0;
        for (int i = 0; i < kCount; ++i) delta[i] += weight * factors[n][i];
      }
    }
  }

  __device__ void add_to_output(int64_t column, const float (&delta)[kCount]) const {
    T* out =
        static_cast<T*>(p_.outs[blockIdx.z]) + token_ * p_.out_row_strides[blockIdx.z] + column;
    Vector y = Vector::load(out), gain_less_one = {}, bias = {};
    if (entry.gain >= 0) gain_less_one = Vector::load(at(entry.gain) + column);
    if (entry.bias >= 0) bias = Vector::load(at(entry.bias) + column);
    const float scale = static_cast<float>(entry.scale);
    for (int i = 0; i < kCount; ++i) {
      y.values[i] = static_cast<T>((y[i] + scale * delta[i]) * (1 + gain_less_one[i]) + bias[i]);
    }
    y.store(out);
  }

  __device__ float* partial_sums(int split) const {
    return p_.partial +
           ((token_ * p_.num_projections + blockIdx.z) * kMaxSplits + split) * kMaxRank;
  }

 private:
  // The pool aligns its offsets. Rounding keeps a damaged table from causing a misaligned load.
  __device__ const T* at(int64_t offset) const {
    return factors_ + (offset & ~int64_t{kCount - 1});
  }

  const LoraParams& p_;
  const int64_t token_;
  const T* factors_;
};

// out = gain * (out + scale * B A x) + bias, with x [tokens, inputs] and out [tokens, width].
//
// Grid: (tokens, parts of the columns, projections). Each block computes all of A x in shared
// memory, and then each of its warps takes tiles of columns.
template <class T, int kCount>
__global__ void __launch_bounds__(kLoraWarps* kWarp, kResidentBlocks)
    lora_fused(const __grid_constant__ LoraParams p) {
  __shared__ float shrunk[kMaxRank];
  const LoraBlock<T, kCount> block(p);
  if (block.entry.is_empty() || blockIdx.y * block.kTile >= block.width) return;
  for (int rank = 0; rank < block.entry.rank; rank += kRankBlock) block.shrink(rank, 0, 1, shrunk);
  __syncthreads();
  const int64_t first_tile = blockIdx.y + threadIdx.x / kWarp * gridDim.y;
  const int64_t step = int64_t{gridDim.y} * kLoraWarps * block.kTile;
  for (int64_t column = first_tile * block.kTile + threadIdx.x % kWarp * kCount;
       column < block.width; column += step) {
    float delta[kCount] = {};
    block.expand(shrunk, 0, 1, column, delta);
    block.add_to_output(column, delta);
  }
}

// partial[token, projection, split] = A x[token], over that split's share of the inputs. x is
// [tokens, inputs], and partial is [tokens, projections, kMaxSplits, kMaxRank] in fp32.
//
// Grid: (tokens, blocks of ranks * splits, projections). If a rank is higher than the hint that
// sized the grid, blocks loop over the rest.
template <class T, int kCount>
__global__ void __launch_bounds__(kLoraWarps* kWarp, kResidentBlocks)
    lora_shrink(const __grid_constant__ LoraParams p) {
  const LoraBlock<T, kCount> block(p);
  const int split = blockIdx.y % p.num_splits, step = gridDim.y / p.num_splits * kRankBlock;
  for (int rank = blockIdx.y / p.num_splits * kRankBlock; rank < block.entry.rank; rank += step) {
    block.shrink(rank, split, p.num_splits, block.partial_sums(split));
  }
}

// out = gain * (out + scale * B shrunk) + bias, where shrunk [rank] is the sum of the splits in
// `partial`, and out is [tokens, width].
//
// Grid: (tokens, tiles of columns, projections). A block's warps share the ranks, and all sums have
// a fixed order.
template <class T, int kCount>
__global__ void __launch_bounds__(kLoraWarps* kWarp, kResidentBlocks)
    lora_expand(const __grid_constant__ LoraParams p) {
  __shared__ float shrunk[kMaxRank];
  __shared__ float partial_sums[kLoraWarps][kCount][kWarp];
  const LoraBlock<T, kCount> block(p);
  if (block.entry.is_empty() || blockIdx.y * block.kTile >= block.width) return;
  for (int rank = threadIdx.x; rank < block.entry.rank; rank += kLoraWarps * kWarp) {
    float sum = 0;
    for (int split = 0; split < p.num_splits; ++split) sum += block.partial_sums(split)[rank];
    shrunk[rank] = sum;
  }
  __syncthreads();
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int64_t column = int64_t{blockIdx.y} * block.kTile + lane * kCount;
  float delta[kCount] = {};
  if (column < block.width) block.expand(shrunk, warp, kLoraWarps, column, delta);
  for (int i = 0; i < kCount; ++i) partial_sums[warp][i][lane] = delta[i];
  __syncthreads();
  if (warp > 0 || column >= block.width) return;
  for (int other = 1; other < kLoraWarps; ++other) {
    for (int i = 0; i < kCount; ++i) delta[i] += partial_sums[other][i][lane];
  }
  block.add_to_output(column, delta);
}

template <class T, int kCount>
void launch_lora_as(LoraParams p, int64_t rank_hint, cudaStream_t stream) {
  constexpr int kThreads = kLoraWarps * kWarp, kTile = kWarp * kCount;
  const int64_t tiles = ceil_div(*std::max_element(p.widths, p.widths + p.num_projections), kTile);
  // With few tokens, each is cut into many parts, so that there are enough blocks to fill the GPU.
  const int64_t parts = std::max<int64_t>(1, kTargetBlocks / (p.num_tokens * p.num_projections));
  const auto grid = [&](int64_t y) { return dim3(p.num_tokens, y, p.num_projections); };
  if (p.partial == nullptr) {
    return launch(lora_fused<T, kCount>, grid(std::min(parts, tiles)), kThreads, stream, p);
  }
  const int64_t rank_blocks = ceil_div(std::clamp<int64_t>(rank_hint, 1, kMaxRank), kRankBlock);
  p.num_splits = std::clamp<int64_t>(std::min(parts / rank_blocks, ceil_div(p.num_inputs, kTile)),
                                     1, kMaxSplits);
  launch(lora_shrink<T, kCount>, grid(rank_blocks * p.num_splits), kThreads, stream, p);
  launch(lora_expand<T, kCount>, grid(tiles), kThreads, stream, p);
}

template <class T>
void launch_lora(const LoraParams& p, int64_t rank_hint, cudaStream_t stream) {
  constexpr int kCount = 16 / sizeof(T);
  const auto aligned = [](const void* address, int64_t stride, int64_t width) {
    return reinterpret_cast<uintptr_t>(address) % 16 == 0 && stride % kCount == 0 &&
           width % kCount == 0;
  };
  bool wide = aligned(p.x, p.x_row_stride, p.num_inputs) && aligned(p.factors, 0, 0);
  for (int i = 0; i < p.num_projections; ++i)
    wide &= aligned(p.outs[i], p.out_row_strides[i], p.widths[i]);
  if (p.num_tokens == 0) return;
  wide ? launch_lora_as<T, kCount>(p, rank_hint, stream)
       : launch_lora_as<T, 1>(p, rank_hint, stream);
}

}  // namespace ctx2lora::cuda
