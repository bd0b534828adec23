// The op `decoder_step_`: one step of a lowered program, from packed tokens to logits.
#include <utility>

#include "cpu/bindings/program_reader.h"

namespace ctx2lora::cpu {
namespace {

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

std::vector<int32_t> slots_by_token(const Tensor& slots, int64_t pool_slots,
                                    const std::vector<Chunk>& chunks) {
  const int32_t* slot = int32_data(slots, "the adapters' slots");
  STD_TORCH_CHECK(
      slots.numel() == std::ssize(chunks) &&
          std::all_of(slot, slot + chunks.size(), [&](int32_t s) { return s < pool_slots; }),
      "each sequence needs a slot of the table, or a negative one");
  std::vector<int32_t> by_token;
  for (const Chunk& chunk : chunks) by_token.insert(by_token.end(), chunk.tokens, *slot++);
  return by_token;
}

// `step/batch.py` defines the fields, as `SequenceInfo`.
void read_sequence_info(const Tensor& tensor, int64_t places, Step& step) {
  struct Info {
    int32_t place, source, kept, kept_position, is_long;
  };
  const std::vector<Chunk>& chunks = step.groups[0].chunks;
  const auto* info = reinterpret_cast<const Info*>(int32_data(tensor, "sequence_info"));
  STD_TORCH_CHECK(tensor.numel() == 5 * std::ssize(chunks),
                  "sequence_info must have a row for each sequence");
  for (const Chunk& chunk : chunks) {
    const auto [place, source, kept, kept_position, is_long] = *info++;
    STD_TORCH_CHECK(std::min(place, source) >= 0 && std::max({place, source, kept}) < places,
                    "sequence_info names a place that the cache does not have");
    step.is_long.insert(step.is_long.end(), chunk.tokens, is_long != 0);
    if (chunk.tokens == 0) continue;
    const int64_t kept_after = kept < 0 ? -1 : kept_position - chunk.position;
    STD_TORCH_CHECK(kept < 0 || (kept_after >= 0 && kept_after < chunk.tokens),
                    "a state can be kept only before a token of its chunk");
    step.recurrent_chunks.push_back(
        {chunk.row, chunk.tokens, chunk.position > 0 ? source : -1, place, kept, kept_after});
  }
}

void decoder_step_(Tensor logits, Tensors caches, Tensors tensors, Tensor fields, std::string words,
                   Tensor token_ids, Tensor positions, Tensor cache_indices, Tensor cu_seqlens,
                   Tensor seq_lens, Tensor block_tables, Tensor logit_indices,
                   OptionalTensor sequence_info, OptionalTensor factors, OptionalTensor table,
                   OptionalTensor slots, bool is_invariant) {
  STD_TORCH_CHECK(!factors == !table && !table == !slots, "a pool and its slots go together");
  const int64_t tokens = token_ids.numel(), wanted = logit_indices.numel();
  Step step{tokens};
  step.is_invariant = is_invariant;
  if (factors) step.pool = as_lora_pool(*factors, *table, 0, 0);

  const int64_t paged_groups = std::ranges::count(caches, 6, &Tensor::dim);
  STD_TORCH_CHECK(
      paged_groups > 0 && cache_indices.dim() == 2 && cache_indices.size(0) == paged_groups &&
          block_tables.dim() == 3 && block_tables.size(0) == paged_groups,
      "cache_indices and block_tables must have an entry for each group of paged states");

  FieldTree tree(tensors, fields, std::move(words));
  ProgramReader reader(caches, paged_groups, factors ? table->size(1) : INT32_MAX);
  const Program program = reader.read(tree.root());
  tree.check_all_read();

  step.token_ids = indices_below(token_ids, tokens, reader.vocabulary, "token_ids");
  step.positions = indices_below(positions, tokens, INT32_MAX, "positions");
  for (int64_t group = 0; group < paged_groups; ++group) {
    const int64_t blocks = caches[group].size(0), block_size = caches[group].size(4);
    const Tensor indices = torch::stable::select(cache_indices, 0, group);
    const Tensor block_table = torch::stable::select(block_tables, 0, group);
    step.groups.push_back(
        {indices_below(indices, tokens, blocks * block_size, "cache_indices"),
         as_chunks(cu_seqlens, seq_lens, block_table, tokens, blocks, block_size)});
  }
  STD_TORCH_CHECK(sequence_info || !reader.needs_sequence_info, "this program needs sequence_info");
  if (sequence_info) read_sequence_info(*sequence_info, reader.places, step);
  step.slots = slots ? slots_by_token(*slots, table->size(0), step.groups[0].chunks)
                     : std::vector<int32_t>(tokens, -1);

  const int32_t* indices = indices_below(logit_indices, wanted, tokens, "logit_indices");
  STD_TORCH_CHECK(
      std::adjacent_find(indices, indices + wanted, std::greater_equal()) == indices + wanted,
      "logit_indices must ascend");
  step.logit_indices.assign(indices, indices + wanted);
  STD_TORCH_CHECK(logits.dim() == 2 && logits.size(0) == wanted &&
                      logits.size(1) == program.buffers.at(kLogitsBuffer).columns &&
                      logits.scalar_type() == ScalarType::Float && logits.is_contiguous(),
                  "logits must be fp32, with a row of the head's width for each of logit_indices");

  Stages stages;
  step.begin_stage = [&](const char* name) { stages.begin(name); };
  run_step(program, step, as_matrix(logits, "logits"), torch_threads());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) { m.impl("decoder_step_", TORCH_BOX(&decoder_step_)); }

}  // namespace ctx2lora::cpu
