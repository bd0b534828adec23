// Computes the formulas of rows.h.
#include "cpu/training/rows.h"

#include <cstring>

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

float* widened_logits(const CrossEntropy& call, int64_t row) {
  thread_local Scratch scratch;
  float* values = scratch.reserve(padded(call.width));
  active_isa().widen(call.logits.row(row), values, call.width);
  return values;
}

}  // namespace

void rms_norm_gradient(Matrix grad, Matrix x, const Norm& norm, Matrix out, int64_t rows,
                       int64_t width, const Threads& threads) {
  const Isa& isa = active_isa();
  thread_local Scratch gain_scratch;
  const float* gain = norm_gain(norm, gain_scratch.reserve(padded(width)), width);
  threads.for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(2 * padded(width));
    isa.widen(grad.row(row), values, width);
    isa.widen(x.row(row), values + padded(width), width);
    isa.rms_norm_gradient(values, values + padded(width), gain, width, norm.epsilon);
    isa.narrow(values, out.row(row), width);
  });
}

void cross_entropy(const CrossEntropy& call, float* losses, const Threads& threads) {
  threads.for_each(call.rows, call.width, [&](int64_t row) {
    losses[row] = 0;
    if (call.targets[row] < 0) return;
    float* values = widened_logits(call, row);
    const float chosen = values[call.targets[row]];
    losses[row] = active_isa().softmax(values, call.width) - chosen;
  });
}

void cross_entropy_gradient(const CrossEntropy& call, const float* grad, Matrix out,
                            const Threads& threads) {
  threads.for_each(call.rows, call.width, [&](int64_t row) {
    if (call.targets[row] < 0) {
      std::memset(out.row(row).address, 0, call.width * element_size(out.data.dtype));
      return;
    }
    float* values = widened_logits(call, row);
    active_isa().softmax(values, call.width);
    values[call.targets[row]] -= 1;
    const float factor = grad[row];
    for (int64_t i = 0; i < call.width; ++i) values[i] *= factor;
    active_isa().narrow(values, out.row(row), call.width);
  });
}

}  // namespace ctx2lora::cpu
