// LoRA on factors that lie in the caller's stacks, padded to one rank.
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

// Rows with the same factors.
struct SlotRun {
  const int32_t* rows;
  int64_t count, slot, expert, rank;
  float scale;
};

// [slices, rows, max_rank]
struct Shrunk {
  Pointer data;
  int64_t rows, max_rank;

  Pointer row(int64_t slice, int64_t index) const {
    return data + (slice * rows + index) * max_rank;
  }
};

// Both touch only the rows of the runs, up to their ranks. The caller vouches for those.
void shrink(const Shrunk& shrunk, Matrix x, int64_t rows_per_input, const std::vector<Stack>& a,
            const std::vector<SlotRun>& runs, const Threads& threads);
void expand(Matrix out, const Shrunk& shrunk, const std::vector<Stack>& b,
            const std::vector<SlotRun>& runs, const Threads& threads);

}  // namespace ctx2lora::cpu
