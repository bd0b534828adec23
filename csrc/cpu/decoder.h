// A whole Llama-style layer. It takes the separate ops' steps and roundings, and gives their bits.
#pragma once

#include <array>
#include <functional>

#include "projection.h"
#include "rowwise.h"

namespace ctx2lora::cpu {

// The order of a layer's projections, and of their sites in the pool.
enum DecoderProjection { kQuery, kKey, kValue, kOutput, kGate, kUp, kDown, kDecoderProjections };
enum DecoderNorm { kBeforeAttention, kBeforeMlp, kOnQueries, kOnKeys, kDecoderNorms };

struct DecoderLayer {
  std::array<Projection, kDecoderProjections> projections;  // their `out` is not read
  std::array<Norm, kDecoderNorms> norms;                    // the last two may have no weight
  LoraPool pool;
};

// What all layers of a forward pass share.
struct DecoderStep {
  int64_t rows, tokens, width, head_width;
  CosSin cos_sin;
  std::vector<Row> work;
};

// Gets the step's queries, keys and values, and stores the last two where the cache wants them.
using CachedAttention = std::function<void(const Heads&, const Heads&, const Heads&, Pointer out)>;

void run_layer(const DecoderLayer& layer, const DecoderStep& step, Matrix x, Matrix out,
               const CachedAttention& attention, const Threads& threads);

}  // namespace ctx2lora::cpu
