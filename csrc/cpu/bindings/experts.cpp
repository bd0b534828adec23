// Registers the ops of an MoE layer, which run on the linear op of ops/linear.h. A pair is one of a
// token's k choices of expert: pair = token * k + choice.
//
//   experts_up:     hidden[pair] = W[expert] x[token], with SwiGLU if it is gated
//   sum_choices:    out[token] = sum over its pairs of topk_weights[pair] * projected[pair]
//   experts_down:   sum_choices of W[expert] hidden[pair]
//
// A pair whose id is no expert's is a placeholder, and adds nothing.
#include "cpu/bindings/arguments.h"
#include "cpu/ops/elementwise.h"
#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

// The fields of `LoraArgs` in row_table.py. The pairs have an order of their own, by expert.
#define CTX2LORA_LORA_PARAMETERS                                                                   \
  OptionalTensor factors, OptionalTensor table, std::optional<int64_t> site, OptionalTensor slots, \
      OptionalTensor /*row_order*/, OptionalTensor /*row_starts*/,                                 \
      std::optional<int64_t> /*rank_hint*/

struct Adapters {
  const OptionalTensor &factors, &table;
  std::optional<int64_t> site;
  const OptionalTensor& slots;
};

// A row for each pair that has an expert, grouped by expert.
std::vector<Row> rows_by_expert(const Tensor& ids, const Tensor& order, int64_t experts,
                                int64_t pairs_per_input, const Adapters& adapters) {
  const int64_t pairs = ids.numel();
  const int64_t* expert_ids = int64_data(ids, "expert ids");
  const int32_t* sorted = int32_data(order, "the order");
  STD_TORCH_CHECK(order.numel() == pairs, "the order must list every pair");
  const int32_t* row_slots = adapters.slots ? int32_data(*adapters.slots, "the row ids") : nullptr;
  const int64_t batch_rows = row_slots ? adapters.slots->numel() : 1;
  const int64_t slots = row_slots ? adapters.table->size(0) : 0;
  const int64_t pairs_per_row = tokens_per_row(pairs, batch_rows);

  std::vector<Row> rows;
  rows.reserve(pairs);
  for (int64_t position = 0; position < pairs; ++position) {
    const int64_t pair = sorted[position];
    STD_TORCH_CHECK(pair >= 0 && pair < pairs, "the order names pair ", pair, " of ", pairs);
    if (expert_ids[pair] < 0 || expert_ids[pair] >= experts) continue;
    const int32_t slot = row_slots ? row_slots[pair / pairs_per_row] : -1;
    rows.push_back({pair / pairs_per_input, pair, static_cast<int32_t>(expert_ids[pair]),
                    slot < slots ? slot : -1});
  }
  return rows;
}

// A matrix of [pairs, out], and its tensor unless it lies in this thread's scratch memory.
struct Projected {
  OptionalTensor tensor;
  Matrix rows;
};

// The allocator often gives memory of this size back to the system after each call, and faulting
// it in again can take as long as the products. So a temporary result goes to scratch memory.
Projected new_rows(int64_t pairs, int64_t width, const Tensor& x, bool is_temporary) {
  const Dtype dtype = float_data(x, "x").dtype;
  const int64_t bytes = pairs * width * element_size(dtype);
  if (is_temporary && bytes <= kMaxKeptPairBytes) {
    thread_local Scratch scratch;
    return {{}, {{scratch.reserve(ceil_div(bytes, sizeof(float))), dtype}, width}};
  }
  const Tensor out = empty({pairs, width}, x.scalar_type());
  return {out, as_matrix(out, "out")};
}

// The rows of placeholders are left unwritten.
Projected project_pairs(Tensor x, Weight weight, OptionalTensor bias, const Tensor& ids,
                        const Tensor& order, int64_t pairs_per_input, const Adapters& adapters,
                        bool is_temporary) {
  STD_TORCH_CHECK(x.dim() == 2 && weight.dim() == 3 && x.size(0) * pairs_per_input == ids.numel(),
                  "the shapes of the input, the weight and the ids do not agree");
  STD_TORCH_CHECK(adapters.factors.has_value() == adapters.slots.has_value() &&
                      adapters.table.has_value() == adapters.slots.has_value() &&
                      adapters.site.has_value() == adapters.slots.has_value(),
                  "a pool and row ids go together");
  x = with_contiguous_rows(x), weight.values = with_a_contiguous_axis(weight.values);
  if (bias) bias = with_contiguous_rows(*bias);
  const Projected out = new_rows(ids.numel(), weight.out(), x, is_temporary);
  Projection projection = as_projection(weight, bias, x.size(1));
  projection.out = out.rows;
  const LinearCall call{as_matrix(x, "x"),
                        x.size(1),
                        weight.experts(),
                        {projection},
                        adapters.slots
                            ? as_lora_pool(*adapters.factors, *adapters.table, *adapters.site, 1)
                            : LoraPool{}};
  project(call, rows_by_expert(ids, order, call.num_experts, pairs_per_input, adapters),
          torch_threads());
  return out;
}

