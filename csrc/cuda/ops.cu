// Registers the CUDA ops, and converts PyTorch's tensors, device and stream into their parameters.
#include <torch/csrc/stable/accelerator.h>

#include <limits>
#include <tuple>

#include "cuda/lora.cuh"
#include "cuda/route.cuh"
#include "cuda/sort.cuh"
#include "tensors.h"

namespace ctx2lora::cuda {
namespace {

// Makes the tensor's device current for as long as it lives.
class OnDeviceOf {
 public:
  explicit OnDeviceOf(const Tensor& tensor) : index_(tensor.get_device_index()), guard_(index_) {}

  cudaStream_t stream() const {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, &stream));
    return static_cast<cudaStream_t>(stream);
  }

  void* data(const Tensor& tensor, ScalarType type, const char* name) const {
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == index_, name,
                    " is on another device");
    STD_TORCH_CHECK(tensor.scalar_type() == type, name, " has the wrong dtype");
    return tensor.data_ptr();
  }

  template <class T>
  T* dense(const Tensor& tensor, ScalarType type, const char* name) const {
    STD_TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
    return static_cast<T*>(data(tensor, type, name));
  }

 private:
  int32_t index_;
  torch::stable::accelerator::DeviceGuard guard_;
};

template <class Function>
void with_float_type(ScalarType type, const Function& function) {
  if (type == ScalarType::BFloat16) return function(__nv_bfloat16{});
  if (type == ScalarType::Half) return function(__half{});
  STD_TORCH_CHECK(type == ScalarType::Float, "the input must be float32, bfloat16 or float16");
  function(float{});
}

Tensor empty_beside(const Tensor& tensor, const std::vector<int64_t>& sizes, ScalarType type) {
  return torch::stable::empty(sizes, type, std::nullopt, tensor.device());
}

void lora_add_(std::vector<Tensor> outs, Tensor x, Tensor factors, Tensor table, int64_t site,
               Tensor ids, Tensor /*order*/, Tensor /*starts*/, int64_t rank_hint, bool fused) {
  const OnDeviceOf device(x);
  const ScalarType type = x.scalar_type();
  const int64_t tokens = row_count(x, "x"), projections = outs.size();
  STD_TORCH_CHECK(projections >= 1 && projections <= kMaxProjections, "a call takes 1 to ",
                  kMaxProjections, " projections");
  check_pool(factors, table, site, projections);
  x = with_contiguous_rows(x);

  LoraParams p{};
  p.x = device.data(x, type, "x");
  p.x_row_stride = row_stride(x, "x"), p.num_inputs = x.size(-1), p.num_tokens = tokens;
  p.tokens_per_row = tokens_per_row(tokens, ids.numel());
  p.ids = device.dense<int32_t>(ids, ScalarType::Int, "the row ids");
  p.factors = device.data(factors, type, "the pool"), p.pool_size = factors.numel();
  p.entries = device.dense<LoraEntry>(table, ScalarType::Long, "the pool's table") + site;
  p.num_slots = table.size(0), p.entry_slot_stride = table.size(1), p.num_projections = projections;
  for (int i = 0; i < projections; ++i) {
    STD_TORCH_CHECK(row_count(outs[i], "out") == tokens, "out and x must have the same rows");
    p.outs[i] = device.data(outs[i], type, "out");
    p.out_row_strides[i] = row_stride(outs[i], "out"), p.widths[i] = outs[i].size(-1);
  }
  std::optional<Tensor> partial;
  if (!fused) {
    partial = empty_beside(x, {tokens, projections, kMaxSplits, kMaxRank}, ScalarType::Float);
    p.partial = static_cast<float*>(partial->data_ptr());
  }
  with_float_type(type,
                  [&](auto zero) { launch_lora<decltype(zero)>(p, rank_hint, device.stream()); });
}

std::tuple<Tensor, Tensor> route(Tensor logits, std::optional<Tensor> bias, int64_t k,
                                 int64_t scoring, int64_t groups, int64_t top_groups,
                                 bool group_by_top2, bool renormalize, double scale) {
  const OnDeviceOf device(logits);
  const RouteRule rule = checked_rule(expert_count(logits, bias), k, scoring, groups, top_groups,
                                      group_by_top2, renormalize, scale);
  const int64_t tokens = logits.size(0);
  logits = with_contiguous_rows(logits);
  const Tensor weights = empty_beside(logits, {tokens, k}, ScalarType::Float);
  const Tensor ids = empty_beside(logits, {tokens, k}, ScalarType::Long);
  const RouteParams p{
      .logits = device.data(logits, logits.scalar_type(), "the logits"),
      .logits_row_stride = row_stride(logits, "the logits"),
      .bias = bias ? device.dense<float>(*bias, ScalarType::Float, "the bias") : nullptr,
      .weights = static_cast<float*>(weights.data_ptr()),
      .ids = static_cast<int64_t*>(ids.data_ptr()),
      .rule = rule};
  with_float_type(logits.scalar_type(),
                  [&](auto zero) { launch_route<decltype(zero)>(p, tokens, device.stream()); });
  return {weights, ids};
}

std::tuple<Tensor, Tensor, Tensor> sort_by_expert(Tensor ids, int64_t experts) {
  const OnDeviceOf device(ids);
  STD_TORCH_CHECK(experts >= 1 && experts <= kMaxExperts, "the limit is 1 to ", kMaxExperts,
                  " experts");
  STD_TORCH_CHECK(ids.numel() <= std::numeric_limits<int32_t>::max(), "too many pairs");
  const Tensor order = empty_beside(ids, {ids.numel()}, ScalarType::Int);
  const Tensor counts = empty_beside(ids, {experts}, ScalarType::Int);
  const Tensor offsets = empty_beside(ids, {experts + 1}, ScalarType::Int);
  const auto data = [](const Tensor& tensor) { return static_cast<int32_t*>(tensor.data_ptr()); };
  const SortParams p{.ids = device.dense<int64_t>(ids, ScalarType::Long, "the ids"),
                     .order = data(order),
                     .counts = data(counts),
                     .offsets = data(offsets),
                     .num_pairs = int32_t(ids.numel()),
                     .num_experts = int32_t(experts)};
  launch_sort(p, device.stream());
  return {order, counts, offsets};
}

// Returns why the kernels cannot run on the current device, or "" if they can.
std::string problem() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, sort_kernel);
  cudaGetLastError();
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CUDA, m) {
  m.impl("cuda_lora_add_", TORCH_BOX(&lora_add_));
  m.impl("cuda_route", TORCH_BOX(&route));
  m.impl("cuda_sort_by_expert", TORCH_BOX(&sort_by_expert));
}

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CompositeExplicitAutograd, m) {
  m.impl("cuda_problem", TORCH_BOX(&problem));
}

}  // namespace ctx2lora::cuda
