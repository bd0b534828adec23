// The small steps of a layer. Each computes in fp32, rounds once, and may write over its input.
#pragma once

#include "matrix.h"
#include "threads.h"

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

void rms_norm(Matrix x, const Norm& norm, Matrix out, int64_t rows, int64_t width,
              const Threads& threads);
void swiglu(Matrix gate, Matrix up, Matrix out, int64_t rows, int64_t width,
            const Threads& threads);
void add(Matrix left, Matrix right, Matrix out, int64_t rows, int64_t width,
         const Threads& threads);
void rotary(const Heads& x, const CosSin& cos_sin, const Heads& out, const Threads& threads);

}  // namespace ctx2lora::cpu
