// Computes the formulas of stacked.h. A task gathers a run's rows, multiplies them by a part
// of one factor, and scatters the result.
#include "cpu/lora/stacked.h"

#include <algorithm>

#include "cpu/runtime/scratch.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {
namespace {

// `first` and `count` are a range of ranks in the shrink, and a range of columns in the expand.
struct Task {
  const SlotRun* run;
  int64_t slice, first, count;
};

Pointer matrix_in(const Stack& stack, const SlotRun& run) {
  return stack.data + (run.slot * stack.slot_stride + run.expert * stack.expert_stride);
}

// Neighbouring tasks read neighbouring slots of a stack, so a large grain keeps memory streaming.
template <class Work>
void run_tasks(const std::vector<Task>& tasks, int64_t products, const Threads& threads,
               const Work& work) {
  const int64_t count = tasks.size(), cost = products / kProductsPerOperation;
  const auto task = [&](int64_t index) { work(tasks[index], *tasks[index].run); };
  threads.for_each(count, cost / std::max<int64_t>(count, 1), task,
                   std::clamp(cost / (2 * threads.count), kGrainCost, kMaxStackedGrainCost));
}

}  // namespace

void shrink(const Shrunk& shrunk, Matrix x, int64_t rows_per_input, const std::vector<Stack>& a,
            const std::vector<SlotRun>& runs, const Threads& threads) {
  const int64_t in = a[0].width;
  std::vector<Task> tasks;
  int64_t products = 0;
  for (int64_t slice = 0; slice < std::ssize(a); ++slice) {
    for (const SlotRun& run : runs) {
      for (int64_t first = 0; first < run.rank; first += kRankStep) {
        tasks.push_back({&run, slice, first, std::min(kRankStep, run.rank - first)});
      }
      products += run.count * run.rank * in;
    }
  }
  const Isa& isa = active_isa();
  const bool uses_bf16_dot = isa.bf16_dot_nk && x.data.dtype == Dtype::kBFloat16 &&
                             a[0].data.dtype == Dtype::kBFloat16 && in % 2 == 0;
  run_tasks(tasks, products, threads, [&](const Task& task, const SlotRun& run) {
    const int64_t words = uses_bf16_dot ? in / 2 : in, x_stride = padded(words);
    const int64_t stride = padded(task.count), scratch_size = gemm_scratch(run.count, in);
    thread_local Scratch scratch;
    float* inputs = scratch.reserve(run.count * (x_stride + stride) + scratch_size);
    float* sums = inputs + run.count * x_stride;
    for (int64_t i = 0; i < run.count; ++i) {
      Pointer from = x.row(run.rows[i] / rows_per_input);
      if (uses_bf16_dot) from.dtype = Dtype::kFloat32;  // so `widen` copies the pairs' bits
      isa.widen(from, inputs + i * x_stride, words);
    }
    std::fill_n(sums, run.count * stride, 0.0f);
    const Matrix factor{matrix_in(a[task.slice], run) + task.first * in, in};
    (uses_bf16_dot ? isa.bf16_dot_nk
                   : isa.gemm_nk)({inputs, x_stride, factor, sums, stride, run.count, task.count,
                                   in, sums + run.count * stride});
    for (int64_t i = 0; i < run.count; ++i) {
      isa.narrow(sums + i * stride, shrunk.row(task.slice, run.rows[i]) + task.first, task.count);
    }
  });
}

void expand(Matrix out, const Shrunk& shrunk, const std::vector<Stack>& b,
            const std::vector<SlotRun>& runs, const Threads& threads) {
  std::vector<int64_t> starts{0};
  for (const Stack& stack : b) starts.push_back(starts.back() + stack.width);
  std::vector<Task> tasks;
  int64_t products = 0;
  for (int64_t slice = 0; slice < std::ssize(b); ++slice) {
    for (const SlotRun& run : runs) {
      const int64_t most = std::min(kMaxExpandColumns, kMaxTileFloats / run.count);
      const int64_t step = most / kColumnStep * kColumnStep;
      for (int64_t first = 0; first < b[slice].width; first += step) {
        tasks.push_back({&run, slice, first, std::min(step, b[slice].width - first)});
      }
      products += run.count * run.rank * b[slice].width;
    }
  }
  const Isa& isa = active_isa();
  run_tasks(tasks, products, threads, [&](const Task& task, const SlotRun& run) {
    const int64_t x_stride = padded(run.rank), stride = padded(task.count);
    const Matrix columns = out.from(0, starts[task.slice] + task.first);
    thread_local Scratch scratch;
    float* scaled = scratch.reserve(run.count * (x_stride + stride));
    float* sums = scaled + run.count * x_stride;
    for (int64_t i = 0; i < run.count; ++i) {
      isa.widen(shrunk.row(task.slice, run.rows[i]), scaled + i * x_stride, run.rank);
      for (int64_t r = 0; r < run.rank; ++r) scaled[i * x_stride + r] *= run.scale;
      isa.widen(columns.row(run.rows[i]), sums + i * stride, task.count);
    }
    const Matrix factor{matrix_in(b[task.slice], run), shrunk.max_rank};
    isa.small_k_nk({scaled, x_stride, factor.from(task.first, 0), sums, stride, run.count,
                    task.count, run.rank});
    for (int64_t i = 0; i < run.count; ++i) {
      isa.narrow(sums + i * stride, columns.row(run.rows[i]), task.count);
    }
  });
}

}  // namespace ctx2lora::cpu
