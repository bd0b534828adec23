// Registers `sample`, with a task for each row. See ops/sample.h for what it computes.
#include "cpu/ops/sample.h"
#include "cpu/bindings/arguments.h"

namespace ctx2lora::cpu {
namespace {

const double* for_each_row(const Tensor& values, int64_t rows, int64_t width) {
  STD_TORCH_CHECK(values.is_cpu() && values.scalar_type() == ScalarType::Double &&
                      values.is_contiguous() && values.numel() == rows * width,
                  "each row needs four settings and a uniform number, in float64");
  return static_cast<const double*>(values.data_ptr());
}

Tensor sample_op(Tensor logits, Tensor settings, Tensor uniform) {
  STD_TORCH_CHECK(logits.dim() == 2 && logits.size(1) > 0, "the logits must be [rows, vocabulary]");
  const int64_t rows = logits.size(0), count = logits.size(1);
  logits = with_contiguous_rows(logits);
  const Matrix from = as_matrix(logits, "logits");
  const double *fields = for_each_row(settings, rows, 4),
               *uniforms = for_each_row(uniform, rows, 1);
  const Tensor ids = empty({rows}, ScalarType::Long);
  int64_t* to = static_cast<int64_t*>(ids.data_ptr());
  torch_threads().for_each(rows, count, [&](int64_t row) {
    const double* field = fields + 4 * row;
    to[row] = sample(from.row(row), count, {field[0], field[1], field[2], field[3]}, uniforms[row]);
  });
  return ids;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) { m.impl("sample", TORCH_BOX(&sample_op)); }

}  // namespace ctx2lora::cpu
