// From PyTorch's tensors and threads to the kernels' own types, with the checks that takes.
#pragma once

#include "../tensors.h"
#include "projection.h"

namespace ctx2lora::cpu {

inline Threads torch_threads() {
  return {torch::stable::get_num_threads(), [](int64_t workers, const std::function<void()>& work) {
            torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) { work(); });
          }};
}

inline Pointer floats_of(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.is_cpu(), name, " must be on the CPU");
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return {tensor.data_ptr(), Dtype::kBFloat16};
  if (type == ScalarType::Half) return {tensor.data_ptr(), Dtype::kFloat16};
  STD_TORCH_CHECK(type == ScalarType::Float, name, " must be float32, bfloat16 or float16");
  return {tensor.data_ptr(), Dtype::kFloat32};
}

inline const int32_t* indices_of(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(
      tensor.is_cpu() && tensor.scalar_type() == ScalarType::Int && tensor.is_contiguous(), name,
      " must be a contiguous int32 tensor on the CPU");
  return static_cast<const int32_t*>(tensor.data_ptr());
}

inline const int64_t* expert_ids_of(const Tensor& ids) {
  STD_TORCH_CHECK(ids.is_cpu() && ids.scalar_type() == ScalarType::Long && ids.is_contiguous(),
                  "expert ids must be a contiguous int64 tensor on the CPU");
  return static_cast<const int64_t*>(ids.data_ptr());
}

inline Matrix matrix_of(const Tensor& tensor, const char* name) {
  return {floats_of(tensor, name), row_stride(tensor, name)};
}

// A tensor [rows, heads, tokens, features], as one matrix for each row and head.
class Heads {
 public:
  Heads(const Tensor& tensor, const char* name)
      : tensor_(tensor.stride(3) == 1 ? tensor : torch::stable::contiguous(tensor)),
        data_(floats_of(tensor_, name)),
        strides_{tensor_.stride(0), tensor_.stride(1), tensor_.stride(2)} {}

  Matrix at(int64_t row, int64_t head, int64_t token) const {
    return {data_ + (row * strides_[0] + head * strides_[1] + token * strides_[2]), strides_[2]};
  }

 private:
  Tensor tensor_;
  Pointer data_;
  int64_t strides_[3];
};

inline Tensor with_a_contiguous_axis(const Tensor& weight) {
  const bool usable = weight.stride(-1) == 1 || weight.stride(-2) == 1;
  return usable ? weight : torch::stable::contiguous(weight);
}

inline Tensor empty(const std::vector<int64_t>& sizes, ScalarType type) {
  return torch::stable::empty(sizes, type, std::nullopt,
                              torch::stable::Device(torch::headeronly::DeviceType::CPU));
}

// The weight is [out, in], or a stack of those with a bias for each; either axis may be the
// contiguous one.
inline Projection projection_of(const Tensor& weight, const std::optional<Tensor>& bias, int64_t in,
                                const Tensor& out) {
  const int64_t width = weight.size(-2);
  const bool stacked = weight.dim() == 3;
  STD_TORCH_CHECK(weight.size(-1) == in, "a weight takes ", weight.size(-1),
                  " features, but the input has ", in);
  const bool transposed = weight.stride(-1) != 1 && in != 1;
  STD_TORCH_CHECK(!transposed || weight.stride(-2) == 1 || width == 1 || weight.numel() == 0,
                  "a weight must be contiguous along one of its last two axes");
  Projection projection{matrix_of(out, "out"),
                        width,
                        {floats_of(weight, "weight"), weight.stride(transposed ? -1 : -2)},
                        transposed,
                        stacked ? weight.stride(0) : 0,
                        {}};
  if (bias) {
    STD_TORCH_CHECK(bias->dim() == weight.dim() - 1 && bias->size(-1) == width &&
                        (!stacked || bias->size(0) == weight.size(0)),
                    "a bias does not match its weight's shape");
    projection.bias = matrix_of(*bias, "bias");
  }
  return projection;
}

inline LoraPool pool_of(const Tensor& factors, const Tensor& table, int64_t site,
                        int64_t projections) {
  check_pool(factors, table, site, projections);
  STD_TORCH_CHECK(table.is_cpu(), "the pool's table must be on the CPU");
  const auto* entries = static_cast<const LoraEntry*>(table.data_ptr());
  return {floats_of(factors, "the pool"), factors.numel(), entries ? entries + site : nullptr,
          table.size(1)};
}

}  // namespace ctx2lora::cpu
