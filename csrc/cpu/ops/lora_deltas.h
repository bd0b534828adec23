// One thread's work on the adapters of linear.h, for one tile at a time:
//
//   shrunk = scale * A x[row]        a "shrink", which threads share
//   deltas[row] = B shrunk           an "expand", for the tile's columns
//
// With another adapter on each row, the factors can be larger than the weight, and each value is
// used once. So they are limited by memory bandwidth, while the base product is limited by
// arithmetic. To overlap the two, the base product prefetches the factors at an even pace, and
// pauses now and then to let those that have arrived be used while they are in the cache:
//
//   arithmetic:   | base | shrinks | base | shrinks | base | expands | base | expands |
//   memory:       | W, A           | W, A           | W, B           | W, B           |
//
// Such "early" expands write to a buffer of their own, so that no bit depends on when they ran.
// Where many rows share each adapter, that buffer would take more of the cache than B does. Then
// the expands wait for the end of the base product, and add straight to its sums. They also wait
// if the base product is too short to hide them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/ops/float_linear.h"

namespace ctx2lora::cpu {

struct Span {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// Some ranks of one adapter on one projection, and the rows that use it.
struct RankSlice {
  Span rows, ranks;
  Pointer a, b;  // at the first of those ranks
  float scale;
  int64_t shrunk;  // its offset in the call's buffer, as [rows, shrunk_stride()]

  int64_t shrunk_stride() const { return round_up(ranks.count, kMaxLanes); }
};

// The slices of a call, and the results of their shrinks.
struct Shrinks {
  const std::vector<RankSlice>& slices;
  float* shrunk;
  SharedTasks tasks;  // one for each slice
};

class LoraDeltas final : public FactorPrefetcher {
 public:
  LoraDeltas(const LinearCall& call, const Row* rows, Shrinks& shrinks, const FloatLinear& base)
      : isa_(active_isa()), call_(call), rows_(rows), shrinks_(shrinks), product_(call, &base) {}

  // Makes room for a tile with so many slices, each of which has a shrink and an expand at most.
  void reserve(int64_t slices) { jobs_.reserve(2 * slices), factors_.reserve(2 * slices); }

  // Lists the shrinks that this thread should run. Call it before `add_expands`.
  void add_shrinks(Span slices) {
    for (int64_t s = slices.first; s < slices.end(); ++s) {
      const RankSlice& slice = shrinks_.slices[s];
      add_job({s}, {{slice.a}, 1, slice.ranks.count * call_.in_features});
    }
  }

  // Lists the expands of these columns of a projection. Row 0 of `deltas` is the row `first_row`.
  void add_expands(Span slices, int64_t width, Span columns, float* deltas, int64_t stride,
                   int64_t first_row) {
    for (int64_t s = slices.first; s < slices.end(); ++s) {
      const RankSlice& slice = shrinks_.slices[s];
      add_job({s, deltas + (slice.rows.first - first_row) * stride, stride},
              {{slice.b + columns.first, width}, slice.ranks.count, columns.count});
    }
  }

  // Spreads the prefetches of what is listed over base products of this size, as far as they fit.
  void start(int64_t multiply_adds, bool expands_early) {
    expands_early_ = expands_early, is_paused_ = false;
    restart(factors_.data());
    done_ = allowed_ = lines_ahead_ = 0;
    set_pace(std::min(total_lines_, multiply_adds / kMinWorkPerFactorLine), multiply_adds);
    widen_window();
  }

  // Runs what is left, and empties the list. With no base product to hide behind, a job prefetches
  // the factor of the next one if that needs it.
  void finish() {
    is_paused_ = true;
    while (done_ < std::ssize(jobs_)) {
      const Job& job = jobs_[done_];
      if (needs_prefetching(done_)) {
        prefetch_through(&factors_[done_]);
      } else if (region_ <= &factors_[done_]) {
        restart(factors_.data() + done_ + 1), widen_window();
      }
      if (job.deltas) shrinks_.tasks.finish(job.slice, [&](int64_t s) { shrink(s); });
      run_next(needs_prefetching(done_ + 1) ? factors_[done_ + 1].lines() : 0);
    }
    jobs_.clear(), factors_.clear();
    total_lines_ = 0;
  }

