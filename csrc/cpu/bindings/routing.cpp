// Registers `route` and `sort_by_expert`. See ops/routing.h for what they compute.
#include <limits>
#include <tuple>

#include "cpu/bindings/arguments.h"
#include "cpu/ops/routing.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {
namespace {

std::tuple<Tensor, Tensor> route(Tensor logits, std::optional<Tensor> bias, int64_t k,
                                 int64_t scoring, int64_t groups, int64_t top_groups,
                                 bool group_by_top2, bool renormalize, double scale) {
  const RouteRule rule = checked_rule(expert_count(logits, bias), k, scoring, groups, top_groups,
                                      group_by_top2, renormalize, scale);
  const int64_t tokens = logits.size(0), experts = rule.experts;
  float wide_bias[kMaxExperts];
  if (bias) {
    bias = with_contiguous_rows(*bias);
    active_isa().widen(float_data(*bias, "bias"), wide_bias, experts);
  }
  logits = with_contiguous_rows(logits);
  const Matrix from = as_matrix(logits, "logits");
  const Tensor weights = empty({tokens, k}, ScalarType::Float),
               ids = empty({tokens, k}, ScalarType::Long);
  float* to_weights = static_cast<float*>(weights.data_ptr());
  int64_t* to_ids = static_cast<int64_t*>(ids.data_ptr());
  torch_threads().for_each(tokens, 8 * experts, [&](int64_t token) {
    route_token(rule, from.row(token), bias ? wide_bias : nullptr, to_weights + token * k,
                to_ids + token * k);
  });
  return {weights, ids};
}

std::tuple<Tensor, Tensor, Tensor> sort_pairs(Tensor ids, int64_t experts) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  STD_TORCH_CHECK(experts >= 1 && experts < kLimit && ids.numel() <= kLimit,
                  "too many or too few experts or pairs");
  const Tensor order = empty({ids.numel()}, ScalarType::Int),
               counts = empty({experts}, ScalarType::Int),
               offsets = empty({experts + 1}, ScalarType::Int);
  const auto data = [](const Tensor& tensor) { return static_cast<int32_t*>(tensor.data_ptr()); };
  sort_by_expert(int64_data(ids, "expert ids"), ids.numel(), experts, data(order), data(counts),
                 data(offsets));
  return {order, counts, offsets};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("route", TORCH_BOX(&route));
  m.impl("sort_by_expert", TORCH_BOX(&sort_pairs));
}

}  // namespace ctx2lora::cpu
