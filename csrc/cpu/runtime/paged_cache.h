// The paged KV cache, as attention sees it.
//
// Sequences grow and share prefixes, so they cannot each own a contiguous range of the cache. As in
// vLLM, the cache is cut into blocks of `block_size` tokens, and each sequence has a block table:
// the token at position p lies in block block_table[p / block_size], at offset p % block_size.
//
// Within a block, a head's keys are adjacent and its values follow them, so a thread that works on
// one head reads one contiguous range of each block:
//
//              |----------- head 0 ------------|----------- head 1 ------------|
//   block 0:   | k0 k1 ... k15 | v0 v1 ... v15 | k0 k1 ... k15 | v0 v1 ... v15 | ...
//   block 1:   | k0 k1 ... k15 | v0 v1 ... v15 | k0 k1 ... k15 | v0 v1 ... v15 | ...
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/runtime/matrix.h"

namespace ctx2lora::cpu {

// One layer's cache: [blocks, heads, 2, block_size, head_dim]. Each block is contiguous. Blocks lie
// `block_stride` apart, which leaves room for other layers between them.
struct PagedCache {
  Pointer data;
  int64_t block_stride, heads, block_size, head_dim;

  // The token's value lies `value_offset()` elements after its key.
  Pointer key(int64_t block, int64_t head, int64_t token) const {
    return data + (block * block_stride + (2 * head * block_size + token) * head_dim);
  }
  int64_t value_offset() const { return block_size * head_dim; }
};

// Consecutive keys that lie in one block of the cache.
struct KeyRun {
  Pointer keys;
  int64_t count;
};

// One task for the attention loops: queries of one sequence that share the KV head `head`, on the
// keys at positions [first_key, end_key). A query is one query head of one token.
struct AttentionTile {
  const PagedCache& cache;
  const int32_t* block_table;
  int64_t head, first_key, end_key;
  // Query i belongs to the token at `position + i / group`. It sees the last `window` keys up to
  // and including that token's.
  int64_t queries, position, group, window;
  float scale;
  float softcap;  // 0 for none
  // [queries, stride], padded with zeros. A row holds the query on entry, and its attention output
  // on return.
  float* rows;
  int64_t stride;
  float* log_sums;  // [queries]: the log-sum-exp of each query's scores. Prefill takes null
  float* scratch;

  // The keys from position `first` to the end of its block, or to `end`.
  KeyRun run_at(int64_t first, int64_t end) const {
    const uint32_t size = cache.block_size, block = uint32_t(first) / size;
    const int64_t offset = first - block * size;
    return {cache.key(block_table[block], head, offset), std::min(size - offset, end - first)};
  }
};

}  // namespace ctx2lora::cpu
