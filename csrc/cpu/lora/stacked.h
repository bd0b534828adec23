// LoRA on factors that lie in the caller's stacked tensors, padded to one rank, as vLLM and SGLang
// keep them. A slice is one of the projections that share an input, such as q, k or v.
//
//   shrink:   shrunk[slice, row] = A[slice][slot] x[row / rows_per_input]
//   expand:   out[row, the slice's columns] += scale * B[slice][slot] shrunk[slice, row]
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

// A matrix for each slot and expert: [max_rank, width] for A, and [width, max_rank] for B.
struct Stack {
  Pointer data;
  int64_t slot_stride, expert_stride, width;
};

// Rows that have the same slot and expert, and so the same factors.
struct SlotRun {
  const int32_t* rows;
  int64_t count, slot, expert, rank;
  float scale;
};

// The shrink's result: [slices, rows, max_rank].
struct Shrunk {
  Pointer data;
  int64_t rows, max_rank;

  Pointer row(int64_t slice, int64_t index) const {
    return data + (slice * rows + index) * max_rank;
  }
};

// Both touch only the rows that the runs list, up to the runs' ranks. The caller must have checked
// those.
void shrink(const Shrunk& shrunk, Matrix x, int64_t rows_per_input, const std::vector<Stack>& a,
            const std::vector<SlotRun>& runs, const Threads& threads);
void expand(Matrix out, const Shrunk& shrunk, const std::vector<Stack>& b,
            const std::vector<SlotRun>& runs, const Threads& threads);

}  // namespace ctx2lora::cpu
