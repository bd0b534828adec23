#include "bindings.h"
#include "scratch.h"

namespace ctx2lora::cpu {
namespace {

Tensor rms_norm(Tensor x, Tensor weight, double offset, double epsilon) {
  const int64_t rows = row_count(x, "x"), width = x.size(-1);
  STD_TORCH_CHECK(weight.dim() == 1 && weight.size(0) == width,
                  "the weight must have one element for each feature");
  x = with_contiguous_rows(x), weight = with_contiguous_rows(weight);
  const Tensor out = empty(x.sizes().vec(), x.scalar_type());
  const Matrix from = matrix_of(x, "x"), to = matrix_of(out, "out");
  const Isa& isa = active_isa();

  thread_local Scratch gain_scratch;
  float* gain = gain_scratch.reserve(padded(width));
  isa.widen(floats_of(weight, "weight"), gain, width);
  for (int64_t i = 0; i < width; ++i) gain[i] += static_cast<float>(offset);

  torch_threads().for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(padded(width));
    isa.widen(from.row(row), values, width);
    isa.rms_norm(values, gain, width, epsilon);
    isa.narrow(values, to.row(row), width);
  });
  return out;
}

Tensor swiglu(Tensor gate, Tensor up) {
  STD_TORCH_CHECK(gate.sizes().equals(up.sizes()), "gate and up must have one shape");
  const int64_t rows = row_count(gate, "gate"), width = gate.size(-1);
  gate = with_contiguous_rows(gate), up = with_contiguous_rows(up);
  const Tensor out = empty(gate.sizes().vec(), gate.scalar_type());
  const Matrix gates = matrix_of(gate, "gate"), ups = matrix_of(up, "up");
  const Matrix to = matrix_of(out, "out");
  const Isa& isa = active_isa();
  torch_threads().for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(2 * padded(width));
    isa.widen(gates.row(row), values, width);
    isa.widen(ups.row(row), values + padded(width), width);
    isa.swiglu(values, values + padded(width), width);
    isa.narrow(values, to.row(row), width);
  });
  return out;
}

Tensor rotary(Tensor x, Tensor cos, Tensor sin) {
  STD_TORCH_CHECK(x.dim() == 4 && x.size(3) % 2 == 0,
                  "x must be [rows, heads, tokens, an even number of features]");
  const int64_t rows = x.size(0), heads = x.size(1), tokens = x.size(2), width = x.size(3);
  STD_TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == rows || cos.size(0) == 1) &&
                      cos.size(1) == tokens && cos.size(2) == width &&
                      cos.sizes().equals(sin.sizes()),
                  "cos and sin must be [rows or 1, tokens, features]");
  cos = with_contiguous_rows(cos), sin = with_contiguous_rows(sin);
  const Tensor out = empty(x.sizes().vec(), x.scalar_type());
  const Heads from(x, "x");
  const Matrix cosines = matrix_of(cos, "cos"), sines = matrix_of(sin, "sin");
  const Matrix to = matrix_of(out, "out");
  const int64_t angles = cos.size(0) * tokens, half = width / 2, stride = padded(width);
  const Isa& isa = active_isa();
  torch_threads().for_each(rows * tokens, heads * width, [&](int64_t task) {
    const int64_t row = task / tokens, token = task % tokens;
    thread_local Scratch scratch;
    float* c = scratch.reserve(3 * stride);
    float *s = c + stride, *values = s + stride;
    isa.widen(cosines.row(task % angles), c, width);
    isa.widen(sines.row(task % angles), s, width);
    for (int64_t head = 0; head < heads; ++head) {
      isa.widen(from.at(row, head, token).data, values, width);
      for (int64_t i = 0, j = half; i < half; ++i, ++j) {
        const float first = values[i], second = values[j];
        values[i] = first * c[i] - second * s[i];
        values[j] = second * c[j] + first * s[j];
      }
      isa.narrow(values, to.row((row * heads + head) * tokens + token), width);
    }
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("rotary", TORCH_BOX(&rotary));
  m.impl("swiglu", TORCH_BOX(&swiglu));
}

}  // namespace ctx2lora::cpu
