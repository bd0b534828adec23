// The table that locates each adapter's factors in the pool. `lora/entries.py` writes it.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define CTX2LORA_HOST_DEVICE __host__ __device__
#else
#define CTX2LORA_HOST_DEVICE
#endif

namespace ctx2lora {

constexpr int64_t kMaxRank = 512;

// One adapter on one projection. a, b, gain and bias are offsets into the pool, in elements. For a
// projection of experts, A and B have a leading axis of experts.
struct LoraEntry {
  int64_t rank;
  int64_t a;     // [rank, in]
  int64_t b;     // [rank, out]: transposed, so that loads are contiguous at any rank
  int64_t gain;  // [out]: DoRA's gain on the output, minus one; negative if absent
  int64_t bias;  // [out]; negative if absent
  double scale;

  CTX2LORA_HOST_DEVICE bool is_empty() const { return rank == 0 && gain < 0 && bias < 0; }

  // Whether all its parts lie within the pool, for a projection of this shape.
  CTX2LORA_HOST_DEVICE bool fits(int64_t pool_size, int64_t in, int64_t out,
                                 int64_t experts = 1) const {
    return rank >= 0 && rank <= kMaxRank && a >= 0 && b >= 0 &&
           a <= pool_size - experts * rank * in && b <= pool_size - experts * rank * out &&
           (gain < 0 || gain <= pool_size - out) && (bias < 0 || bias <= pool_size - out);
  }
};

constexpr int64_t kEntryFields = sizeof(LoraEntry) / sizeof(int64_t);

}  // namespace ctx2lora