Tensor experts_up(Tensor x, CTX2LORA_WEIGHT_PARAMETERS, OptionalTensor bias, Tensor ids,
                  Tensor order, Tensor /*offsets*/, bool is_gated, CTX2LORA_LORA_PARAMETERS) {
  STD_TORCH_CHECK(ids.dim() == 2, "the ids must be [tokens, k]");
  const Weight weight = CTX2LORA_WEIGHT;
  const Projected projected = project_pairs(x, weight, bias, ids, order, ids.size(1),
                                            {factors, table, site, slots}, is_gated);
  const int64_t pairs = ids.numel(), width = weight.out(), experts = values.size(0);
  STD_TORCH_CHECK(!is_gated || width % 2 == 0, "SwiGLU needs an even width");
  const Matrix rows = projected.rows;
  const int64_t* expert_ids = int64_data(ids, "expert ids");
  const Tensor out = is_gated ? empty({pairs, width / 2}, x.scalar_type()) : *projected.tensor;
  const Matrix result = as_matrix(out, "out");
  const int64_t columns = out.size(1);
  // Under expert parallelism most pairs are placeholders, so they get zeros and no other work.
  torch_threads().for_each(pairs, is_gated ? columns : 1, [&](int64_t pair) {
    const Pointer to = result.row(pair);
    if (expert_ids[pair] < 0 || expert_ids[pair] >= experts) {
      std::fill_n(static_cast<char*>(to.address), columns * element_size(to.dtype), 0);
    } else if (is_gated) {
      gated(Activation::kSilu, rows.row(pair), rows.row(pair) + columns, to, columns);
    }
  });
  return out;
}

// `from` has a row for each pair.
Tensor summed(Matrix from, int64_t width, ScalarType type, const Tensor& ids, Tensor topk_weights,
              int64_t experts) {
  STD_TORCH_CHECK(ids.dim() == 2 && topk_weights.dim() == 2 &&
                      topk_weights.size(0) == ids.size(0) && topk_weights.size(1) == ids.size(1),
                  "the ids and their weights must be [tokens, k]");
  const int64_t k = ids.size(1);
  const Tensor out = empty({ids.size(0), width}, type);
  topk_weights = with_contiguous_rows(topk_weights);
  const Matrix to = as_matrix(out, "out"), weights = as_matrix(topk_weights, "the weights");
  const int64_t* expert_ids = int64_data(ids, "expert ids");
  const Isa& isa = active_isa();
  torch_threads().for_each(ids.size(0), k * width / 4, [&](int64_t token) {
    thread_local Scratch scratch;
    float* wide_weights = scratch.reserve(padded(k));
    isa.widen(weights.row(token), wide_weights, k);
    sum_choices(from.from(token * k, 0), expert_ids + token * k, wide_weights, k, experts,
                to.row(token), width);
  });
  return out;
}

Tensor sum_pairs(Tensor projected, Tensor ids, Tensor topk_weights, int64_t experts) {
  STD_TORCH_CHECK(projected.dim() == 2 && projected.size(0) == ids.numel(),
                  "each pair needs a row");
  projected = with_contiguous_rows(projected);
  return summed(as_matrix(projected, "projected"), projected.size(1), projected.scalar_type(), ids,
                topk_weights, experts);
}

Tensor experts_down(Tensor hidden, CTX2LORA_WEIGHT_PARAMETERS, OptionalTensor bias, Tensor ids,
                    Tensor order, Tensor /*offsets*/, Tensor topk_weights,
                    CTX2LORA_LORA_PARAMETERS) {
  const Weight weight = CTX2LORA_WEIGHT;
  const Projected projected =
      project_pairs(hidden, weight, bias, ids, order, 1, {factors, table, site, slots}, true);
  return summed(projected.rows, weight.out(), hidden.scalar_type(), ids, topk_weights,
                values.size(0));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("experts_up", TORCH_BOX(&experts_up));
  m.impl("experts_down", TORCH_BOX(&experts_down));
  m.impl("sum_choices", TORCH_BOX(&sum_pairs));
}

}  // namespace ctx2lora::cpu
