// `avx512_bf16`, for AMD's processors that have it: AVX-512, with products and prefill attention
// that multiply bf16 by bf16 without widening, at twice the fp32 rate.
#ifdef __x86_64__
#include "cpu/simd/isa/target.h"

#define CTX2LORA_LANES 16
#define CTX2LORA_AVX512
#define CTX2LORA_AVX512_BF16

namespace ctx2lora::cpu {
namespace {
CTX2LORA_BEGIN_TARGET("avx512bf16,avx512bw,avx512f,avx2,fma,f16c")
// clang-format off
#include "cpu/simd/vector.inc"
#include "cpu/simd/vector_math.inc"
#include "cpu/simd/gemm_f32.inc"
#include "cpu/simd/bf16_dot.inc"
#include "cpu/simd/bf16_tiles.inc"
#include "cpu/simd/gemm_bf16_dot.inc"
#include "cpu/simd/dequant.inc"
#include "cpu/simd/quant_tiles.inc"
#include "cpu/simd/gemm_quant.inc"
#include "cpu/simd/gemm_quant_bf16_dot.inc"
#include "cpu/simd/attention_prefill.inc"
// clang-format on
CTX2LORA_END_TARGET
}  // namespace

const Isa kAvx512Bf16 = [] {
  Isa isa = kAvx512;
  isa.name = "avx512_bf16", isa.bf16_dot_nk = bf16_dot_nk, isa.bf16_dot_kn = bf16_dot_kn;
  isa.transpose_rows = transpose_rows, isa.slice_tiles = slice_tiles,
  isa.bf16_tiled_nk = bf16_dot_tiled_nk;
  isa.quant_bf16_tiles_nk = quant_bf16_tiles_nk;
  isa.quant_bf16_panel_nk = quant_panel_nk<Bf16Pair>;
  isa.bf16_prefill_attention = prefill_attention_as<Bf16Pair, BFloat16>;
  return isa;
}();

}  // namespace ctx2lora::cpu
#endif
