// Computes the layers of recurrent.h. A task of the convolution is a range of columns, and a task
// of the delta rule is one head of one sequence.
#include "cpu/ops/recurrent.h"

#include <cmath>

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

// Up to kConvColumns adjacent columns of the input, which are the columns from `first` on.
struct ConvTask {
  Matrix x;
  int64_t first, width;
};

class ConvWorker {
 public:
  ConvWorker(const ShortConv& conv, const ConvTask& task)
      : isa_(active_isa()), conv_(conv), task_(task), stride_(padded(task.width)) {
    thread_local Scratch scratch;
    weights_ = scratch.reserve((2 * conv.taps + 2) * stride_);
    bias_ = weights_ + conv.taps * stride_, sums_ = bias_ + stride_, window_ = sums_ + stride_;
    // The weight has a column's taps together, and the loop wants a tap's columns together.
    isa_.widen(conv.weight + task.first * conv.taps, window_, task.width * conv.taps);
    std::fill_n(weights_, (conv.taps + 1) * stride_, 0.0f);
    for (int64_t tap = 0; tap < conv.taps; ++tap) {
      for (int64_t n = 0; n < task.width; ++n) {
        weights_[tap * stride_ + n] = window_[n * conv.taps + tap];
      }
    }
    if (conv.bias) isa_.widen(conv.bias + task.first, bias_, task.width);
  }

  void run(const RecurrentChunk& chunk) const {
    const int64_t history = conv_.taps - 1;
    for (int64_t i = 0; i < history; ++i) {
      std::fill_n(input(i), stride_, 0.0f);
      if (chunk.source >= 0) std::copy_n(stored(chunk.source, i), task_.width, input(i));
    }
    for (int64_t token = 0; token < chunk.tokens; ++token) {
      if (token == chunk.kept_after) store_state(chunk.kept, token);
      if (token + kConvRowsAhead < chunk.tokens) {
        prefetch_row(task_.x.row(chunk.row + token + kConvRowsAhead), task_.width);
        prefetch_for_writing(output(chunk.row + token + kConvRowsAhead), task_.width);
      }
      isa_.widen(task_.x.row(chunk.row + token), input(token + history), task_.width);
      const float* inputs[kMaxConvTaps];
      for (int64_t tap = 0; tap < conv_.taps; ++tap) inputs[tap] = input(token + tap);
      isa_.convolve({inputs, weights_, bias_, stride_, conv_.taps, task_.width, conv_.with_silu},
                    sums_);
      isa_.narrow(sums_, output(chunk.row + token), task_.width);
    }
    store_state(chunk.place, chunk.tokens);
  }

 private:
  // The window is a ring. Input 0 is the oldest of the state that the chunk began with.
  float* input(int64_t index) const { return window_ + index % conv_.taps * stride_; }
  Pointer output(int64_t row) const { return conv_.out.row(row) + task_.first; }

  float* stored(int64_t place, int64_t index) const {
    return conv_.states.at(place) + index * conv_.columns + task_.first;
  }

  void store_state(int64_t place, int64_t tokens_done) const {
    for (int64_t i = 0; i < conv_.taps - 1; ++i) {
      std::copy_n(input(tokens_done + i), task_.width, stored(place, i));
    }
  }

  const Isa& isa_;
  const ShortConv& conv_;
  const ConvTask& task_;
  const int64_t stride_;
  float *weights_, *bias_, *sums_, *window_;
};

class DeltaWorker {
 public:
  DeltaWorker(const GatedDelta& rule, const RecurrentChunk& chunk, int64_t head)
      : isa_(active_isa()),
        rule_(rule),
        chunk_(chunk),
        head_(head),
        key_stride_(padded(rule.key.width)),
        value_stride_(padded(rule.value.width)),
        rate_(std::exp(scalar(rule.a_log + head))),
        dt_bias_(scalar(rule.dt_bias + head)) {
    const int64_t state_size = rule.key.width * round_up(rule.value.width, kMaxLanes);
    thread_local Scratch scratch;
    working_ = scratch.reserve(state_size + kDeltaTokens * (2 * key_stride_ + value_stride_));
    queries_ = working_ + state_size, keys_ = queries_ + kDeltaTokens * key_stride_;
    values_ = keys_ + kDeltaTokens * key_stride_;
  }

  // The state goes from place to place: from the source to the copy that is kept, and from there to
  // the sequence's own.
  void run() {
    const float* from = chunk_.source < 0 ? nullptr : state(chunk_.source);
    if (chunk_.kept_after >= 0) {
      advance(from, state(chunk_.kept), 0, chunk_.kept_after);
      from = state(chunk_.kept);
    }
    advance(from, state(chunk_.place), std::max<int64_t>(chunk_.kept_after, 0), chunk_.tokens);
  }

