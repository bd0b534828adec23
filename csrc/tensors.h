// The checks of tensors that the CPU and CUDA bindings share.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "lora_table.h"
#include "route_rule.h"

namespace ctx2lora {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// All dimensions but the last count as rows.
inline int64_t row_count(const Tensor& tensor, const char* name) {
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(!sizes.empty(), name, " must have at least one dimension");
  int64_t rows = 1;
  for (size_t d = 0; d + 1 < sizes.size(); ++d) rows *= sizes[d];
  return rows;
}

inline int64_t row_stride(const Tensor& tensor, const char* name) {
  if (tensor.is_contiguous()) return tensor.size(-1);
  STD_TORCH_CHECK(tensor.dim() == 2 && (tensor.stride(1) == 1 || tensor.size(1) == 1), name,
                  " must be contiguous, or a matrix with contiguous rows");
  return tensor.stride(0);
}

inline Tensor with_contiguous_rows(const Tensor& tensor) {
  const bool usable = tensor.is_contiguous() || (tensor.dim() == 2 && tensor.stride(1) == 1);
  return usable ? tensor : torch::stable::contiguous(tensor);
}

// A row of the batch has one adapter and stands for this many consecutive tokens.
inline int64_t tokens_per_row(int64_t tokens, int64_t rows) {
  STD_TORCH_CHECK(rows > 0 ? tokens % rows == 0 : tokens == 0, "a row table for ", rows,
                  " rows cannot apply to ", tokens, " tokens");
  return rows > 0 ? tokens / rows : 0;
}

inline void check_pool(const Tensor& factors, const Tensor& table, int64_t site,
                       int64_t projections) {
  STD_TORCH_CHECK(factors.dim() == 1 && factors.is_contiguous(),
                  "the pool's factors must be a contiguous vector");
  STD_TORCH_CHECK(table.scalar_type() == ScalarType::Long && table.dim() == 3 &&
                      table.size(2) == kEntryFields && table.is_contiguous(),
                  "the pool's table must be a contiguous int64 tensor [slots, sites, ",
                  kEntryFields, "]");
  STD_TORCH_CHECK(site >= 0 && site <= table.size(1) - projections, "the pool's table has ",
                  table.size(1), " sites, too few for ", projections, " from site ", site);
}

inline int64_t expert_count(const Tensor& logits, const std::optional<Tensor>& bias) {
  STD_TORCH_CHECK(logits.dim() == 2, "the logits must be [tokens, experts]");
  STD_TORCH_CHECK(!bias || (bias->dim() == 1 && bias->size(0) == logits.size(1)),
                  "the bias must be [experts]");
  return logits.size(1);
}

inline RouteRule checked_rule(int64_t experts, int64_t k, int64_t scoring, int64_t groups,
                              int64_t top_groups, bool group_by_top2, bool renormalize,
                              double scale) {
  STD_TORCH_CHECK(experts >= 1 && experts <= kMaxExperts, "the number of experts is out of range");
  STD_TORCH_CHECK(scoring >= 0 && scoring <= int64_t(Scoring::kTopkSoftmax), "unknown scoring");
  STD_TORCH_CHECK(groups >= 1 && experts % groups == 0 && top_groups >= 1 && top_groups <= groups,
                  "the groups do not fit the experts");
  STD_TORCH_CHECK(k >= 1 && k <= kMaxTopK && k <= top_groups * (experts / groups),
                  "k is out of range");
  return {int32_t(experts),    int32_t(k),    Scoring(scoring), int32_t(groups),
          int32_t(top_groups), group_by_top2, renormalize,      float(scale)};
}

}  // namespace ctx2lora
