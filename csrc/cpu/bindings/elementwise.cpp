// Registers `rms_norm` and `swiglu`, which the patched layers use. See ops/elementwise.h.
#include "cpu/ops/elementwise.h"
#include "cpu/bindings/arguments.h"

namespace ctx2lora::cpu {
namespace {

Tensor rms_norm_op(Tensor x, Tensor weight, double offset, double epsilon) {
  const int64_t rows = row_count(x, "x"), width = x.size(-1);
  const Norm norm{as_norm_weight(weight, width), static_cast<float>(offset),
                  static_cast<float>(epsilon)};
  x = with_contiguous_rows(x);
  const Tensor out = shaped_like(x);
  rms_norm(as_matrix(x, "x"), norm, as_matrix(out, "out"), rows, width, torch_threads());
  return out;
}

Tensor swiglu_op(Tensor gate, Tensor up) {
  STD_TORCH_CHECK(gate.sizes().equals(up.sizes()), "gate and up must have one shape");
  const int64_t rows = row_count(gate, "gate");
  gate = with_contiguous_rows(gate), up = with_contiguous_rows(up);
  const Tensor out = shaped_like(gate);
  gated(Activation::kSilu, as_matrix(gate, "gate"), as_matrix(up, "up"), as_matrix(out, "out"),
        rows, gate.size(-1), torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  m.impl("swiglu", TORCH_BOX(&swiglu_op));
}

}  // namespace ctx2lora::cpu
