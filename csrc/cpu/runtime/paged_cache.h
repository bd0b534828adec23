// Keys and values in blocks of a few tokens.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

// One layer's share of every block: [blocks, heads, keys and then values, block_size, head_dim].
// Only the blocks need not be adjacent.
struct PagedCache {
  Pointer data;
  int64_t block_stride, heads, block_size, head_dim;

  // The token's value lies `value_offset()` further on.
  Pointer key(int64_t block, int64_t head, int64_t token) const {
    return data + (block * block_stride + (2 * head * block_size + token) * head_dim);
  }
  int64_t value_offset() const { return block_size * head_dim; }
};

// Queries of one sequence that share a key head, on some of its keys.
struct AttentionTile {
  const PagedCache& cache;
  const int32_t* block_table;
  int64_t head, first_key, end_key;
  // Query i belongs to the token at `position + i / group`, and sees `window` keys up to that one.
  int64_t queries, position, group, window;
  float softcap;  // 0 for none
  // A row for each query, padded with zeros. It holds the scaled query, and then its result.
  float* rows;
  int64_t stride;
  float* log_sums;  // of each query's exponentials
  float* scratch;
};

}  // namespace ctx2lora::cpu
