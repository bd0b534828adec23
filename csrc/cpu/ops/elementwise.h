// The small ops between a layer's products. Each computes in fp32, rounds once, and may write over
// its input.
#pragma once

#include "cpu/runtime/threads.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {

struct Norm {
  Pointer weight;  // null for a weight of ones
  float offset, epsilon;
};

// Fills `gain` with weight + offset, and returns it.
const float* norm_gain(const Norm& norm, float* gain, int64_t width);

// out = x / sqrt(mean(x^2) + epsilon) * (weight + offset), for each row.
void rms_norm(Matrix x, const Norm& norm, Matrix out, int64_t rows, int64_t width,
              const Threads& threads);

// out = activation(gate) * up, for one row or for many.
void gated(Activation activation, Pointer gate, Pointer up, Pointer out, int64_t width);
void gated(Activation activation, Matrix gate, Matrix up, Matrix out, int64_t rows, int64_t width,
           const Threads& threads);

// The same with gpt-oss's gate. In `gate_up`, the two alternate.
void gated(ClampedGate rule, Matrix gate_up, Matrix out, int64_t rows, int64_t width,
           const Threads& threads);

// out = the sum of topk_weights[i] * outputs[i] over one token's k choices. A choice whose id is
// not an expert's is skipped.
void sum_choices(Matrix outputs, const int64_t* topk_ids, const float* topk_weights, int64_t k,
                 int64_t experts, Pointer out, int64_t width);

}  // namespace ctx2lora::cpu
