// Samples one token from a row of `count` logits. `layers/sampling.py` has the reference.
//
//   p  = softmax(logits / temperature), with zeros for what min_p, top_k and top_p cut off
//   id = the first index at which the running sum of p exceeds uniform * sum(p)
//
// A temperature of 0 gives the argmax.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

// As `Sampling` in layers/sampling.py.
struct Sampling {
  double temperature, min_p, top_k, top_p;
};

// Returns -1 if a logit is NaN, or if the largest is not finite.
int64_t sample(Pointer logits, int64_t count, const Sampling& settings, double uniform);

}  // namespace ctx2lora::cpu
