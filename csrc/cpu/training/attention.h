// Attention on whole rows of a batch, and its gradients. `attention/with_gradients.py` has the
// formulas. All sums are in fp32.
#pragma once

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

struct RowAttention {
  Heads query, key, value;
  float scale;
  bool is_causal;  // whether query i sees the keys up to i alone
  // [rows, queries, keys], true where a key is visible. If it is null, all keys are.
  const bool* mask = nullptr;
  int64_t mask_row_stride = 0, mask_query_stride = 0;
};

struct AttentionGradients {
  Heads query, key, value;
};

// A query that sees no key gives zeros.
void row_attention(const RowAttention& call, const Heads& out, const Threads& threads);

void row_attention_gradients(const RowAttention& call, const Heads& grad_out,
                             const AttentionGradients& grads, const Threads& threads);

}  // namespace ctx2lora::cpu
