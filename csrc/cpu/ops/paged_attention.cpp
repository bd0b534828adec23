// Computes the formula of paged_attention.h, in tasks of one sequence and one KV head. A long
// context in decode is split among threads, and the splits are merged by their log-sum-exp, as in
// flash-decoding.
#include "cpu/ops/paged_attention.h"

#include <cmath>

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

struct Task {
  Chunk chunk;
  int64_t head, first_key, end_key;
  bool is_prefill;
  int64_t split = -1;  // its index in `partial_`, if the task has only some of the keys

  int64_t size() const { return chunk.tokens * (end_key - first_key); }
};

// The splits of one token and KV head, which are consecutive in `partial_`.
struct Merge {
  Task first;
  int64_t splits;
};

class Attention {
 public:
  Attention(Matrix queries, const PagedCache& cache, const AttentionRule& rule, Matrix out)
      : isa_(active_isa()),
        queries_(queries),
        out_(out),
        cache_(cache),
        rule_(rule),
        group_(rule.heads / cache.heads),
        window_(rule.window > 0 ? std::min<int64_t>(rule.window, INT32_MAX) : INT32_MAX),
        stride_(padded(cache.head_dim)),
        has_bf16_pairs_(isa_.bf16_prefill_attention && cache.head_dim % 2 == 0 &&
                        queries.data.dtype == Dtype::kBFloat16 &&
                        cache.data.dtype == Dtype::kBFloat16) {}

  void add(const Chunk& chunk) {
    const bool is_prefill = !rule_.is_invariant && chunk.tokens > 1 &&
                            chunk.tokens * group_ >= kMinPrefillQueries &&
                            group_ <= kMaxPrefillQueries;
    const int64_t step = is_prefill ? kMaxPrefillQueries / group_ : 1;
    for (int64_t head = 0; head < cache_.heads; ++head) {
      for (int64_t token = 0; token < chunk.tokens; token += step) {
        const Chunk part{chunk.row + token, std::min(step, chunk.tokens - token),
                         chunk.position + token, chunk.block_table};
        const Task task{part, head, std::max<int64_t>(part.position + 1 - window_, 0),
                        part.position + part.tokens, is_prefill};
        if (is_prefill || task.end_key - task.first_key <= kDecodeKeys) {
          tasks_.push_back(task);
        } else {
          add_in_splits(task);
        }
      }
    }
  }

  void run(const Threads& threads) {
    // Largest first, so that the last tasks, which decide how long threads idle, are small.
    std::stable_sort(tasks_.begin(), tasks_.end(),
                     [](const Task& a, const Task& b) { return a.size() > b.size(); });
    thread_local Scratch scratch;
    partial_ = scratch.reserve(splits_ * group_ * stride_);
    int64_t cost = 0;
    for (const Task& task : tasks_) cost += task.size() * group_ * cache_.head_dim;
    threads.for_each(tasks_.size(), cost / std::max<int64_t>(tasks_.size(), 1),
                     [&](int64_t index) { attend(tasks_[index]); });
    threads.for_each(merges_.size(), group_ * stride_,
                     [&](int64_t index) { merge(merges_[index]); });
  }

 private:
  void add_in_splits(Task task) {
    const int64_t first = task.first_key, length = task.end_key - first;
    const int64_t step = balanced_part(length, kDecodeKeys, kMaxLanes);
    const int64_t splits = ceil_div(length, step);
    for (int64_t split = 0; split < splits; ++split) {
      task.first_key = first + split * step, task.split = splits_++;
      task.end_key = first + std::min((split + 1) * step, length);
      tasks_.push_back(task);
      if (split == 0) merges_.push_back({task, splits});
    }
  }

  Pointer head_vector(Matrix matrix, const Task& task, int64_t token, int64_t member) const {
    return matrix.row(task.chunk.row + token) + (task.head * group_ + member) * cache_.head_dim;
  }