 private:
  float* state(int64_t place) const {
    return rule_.states.at(place) + head_ * rule_.key.width * rule_.value.width;
  }

  float scalar(Pointer from) const {
    float value[kMaxLanes];
    isa_.widen(from, value, 1);
    return *value;
  }

  // `to` gets the state `from` after the tokens [first, end).
  void advance(const float* from, float* to, int64_t first, int64_t end) {
    const DeltaState shape{working_, rule_.key.width, rule_.value.width};
    isa_.load_delta_state(shape, from);
    for (int64_t token = first; token < end; token += kDeltaTokens) {
      const int64_t count = std::min(kDeltaTokens, end - token);
      for (int64_t i = 0; i < count; ++i) read_token(chunk_.row + token + i, i);
      isa_.delta_rule(
          shape, {queries_, keys_, key_stride_, values_, value_stride_, decays_, betas_, count});
      for (int64_t i = 0; i < count; ++i) {
        const Pointer out = rule_.out.row(chunk_.row + token + i) + head_ * rule_.value.width;
        isa_.narrow(values_ + i * value_stride_, out, rule_.value.width);
      }
    }
    isa_.store_delta_state(shape, to);
  }

  void read_token(int64_t row, int64_t index) {
    const int64_t key_head = head_ / (rule_.value.heads / rule_.key.heads), width = rule_.key.width;
    if (const int64_t later = row + kDeltaRowsAhead; later < chunk_.row + chunk_.tokens) {
      prefetch_row(rule_.query.at(later, key_head), width);
      prefetch_row(rule_.key.at(later, key_head), width);
      prefetch_row(rule_.value.at(later, head_), rule_.value.width);
    }
    float *query = queries_ + index * key_stride_, *key = keys_ + index * key_stride_;
    isa_.widen(rule_.query.at(row, key_head), query, width);
    isa_.widen(rule_.key.at(row, key_head), key, width);
    isa_.widen(rule_.value.at(row, head_), values_ + index * value_stride_, rule_.value.width);
    isa_.scale_to_length(query, width, 1 / std::sqrt(float(width)));
    isa_.scale_to_length(key, width, 1);
    const float dt = scalar(rule_.dt.element(row, head_)) + dt_bias_;
    const float softplus = dt > 20 ? dt : std::log1p(std::exp(dt));  // as PyTorch has it
    decays_[index] = std::exp(-rate_ * softplus);
    betas_[index] = 1 / (1 + std::exp(-scalar(rule_.beta.element(row, head_))));
  }

  const Isa& isa_;
  const GatedDelta& rule_;
  const RecurrentChunk& chunk_;
  const int64_t head_, key_stride_, value_stride_;
  const float rate_, dt_bias_;
  float *working_, *queries_, *keys_, *values_;
  float decays_[kDeltaTokens], betas_[kDeltaTokens];
};

}  // namespace

void short_conv(const ShortConv& conv, const std::vector<RecurrentChunk>& chunks,
                const Threads& threads) {
  std::vector<ConvTask> tasks;
  int64_t first = 0;
  for (const auto& [x, width] : conv.inputs) {
    for (int64_t n = 0; n < width; n += kConvColumns) {
      tasks.push_back({x.from(0, n), first + n, std::min(kConvColumns, width - n)});
    }
    first += width;
  }
  const int64_t tokens = chunks.back().row + chunks.back().tokens;
  threads.for_each(tasks.size(), (tokens + 1) * conv.taps * tasks[0].width, [&](int64_t index) {
    const ConvWorker worker(conv, tasks[index]);
    for (const RecurrentChunk& chunk : chunks) worker.run(chunk);
  });
}

void gated_delta(const GatedDelta& rule, const std::vector<RecurrentChunk>& chunks,
                 const Threads& threads) {
  // Longest first, so that the last tasks, which decide how long threads idle, are small.
  std::vector<RecurrentChunk> sorted = chunks;
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const auto& a, const auto& b) { return a.tokens > b.tokens; });
  const int64_t heads = rule.value.heads, cost = rule.key.width * rule.value.width;
  threads.for_each(sorted.size() * heads, sorted[0].tokens * cost, [&](int64_t task) {
    DeltaWorker(rule, sorted[task / heads], task % heads).run();
  });
}

}  // namespace ctx2lora::cpu
