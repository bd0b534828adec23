// The int8 product with VNNI's dot product of bytes. It is no instruction set of its own: where the
// processor has VNNI, it replaces `int8_nk` in every AVX-512 table.
#ifdef __x86_64__
#include "cpu/simd/isa/target.h"

#define CTX2LORA_LANES 16
#define CTX2LORA_AVX512
#define CTX2LORA_VNNI

namespace ctx2lora::cpu {
namespace {
CTX2LORA_BEGIN_TARGET("avx512vnni,avx512bw,avx512f,avx2,fma,f16c")
// clang-format off
#include "cpu/simd/vector.inc"
#include "cpu/simd/dequant.inc"
#include "cpu/simd/gemm_int8.inc"
// clang-format on
CTX2LORA_END_TARGET
}  // namespace

constinit const QuantGemmKernel kVnniInt8Nk = int8_nk;

}  // namespace ctx2lora::cpu
#endif
