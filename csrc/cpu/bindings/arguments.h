// Converts PyTorch's tensors and threads into the kernels' own types. The kernels trust their
// arguments, so the checks that keep memory safe are made here.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/ops/linear.h"
#include "tensors.h"

namespace ctx2lora::cpu {

using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;

inline Threads torch_threads() {
  return {torch::stable::get_num_threads(), [](int64_t workers, const std::function<void()>& work) {
            torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) { work(); });
          }};
}

inline Pointer float_data(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.is_cpu(), name, " must be on the CPU");
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return {tensor.data_ptr(), Dtype::kBFloat16};
  if (type == ScalarType::Half) return {tensor.data_ptr(), Dtype::kFloat16};
  STD_TORCH_CHECK(type == ScalarType::Float, name, " must be float32, bfloat16 or float16");
  return {tensor.data_ptr(), Dtype::kFloat32};
}

inline const int32_t* int32_data(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(
      tensor.is_cpu() && tensor.scalar_type() == ScalarType::Int && tensor.is_contiguous(), name,
      " must be a contiguous int32 tensor on the CPU");
  return static_cast<const int32_t*>(tensor.data_ptr());
}

inline const int64_t* int64_data(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(
      tensor.is_cpu() && tensor.scalar_type() == ScalarType::Long && tensor.is_contiguous(), name,
      " must be a contiguous int64 tensor on the CPU");
  return static_cast<const int64_t*>(tensor.data_ptr());
}

inline Matrix as_matrix(const Tensor& tensor, const char* name) {
  return {float_data(tensor, name), row_stride(tensor, name)};
}

inline Tensor with_a_contiguous_axis(const Tensor& weight) {
  const bool usable = weight.stride(-1) == 1 || weight.stride(-2) == 1;
  return usable ? weight : torch::stable::contiguous(weight);
}

inline Tensor empty(const std::vector<int64_t>& sizes, ScalarType type) {
  return torch::stable::empty(sizes, type, std::nullopt,
                              torch::stable::Device(torch::headeronly::DeviceType::CPU));
}

inline Tensor shaped_like(const Tensor& x) { return empty(x.sizes().vec(), x.scalar_type()); }

// The record `Weight` of `quant/weight.py`: [out, in], or [experts, out, in].
struct Weight {
  Tensor values;
  OptionalTensor scales = {}, offsets = {}, units = {}, table = {}, order = {};
  int64_t form = 0, rows = 0, inputs = 0, group = 0;
  bool int8_activations = false;

  int64_t dim() const { return values.dim() - (form != 0); }
  int64_t out() const { return form ? rows : values.size(-2); }
  int64_t in() const { return form ? inputs : values.size(-1); }
  int64_t experts() const { return dim() == 3 ? values.size(0) : 1; }
};

// An op's schema cannot hold a record, so a `Weight` arrives as one parameter for each field.
#define CTX2LORA_WEIGHT_PARAMETERS                                                               \
  Tensor values, OptionalTensor scales, OptionalTensor weight_offsets, OptionalTensor units,     \
      OptionalTensor code_table, OptionalTensor column_order, int64_t form, int64_t weight_rows, \
      int64_t inputs, int64_t group, bool int8_activations
#define CTX2LORA_WEIGHT                                                                         \
  Weight {                                                                                      \
    values, scales, weight_offsets, units, code_table, column_order, form, weight_rows, inputs, \
        group, int8_activations                                                                 \
  }

inline QuantWeight as_quant_weight(const Weight& w) {
  STD_TORCH_CHECK(w.form > 0 && w.form <= int64_t(Form::kFloat8), "unknown form of a weight");
  STD_TORCH_CHECK(w.rows > 0 && w.inputs > 0 && w.group > 0 && w.group % 8 == 0 &&
                      std::max({w.rows, w.inputs, w.group}) < INT32_MAX,
                  "a packed weight's sizes are out of range");
  QuantWeight quant{Form(w.form),
                    reinterpret_cast<const uint32_t*>(int32_data(w.values, "the codes"))};
  quant.tiles = ceil_div(w.rows, kQuantTileRows), quant.columns = round_up(w.inputs, kBlockColumns);
  quant.group = w.group, quant.int8_activations = w.int8_activations;
  const auto checked = [&](const OptionalTensor& part, int64_t size, const char* name) {
    STD_TORCH_CHECK(part && part->is_contiguous() && part->numel() == size, name,
                    " of a packed weight do not fit its shape");
    return *part;
  };
  const int64_t rows = w.experts() * quant.tiles * kQuantTileRows;
  checked(w.values, rows * quant.words(), "the codes");
  const Tensor scales = checked(w.scales, rows * quant.groups(), "the scales");
  if (w.offsets) checked(w.offsets, rows * quant.groups(), "the offsets");
  if (w.units) {
    STD_TORCH_CHECK(w.inputs % kUnitColumns == 0 && kUnitColumns % w.group == 0,
                    "a packed weight's groups do not fit its units");
    const Pointer units = float_data(
        checked(w.units, 2 * rows * (w.inputs / kUnitColumns), "the units"), "the units");
    const auto counts = [&](const Tensor& part) {
      STD_TORCH_CHECK(
          part.is_cpu() && part.scalar_type() == ScalarType::Char && units.dtype == Dtype::kFloat16,
          "units must be float16, and be counted in int8");
      return static_cast<const int8_t*>(part.data_ptr());
    };
    quant.units = static_cast<const uint16_t*>(units.address);
    quant.unit_shift = std::countr_zero<uint64_t>(kUnitColumns / w.group);
    quant.int8_scales = counts(scales);
    if (w.offsets) quant.int8_offsets = counts(*w.offsets);
  } else {
    quant.scales = float_data(scales, "the scales");
    if (w.offsets) quant.offsets = float_data(*w.offsets, "the offsets");
  }
  const bool is_q6_k = quant.form == Form::kInt8 && 2 * w.group == kBlockColumns && !w.offsets;
  STD_TORCH_CHECK(!w.int8_activations || is_q6_k ||
                      (w.group % kBlockColumns == 0 &&
                       (quant.form == Form::kInt4 || quant.form == Form::kInt8)),
                  "this packed weight has no product with a rounded input");
  if (quant.form == Form::kTable4) {
    const Pointer table = float_data(checked(w.table, 16, "the table's entries"), "the table");
    STD_TORCH_CHECK(table.dtype == Dtype::kFloat32, "a packed weight's table must be float32");
    quant.table = static_cast<const float*>(table.address);
  }
  if (w.order) {
    quant.order = int32_data(checked(w.order, w.experts() * w.inputs, "the columns"), "the order");
    quant.order_stride = w.inputs;
  }
  return quant;
}

