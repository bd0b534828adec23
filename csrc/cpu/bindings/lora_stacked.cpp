// Registers the ops of cpu/lora/stacked.h. `lora/stacked.py` has already checked the arguments,
// with better messages. The checks here keep memory safe.
#include <cstring>
#include <memory>

#include "cpu/bindings/arguments.h"
#include "cpu/lora/stacked.h"

namespace ctx2lora::cpu {
namespace {

// The fields of Python's slot table. `groups` holds slot * experts + expert for each row. The
// table's sorted order is not used: on a CPU, sorting again costs less than checking it.
#define CTX2LORA_SLOT_PARAMETERS                                                            \
  Tensor groups, OptionalTensor /*order*/, OptionalTensor /*starts*/, OptionalTensor ranks, \
      OptionalTensor scales, int64_t num_slots, int64_t experts
#define CTX2LORA_SLOTS \
  Slots { groups, ranks, scales, num_slots, experts }

struct Slots {
  const Tensor& groups;
  const OptionalTensor &ranks, &scales;
  int64_t count, experts;
};

// Sorts the rows by slot and expert, and cuts them into runs of at most kMaxBlockRows.
class Runs {
 public:
  Runs(const Slots& slots, int64_t rows, int64_t max_rank) {
    const int32_t* group = int32_data(slots.groups, "the slots");
    const int32_t* ranks = slots.ranks ? int32_data(*slots.ranks, "the ranks") : nullptr;
    const Pointer scales = slots.scales ? float_data(*slots.scales, "the scales") : Pointer{};
    STD_TORCH_CHECK(!ranks || slots.ranks->numel() == slots.count, "each slot needs a rank");
    STD_TORCH_CHECK(
        !slots.scales || (slots.scales->numel() == slots.count && slots.scales->is_contiguous() &&
                          scales.dtype == Dtype::kFloat32),
        "each slot needs a scale in float32");
    for (int64_t row = 0, end = std::min(rows, slots.groups.numel()); row < end; ++row) {
      if (group[row] >= 0 && group[row] / slots.experts < slots.count) order_.push_back(row);
    }
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int32_t left, int32_t right) { return group[left] < group[right]; });
    for (int64_t first = 0, end = 0; first < std::ssize(order_); first = end) {
      const int64_t run_group = group[order_[first]], slot = run_group / slots.experts;
      const int64_t limit = std::min(first + kMaxBlockRows, std::ssize(order_));
      while (end < limit && group[order_[end]] == run_group) ++end;
      const int64_t rank = ranks ? std::min<int64_t>(ranks[slot], max_rank) : max_rank;
      const float scale = scales ? static_cast<const float*>(scales.address)[slot] : 1;
      if (rank > 0) {
        list.push_back({&order_[first], end - first, slot, run_group % slots.experts, rank, scale});
      }
    }
  }

  std::vector<SlotRun> list;

 private:
  std::vector<int32_t> order_;
};

int64_t stack_rank(const Tensors& factors, int64_t rank_axis) {
  STD_TORCH_CHECK(!factors.empty() && factors[0].dim() >= 3, "there is no stack of factors");
  return factors[0].size(rank_axis);
}

std::vector<Stack> as_stacks(const Tensors& factors, const Slots& slots, int64_t rank_axis,
                             int64_t max_rank) {
  std::vector<Stack> stacks;
  for (const Tensor& each : factors) {
    const auto sizes = each.sizes(), strides = each.strides();
    const int64_t last = std::ssize(sizes) - 1, experts = last == 3 ? sizes[1] : 1;
    STD_TORCH_CHECK((last == 2 || last == 3) && sizes[0] == slots.count && slots.experts > 0 &&
                        (experts == 1 || experts == slots.experts) &&
                        sizes[last + 1 + rank_axis] == max_rank,
                    "a stack does not fit the slots, the experts or the rank");
    STD_TORCH_CHECK((strides[last] == 1 || sizes[last] == 1) &&
                        (strides[last - 1] == sizes[last] || sizes[last - 1] == 1),
                    "each matrix of a stack must be contiguous");
    stacks.push_back({float_data(each, "a stack"), strides[0], experts > 1 ? strides[1] : 0,
                      sizes[last - 2 - rank_axis]});
    STD_TORCH_CHECK(stacks.back().data.dtype == stacks[0].data.dtype, "the stacks' dtypes differ");
  }
  return stacks;
}

