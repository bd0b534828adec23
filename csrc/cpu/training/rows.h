// The ops of a training step that work on one token's row at a time. Each computes in fp32, and
// none stores an fp32 copy of its input.
#pragma once

#include "cpu/ops/elementwise.h"

namespace ctx2lora::cpu {

// The gradient of `rms_norm` to its input.
void rms_norm_gradient(Matrix grad, Matrix x, const Norm& norm, Matrix out, int64_t rows,
                       int64_t width, const Threads& threads);

struct CrossEntropy {
  Matrix logits;
  const int64_t* targets;  // each is below `width`; a row with a negative one has no loss
  int64_t rows, width;
};

// losses[row] = logsumexp(logits[row]) - logits[row, target]
void cross_entropy(const CrossEntropy& call, float* losses, const Threads& threads);

// out[row] = grad[row] * (softmax(logits[row]) - one_hot(target))
void cross_entropy_gradient(const CrossEntropy& call, const float* grad, Matrix out,
                            const Threads& threads);

}  // namespace ctx2lora::cpu
