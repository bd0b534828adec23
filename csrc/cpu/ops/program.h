// One step of a whole decoder. `decoder.py` defines the meaning of each record and field.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cpu/ops/linear.h"
#include "cpu/ops/norm_rope.h"
#include "cpu/ops/paged_attention.h"
#include "route_rule.h"

namespace ctx2lora::cpu {

struct Linear {
  Projection projection;  // its `out` is not read
  int64_t in, experts, site;
};

struct Rotary {
  Pointer inv_freq;
  float scale;
};

struct SelfAttention {
  Linear q, k, v, o;  // the first three have consecutive sites
  std::optional<Norm> q_norm, k_norm;
  std::optional<Rotary> rotary;
  AttentionRule rule;
};

struct Mlp {
  Linear gate, up, down;  // the first two have consecutive sites
  Activation activation;
  std::optional<Linear> output_gate;
};

struct Moe {
  Linear router;
  RouteRule rule;
  Linear gate_up, down;
  Activation activation;
};

struct DecoderLayer {
  Norm attention_norm;
  SelfAttention attention;
  std::optional<Norm> attention_output_norm;
  Norm mlp_norm;
  std::optional<Mlp> mlp;
  std::optional<Moe> moe;
  std::optional<Norm> mlp_output_norm;
  float residual_scale;
};

struct Decoder {
  Projection embedding;
  int64_t hidden_size;
  float embedding_scale;
  std::vector<DecoderLayer> layers;
  Norm norm;
  Linear head;
  float logit_scale, logit_softcap;
};

struct Step {
  int64_t tokens;
  const int32_t *token_ids, *positions, *slot_mapping;
  std::vector<Chunk> chunks;           // they cover the tokens, in order
  std::vector<int32_t> adapter_slots;  // of each chunk
  std::vector<int32_t> logit_indices;  // ascending
  PagedCache cache;                    // of the first layer
  int64_t layer_stride;
  LoraPool pool;      // from site 0
  bool is_invariant;  // a token's bits depend on no other sequence, nor on where its chunk begins
  std::function<void(const char* name)> begin_stage = [](const char*) {};  // for a profiler
};

// The caller vouches for every shape and index. `logits` is fp32.
void run_step(const Decoder& decoder, const Step& step, Matrix logits, const Threads& threads);

}  // namespace ctx2lora::cpu
