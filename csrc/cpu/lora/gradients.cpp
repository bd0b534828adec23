// Both gradients have one form. One operand, x or grad, is shrunk by its factor, and the result is
// multiplied by the other operand. A task sums some columns of one gradient over all of a group's
// tokens, so the bits do not depend on the threads.
#include "cpu/lora/gradients.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "cpu/lora/stacked.h"
#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

// The tokens that share their factors.
struct Group {
  const int32_t* tokens;
  int64_t count, expert;
  const LoraEntry* entry;
  float* gradients;  // of its slot: all experts' A, and then their B
};

// Lists the groups of the trainable slots, even those with no tokens, whose gradients are zeros.
std::vector<Group> find_groups(const GradientCall& c, const std::vector<Row>& rows,
                               const int32_t* tokens) {
  std::vector<Group> groups;
  int64_t end = 0;
  for (int64_t index = 0; index < c.slots * c.experts; ++index) {
    const int64_t first = end, slot = index / c.experts, offset = c.offsets[slot];
    while (end < std::ssize(rows) && rows[end].slot == index) ++end;
    const LoraEntry* entry = c.pool.entries + slot * c.pool.slot_stride;
    if (offset < 0 || entry->rank == 0) continue;
    if (!entry->fits(c.pool.size, c.in, c.out, c.experts) ||
        offset > c.size - c.experts * entry->rank * (c.in + c.out)) {
      throw std::runtime_error("an adapter's factors or their gradients are out of bounds");
    }
    groups.push_back({tokens + first, end - first, index % c.experts, entry, c.result + offset});
  }
  return groups;
}

// One of the two gradients.
struct Side {
  bool is_a;
  Matrix shrunk_operand, other_operand;
  int64_t shrunk_width, width;
};

void shrink_groups(const GradientCall& c, const Side& side, const std::vector<Group>& groups,
                   const Shrunk& shrunk, const Threads& threads) {
  std::vector<SlotRun> runs;
  for (const Group& group : groups) {
    const LoraEntry& entry = *group.entry;
    const int64_t start =
        (side.is_a ? entry.b : entry.a) + group.expert * entry.rank * side.shrunk_width;
    for (int64_t first = 0; first < group.count; first += kMaxBlockRows) {
      const int64_t count = std::min(kMaxBlockRows, group.count - first);
      runs.push_back({group.tokens + first, count, start, 0, entry.rank, 1});
    }
  }
  // The pool serves as a stack in which a factor's offset is its slot.
  shrink(shrunk, side.shrunk_operand, 1, {{c.pool.factors, 1, 0, side.shrunk_width}}, runs,
         threads);
}

// Writes columns [column, column + width) of scale * shrunk^T @ the other operand.
void sum_over_tokens(const GradientCall& c, const Side& side, const Group& group,
                     const Shrunk& shrunk, int64_t column, int64_t width) {
  const int64_t rank = group.entry->rank, stride = padded(width);
  const int64_t shrunk_stride = padded(kGradientTokens);
  const Dtype dtype = side.other_operand.data.dtype;
  thread_local Scratch scratch;
  float* sums = scratch.reserve(rank * (stride + shrunk_stride) + kGradientTokens * stride);
  float* transposed = sums + rank * stride;
  const Matrix gathered{{transposed + rank * shrunk_stride, dtype}, stride};
  std::fill_n(sums, rank * stride, 0.0f);
  const float scale = group.entry->scale;
  for (int64_t first = 0; first < group.count; first += kGradientTokens) {
    const int64_t count = std::min(kGradientTokens, group.count - first);
    if (count % kMaxLanes) std::fill_n(transposed, rank * shrunk_stride, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = group.tokens[first + i];
      const auto* row = static_cast<const float*>(shrunk.row(0, token).address);
      for (int64_t r = 0; r < rank; ++r) transposed[r * shrunk_stride + i] = scale * row[r];
      std::memcpy(gathered.row(i).address, (side.other_operand.row(token) + column).address,
                  width * element_size(dtype));
    }
    active_isa().gemm_kn({transposed, shrunk_stride, gathered, sums, stride, rank, width, count});
  }
  float* out = group.gradients + (side.is_a ? 0 : c.experts * rank * c.in) +
               group.expert * rank * side.width;
  if (side.is_a) {
    for (int64_t r = 0; r < rank; ++r)
      std::copy_n(sums + r * stride, width, out + r * side.width + column);
    return;
  }
  for (int64_t n = 0; n < width; ++n) {
    for (int64_t r = 0; r < rank; ++r) out[(column + n) * rank + r] = sums[r * stride + n];
  }
}

}  // namespace

void factor_gradients(const GradientCall& c, const std::vector<Row>& rows, const Threads& threads) {
  std::vector<int32_t> tokens;
  for (const Row& row : rows) tokens.push_back(row.input);
  const std::vector<Group> groups = find_groups(c, rows, tokens.data());
  int64_t max_rank = 0;
  for (const Group& group : groups) max_rank = std::max(max_rank, group.entry->rank);
  const auto memory = std::make_unique_for_overwrite<float[]>(c.tokens * max_rank);
  const Shrunk shrunk{{memory.get()}, c.tokens, max_rank};
  for (const Side& side :
       {Side{true, c.grad, c.x, c.out, c.in}, Side{false, c.x, c.grad, c.in, c.out}}) {
    shrink_groups(c, side, groups, shrunk, threads);
    const int64_t blocks = ceil_div(side.width, kGradientColumns), count = std::ssize(groups);
    const int64_t products = (std::ssize(rows) / std::max<int64_t>(count, 1) + 1) * max_rank;
    threads.for_each(count * blocks, products * kGradientColumns / kProductsPerOperation,
                     [&](int64_t task) {
                       const int64_t column = task % blocks * kGradientColumns;
                       const int64_t width = std::min(kGradientColumns, side.width - column);
                       sum_over_tokens(c, side, groups[task / blocks], shrunk, column, width);
                     });
  }
}

}  // namespace ctx2lora::cpu
