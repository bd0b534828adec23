// Computes the formulas of elementwise.h: RMSNorm, the gated activations, and the weighted sum of a
// token's experts.
#include "cpu/ops/elementwise.h"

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

void gated(Activation activation, Pointer gate, Pointer up, Pointer out, int64_t width) {
  const Isa& isa = active_isa();
  thread_local Scratch scratch;
  float* values = scratch.reserve(2 * padded(width));
  prefetch_for_writing(out, width);
  isa.widen(gate, values, width);
  isa.widen(up, values + padded(width), width);
  isa.gated(activation, values, values + padded(width), width);
  isa.narrow(values, out, width);
}

void gated(Activation activation, Matrix gate, Matrix up, Matrix out, int64_t rows, int64_t width,
           const Threads& threads) {
  threads.for_each(rows, width, [&](int64_t row) {
    gated(activation, gate.row(row), up.row(row), out.row(row), width);
  });
}

void gated(ClampedGate rule, Matrix gate_up, Matrix out, int64_t rows, int64_t width,
           const Threads& threads) {
  const Isa& isa = active_isa();
  threads.for_each(rows, 2 * width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* gate = scratch.reserve(4 * padded(width));
    float *up = gate + padded(width), *both = up + padded(width);
    std::fill(both + 2 * width, both + 2 * padded(width), 0.0f);
    isa.widen(gate_up.row(row), both, 2 * width);
    for (int64_t i = 0; i < padded(width); ++i) gate[i] = both[2 * i], up[i] = both[2 * i + 1];
    isa.clamped_gate(rule, gate, up, width);
    isa.narrow(gate, out.row(row), width);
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

}  // namespace ctx2lora::cpu