Shrunk as_shrunk(const Tensor& shrunk, int64_t slices) {
  STD_TORCH_CHECK(shrunk.dim() == 3 && shrunk.size(0) == slices && shrunk.is_contiguous(),
                  "the shrunk values must be contiguous, as [slices, rows, rank]");
  return {float_data(shrunk, "the shrunk values"), shrunk.size(1), shrunk.size(2)};
}

void checked_shrink(const Shrunk& shrunk, const Tensor& x, const Tensors& a, const Slots& slots,
                    const Runs& runs) {
  const std::vector<Stack> stacks = as_stacks(a, slots, -2, shrunk.max_rank);
  const Tensor input = with_contiguous_rows(x);
  const int64_t rows_per_input = tokens_per_row(shrunk.rows, row_count(x, "x"));
  for (const Stack& stack : stacks) {
    STD_TORCH_CHECK(stack.width == x.size(-1) && stack.width > 0, "A does not fit x");
  }
  shrink(shrunk, as_matrix(input, "x"), rows_per_input, stacks, runs.list, torch_threads());
}

void checked_expand(const Tensor& out, const Shrunk& shrunk, const Tensors& b, int64_t offset,
                    const Slots& slots, const Runs& runs) {
  const std::vector<Stack> stacks = as_stacks(b, slots, -1, shrunk.max_rank);
  int64_t width = 0;
  for (const Stack& stack : stacks) width += stack.width;
  STD_TORCH_CHECK(
      row_count(out, "out") == shrunk.rows && offset >= 0 && offset <= out.size(-1) - width,
      "B does not fit out");
  expand(as_matrix(out, "out").from(0, offset), shrunk, stacks, runs.list, torch_threads());
}

void lora_shrink_(Tensor shrunk, Tensor x, Tensors a, CTX2LORA_SLOT_PARAMETERS) {
  const Shrunk to = as_shrunk(shrunk, a.size());
  const Runs runs(CTX2LORA_SLOTS, to.rows, stack_rank(a, -2));
  if (to.data) std::memset(to.data.address, 0, shrunk.numel() * element_size(to.data.dtype));
  if (!runs.list.empty()) checked_shrink(to, x, a, CTX2LORA_SLOTS, runs);
}

void lora_expand_(Tensor out, Tensor shrunk, Tensors b, int64_t offset, CTX2LORA_SLOT_PARAMETERS) {
  shrunk = shrunk.is_contiguous() ? shrunk : torch::stable::contiguous(shrunk);
  const Shrunk from = as_shrunk(shrunk, b.size());
  const Runs runs(CTX2LORA_SLOTS, from.rows, stack_rank(b, -1));
  if (!runs.list.empty()) checked_expand(out, from, b, offset, CTX2LORA_SLOTS, runs);
}

void stacked_lora_(Tensor out, Tensor x, Tensors a, Tensors b, int64_t offset,
                   CTX2LORA_SLOT_PARAMETERS) {
  STD_TORCH_CHECK(a.size() == b.size(), "each slice needs an A and a B");
  const int64_t rows = row_count(out, "out"), max_rank = stack_rank(a, -2);
  const Runs runs(CTX2LORA_SLOTS, rows, max_rank);
  if (runs.list.empty()) return;
  const std::unique_ptr<float[]> values(new float[a.size() * rows * max_rank]);
  const Shrunk shrunk{{values.get()}, rows, max_rank};
  checked_shrink(shrunk, x, a, CTX2LORA_SLOTS, runs);
  checked_expand(out, shrunk, b, offset, CTX2LORA_SLOTS, runs);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("lora_shrink_", TORCH_BOX(&lora_shrink_));
  m.impl("lora_expand_", TORCH_BOX(&lora_expand_));
  m.impl("stacked_lora_", TORCH_BOX(&stacked_lora_));
}

}  // namespace ctx2lora::cpu