 private:
  // A shrink, or else an expand into `deltas`. Job i reads factors_[i].
  struct Job {
    int64_t slice;
    float* deltas = nullptr;
    int64_t stride = 0;
  };

  void add_job(Job job, Region factor) {
    jobs_.push_back(job), factors_.push_back(factor);
    total_lines_ += factor.lines();
  }

  // The kernels of all jobs but small expands prefetch their own factor.
  bool needs_prefetching(int64_t index) const {
    if (index == std::ssize(jobs_) || !jobs_[index].deltas) return false;
    const RankSlice& slice = shrinks_.slices[jobs_[index].slice];
    return slice.rows.count < kMinPanelRows && slice.ranks.count <= kStreamedRankStep;
  }

  // An expand whose shrink another thread has yet to finish waits for a later pause.
  void use_before(const Region* end) override {
    if (is_paused_) return;  // a job's own kernel is calling
    is_paused_ = true;
    while (factors_.data() + done_ < end) {
      const Job& job = jobs_[done_];
      if (job.deltas && !(expands_early_ && shrinks_.tasks.is_done(job.slice))) break;
      run_next(0);
    }
    is_paused_ = false;
  }

  // Runs the next job, which prefetches so many lines meanwhile.
  void run_next(int64_t lines) {
    const Job& job = jobs_[done_];
    const Region& factor = factors_[done_];
    const int64_t outer_pace = pace_;
    set_pace(lines, shrinks_.slices[job.slice].rows.count * factor.rows * factor.columns);
    if (job.deltas) {
      expand(job, factor);
    } else {
      shrinks_.tasks.run_if_unclaimed(job.slice, [&](int64_t s) { shrink(s); });
    }
    pace_ = outer_pace;
    lines_ahead_ -= factor.lines(), ++done_;
    widen_window();
  }

  // Lets the prefetches run ahead of the jobs by as much as the L2 cache can keep. A product on AMX
  // cannot pause, because a shrink would reset its tiles, so it may prefetch all the factors.
  void widen_window() {
    const int64_t most_bytes = isa_.amx_kn ? INT64_MAX : kMaxFactorBytesAhead;
    while (allowed_ < std::ssize(jobs_) &&
           (allowed_ < done_ + 2 || lines_ahead_ * kCacheLine < most_bytes)) {
      lines_ahead_ += factors_[allowed_++].lines();
    }
    last_ = factors_.data() + allowed_, unused_ = factors_.data() + done_;
  }

  void shrink(int64_t index) {
    const RankSlice& slice = shrinks_.slices[index];
    const int64_t stride = slice.shrunk_stride(), floats = slice.rows.count * stride;
    float* shrunk = shrinks_.shrunk + slice.shrunk;
    std::fill_n(shrunk, floats, 0.0f);
    product_.multiply(rows_ + slice.rows.first, slice.rows.count, {slice.a, call_.in_features},
                      false, shrunk, stride, slice.ranks.count, slice.ranks.count, *this);
    for (int64_t i = 0; i < floats; ++i) shrunk[i] *= slice.scale;
  }

  void expand(const Job& job, const Region& b) {
    const RankSlice& slice = shrinks_.slices[job.slice];
    for (int64_t i = 0; expands_early_ && slice.ranks.first == 0 && i < slice.rows.count; ++i) {
      std::fill_n(job.deltas + i * job.stride, round_up(b.columns, kMaxLanes), 0.0f);
    }
    isa_.gemm_kn({shrinks_.shrunk + slice.shrunk, slice.shrunk_stride(), b.matrix, job.deltas,
                  job.stride, slice.rows.count, b.columns, b.rows, nullptr, this});
  }

  const Isa& isa_;
  const LinearCall& call_;
  const Row* rows_;
  Shrinks& shrinks_;
  FloatLinear product_;
  std::vector<Job> jobs_;
  std::vector<Region> factors_;
  int64_t total_lines_ = 0;
  // Jobs [done_, allowed_) may be prefetched, and their factors have `lines_ahead_` lines.
  int64_t done_ = 0, allowed_ = 0, lines_ahead_ = 0;
  bool expands_early_ = false;
  bool is_paused_ = false;  // no base product is running
};

}  // namespace ctx2lora::cpu
