// Converts a paged cache and its sequences into the kernels' types, and checks every index.
#pragma once

#include <numeric>

#include "cpu/bindings/arguments.h"
#include "cpu/ops/paged_attention.h"

namespace ctx2lora::cpu {

inline const int32_t* indices_below(const Tensor& tensor, int64_t count, int64_t limit,
                                    const char* name) {
  const int32_t* values = int32_data(tensor, name);
  STD_TORCH_CHECK(tensor.numel() == count, name, " must have ", count, " elements");
  STD_TORCH_CHECK(
      std::all_of(values, values + count, [&](int32_t v) { return v >= 0 && v < limit; }), name,
      " must lie between 0 and ", limit - 1);
  return values;
}

// Returns a view of the cache's first layer.
inline PagedCache as_paged_cache(const Tensor& cache) {
  STD_TORCH_CHECK(
      cache.dim() == 6 && cache.size(3) == 2 && cache.numel() > 0 && cache.is_contiguous(),
      "the cache must be contiguous, and [blocks, layers, heads, 2, block_size, head_dim]");
  return {float_data(cache, "the cache"), cache.numel() / cache.size(0), cache.size(2),
          cache.size(4), cache.size(5)};
}

// Without `cu_seqlens`, each sequence has one token.
inline std::vector<Chunk> as_chunks(const OptionalTensor& cu_seqlens, const Tensor& seq_lens,
                                    const Tensor& block_table, int64_t tokens, int64_t blocks,
                                    int64_t block_size) {
  const int64_t count = seq_lens.numel();
  STD_TORCH_CHECK(block_table.dim() == 2 && block_table.size(0) == count,
                  "block_table must have a row for each sequence");
  const int64_t width = block_table.size(1);
  const int32_t* table = indices_below(block_table, count * width, blocks, "block_table");
  std::vector<int32_t> one_each(cu_seqlens ? 0 : count + 1);
  std::iota(one_each.begin(), one_each.end(), 0);
  const int32_t* starts = cu_seqlens
                              ? indices_below(*cu_seqlens, count + 1, tokens + 1, "cu_seqlens")
                              : one_each.data();
  const int32_t* lengths = indices_below(seq_lens, count, width * block_size + 1, "seq_lens");
  STD_TORCH_CHECK(starts[0] == 0 && starts[count] == tokens, "cu_seqlens must cover the tokens");
  std::vector<Chunk> chunks;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t added = starts[i + 1] - starts[i];
    STD_TORCH_CHECK(added >= 0 && added <= lengths[i],
                    "cu_seqlens must ascend, by at most seq_lens");
    chunks.push_back({starts[i], added, lengths[i] - added, table + i * width});
  }
  return chunks;
}

}  // namespace ctx2lora::cpu
