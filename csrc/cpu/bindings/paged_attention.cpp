// Registers `paged_attention`, on one layer of a cache. See ops/paged_attention.h for its formula.
#include "cpu/bindings/paged.h"

namespace ctx2lora::cpu {
namespace {

Tensor attend_paged(Tensor query, Tensor cache, Tensor seq_lens, Tensor block_table,
                    OptionalTensor cu_seqlens, double scale, double softcap, int64_t window,
                    OptionalTensor sinks) {
  STD_TORCH_CHECK(cache.dim() == 5, "the cache must be [blocks, heads, 2, block_size, head_dim]");
  const PagedCache paged = as_paged_cache(torch::stable::unsqueeze(cache, 1));
  STD_TORCH_CHECK(query.dim() == 3 && query.is_contiguous() && query.size(1) > 0 &&
                      query.size(1) % paged.heads == 0 && query.size(2) == paged.head_dim &&
                      query.scalar_type() == cache.scalar_type(),
                  "the query must be contiguous, and [tokens, heads, head_dim] like the cache");
  const int64_t heads = query.size(1), width = heads * paged.head_dim;
  STD_TORCH_CHECK(
      !sinks || (sinks->dim() == 1 && sinks->size(0) == heads && sinks->is_contiguous()),
      "the sinks must be contiguous, with one for each head");
  const Tensor out = shaped_like(query);
  paged_attention(
      {float_data(query, "query"), width}, paged,
      as_chunks(cu_seqlens, seq_lens, block_table, query.size(0), cache.size(0), paged.block_size),
      {heads, float(scale), float(softcap), window,
       sinks ? float_data(*sinks, "sinks") : Pointer{}},
      {float_data(out, "out"), width}, torch_threads());
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) { m.impl("paged_attention", TORCH_BOX(&attend_paged)); }

}  // namespace ctx2lora::cpu
