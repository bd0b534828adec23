// Causal attention of packed tokens on a paged cache, with prefill and decode mixed.
#pragma once

#include <vector>

#include "cpu/runtime/paged_cache.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

// Consecutive tokens of a sequence, whose keys and values are in the cache already.
struct Chunk {
  int64_t row, tokens;
  int64_t position;  // of the first, among the sequence's keys
  const int32_t* block_table;
};

struct AttentionRule {
  int64_t heads;
  float scale;
  float softcap;              // 0 for none
  int64_t window;             // the keys that a token sees, its own included; 0 for all
  bool is_invariant = false;  // a prompt's tokens take the sums that they would in decode
};

// A row of `queries` and of `out` holds a token's heads. The caller vouches for the block tables.
void paged_attention(Matrix queries, const PagedCache& cache, const std::vector<Chunk>& chunks,
                     const AttentionRule& rule, Matrix out, const Threads& threads);

}  // namespace ctx2lora::cpu
