// The vectorised loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include <cstdint>

#include "matrix.h"
#include "prefetcher.h"

namespace ctx2lora::cpu {

// The widest vector of any instruction set, in floats.
constexpr int64_t kMaxLanes = 16;

// c[m, n] += x[m, k] times a weight. Rows of x are zero-padded, and rows of c have room, up to a
// multiple of kMaxLanes. The weight is the user's memory and has no padding.
struct Gemm {
  const float* x;
  int64_t x_stride;
  Matrix weight;
  float* c;
  int64_t c_stride;
  int64_t m, n, k;
  Prefetcher* afterwards = nullptr;  // stepped whenever memory would otherwise be idle
};

struct Isa {
  const char* name;
  void (*gemm_nk)(const Gemm&);  // the weight is [n, k]
  void (*gemm_kn)(const Gemm&);  // the weight is [k, n]
  // Fills `to` with zeros from `count` up to a multiple of kMaxLanes.
  void (*widen)(Pointer from, float* to, int64_t count);
  void (*narrow)(const float* from, Pointer to, int64_t count);
  // These work in place, on rows with room up to a multiple of kMaxLanes.
  void (*softmax)(float* row, int64_t count);  // all zeros if every value is -inf
  void (*sigmoid)(float* row, int64_t count);
  void (*swiglu)(float* gate, const float* up, int64_t count);
  void (*rms_norm)(float* row, const float* weight, int64_t count, float epsilon);
  // The products without widening, where the processor has them. The weight is bf16, k is even, and
  // each float of x holds the bits of two bf16 values. Subnormal numbers count as zero.
  void (*paired_nk)(const Gemm&) = nullptr;
  void (*paired_kn)(const Gemm&) = nullptr;
};

extern const Isa kPortable;
#ifdef __x86_64__
extern const Isa kAvx2;
extern const Isa kAvx512;
extern const Isa kAvx512Bf16;
#endif

// The best that this processor runs, unless CTX2LORA_CPU_ISA names another that it runs.
const Isa& active_isa();

}  // namespace ctx2lora::cpu
