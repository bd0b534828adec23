// `avx512`: all loops, with vectors of 16 floats.
#ifdef __x86_64__
#include "cpu/simd/isa/target.h"

#define CTX2LORA_LANES 16
#define CTX2LORA_AVX512

namespace ctx2lora::cpu {
namespace {
CTX2LORA_BEGIN_TARGET("avx512bw,avx512f,avx2,fma,f16c")
#include "cpu/simd/isa/loops.inc"
CTX2LORA_END_TARGET
}  // namespace

const Isa kAvx512 = make_isa("avx512");

}  // namespace ctx2lora::cpu
#endif
