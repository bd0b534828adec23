#include "target.h"

#define CTX2LORA_LANES 4

namespace ctx2lora::cpu {
namespace {
#include "loops.inc"
}  // namespace

const Isa kPortable = make_isa("portable");

}  // namespace ctx2lora::cpu
