// The vectorised loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/paged_cache.h"
#include "cpu/runtime/prefetcher.h"
#include "cpu/runtime/quant_weight.h"
#include "cpu/runtime/tuning.h"

namespace ctx2lora::cpu {

// The widest vector of any instruction set, in floats.
constexpr int64_t kMaxLanes = 16, kMaxStep = 2 * kMaxLanes;
constexpr int64_t kBf16TileRows = 16;  // in a tile of x, as the matrix unit needs

// One vector more than needed, so that rows of 4 KB do not all fall into one cache set.
constexpr int64_t padded(int64_t count) { return round_up(count, kMaxLanes) + kMaxLanes; }

enum class Activation { kSilu, kGeluTanh };

// c[m, n] += x[m, k] times a weight. Rows of x are zero-padded, and rows of c have room, up to a
// multiple of kMaxLanes. The weight is the user's memory and has no padding.
struct Gemm {
  const float* x;
  int64_t x_stride;
  Matrix weight;
  float* c;
  int64_t c_stride;
  int64_t m, n, k;
  float* scratch = nullptr;                 // `gemm_scratch` floats, for gemm_nk and bf16_dot_nk
  Prefetcher* factor_prefetcher = nullptr;  // stepped whenever memory would otherwise be idle
  // The width of the weight of which these n outputs are a strip. Kernels differ in their order of
  // sums, so they are chosen by this: n changes with the number of threads.
  int64_t full_n = n;
};

constexpr int64_t gemm_scratch(int64_t m, int64_t k) {
  return round_up(m, kTileVectors * kMaxLanes) * (k + kMaxStep);
}

// The same with a packed weight and up to kMaxBlockRows rows. x has the weight's columns, in their
// order and with zeros for their padding.
struct QuantGemm {
  const float* x;
  int64_t x_stride;
  const float* x_sums;      // [m, groups], for exact products with offsets
  const Int8Block* x_int8;  // [blocks, m], for the integer products
  QuantWeight weight;
  float* c;
  int64_t c_stride;
  int64_t m, n;
  Prefetcher* factor_prefetcher;

  QuantGemm below(int64_t rows) const {
    QuantGemm rest = *this;
    if ((rest.m -= rows) <= 0) return rest;
    rest.x += rows * x_stride, rest.c += rows * c_stride;
    if (x_sums) rest.x_sums += rows * weight.groups();
    return rest;
  }
};

using QuantGemmKernel = void (*)(const QuantGemm&);

struct Isa {
  const char* name;
  void (*gemm_nk)(const Gemm&);     // the weight is [n, k]
  void (*gemm_kn)(const Gemm&);     // the weight is [k, n]
  void (*small_k_nk)(const Gemm&);  // for a small k. It may read its rows up to their stride
  // Fills `to` with zeros from `count` up to a multiple of kMaxLanes.
  void (*widen)(Pointer from, float* to, int64_t count);
  void (*narrow)(const float* from, Pointer to, int64_t count);
  // These work in place, on rows with room up to a multiple of kMaxLanes.
  // Returns the log of the sum of the exponentials. All zeros if every value is -inf.
  float (*softmax)(float* row, int64_t count);
  int64_t (*argmax)(float* row, int64_t count);  // the first, or -1 if a value is NaN
  float (*sum_at_least)(const float* row, int64_t count, float least);  // padded with zeros
  void (*sigmoid)(float* row, int64_t count);
  void (*softcap)(float* row, int64_t count, float cap);
  void (*gated)(Activation, float* gate, const float* up, int64_t count);
  void (*add_scaled)(float* sum, Pointer term, float scale, int64_t count);
  void (*rms_norm)(float* row, const float* weight, int64_t count, float epsilon);
  void (*rotate)(float* row, const float* cos_sin, int64_t half);
  // One token on up to kDecodeKeys keys that it sees. Scratch: that many, padded, for each query.
  void (*decode_attention)(const AttentionTile&);
  // Up to kMaxPrefillQueries queries on all their keys; it gives no `log_sums`. Scratch: two rows
  // for each of that many queries, and for each of kPrefillKeys keys.
  void (*prefill_attention)(const AttentionTile&);
  QuantGemmKernel quant_nk;
  void (*dequantize_tile)(const QuantWeight&,
                          float* to);  // the first, as [columns, kQuantTileRows]
  void (*quantize_row)(const float* x, int64_t blocks, Int8Block* to, int64_t stride);
  QuantGemmKernel int8_nk;
  // The products without widening, where the processor has them. The weight is bf16, k is even, and
  // each float of x holds the bits of two bf16 values. Subnormal numbers count as zero.
  void (*bf16_dot_nk)(const Gemm&) = nullptr;  // the weight's stride is even too
  void (*bf16_dot_kn)(const Gemm&) = nullptr;
  QuantGemmKernel quant_bf16_dot_nk = nullptr;  // a pair is columns 0 and 2, or 1 and 3, of four
  // The same for up to kMaxBlockRows rows, where x has room for whole tiles. `bf16_tiled_nk` takes
  // x as `transpose_rows` leaves it, with any k. The others, on the matrix unit, take rows of
  // pairs.
  void (*transpose_rows)(const Pointer* rows, int64_t count, int64_t k, float* to) = nullptr;
  void (*bf16_tiled_nk)(const Gemm&) = nullptr;
  void (*amx_kn)(const Gemm&) = nullptr;
  QuantGemmKernel amx_quant_nk = nullptr;
};

extern const Isa kPortable;
#ifdef __x86_64__
extern const Isa kAvx2;
extern const Isa kAvx512;
extern const Isa kAvx512Bf16;
extern const Isa kAmx;
extern const QuantGemmKernel kVnniInt8Nk;
#endif

// The best that this processor runs, unless CTX2LORA_CPU_ISA names another that it runs.
const Isa& active_isa();

}  // namespace ctx2lora::cpu
