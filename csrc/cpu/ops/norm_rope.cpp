// Computes the formulas of norm_rope.h: RMSNorm, the gated activation, the weighted sum of a
// token's experts, and the rotary embedding.
#include "cpu/ops/norm_rope.h"

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {

const float* norm_gain(const Norm& norm, float* gain, int64_t width) {
  if (norm.weight) {
    active_isa().widen(norm.weight, gain, width);
  } else {
    std::fill_n(gain, round_up(width, kMaxLanes), 1.0f);
  }
  if (norm.offset != 0) {
    for (int64_t i = 0; i < width; ++i) gain[i] += norm.offset;
  }
  return gain;
}

void rms_norm(Matrix x, const Norm& norm, Matrix out, int64_t rows, int64_t width,
              const Threads& threads) {
  const Isa& isa = active_isa();
  thread_local Scratch gain_scratch;
  const float* gain = norm_gain(norm, gain_scratch.reserve(padded(width)), width);
  threads.for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(padded(width));
    isa.widen(x.row(row), values, width);
    isa.rms_norm(values, gain, width, norm.epsilon);
    isa.narrow(values, out.row(row), width);
  });
}

void gated(Activation activation, Matrix gate, Matrix up, Matrix out, int64_t rows, int64_t width,
           const Threads& threads) {
  const Isa& isa = active_isa();
  threads.for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(2 * padded(width));
    prefetch_for_writing(out.row(row), width);
    isa.widen(gate.row(row), values, width);
    isa.widen(up.row(row), values + padded(width), width);
    isa.gated(activation, values, values + padded(width), width);
    isa.narrow(values, out.row(row), width);
  });
}

void sum_choices(Matrix outputs, const int64_t* topk_ids, const float* topk_weights, int64_t k,
                 int64_t experts, Pointer out, int64_t width) {
  const Isa& isa = active_isa();
  thread_local Scratch scratch;
  float* sum = scratch.reserve(padded(width));
  std::fill_n(sum, padded(width), 0.0f);
  for (int64_t choice = 0; choice < k; ++choice) {
    if (topk_ids[choice] < 0 || topk_ids[choice] >= experts) continue;
    isa.add_scaled(sum, outputs.row(choice), topk_weights[choice], width);
  }
  isa.narrow(sum, out, width);
}

void rotary(const Heads& x, const CosSin& cos_sin, const Heads& out, const Threads& threads) {
  const int64_t width = x.width, half = width / 2, stride = padded(width);
  const Isa& isa = active_isa();
  threads.for_each(x.rows * x.tokens, x.heads * width, [&](int64_t task) {
    const int64_t row = task / x.tokens, token = task % x.tokens;
    thread_local Scratch scratch;
    float* c = scratch.reserve(3 * stride);
    float *s = c + stride, *values = s + stride;
    isa.widen(cos_sin.cos.row(task % cos_sin.count), c, width);
    isa.widen(cos_sin.sin.row(task % cos_sin.count), s, width);
    for (int64_t head = 0; head < x.heads; ++head) {
      isa.widen(x.at(row, head, token).data, values, width);
      for (int64_t i = 0, j = half; i < half; ++i, ++j) {
        const float first = values[i], second = values[j];
        values[i] = first * c[i] - second * s[i];
        values[j] = second * c[j] + first * s[j];
      }
      isa.narrow(values, out.at(row, head, token).data, width);
    }
  });
}

}  // namespace ctx2lora::cpu
