#include <numeric>
#include <utility>

#include "cpu/bindings/program_reader.h"

namespace ctx2lora::cpu {
namespace {

const int32_t* indices_below(const Tensor& tensor, int64_t count, int64_t limit, const char* name) {
  const int32_t* values = int32_data(tensor, name);
  STD_TORCH_CHECK(tensor.numel() == count, name, " must have ", count, " elements");
  STD_TORCH_CHECK(
      std::all_of(values, values + count, [&](int32_t v) { return v >= 0 && v < limit; }), name,
      " must lie between 0 and ", limit - 1);
  return values;
}

PagedCache cache_of(const Tensor& cache) {
  STD_TORCH_CHECK(
      cache.dim() == 6 && cache.size(3) == 2 && cache.numel() > 0 && cache.is_contiguous(),
      "the cache must be contiguous, and [blocks, layers, heads, 2, block_size, head_dim]");
  return {float_data(cache, "the cache"), cache.numel() / cache.size(0), cache.size(2),
          cache.size(4), cache.size(5)};
}

// Without `cu_seqlens`, each sequence has one token.
std::vector<Chunk> chunks_of(const OptionalTensor& cu_seqlens, const Tensor& seq_lens,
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

Tensor attend_paged(Tensor query, Tensor cache, Tensor seq_lens, Tensor block_table,
                    OptionalTensor cu_seqlens, double scale, double softcap, int64_t window) {
  STD_TORCH_CHECK(cache.dim() == 5, "the cache must be [blocks, heads, 2, block_size, head_dim]");
  const PagedCache paged = cache_of(torch::stable::unsqueeze(cache, 1));
  STD_TORCH_CHECK(query.dim() == 3 && query.is_contiguous() && query.size(1) > 0 &&
                      query.size(1) % paged.heads == 0 && query.size(2) == paged.head_dim &&
                      query.scalar_type() == cache.scalar_type(),
                  "the query must be contiguous, and [tokens, heads, head_dim] like the cache");
  const int64_t heads = query.size(1), width = heads * paged.head_dim;
  const Tensor out = shaped_like(query);
  paged_attention(
      {float_data(query, "query"), width}, paged,
      chunks_of(cu_seqlens, seq_lens, block_table, query.size(0), cache.size(0), paged.block_size),
      {heads, float(scale), float(softcap), window}, {float_data(out, "out"), width},
      torch_threads());
  return out;
}

// Shows the parts of a step to PyTorch's profiler, one after the other.
class Stages {
 public:
  ~Stages() { end(); }

  void begin(const char* name) {
    end();
    TORCH_ERROR_CODE_CHECK(aoti_record_function_start(name, nullptr, nullptr, 0, &open_));
  }

 private:
  void end() {
    if (open_) aoti_record_function_end(std::exchange(open_, nullptr));
  }

  AtenRecordFunctionHandle open_ = nullptr;
};

void decoder_step_(Tensor logits, Tensor cache, Tensors tensors, Tensor numbers, Tensor token_ids,
                   Tensor positions, Tensor slot_mapping, Tensor cu_seqlens, Tensor seq_lens,
                   Tensor block_table, Tensor logit_indices, OptionalTensor factors,
                   OptionalTensor table, std::optional<int64_t> /*site*/,
                   OptionalTensor adapter_slots, OptionalTensor /*row_order*/,
                   OptionalTensor /*row_starts*/, std::optional<int64_t> /*rank_hint*/,
                   bool is_invariant) {
  STD_TORCH_CHECK(!factors == !table && !table == !adapter_slots,
                  "a pool and its slots go together");
  const int64_t tokens = token_ids.numel(), sequences = seq_lens.numel(),
                wanted = logit_indices.numel();
  Step step{tokens};
  step.is_invariant = is_invariant;
  step.cache = cache_of(cache), step.layer_stride = step.cache.block_stride / cache.size(1);
  if (factors) step.pool = as_lora_pool(*factors, *table, 0, 0);
  DecoderReader reader(tensors, numbers, step.cache, factors ? table->size(1) : INT64_MAX);
  const Decoder decoder = reader.decoder();
  STD_TORCH_CHECK(std::ssize(decoder.layers) == cache.size(1),
                  "the cache has other layers than the decoder");

  const int64_t blocks = cache.size(0), block_size = step.cache.block_size;
  step.token_ids = indices_below(token_ids, tokens, reader.vocabulary, "token_ids");
  step.positions = indices_below(positions, tokens, INT32_MAX, "positions");
  step.slot_mapping = indices_below(slot_mapping, tokens, blocks * block_size, "slot_mapping");
  step.chunks = chunks_of(cu_seqlens, seq_lens, block_table, tokens, blocks, block_size);
  const int32_t* indices = indices_below(logit_indices, wanted, tokens, "logit_indices");
  STD_TORCH_CHECK(
      std::adjacent_find(indices, indices + wanted, std::greater_equal()) == indices + wanted,
      "logit_indices must ascend");
  step.logit_indices.assign(indices, indices + wanted);
  step.adapter_slots.assign(sequences, -1);
  if (adapter_slots) {
    const int32_t* slots = int32_data(*adapter_slots, "the adapters' slots");
    STD_TORCH_CHECK(
        adapter_slots->numel() == sequences &&
            std::all_of(slots, slots + sequences, [&](int32_t s) { return s < table->size(0); }),
        "each sequence needs a slot of the pool, or a negative one");
    step.adapter_slots.assign(slots, slots + sequences);
  }
  STD_TORCH_CHECK(logits.dim() == 2 && logits.size(0) == wanted &&
                      logits.size(1) == decoder.head.projection.width &&
                      logits.scalar_type() == ScalarType::Float && logits.is_contiguous(),
                  "logits must be fp32, with a row of the head's width for each of logit_indices");
  Stages stages;
  step.begin_stage = [&](const char* name) { stages.begin(name); };
  run_step(decoder, step, as_matrix(logits, "logits"), torch_threads());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("paged_attention", TORCH_BOX(&attend_paged));
  m.impl("decoder_step_", TORCH_BOX(&decoder_step_));
}

}  // namespace ctx2lora::cpu
