// Registers the ops on a quantised weight W [out, in]:
//
//   packed_linear:   out = x dequantize(W)^T + bias
//   packed_rows:     out = dequantize(W)[ids], which is an embedding
#include "cpu/bindings/arguments.h"
#include "cpu/ops/quant_linear.h"

namespace ctx2lora::cpu {
namespace {

Tensor packed_linear(Tensor x, CTX2LORA_WEIGHT_PARAMETERS, OptionalTensor bias) {
  const Weight weight = CTX2LORA_WEIGHT;
  STD_TORCH_CHECK(weight.form && weight.dim() == 2, "the weight must be a packed matrix");
  const int64_t tokens = row_count(x, "x");
  x = with_contiguous_rows(x);
  if (bias) bias = with_contiguous_rows(*bias);
  LinearCall call{as_matrix(x, "x"), x.size(-1), 1, {as_projection(weight, bias, x.size(-1))}, {}};
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = weight.rows;
  const Tensor out = empty(sizes, x.scalar_type());
  call.projections[0].out = as_matrix(out, "out");
  project(call, rows_without_adapters(tokens), torch_threads());
  return out;
}

Tensor packed_rows(Tensor ids, CTX2LORA_WEIGHT_PARAMETERS, ScalarType dtype) {
  const Weight weight = CTX2LORA_WEIGHT;
  STD_TORCH_CHECK(weight.form && weight.dim() == 2, "the weight must be a packed matrix");
  const QuantWeight quant = as_quant_weight(weight);
  const int64_t *wanted = int64_data(ids, "the ids"), count = ids.numel();
  STD_TORCH_CHECK(
      std::all_of(wanted, wanted + count, [&](int64_t id) { return id >= 0 && id < weight.rows; }),
      "an id is out of range for a weight of ", weight.rows, " rows");
  const Tensor out = empty({count, inputs}, dtype);
  const Matrix to = as_matrix(out, "out");
  torch_threads().for_each(ceil_div(count, kQuantTileRows), kQuantTileRows * inputs,
                           [&](int64_t tile) {
                             thread_local Scratch scratch;
                             float* row = scratch.reserve(padded(inputs));
                             QuantRowReader reader(quant, inputs);
                             for (int64_t i = tile * kQuantTileRows;
                                  i < std::min((tile + 1) * kQuantTileRows, count); ++i) {
                               reader.read(wanted[i], row);
                               active_isa().narrow(row, to.row(i), inputs);
                             }
                           });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("packed_linear", TORCH_BOX(&packed_linear));
  m.impl("packed_rows", TORCH_BOX(&packed_rows));
}

}  // namespace ctx2lora::cpu
