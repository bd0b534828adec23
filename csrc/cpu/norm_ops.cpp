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

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) { m.impl("rms_norm", TORCH_BOX(&rms_norm)); }

}  // namespace ctx2lora::cpu
