// Linear layers with another LoRA adapter, and another expert, on each row:
//
//   out[row] = gain * (W[expert] x[row] + bias[expert] + scale * B A x[row]) + adapter_bias
//
// x is [rows, in], W is [width, in] and out is [rows, width]. A [rank, in], B [width, rank], the
// scale, DoRA's gain and the adapter's bias come from the row's slot in the pool. Projections that
// share x, such as q, k and v, are computed in one call.
//
// The LoRA op, the experts and the runner all use this one function. It reads weights in place and
// in their own dtype, sums in fp32, and rounds once. The bits of a result do not depend on the
// number of threads: one thread sums each output, with a kernel that the whole call's shape
// chooses. That is also why no product is handed to PyTorch, whose order of sums changes with its
// threads.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/quant_weight.h"
#include "cpu/runtime/threads.h"
#include "lora_table.h"

namespace ctx2lora::cpu {

// Reads row `input` of x and writes row `output` of each projection. Sort the rows by expert and
// then by slot: neighbours share one pass over their expert's weight, and over their slot's
// factors.
struct Row {
  int64_t input;
  int64_t output;
  int32_t expert;  // 0 in a dense layer
  int32_t slot;    // negative for no adapter
};

struct Projection {
  Matrix out;
  int64_t width;
  Matrix weight;       // [width, in_features]
  bool is_transposed;  // the weight is stored as [in_features, width]
  int64_t expert_stride;
  Matrix bias;             // a row for each expert; may be null
  QuantWeight quant = {};  // if set, it is used in place of `weight`

  // Without a weight, `out` already holds the base product, and the adapters are applied to it.
  bool has_weight() const { return weight.data || quant; }
};

struct LoraPool {
  Pointer factors;
  int64_t size = 0;
  // Projection p of a slot has the entry entries[slot * slot_stride + p].
  const LoraEntry* entries = nullptr;
  int64_t slot_stride = 0;
};

struct LinearCall {
  Matrix x;
  int64_t in_features;
  int64_t num_experts;
  std::vector<Projection> projections;
  LoraPool pool;
  // Batch invariance: a row's result has the same bits whatever else is in the batch.
  bool is_invariant = false;
};

// The caller must have checked the rows' indices. Throws if a table entry reaches outside the pool.
void project(const LinearCall& call, const std::vector<Row>& rows, const Threads& threads);

}  // namespace ctx2lora::cpu
