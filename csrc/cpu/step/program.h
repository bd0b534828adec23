// One step of a whole decoder: replays a list of launches, and knows no model.
//
// The threads are woken once, and stay awake for the whole step.
#pragma once

#include <functional>
#include <vector>

#include "cpu/ops/paged_attention.h"
#include "cpu/step/launches.h"

namespace ctx2lora::cpu {

struct Program {
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
};

// Where the step's tokens lie in the cache of one group of paged states.
struct CacheGroup {
  const int32_t* cache_indices;
  std::vector<Chunk> chunks;  // they cover the tokens, in order
};

struct Step {
  int64_t tokens;
  const int32_t *token_ids, *positions;
  std::vector<CacheGroup> groups;
  std::vector<RecurrentChunk> recurrent_chunks;
  std::vector<bool> is_long;           // for each token, if the program has LongRoPE
  std::vector<int32_t> slots;          // of each token's adapter
  std::vector<int32_t> logit_indices;  // ascending
  LoraPool pool;                       // from site 0
  bool is_invariant;  // a token's bits depend on no other sequence, nor on where its chunk begins
  std::function<void(const char* name)> begin_stage = [](const char*) {};  // for a profiler
};

// The caller must have checked every shape and index. `logits` is fp32.
void run_step(const Program& program, const Step& step, Matrix logits, const Threads& threads);

}  // namespace ctx2lora::cpu
