#ifdef __x86_64__
#include "target.h"

#define CTX2LORA_LANES 16
#define CTX2LORA_AVX512

namespace ctx2lora::cpu {
namespace {
CTX2LORA_BEGIN_TARGET("avx512bf16,avx512bw,avx512f,avx2,fma,f16c")
// clang-format off
#include "vector.inc"
#include "unpack.inc"
#include "tiles.inc"
#include "amx.inc"
#include "amx_products.inc"
// clang-format on
CTX2LORA_END_TARGET
}  // namespace

const Isa kAmx = [] {
  Isa isa = kAvx512;
  isa.name = "amx", isa.transpose_rows = transpose_rows;
  isa.tiled_nk = amx_nk, isa.amx_kn = amx_kn, isa.amx_packed_nk = amx_packed_nk;
  return isa;
}();

}  // namespace ctx2lora::cpu
#endif
