// `amx`, for Xeons from Sapphire Rapids on: AVX-512, with bf16 base products on the AMX unit.
// Attention, the adapters' B, and fp16 and fp32 weights run as with `avx512`.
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
#include "cpu/simd/dequant.inc"
#include "cpu/simd/bf16_tiles.inc"
#include "cpu/simd/amx.inc"
#include "cpu/simd/gemm_amx.inc"
// clang-format on
CTX2LORA_END_TARGET
}  // namespace

const Isa kAmx = [] {
  Isa isa = kAvx512;
  isa.name = "amx", isa.transpose_rows = transpose_rows, isa.slice_tiles = slice_tiles;
  isa.bf16_tiled_nk = amx_nk, isa.amx_kn = amx_kn, isa.amx_quant_nk = amx_quant_nk;
  return isa;
}();

}  // namespace ctx2lora::cpu
#endif
