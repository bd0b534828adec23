// `avx2`: all loops, with vectors of 8 floats.
#ifdef __x86_64__
#include "cpu/simd/isa/target.h"

#define CTX2LORA_LANES 8
#define CTX2LORA_AVX2

namespace ctx2lora::cpu {
namespace {
CTX2LORA_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/simd/isa/loops.inc"
CTX2LORA_END_TARGET
}  // namespace

const Isa kAvx2 = make_isa("avx2");

}  // namespace ctx2lora::cpu
#endif
