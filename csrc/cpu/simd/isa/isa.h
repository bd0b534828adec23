// The interface to the SIMD loops. They are written once over a vector type, compiled for each
// instruction set, and reached through the table of functions that `active_isa` returns.
//
// In a name, `nk` means a weight that is stored as [n, k], like nn.Linear's, and `kn` its
// transpose. To "widen" is to convert to fp32, and to "narrow" is to round from fp32.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/paged_cache.h"
#include "cpu/runtime/prefetcher.h"
#include "cpu/runtime/quant_weight.h"
#include "cpu/runtime/tuning.h"

namespace ctx2lora::cpu {

// kMaxLanes is the number of floats in the widest vector of any instruction set.
constexpr int64_t kMaxLanes = 16, kMaxStep = 2 * kMaxLanes;
constexpr int64_t kBf16TileRows = 16;  // rows of x in a tile, as AMX needs; see bf16_tiles.inc

// A stride for scratch rows of `count` floats. It has one vector more than needed, so that rows of
// 4 KB do not all fall into one cache set.
constexpr int64_t padded(int64_t count) { return round_up(count, kMaxLanes) + kMaxLanes; }

// `gated` takes all but the last.
enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid, kSoftcap };

// gpt-oss's activation. `step/program.py` has its formula.
struct ClampedGate {
  float slope, limit;
};

// c[m, n] += x[m, k] @ weight, with m rows (tokens), n outputs and k inputs. Rows of x are padded
// with zeros up to a multiple of kMaxLanes, and rows of c have room up to such a multiple. The
// weight is the user's memory and has no padding.
struct Gemm {
  const float* x;
  int64_t x_stride;
  Matrix weight;
  float* c;
  int64_t c_stride;
  int64_t m, n, k;
  float* scratch = nullptr;  // `gemm_scratch` floats, for gemm_nk and bf16_dot_nk
  // The loops prefetch the LoRA factors through this, and pause to let them be used. May be null.
  FactorPrefetcher* factor_prefetcher = nullptr;
  // The number of outputs of the whole weight, of which this call computes n. Kernels sum in
  // different orders, so they are chosen by this and not by n, which varies with the thread count.
  int64_t full_n = n;
};

constexpr int64_t gemm_scratch(int64_t m, int64_t k) {
  return round_up(m, kTileVectors * kMaxLanes) * (k + kMaxStep);
}

// The same product with a quantised weight, for up to kMaxBlockRows rows. The columns of x are in
// the weight's order, with zeros for its padding. Panels and AMX take x in rows. The products of
// quant_tiles.inc take it in "bands" of kBandRows rows, so that a register tile reads one stream:
//
//   band 0:   | step 0: row 0, row 1, row 2, row 3 | step 1: row 0, row 1, row 2, row 3 | ...
//
// A step is kStepColumns columns. For int8_nk, x is `Int8Block`s: [blocks, x_stride].
struct QuantGemm {
  const float* x;
  int64_t x_stride;     // between rows, or between bands
  int64_t span;         // columns that share a scale; it divides the group and the weight's columns
  const float* x_sums;  // [bands, spans, kBandRows]: each span's sum of x; null without offsets
  int64_t x_sums_stride;
  QuantWeight weight;
  float* c;
  int64_t c_stride;
  int64_t m, n;
  FactorPrefetcher* factor_prefetcher;
};

using QuantGemmKernel = void (*)(const QuantGemm&);

// One token of a short convolution. All rows are padded with zeros.
struct ConvWindow {
  const float* const* inputs;  // a row for each tap, the oldest first
  const float* weights;        // [taps, stride]
  const float* bias;
  int64_t stride, taps, width;
  bool with_silu;
};

// A working copy of one head's state for the gated delta rule, in the layout of recurrent.inc. It
// takes rows * round_up(columns, kMaxLanes) floats.
struct DeltaState {
  float* working;
  int64_t rows, columns;
};

struct DeltaTokens {
  const float *queries, *keys;  // scaled already
  int64_t key_stride;
  float* values;  // padded with zeros. The outputs replace them
  int64_t value_stride;
  const float *decays, *betas;
  int64_t count;
};

struct Isa {
  const char* name;
  void (*gemm_nk)(const Gemm&);
  void (*gemm_kn)(const Gemm&);
  // gemm_nk for a k as small as a LoRA rank. It may read the weight's rows up to their stride.
  void (*small_k_nk)(const Gemm&);
  // Fills `to` with zeros from `count` up to a multiple of kMaxLanes.
  void (*widen)(Pointer from, float* to, int64_t count);
  void (*narrow)(const float* from, Pointer to, int64_t count);
  // The functions from here to `scale_to_length` work in place on one row, which has room up to
  // a multiple of kMaxLanes.

