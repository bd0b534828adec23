// Samples one token from a row of `count` logits. `layers/sampling.py` has the reference.
//
//   p  = softmax(logits / temperature), with zeros outside the top_p nucleus
//   id = the first index at which the running sum of p exceeds uniform * sum(p)
//
// A temperature of 0 gives the argmax.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

// Returns -1 if a logit is NaN, or if the largest is not finite.
int64_t sample(Pointer logits, int64_t count, float temperature, float top_p, double uniform);

}  // namespace ctx2lora::cpu
