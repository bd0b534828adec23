// The CPU's linear layer: the base product and each row's low-rank delta in one pass.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/quant_weight.h"
#include "cpu/runtime/threads.h"
#include "lora_table.h"

namespace ctx2lora::cpu {

// One row of work. Neighbours with the same expert share a pass over its weight, and those that
// also have the same slot share a pass over its factors.
struct Row {
  int64_t input;
  int64_t output;
  int32_t expert;  // 0 in a dense layer
  int32_t slot;    // negative for no adapter
};

struct Projection {
  Matrix out;
  int64_t width;
  Matrix weight;       // [width, in]
  bool is_transposed;  // the weight is [in, width]
  int64_t expert_stride;
  Matrix bias;             // a row for each expert; may be null
  QuantWeight quant = {};  // in the place of `weight`

  // If not, `out` holds the base product already.
  bool has_weight() const { return weight.data || quant; }
};

struct LoraPool {
  Pointer factors;
  int64_t size = 0;
  const LoraEntry* entries = nullptr;  // slot 0's entry for the first projection; the rest follow
  int64_t slot_stride = 0;
};

struct LinearCall {
  Matrix x;
  int64_t in_features;
  int64_t num_experts;
  std::vector<Projection> projections;
  LoraPool pool;
  bool is_invariant = false;  // a row's sums take one order, however many rows there are
};

// out = gain * (weight x + bias + scale * B A x) + adapter's bias, summed in fp32.
// The caller vouches for the rows' indices. A table entry that leaves the pool throws.
void project(const LinearCall& call, const std::vector<Row>& rows, const Threads& threads);

}  // namespace ctx2lora::cpu
