// Registers the ops that the patched layers use in training alone. See cpu/training/.
#include "cpu/bindings/arguments.h"
#include "cpu/training/attention.h"
#include "cpu/training/rows.h"

namespace ctx2lora::cpu {
namespace {

RowAttention as_row_attention(Tensor& query, Tensor& key, Tensor& value, OptionalTensor& mask,
                              bool is_causal, double scale) {
  RowAttention call{as_heads(query, "query"), as_heads(key, "key"), as_heads(value, "value"),
                    static_cast<float>(scale), is_causal};
  check_heads(call.query, call.key, call.value);
  if (!mask) return call;
  STD_TORCH_CHECK(mask->is_cpu() && mask->scalar_type() == ScalarType::Bool && mask->dim() == 4 &&
                      (mask->size(0) == call.query.rows || mask->size(0) == 1) &&
                      mask->size(1) == 1 && mask->size(2) == call.query.tokens &&
                      mask->size(3) == call.key.tokens,
                  "the mask must be boolean, and [rows or 1, 1, queries, keys]");
  if (mask->stride(3) != 1) mask = torch::stable::contiguous(*mask);
  call.mask = static_cast<const bool*>(mask->data_ptr());
  call.mask_row_stride = mask->size(0) == 1 ? 0 : mask->stride(0);
  call.mask_query_stride = mask->stride(2);
  return call;
}

// A new tensor for these heads, as [rows, tokens, heads, width], and its view as `Heads`.
std::pair<Tensor, Heads> by_token(const Heads& like, int64_t width) {
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half};
  const Tensor out =
      empty({like.rows, like.tokens, like.heads, width}, kTypes[int(like.data.dtype)]);
  Tensor view = torch::stable::transpose(out, 1, 2);
  return {out, as_heads(view, "out")};
}

Tensor row_attention_op(Tensor query, Tensor key, Tensor value, OptionalTensor mask, bool is_causal,
                        double scale) {
  const RowAttention call = as_row_attention(query, key, value, mask, is_causal, scale);
  const auto [out, heads] = by_token(call.query, call.value.width);
  row_attention(call, heads, torch_threads());
  return out;
}

std::tuple<Tensor, Tensor, Tensor> row_attention_gradients_op(Tensor grad, Tensor query, Tensor key,
                                                              Tensor value, OptionalTensor mask,
                                                              bool is_causal, double scale) {
  const RowAttention call = as_row_attention(query, key, value, mask, is_causal, scale);
  const std::vector<int64_t> shape{call.query.rows, call.query.tokens, call.query.heads,
                                   call.value.width};
  STD_TORCH_CHECK(grad.sizes().vec() == shape, "grad must have the shape of the output");
  grad = torch::stable::transpose(grad, 1, 2);
  const auto [grad_query, q] = by_token(call.query, call.query.width);
  const auto [grad_key, k] = by_token(call.key, call.key.width);
  const auto [grad_value, v] = by_token(call.value, call.value.width);
  row_attention_gradients(call, as_heads(grad, "grad"), {q, k, v}, torch_threads());
  return {grad_query, grad_key, grad_value};
}

Tensor rms_norm_gradient_op(Tensor grad, Tensor x, Tensor weight, double offset, double epsilon) {
  STD_TORCH_CHECK(grad.sizes().equals(x.sizes()), "grad and x must have one shape");
  const int64_t rows = row_count(x, "x"), width = x.size(-1);
  const Norm norm{as_norm_weight(weight, width), static_cast<float>(offset),
                  static_cast<float>(epsilon)};
  grad = with_contiguous_rows(grad), x = with_contiguous_rows(x);
  const Tensor out = shaped_like(x);
  rms_norm_gradient(as_matrix(grad, "grad"), as_matrix(x, "x"), norm, as_matrix(out, "out"), rows,
                    width, torch_threads());
  return out;
}

CrossEntropy as_cross_entropy(Tensor& logits, const Tensor& targets) {
  const int64_t rows = row_count(logits, "logits");
  logits = with_contiguous_rows(logits);
  const CrossEntropy call{as_matrix(logits, "logits"), int64_data(targets, "the targets"), rows,
                          logits.size(-1)};
  STD_TORCH_CHECK(targets.numel() == rows, "each row of logits needs one target");
  for (int64_t row = 0; row < rows; ++row) {
    STD_TORCH_CHECK(call.targets[row] < call.width, "the target ", call.targets[row],
                    " is outside the vocabulary of ", call.width);
  }
  return call;
}

Tensor cross_entropy_op(Tensor logits, Tensor targets) {
  const CrossEntropy call = as_cross_entropy(logits, targets);
  const Tensor out = empty(targets.sizes().vec(), ScalarType::Float);
  cross_entropy(call, static_cast<float*>(out.data_ptr()), torch_threads());
  return out;
}

Tensor cross_entropy_gradient_op(Tensor grad, Tensor logits, Tensor targets) {
  const CrossEntropy call = as_cross_entropy(logits, targets);
  grad = torch::stable::contiguous(grad);
  const Pointer by_row = float_data(grad, "grad");
  STD_TORCH_CHECK(by_row.dtype == Dtype::kFloat32 && grad.numel() == call.rows,
                  "grad must have one float32 value for each row");
  const Tensor out = shaped_like(logits);
  cross_entropy_gradient(call, static_cast<const float*>(by_row.address), as_matrix(out, "out"),
                         torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("row_attention", TORCH_BOX(&row_attention_op));
  m.impl("row_attention_gradients", TORCH_BOX(&row_attention_gradients_op));
  m.impl("rms_norm_gradient", TORCH_BOX(&rms_norm_gradient_op));
  m.impl("cross_entropy", TORCH_BOX(&cross_entropy_op));
  m.impl("cross_entropy_gradient", TORCH_BOX(&cross_entropy_gradient_op));
}

}  // namespace ctx2lora::cpu