// Either of the weight's last two axes may be the contiguous one.
inline Projection float_projection(const Tensor& weight) {
  const int64_t width = weight.size(-2), in = weight.size(-1);
  const bool transposed = weight.stride(-1) != 1 && in != 1;
  STD_TORCH_CHECK(!transposed || weight.stride(-2) == 1 || width == 1 || weight.numel() == 0,
                  "a weight must be contiguous along one of its last two axes");
  const Matrix matrix{float_data(weight, "weight"), weight.stride(transposed ? -1 : -2)};
  return {{}, width, matrix, transposed, weight.dim() == 3 ? weight.stride(0) : 0, {}};
}

// The bias is [out], or [experts, out] for a stack of experts.
inline Projection as_projection(const Weight& weight, const OptionalTensor& bias, int64_t in) {
  STD_TORCH_CHECK(weight.in() == in, "a weight takes ", weight.in(),
                  " features, but the input has ", in);
  Projection projection =
      weight.form ? Projection{{}, weight.rows, {}, false, 0, {}, as_quant_weight(weight)}
                  : float_projection(weight.values);
  if (bias) {
    STD_TORCH_CHECK(bias->dim() == weight.dim() - 1 && bias->size(-1) == projection.width &&
                        (weight.dim() == 2 || bias->size(0) == weight.experts()),
                    "a bias does not match its weight's shape");
    projection.bias = as_matrix(*bias, "bias");
  }
  return projection;
}

// This function and the next may replace their tensors with contiguous copies, which the caller
// must keep alive for as long as it uses the result.
inline Projection as_dense_projection(Tensor& weight, std::optional<Tensor>& bias, int64_t in) {
  STD_TORCH_CHECK(weight.dim() == 2, "a weight must be a matrix");
  weight = with_a_contiguous_axis(weight);
  if (bias) bias = with_contiguous_rows(*bias);
  return as_projection({weight}, bias, in);
}

inline Pointer as_norm_weight(Tensor& weight, int64_t width) {
  STD_TORCH_CHECK(weight.dim() == 1 && weight.size(0) == width,
                  "the weight must have one element for each feature");
  weight = with_contiguous_rows(weight);
  return float_data(weight, "weight");
}

// It may replace the tensor with a contiguous copy, which must outlive the result.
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

inline void check_heads(const Heads& q, const Heads& k, const Heads& v) {
  STD_TORCH_CHECK(k.rows == q.rows && k.width == q.width && k.heads > 0 && q.heads % k.heads == 0 &&
                      v.rows == k.rows && v.heads == k.heads && v.tokens == k.tokens,
                  "the shapes of query, key and value do not agree");
}

inline std::vector<Row> rows_without_adapters(int64_t tokens) {
  std::vector<Row> rows(tokens);
  for (int64_t token = 0; token < tokens; ++token) rows[token] = {token, token, 0, -1};
  return rows;
}

// The tokens grouped by slot, as a row table has sorted them. Those without an adapter come last,
// or are left out.
inline std::vector<Row> rows_by_slot(int64_t tokens, int64_t slots, const Tensor& order,
                                     const Tensor& starts, bool keep_without_adapter) {
  const int32_t* sorted = int32_data(order, "the row order");
  const int32_t* start = int32_data(starts, "the slots' starts");
  const int64_t count = order.numel();
  STD_TORCH_CHECK(starts.numel() == slots + 1, "the row table is for ", starts.numel() - 1,
                  " slots, but the pool has ", slots);
  const int64_t length = tokens_per_row(tokens, count);

  std::vector<Row> rows;
  rows.reserve(tokens);
  int64_t slot = 0;
  for (int64_t position = 0; position < count; ++position) {
    while (slot < slots && position >= start[slot + 1]) ++slot;
    if (slot == slots && !keep_without_adapter) break;
    const int64_t row = sorted[position];
    STD_TORCH_CHECK(row >= 0 && row < count, "the row order names row ", row, " of ", count);
    for (int64_t token = row * length; token < (row + 1) * length; ++token) {
      rows.push_back({token, token, 0, static_cast<int32_t>(slot < slots ? slot : -1)});
    }
  }
  return rows;
}

inline LoraPool as_lora_pool(const Tensor& factors, const Tensor& table, int64_t site,
                             int64_t projections) {
  check_pool(factors, table, site, projections);
  STD_TORCH_CHECK(table.is_cpu(), "the pool's table must be on the CPU");
  const auto* entries = static_cast<const LoraEntry*>(table.data_ptr());
  return {float_data(factors, "the pool"), factors.numel(), entries ? entries + site : nullptr,
          table.size(1)};
}

}  // namespace ctx2lora::cpu
