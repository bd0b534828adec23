#include "rowwise.h"

#include "scratch.h"

namespace ctx2lora::cpu {
namespace {

// `operation` leaves its result in the first of its two rows of floats.
template <class Operation>
void combine(Matrix left, Matrix right, Matrix out, int64_t rows, int64_t width,
             const Threads& threads, const Operation& operation) {
  const Isa& isa = active_isa();
  threads.for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(2 * padded(width));
    isa.widen(left.row(row), values, width);
    isa.widen(right.row(row), values + padded(width), width);
    operation(values, values + padded(width), width);
    isa.narrow(values, out.row(row), width);
  });
}

}  // namespace

void rms_norm(Matrix x, const Norm& norm, Matrix out, int64_t rows, int64_t width,
              const Threads& threads) {
  const Isa& isa = active_isa();
  thread_local Scratch gain_scratch;
  float* gain = gain_scratch.reserve(padded(width));
  isa.widen(norm.weight, gain, width);
  for (int64_t i = 0; i < width; ++i) gain[i] += norm.offset;

  threads.for_each(rows, width, [&](int64_t row) {
    thread_local Scratch scratch;
    float* values = scratch.reserve(padded(width));
    isa.widen(x.row(row), values, width);
    isa.rms_norm(values, gain, width, norm.epsilon);
    isa.narrow(values, out.row(row), width);
  });
}

void swiglu(Matrix gate, Matrix up, Matrix out, int64_t rows, int64_t width,
            const Threads& threads) {
  combine(gate, up, out, rows, width, threads, active_isa().swiglu);
}

void add(Matrix left, Matrix right, Matrix out, int64_t rows, int64_t width,
         const Threads& threads) {
  combine(left, right, out, rows, width, threads, [](float* sum, const float* term, int64_t count) {
    for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
  });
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
