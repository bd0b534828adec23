// Registers `lora_factor_gradients`.
#include "cpu/lora/gradients.h"

#include "cpu/bindings/arguments.h"

namespace ctx2lora::cpu {
namespace {

Tensor lora_factor_gradients(Tensor grad, Tensor x, Tensor offsets, int64_t size, int64_t experts,
                             Tensor factors, Tensor table, int64_t site, Tensor /*ids*/,
                             Tensor order, Tensor starts, int64_t /*rank_hint*/) {
  const LoraPool pool = as_lora_pool(factors, table, site, 1);
  const int64_t tokens = row_count(x, "x"), slots = table.size(0);
  STD_TORCH_CHECK(row_count(grad, "grad") == tokens && tokens < INT32_MAX,
                  "grad and x must have the same rows");
  STD_TORCH_CHECK(offsets.numel() == slots && size >= 0, "each slot needs an offset");
  STD_TORCH_CHECK(experts > 0 && slots < INT32_MAX / experts, "the experts are out of range");
  grad = with_contiguous_rows(grad), x = with_contiguous_rows(x);
  const Tensor out = empty({size}, ScalarType::Float);
  const GradientCall call{.x = as_matrix(x, "x"),
                          .grad = as_matrix(grad, "grad"),
                          .tokens = tokens,
                          .in = x.size(-1),
                          .out = grad.size(-1),
                          .slots = slots,
                          .experts = experts,
                          .pool = pool,
                          .offsets = int64_data(offsets, "the offsets"),
                          .result = static_cast<float*>(out.data_ptr()),
                          .size = size};
  factor_gradients(call, rows_by_slot(tokens, slots * experts, order, starts, false),
                   torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("lora_factor_gradients", TORCH_BOX(&lora_factor_gradients));
}

}  // namespace ctx2lora::cpu