  // Returns the log-sum-exp. If every value is -inf, the row becomes zeros.
  float (*softmax)(float* row, int64_t count);
  // The index of the first maximum, or -1 if a value is NaN.
  int64_t (*argmax)(float* row, int64_t count);
  // The sum of the values that are at least `least`. The row is padded with zeros.
  float (*sum_at_least)(const float* row, int64_t count, float least);
  void (*sigmoid)(float* row, int64_t count);
  void (*softcap)(float* row, int64_t count, float cap);
  void (*gated)(Activation, float* gate, const float* up, int64_t count);
  void (*clamped_gate)(ClampedGate, float* gate, const float* up, int64_t count);
  void (*add_scaled)(float* sum, Pointer term, float scale, int64_t count);
  void (*rms_norm)(float* row, const float* weight, int64_t count, float epsilon);
  // These two turn the gradient of an output into that of the input. Rows are padded with zeros.
  void (*rms_norm_gradient)(float* grad, const float* x, const float* weight, int64_t count,
                            float epsilon);
  void (*softmax_gradient)(float* grad, const float* softmax, int64_t count);
  void (*rotate)(float* row, const float* cos_sin, int64_t half);
  void (*scale_to_length)(float* row, int64_t count, float length);  // the row is padded with zeros
  void (*convolve)(const ConvWindow&, float* out);
  // These copy from and to [rows, columns]. A null `from` stands for zeros.
  void (*load_delta_state)(const DeltaState&, const float* from);
  void (*store_delta_state)(const DeltaState&, float* to);
  void (*delta_rule)(const DeltaState&, const DeltaTokens&);
  // Attention of one token's queries on up to kDecodeKeys keys, all of them visible. The scratch
  // needs padded(kDecodeKeys) floats for each query.
  void (*decode_attention)(const AttentionTile&);
  // Causal attention of up to kMaxPrefillQueries queries on all their keys. The scratch needs
  // 2 * (kMaxPrefillQueries + kPrefillKeys) rows of the tile's stride.
  void (*prefill_attention)(const AttentionTile&);
  // Takes x in fp32.
  QuantGemmKernel quant_tiles_nk, quant_panel_nk;
  // Writes the weight's first tile as floats, [columns, kQuantTileRows].
  void (*dequantize_tile)(const QuantWeight&, float* to);
  // Quantises up to kBandRows rows of x for int8_nk, into `Int8Block`s [blocks, stride]. Both x and
  // the blocks need room for a whole band.
  void (*quantize_band)(const float* x, int64_t x_stride, int64_t rows, int64_t blocks, Int8Rule,
                        Int8Block* to, int64_t stride);
  QuantGemmKernel int8_nk;
  // The rest is null unless the processor has bf16 dot products. x and a float weight are bf16, and
  // each float of `x` holds the bits of a pair of values (see bf16_dot.inc). Subnormal numbers
  // count as zero. The first two need an even k.
  void (*bf16_dot_nk)(const Gemm&) = nullptr;  // the weight's stride must be even too
  void (*bf16_dot_kn)(const Gemm&) = nullptr;
  // In a band, the pairs are columns (0, 2) and (1, 3) of every four.
  QuantGemmKernel quant_bf16_tiles_nk = nullptr, quant_bf16_panel_nk = nullptr;
  // These take up to kMaxBlockRows rows, and x needs room for whole tiles. `bf16_tiled_nk` takes
  // any k, with x as `transpose_rows` writes it. The AMX products take rows of pairs.
  void (*transpose_rows)(const Pointer* rows, int64_t count, int64_t k, float* to) = nullptr;
  void (*slice_tiles)(const float* tiles, int64_t stride, int64_t first, int64_t count,
                      float* to) = nullptr;
  void (*bf16_tiled_nk)(const Gemm&) = nullptr;
  void (*amx_kn)(const Gemm&) = nullptr;
  QuantGemmKernel amx_quant_nk = nullptr;
  // prefill_attention for a cache in bf16 and an even head_dim. The queries come as rows of pairs.
  void (*bf16_prefill_attention)(const AttentionTile&) = nullptr;
};

extern const Isa kPortable;
#ifdef __x86_64__
extern const Isa kAvx2;
extern const Isa kAvx512;
extern const Isa kAvx512Bf16;
extern const Isa kAmx;
extern const QuantGemmKernel kVnniInt8Nk;
#endif

// The fastest instruction set that this processor has, unless CTX2LORA_CPU_ISA names another.
const Isa& active_isa();

}  // namespace ctx2lora::cpu
