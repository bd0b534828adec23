// Causal attention on a paged KV cache, for a batch that mixes prefill and decode:
//
//   out[token, head] = softmax(softcap(scale * q[token, head] K^T)) V
//
// K and V are the keys and values of the token's sequence up to its own position, and within the
// sliding window. softcap(s) is cap * tanh(s / cap). With grouped queries, consecutive query heads
// share a KV head.
#pragma once

#include <vector>

#include "cpu/runtime/paged_cache.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

// The tokens that one sequence has in this batch: rows [row, row + tokens) of the queries. Their
// keys and values are in the cache already.
struct Chunk {
  int64_t row, tokens;
  int64_t position;  // the first token's index among the sequence's keys
  const int32_t* block_table;
};

struct AttentionRule {
  int64_t heads;
  float scale;
  float softcap;       // 0 for none
  int64_t window;      // how many keys a token sees, its own included; 0 for all
  Pointer sinks = {};  // for each head, one more score in the softmax, with no value. May be null
  // Batch invariance: prompts use the decode kernel too, so chunk boundaries change no bit.
  bool is_invariant = false;
};

// `queries` and `out` are [tokens, heads * head_dim]. The caller must have checked the block
// tables.
void paged_attention(Matrix queries, const PagedCache& cache, const std::vector<Chunk>& chunks,
                     const AttentionRule& rule, Matrix out, const Threads& threads);

}  // namespace ctx2lora::cpu
