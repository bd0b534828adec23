// From PyTorch's tensors to heads, cos_sin and windows, with the checks that takes.
#pragma once

#include "attention.h"
#include "bindings.h"
#include "rowwise.h"

namespace ctx2lora::cpu {

// Like the functions below, it may replace the tensor with a copy, which has to outlive the result.
inline Heads heads_of(Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.dim() == 4, name, " must be [rows, heads, tokens, features]");
  if (tensor.stride(3) != 1) tensor = torch::stable::contiguous(tensor);
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  return {floats_of(tensor, name),
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3],
          strides[0],
          strides[1],
          strides[2]};
}

inline CosSin cos_sin_of(Tensor& cos, Tensor& sin, int64_t rows, int64_t tokens) {
  STD_TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == rows || cos.size(0) == 1) &&
                      cos.size(1) == tokens && cos.size(2) % 2 == 0 &&
                      cos.sizes().equals(sin.sizes()),
                  "cos and sin must be [rows or 1, tokens, an even number of features]");
  cos = with_contiguous_rows(cos), sin = with_contiguous_rows(sin);
  return {matrix_of(cos, "cos"), matrix_of(sin, "sin"), cos.size(0) * tokens};
}

// The queries are the last tokens of their rows. Without a mask, each sees the keys up to its own.
inline WindowOf windows_of_mask(std::optional<Tensor>& mask, int64_t rows, int64_t tokens,
                                int64_t keys) {
  if (!mask) {
    return [=](int64_t, int64_t token) { return Window{0, keys - tokens + token + 1, nullptr}; };
  }
  STD_TORCH_CHECK(mask->is_cpu() && mask->scalar_type() == ScalarType::Bool && mask->dim() == 4 &&
                      (mask->size(0) == rows || mask->size(0) == 1) && mask->size(1) == 1 &&
                      mask->size(2) == tokens && mask->size(3) == keys,
                  "the mask must be boolean, and [rows or 1, 1, queries, keys]");
  if (mask->stride(3) != 1) mask = torch::stable::contiguous(*mask);
  const bool* visible = static_cast<const bool*>(mask->data_ptr());
  const int64_t row_stride = mask->size(0) == 1 ? 0 : mask->stride(0), stride = mask->stride(2);
  return [=](int64_t row, int64_t token) {
    return Window{0, keys, visible + row * row_stride + token * stride};
  };
}

inline WindowOf windows_of_spans(const Tensor& spans, int64_t rows, int64_t tokens, int64_t keys) {
  STD_TORCH_CHECK(rows == 1 && spans.dim() == 2 && spans.size(0) == tokens && spans.size(1) == 2,
                  "there must be one row, and spans of [tokens, 2]");
  const int32_t* bounds = indices_of(spans, "spans");
  for (const int32_t* span = bounds; span < bounds + 2 * tokens; span += 2) {
    STD_TORCH_CHECK(0 <= span[0] && span[0] < span[1] && span[1] <= keys,
                    "a span is empty or lies outside the keys");
  }
  return [=](int64_t, int64_t token) {
    return Window{bounds[2 * token], bounds[2 * token + 1] - bounds[2 * token], nullptr};
  };
}

}  // namespace ctx2lora::cpu
