// Converts PyTorch's tensors into attention heads and rotary tables, and checks their shapes.
#pragma once

#include "cpu/bindings/arguments.h"
#include "cpu/ops/norm_rope.h"

namespace ctx2lora::cpu {

// Both functions may replace their tensors with contiguous copies, which the caller must keep alive
// for as long as it uses the result.
inline Heads as_heads(Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.dim() == 4, name, " must be [rows, heads, tokens, features]");
  if (tensor.stride(3) != 1) tensor = torch::stable::contiguous(tensor);
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  return {float_data(tensor, name),
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3],
          strides[0],
          strides[1],
          strides[2]};
}

inline CosSin as_cos_sin(Tensor& cos, Tensor& sin, int64_t rows, int64_t tokens) {
  STD_TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == rows || cos.size(0) == 1) &&
                      cos.size(1) == tokens && cos.size(2) % 2 == 0 &&
                      cos.sizes().equals(sin.sizes()),
                  "cos and sin must be [rows or 1, tokens, an even number of features]");
  cos = with_contiguous_rows(cos), sin = with_contiguous_rows(sin);
  return {as_matrix(cos, "cos"), as_matrix(sin, "sin"), cos.size(0) * tokens};
}

}  // namespace ctx2lora::cpu