  void attend(const Task& task) const {
    const int64_t count = task.chunk.tokens * group_, head_dim = cache_.head_dim;
    const int64_t scratch_size = task.is_prefill ? 2 * (kPrefillKeys + kMaxPrefillQueries) * stride_
                                                 : group_ * padded(kDecodeKeys);
    thread_local Scratch scratch;
    float* log_sums = scratch.reserve(padded(count) + scratch_size + count * stride_);
    float* work = log_sums + padded(count);
    float* rows = task.split < 0 ? work + scratch_size : partial_ + task.split * group_ * stride_;
    const bool takes_pairs = task.is_prefill && has_bf16_pairs_;
    float* row = rows;
    for (int64_t token = 0; token < task.chunk.tokens; ++token) {
      for (int64_t member = 0; member < group_; ++member, row += stride_) {
        Pointer query = head_vector(queries_, task, token, member);
        if (takes_pairs) query.dtype = Dtype::kFloat32;  // so `widen` copies the pairs' bits
        isa_.widen(query, row, takes_pairs ? head_dim / 2 : head_dim);
      }
    }
    const auto kernel = takes_pairs       ? isa_.bf16_prefill_attention
                        : task.is_prefill ? isa_.prefill_attention
                                          : isa_.decode_attention;
    kernel({cache_, task.chunk.block_table, task.head, task.first_key, task.end_key, count,
            task.chunk.position, group_, window_, rule_.scale, rule_.softcap, rows, stride_,
            task.is_prefill && !rule_.sinks ? nullptr : log_sums, work});
    if (task.split >= 0) {  // the last float of a row's padding takes its log-sum-exp to `merge`
      for (int64_t i = 0; i < count; ++i) rows[(i + 1) * stride_ - 1] = log_sums[i];
      return;
    }
    row = rows;
    for (int64_t token = 0; token < task.chunk.tokens; ++token) {
      for (int64_t member = 0; member < group_; ++member, row += stride_) {
        write(row, log_sums + token * group_ + member, task, token, member);
      }
    }
  }

  void merge(const Merge& merge) const {
    thread_local Scratch scratch;
    float* sum = scratch.reserve(stride_ + padded(merge.splits));
    float* weights = sum + stride_;
    for (int64_t member = 0; member < group_; ++member) {
      float* rows = partial_ + (merge.first.split * group_ + member) * stride_;
      for (int64_t s = 0; s < merge.splits; ++s) weights[s] = rows[(s * group_ + 1) * stride_ - 1];
      const float log_sum = isa_.softmax(weights, merge.splits);
      std::fill_n(sum, stride_, 0.0f);
      isa_.gemm_kn(
          {weights, 0, {{rows}, group_ * stride_}, sum, 0, 1, cache_.head_dim, merge.splits});
      write(sum, &log_sum, merge.first, 0, member);
    }
  }

  // A sink takes its share of the softmax from all the keys alike. `log_sum` is read only for it.
  void write(float* row, const float* log_sum, const Task& task, int64_t token,
             int64_t member) const {
    if (rule_.sinks) {
      float sink[kMaxLanes];
      isa_.widen(rule_.sinks + (task.head * group_ + member), sink, 1);
      const float share = 1 / (1 + std::exp(*sink - *log_sum));
      for (int64_t i = 0; i < cache_.head_dim; ++i) row[i] *= share;
    }
    isa_.narrow(row, head_vector(out_, task, token, member), cache_.head_dim);
  }

  const Isa& isa_;
  const Matrix queries_, out_;
  const PagedCache& cache_;
  const AttentionRule& rule_;
  const int64_t group_, window_, stride_;
  const bool has_bf16_pairs_;
  std::vector<Task> tasks_;
  std::vector<Merge> merges_;
  int64_t splits_ = 0;
  float* partial_ = nullptr;  // [splits, group, stride]
};

}  // namespace

void paged_attention(Matrix queries, const PagedCache& cache, const std::vector<Chunk>& chunks,
                     const AttentionRule& rule, Matrix out, const Threads& threads) {
  Attention attention(queries, cache, rule, out);
  for (const Chunk& chunk : chunks) attention.add(chunk);
  attention.run(threads);
}

}  // namespace ctx2lora::cpu
