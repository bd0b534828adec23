#include <string>

#include "bindings.h"
#include "isa.h"

namespace ctx2lora::cpu {
namespace {

using Tensors = std::vector<Tensor>;
using Biases = std::vector<std::optional<Tensor>>;

// Tokens grouped by slot, and then, if wanted, those with no adapter.
std::vector<Row> rows_by_slot(int64_t tokens, int64_t slots, const Tensor& order,
                              const Tensor& starts, bool keep_bare) {
  const int32_t* sorted = indices_of(order, "the row order");
  const int32_t* start = indices_of(starts, "the slots' starts");
  const int64_t count = order.numel();
  STD_TORCH_CHECK(starts.numel() == slots + 1, "the row table is for ", starts.numel() - 1,
                  " slots, but the pool has ", slots);
  const int64_t length = tokens_per_row(tokens, count);

  std::vector<Row> rows;
  rows.reserve(tokens);
  int64_t slot = 0;
  for (int64_t position = 0; position < count; ++position) {
    while (slot < slots && position >= start[slot + 1]) ++slot;
    if (slot == slots && !keep_bare) break;
    const int64_t row = sorted[position];
    STD_TORCH_CHECK(row >= 0 && row < count, "the row order names row ", row, " of ", count);
    for (int64_t token = row * length; token < (row + 1) * length; ++token) {
      rows.push_back({token, token, 0, static_cast<int32_t>(slot < slots ? slot : -1)});
    }
  }
  return rows;
}

Tensors run_linear(const Tensor& x, Tensors& weights, Biases& biases, const LoraPool& pool,
                   const std::vector<Row>& rows) {
  STD_TORCH_CHECK(weights.size() == biases.size(), "each weight needs a bias or None");
  const Tensor input = with_contiguous_rows(x);
  Layer layer{matrix_of(input, "x"), x.size(-1), 1, {}, pool};
  STD_TORCH_CHECK(layer.in > 0, "x has no features");
  std::vector<int64_t> sizes = x.sizes().vec();
  Tensors outs;
  for (size_t p = 0; p < weights.size(); ++p) {
    STD_TORCH_CHECK(weights[p].dim() == 2, "a weight must be a matrix");
    weights[p] = with_a_contiguous_axis(weights[p]);
    if (biases[p]) biases[p] = with_contiguous_rows(*biases[p]);
    sizes.back() = weights[p].size(0);
    outs.push_back(empty(sizes, x.scalar_type()));
    layer.projections.push_back(projection_of(weights[p], biases[p], layer.in, outs.back()));
  }
  project(layer, rows, torch_threads());
  return outs;
}

Tensors linear(Tensor x, Tensors weights, Biases biases) {
  std::vector<Row> rows(row_count(x, "x"));
  for (int64_t token = 0; token < static_cast<int64_t>(rows.size()); ++token) {
    rows[token] = {token, token, 0, -1};
  }
  return run_linear(x, weights, biases, {}, rows);
}

Tensors lora_linear(Tensor x, Tensors weights, Biases biases, Tensor factors, Tensor table,
                    int64_t site, Tensor /*ids*/, Tensor order, Tensor starts,
                    int64_t /*rank_hint*/) {
  const LoraPool pool = pool_of(factors, table, site, weights.size());
  return run_linear(x, weights, biases, pool,
                    rows_by_slot(row_count(x, "x"), table.size(0), order, starts, true));
}

void lora_add_(Tensors outs, Tensor x, Tensor factors, Tensor table, int64_t site, Tensor /*ids*/,
               Tensor order, Tensor starts, int64_t /*rank_hint*/) {
  const int64_t tokens = row_count(x, "x");
  const Tensor input = with_contiguous_rows(x);
  Layer layer{matrix_of(input, "x"), x.size(-1), 1, {}, pool_of(factors, table, site, outs.size())};
  for (const Tensor& out : outs) {
    STD_TORCH_CHECK(row_count(out, "out") == tokens, "out and x must have the same rows");
    layer.projections.push_back({matrix_of(out, "out"), out.size(-1), {}, false, 0, {}});
  }
  project(layer, rows_by_slot(tokens, table.size(0), order, starts, false), torch_threads());
}

std::string cpu_isa() { return active_isa().name; }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("lora_linear", TORCH_BOX(&lora_linear));
  m.impl("lora_add_", TORCH_BOX(&lora_add_));
}

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CompositeExplicitAutograd, m) {
  m.impl("cpu_isa", TORCH_BOX(&cpu_isa));
}

}  // namespace ctx2lora::cpu
