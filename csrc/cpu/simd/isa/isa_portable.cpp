// `portable`: all loops, with the compiler's generic vectors, for any processor.
#include "cpu/simd/isa/target.h"

// The tests also build this with 16, to check AVX-512's tile shapes on any processor.
#ifndef CTX2LORA_LANES
#define CTX2LORA_LANES 4
#endif

namespace ctx2lora::cpu {
namespace {
#include "cpu/simd/isa/loops.inc"
}  // namespace

const Isa kPortable = make_isa("portable");

}  // namespace ctx2lora::cpu
