// Registers `decode_attention`. See ops/decode_attention.h for what it computes.
#include "cpu/ops/decode_attention.h"
#include "cpu/bindings/arguments.h"

namespace ctx2lora::cpu {
namespace {

Mask as_mask(OptionalTensor& mask, int64_t rows, int64_t keys) {
  if (!mask) return {};
  STD_TORCH_CHECK(mask->is_cpu() && mask->scalar_type() == ScalarType::Bool && mask->dim() == 4 &&
                      (mask->size(0) == rows || mask->size(0) == 1) && mask->size(1) == 1 &&
                      mask->size(2) == 1 && mask->size(3) == keys,
                  "the mask must be boolean, and [rows or 1, 1, 1, keys]");
  if (mask->stride(3) != 1) mask = torch::stable::contiguous(*mask);
  return {static_cast<const bool*>(mask->data_ptr()), mask->size(0) == 1 ? 0 : mask->stride(0)};
}

Tensor decode_attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask, double scale) {
  const Heads q = as_heads(query, "query"), k = as_heads(key, "key"), v = as_heads(value, "value");
  STD_TORCH_CHECK(q.tokens == 1, "there must be one query a row");
  check_heads(q, k, v);
  const Tensor out = empty({q.rows, 1, q.heads, v.width}, query.scalar_type());
  attend(q, k, v, scale, as_mask(mask, q.rows, k.tokens), float_data(out, "out"), torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("decode_attention", TORCH_BOX(&decode_attention));
}

}  // namespace ctx2lora::cpu
