// The small steps of a layer. Each computes in fp32, rounds once, and may write over its input.
#pragma once

#include "cpu/runtime/threads.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {

struct Norm {
  Pointer weight;
  float offset, epsilon;
};

// A row of each for every token. If there are fewer, they repeat.
struct CosSin {
  Matrix cos, sin;
  int64_t count;
};

// Fills `gain` with what the norm multiplies by, and returns it.
const float* gain_of(const Norm& norm, float* gain, int64_t width);

void rms_norm(Matrix x, const Norm& norm, Matrix out, int64_t rows, int64_t width,
              const Threads& threads);
void gated(Activation activation, Matrix gate, Matrix up, Matrix out, int64_t rows, int64_t width,
           const Threads& threads);
// For one token: `start`, which may be null, plus the weighted outputs of its k experts.
void sum_choices(Matrix outputs, const int64_t* topk_ids, const float* topk_weights, int64_t k,
                 int64_t experts, Pointer start, Pointer out, int64_t width);
void rotary(const Heads& x, const CosSin& cos_sin, const Heads& out, const Threads& threads);

}  // namespace ctx2lora::cpu
