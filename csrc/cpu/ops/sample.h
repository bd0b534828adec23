// Choosing the next token. `sampling.py` has the definition.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

// -1 if a logit is NaN, or the largest is not finite.
int64_t sample(Pointer logits, int64_t count, float temperature, float top_p, double uniform);

}  // namespace ctx2lora::cpu
