// Registers the dense ops that run on ops/linear.h: `linear` (no adapters), `lora_linear` (the base
// product and the adapters), and `lora_add_` (the adapters, onto a finished base product).
#include <string>

#include "cpu/bindings/arguments.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {
namespace {

Tensors run_linear(const Tensor& x, Tensors& weights, OptionalTensors& biases, const LoraPool& pool,
                   const std::vector<Row>& rows) {
  STD_TORCH_CHECK(weights.size() == biases.size(), "each weight needs a bias or None");
  const Tensor input = with_contiguous_rows(x);
  LinearCall call{as_matrix(input, "x"), x.size(-1), 1, {}, pool};
  STD_TORCH_CHECK(call.in_features > 0, "x has no features");
  std::vector<int64_t> sizes = x.sizes().vec();
  Tensors outs;
  for (size_t p = 0; p < weights.size(); ++p) {
    Projection& projection =
        call.projections.emplace_back(as_dense_projection(weights[p], biases[p], call.in_features));
    sizes.back() = projection.width;
    projection.out = as_matrix(outs.emplace_back(empty(sizes, x.scalar_type())), "out");
  }
  project(call, rows, torch_threads());
  return outs;
}

Tensors linear(Tensor x, Tensors weights, OptionalTensors biases) {
  return run_linear(x, weights, biases, {}, rows_without_adapters(row_count(x, "x")));
}

Tensors lora_linear(Tensor x, Tensors weights, OptionalTensors biases, Tensor factors, Tensor table,
                    int64_t site, Tensor /*ids*/, Tensor order, Tensor starts,
                    int64_t /*rank_hint*/) {
  const LoraPool pool = as_lora_pool(factors, table, site, weights.size());
  return run_linear(x, weights, biases, pool,
                    rows_by_slot(row_count(x, "x"), table.size(0), order, starts, true));
}

void lora_add_(Tensors outs, Tensor x, Tensor factors, Tensor table, int64_t site, Tensor /*ids*/,
               Tensor order, Tensor starts, int64_t /*rank_hint*/) {
  const int64_t tokens = row_count(x, "x");
  const Tensor input = with_contiguous_rows(x);
  LinearCall call{
      as_matrix(input, "x"), x.size(-1), 1, {}, as_lora_pool(factors, table, site, outs.size())};
  for (const Tensor& out : outs) {
    STD_TORCH_CHECK(row_count(out, "out") == tokens, "out and x must have the same rows");
    call.projections.push_back({as_matrix(out, "out"), out.size(-1), {}, false, 0, {}});
  }
  project(call, rows_by_slot(tokens, table.size(0), order, starts, false), torch_threads());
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
