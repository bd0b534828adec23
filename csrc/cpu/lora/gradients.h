// The gradients of LoRA's factors. `lora/factor_gradients.py` has the formulas, and
// `lora/trainable.py` the layout of the result.
#pragma once

#include <vector>

#include "cpu/ops/linear.h"

namespace ctx2lora::cpu {

struct GradientCall {
  Matrix x, grad;  // [tokens, in] and [tokens, out]
  int64_t tokens, in, out, slots, experts;
  LoraPool pool;
  const int64_t* offsets;  // of each slot's gradients in `result`; negative if it is frozen
  float* result;
  int64_t size;
};

// A row's `slot` holds its group, slot * experts + expert, and the rows are sorted by that. The
// caller must have checked their indices. Throws if an entry or an offset is out of bounds.
void factor_gradients(const GradientCall& call, const std::vector<Row>& rows,
                      const Threads& threads);

}  // namespace ctx2lora::cpu
