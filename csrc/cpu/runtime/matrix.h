// Views of floating-point memory whose dtype is known only at run time. None of them owns its
// memory, and all strides count elements.
#pragma once

#include <cstdint>

namespace ctx2lora::cpu {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t element_size(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }
// The size that cuts `total` into the fewest equal parts of at most `most`, rounded up to a `step`.
constexpr int64_t balanced_part(int64_t total, int64_t most, int64_t step = 1) {
  return total == 0 ? 0 : round_up(ceil_div(total, ceil_div(total, most)), step);
}

struct Pointer {
  void* address = nullptr;
  Dtype dtype = Dtype::kFloat32;

  explicit operator bool() const { return address != nullptr; }
  Pointer operator+(int64_t elements) const {
    return {static_cast<char*>(address) + elements * element_size(dtype), dtype};
  }
};

// A row-major matrix. It does not know its shape, so functions take that separately.
struct Matrix {
  Pointer data;
  int64_t stride = 0;

  Pointer row(int64_t index) const { return data + index * stride; }
  // The part of the matrix that has this element in its top left corner.
  Matrix from(int64_t first_row, int64_t first_column) const {
    return {row(first_row) + first_column, stride};
  }
};

// Attention heads as transformers lays them out: [rows, heads, tokens, width], with any strides but
// for the last axis.
struct Heads {
  Pointer data;
  int64_t rows, heads, tokens, width;
  int64_t row_stride, head_stride, token_stride;

  Matrix at(int64_t row, int64_t head, int64_t token) const {
    return {data + (row * row_stride + head * head_stride + token * token_stride), token_stride};
  }
};

}  // namespace ctx2lora::cpu
