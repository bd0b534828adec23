// Computes the logits of one step, and writes its keys and values into the cache, by running a
// lowered program's launches in order. `step/lower.py` says what each launch computes.
#include "cpu/step/program.h"

#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <stdexcept>

#include "cpu/ops/quant_linear.h"
#include "cpu/ops/routing.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/team.h"

namespace ctx2lora::cpu {
namespace {

bool is_finite(const float* values, int64_t count) {
  int faults = 0;
  for (int64_t i = 0; i < count; ++i) faults += values[i] * 0 != 0;
  return faults == 0;
}

// What the scratch held before is lost.
Matrix reserve(Scratch& scratch, int64_t rows, int64_t width, Dtype dtype) {
  const int64_t stride = padded(width);
  return {{scratch.reserve(rows * stride * element_size(dtype) / 4), dtype}, stride};
}

// A row of floats that belongs to the calling thread. A task may use two at a time.
float* thread_row(int64_t width, int which = 0) {
  thread_local Scratch rows[2];
  return rows[which].reserve(padded(width));
}

// A norm that is ready for rows of floats. Without a norm, it leaves them as they are.
class RowNorm {
 public:
  RowNorm(const std::optional<Norm>& norm, int64_t width, int which) : width_(width) {
    if (!norm) return;
    thread_local Scratch gains[2];
    gain_ = norm_gain(*norm, gains[which].reserve(padded(width)), width), epsilon_ = norm->epsilon;
  }

  void apply(const Isa& isa, float* row) const {
    if (gain_) isa.rms_norm(row, gain_, width_, epsilon_);
  }

 private:
  const float* gain_ = nullptr;
  int64_t width_;
  float epsilon_ = 0;
};

// For each token, the cosines and then the sines of its angles. A null table means no RoPE.
struct RowRope {
  const float* table = nullptr;
  int64_t pairs = 0;
  bool in_pairs = false;

  void apply(const Isa& isa, float* head, int64_t token) const {
    if (!table) return;
    const float *cos = table + token * 2 * pairs, *sin = cos + pairs;
    if (!in_pairs) return isa.rotate(head, cos, pairs);
    for (int64_t i = 0; i < pairs; ++i) {
      const float even = head[2 * i], odd = head[2 * i + 1];
      head[2 * i] = even * cos[i] - odd * sin[i], head[2 * i + 1] = odd * cos[i] + even * sin[i];
    }
  }
};

// Each launch computes in fp32, and rounds once to the dtype of the buffer that it writes.
class Replay {
 public:
  Replay(const Program& program, const Step& step, Matrix logits, const Threads& threads)
      : isa_(active_isa()),
        step_(step),
        threads_(threads),
        tokens_(step.tokens),
        groups_(step.groups),
        origins_(step.tokens),
        buffers_{logits} {
    thread_local std::vector<Scratch> memory;
    if (memory.size() < program.buffers.size()) memory.resize(program.buffers.size());
    for (size_t i = kLogitsBuffer + 1; i < program.buffers.size(); ++i) {
      const Buffer& buffer = program.buffers[i];
      buffers_.push_back(reserve(memory[i], tokens_, buffer.columns, buffer.dtype));
    }
    std::iota(origins_.begin(), origins_.end(), 0);
    group_by_adapter();
  }

  bool has_tokens() const { return tokens_ > 0; }

  void operator()(const launch::EmbedNorm& op) const {
    step_.begin_stage("ctx2lora::step.embedding");
    const int64_t width = op.embedded.width;
    const RowNorm norm(op.norm, width, 0);
    threads_.for_each(tokens_, width, [&](int64_t token) {
      float* x = thread_row(width);
      int64_t id = step_.token_ids[origins_[token]];
      if (std::ranges::count(op.placeholders, id)) id = op.placeholders_row;
      if (op.table.quant) {
        std::fill(x + width, x + round_up(width, kMaxLanes), 0.0f);
        QuantRowReader(op.table.quant, width).read(id, x);
      } else {
        isa_.widen(op.table.weight.row(id), x, width);
      }
      for (int64_t i = 0; i < width; ++i) x[i] *= op.scale;
      isa_.narrow(x, at(op.embedded, token), width);
      norm.apply(isa_, x);
      if (op.normed) isa_.narrow(x, at(*op.normed, token), width);
    });
  }

  void operator()(const launch::GroupedLinear& op) const {
    step_.begin_stage(op.stage);
    LinearCall call = linear_call(op.linears[0], matrix(op.x), op.x.width);
    for (size_t i = 0; i < op.linears.size(); ++i) {
      call.projections.emplace_back(op.linears[i].projection).out = matrix(op.outs[i]);
    }
    project(call, rows_, threads_);
  }

  void operator()(const launch::AddNorm& op) const {
    step_.begin_stage("ctx2lora::step.add_and_norm");
    const int64_t width = op.sum.width;
    const RowNorm branch_norm(op.branch_norm, width, 0), norm(op.norm, width, 1);
    threads_.for_each(tokens_, width, [&](int64_t token) {
      float *x = thread_row(width, 0), *branch = thread_row(width, 1);
      prefetch_for_writing(at(op.sum, token), width);
      if (op.normed) prefetch_for_writing(at(*op.normed, token), width);
      isa_.widen(at(op.branch, token), branch, width);
      if (op.gate) {
        isa_.widen(at(*op.gate, token), x, 1);
        const float weight = 1 / (1 + std::exp(-*x));
        for (int64_t i = 0; i < width; ++i) branch[i] *= weight;
      }
      if (op.addend) isa_.add_scaled(branch, at(*op.addend, token), 1, width);
      branch_norm.apply(isa_, branch);
      isa_.widen(at(op.residual, token), x, width);
      isa_.add_scaled(x, {branch}, op.scale, width);
      isa_.narrow(x, at(op.sum, token), width);
      norm.apply(isa_, x);
      if (op.normed) isa_.narrow(x, at(*op.normed, token), width);
    });
  }

  void operator()(const launch::RopeStore& op) {
    step_.begin_stage("ctx2lora::step.rotary_and_cache");
    const PagedCache& cache = op.state.cache;
    const int64_t width = cache.head_dim, query_heads = op.query ? op.query->heads : 0;
    const RowNorm query_norm(op.query_norm, width, 0), key_norm(op.key_norm, width, 1);
    const RowRope query_rope = angles(op.query_rotary), key_rope = angles(op.rotary);
    threads_.for_each(tokens_, 2 * (query_heads + 2 * cache.heads) * width, [&](int64_t token) {
      float* x = thread_row(width);
      const int64_t index = groups_[op.state.group].cache_indices[origins_[token]];
      const auto cached_key = [&](int64_t head) {
        return cache.key(index / cache.block_size, head, index % cache.block_size);
      };
      for (int64_t head = 0; head < cache.heads; ++head) {
        prefetch_for_writing(cached_key(head), width);
        prefetch_for_writing(cached_key(head) + cache.value_offset(), width);
      }
      if (op.query) prefetch_for_writing(at(*op.out, token), op.out->columns());
      const auto norm_and_rotate = [&](Pointer from, const RowNorm& norm, const RowRope& rope,
                                       Pointer to) {
        isa_.widen(from, x, width);
        norm.apply(isa_, x);
        rope.apply(isa_, x, token);
        isa_.narrow(x, to, width);
      };
      for (int64_t head = 0; head < query_heads; ++head) {
        norm_and_rotate(at(*op.query, token, head), query_norm, query_rope,
                        at(*op.out, token, head));
      }
      for (int64_t head = 0; head < cache.heads; ++head) {
        const Pointer key = cached_key(head);
        norm_and_rotate(at(op.key, token, head), key_norm, key_rope, key);
        isa_.widen(at(op.value, token, head), x, width);
        // Attention gives a masked value the weight zero, but zero times NaN would still spoil
        // earlier tokens, whose blocks other sequences may share. A masked key does no harm, so
        // the NaN moves from the value to the key.
        if (!is_finite(x, width)) {
          std::fill_n(x, width, NAN);
          isa_.narrow(x, key, width);
          std::fill_n(x, width, 0.0f);
        }
        isa_.narrow(x, key + cache.value_offset(), width);
      }
    });
  }

  void operator()(const launch::GatedActivation& op) const {
    step_.begin_stage("ctx2lora::step.activation");
    const int64_t width = op.out.width;
    const RowNorm up_norm(op.up_norm, width, 0);
    threads_.for_each(tokens_, op.out.columns(), [&](int64_t token) {
      float *gate = thread_row(width, 0), *up = thread_row(width, 1);
      prefetch_for_writing(at(op.out, token), op.out.columns());
      for (int64_t head = 0; head < op.out.heads; ++head) {
        isa_.widen(at(op.gate, token, head), gate, width);
        isa_.widen(at(op.up, token, head), up, width);
        up_norm.apply(isa_, up);
        isa_.gated(op.activation, gate, up, width);
        isa_.narrow(gate, at(op.out, token, head), width);
      }
    });
  }

  void operator()(const launch::Conv& op) const {
    step_.begin_stage("ctx2lora::step.short_convolution");
    ShortConv conv = op.conv;
    conv.out = matrix(op.out);
    for (const View& x : op.inputs) {
      for (int64_t head = 0; head < x.heads; ++head) {
        conv.inputs.push_back({matrix(x).from(0, head * x.head_stride), x.width});
      }
    }
    short_conv(conv, step_.recurrent_chunks, threads_);
  }

  void operator()(const launch::Delta& op) const {
    step_.begin_stage("ctx2lora::step.delta_rule");
    const auto rows = [&](const View& x) {
      return HeadRows{matrix(x), x.heads, x.head_stride, x.width};
    };
    gated_delta({rows(op.query), rows(op.key), rows(op.value), rows(op.beta), rows(op.dt), op.a_log,
                 op.dt_bias, op.states, matrix(op.out)},
                step_.recurrent_chunks, threads_);
  }

  // Each token that stays becomes a chunk of its own.
  void operator()(const launch::DropTokens& op) {
    const std::vector<int32_t>& wanted = step_.logit_indices;
    if (std::ssize(wanted) == tokens_) return;
    origins_ = wanted, tokens_ = wanted.size();
    for (const View& value : op.values) {
      const int64_t bytes = value.columns() * element_size(matrix(value).data.dtype);
      for (int64_t token = 0; token < tokens_; ++token) {
        std::memmove(at(value, token).address, at(value, wanted[token]).address, bytes);
      }
    }
    for (size_t group = 0; group < groups_.size(); ++group) {
      const Chunk* chunk = step_.groups[group].chunks.data();
      groups_[group].chunks.clear();
      for (int64_t token = 0; token < tokens_; ++token) {
        while (wanted[token] >= chunk->row + chunk->tokens) ++chunk;
        const int64_t position = chunk->position + wanted[token] - chunk->row;
        groups_[group].chunks.push_back({token, 1, position, chunk->block_table});
      }
    }
    cos_sin_.clear();
    group_by_adapter();
  }

  void operator()(const launch::Attention& op) const {
    step_.begin_stage("ctx2lora::step.attention");
    const AttentionRule rule{op.query.heads,  op.scale, op.softcap,
                             op.state.window, op.sinks, step_.is_invariant};
    paged_attention(matrix(op.query), op.state.cache, groups_[op.state.group].chunks, rule,
                    matrix(op.out), threads_);
  }

  void operator()(const launch::Route& op) const {
    step_.begin_stage("ctx2lora::step.route_and_sort");
    const int64_t k = op.rule.k, experts = op.rule.experts;
    const std::vector<float> bias = widened(op.selection_bias, experts),
                             scale = widened(op.expert_scale, experts);
    threads_.for_each(tokens_, 8 * experts, [&](int64_t token) {
      float* row = thread_row(2 * k);
      int64_t ids[kMaxTopK];
      route_token(op.rule, at(op.logits, token), op.selection_bias ? bias.data() : nullptr, row,
                  ids);
      for (int64_t choice = 0; choice < k; ++choice) {
        if (op.expert_scale) row[choice] *= scale[ids[choice]];
        row[k + choice] = ids[choice];
      }
      isa_.narrow(row, at(op.out, token), 2 * k);
    });
  }

  // A pair is one of a token's k choices: pair = token * k + choice.
  void operator()(const launch::Experts& op) const {
    const int64_t k = op.routing.width / 2, pairs = tokens_ * k, experts = op.down.experts;
    const int64_t hidden = op.out.width, width = op.gate_up.projection.width / 2;
    const auto routing = [&](int64_t token) {
      return static_cast<const float*>(at(op.routing, token).address);
    };

    // A counting sort by expert, which keeps an expert's pairs in the order of their adapters.
    std::vector<int64_t> ids(pairs), next(experts + 1);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float id = routing(pair / k)[k + pair % k];
      if (!(id >= 0 && id < experts)) throw std::out_of_range("the routing names no expert");
      ++next[(ids[pair] = id) + 1];
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    std::vector<Row> rows(pairs);
    for (const Row& row : rows_) {
      for (int64_t pair = row.input * k; pair < (row.input + 1) * k; ++pair) {
        rows[next[ids[pair]]++] = {row.input, pair, int32_t(ids[pair]), row.slot};
      }
    }

    thread_local Scratch gate_memory, down_memory;
    const Dtype dtype = matrix(op.out).data.dtype;
    const Matrix gate = reserve(gate_memory, pairs, 2 * width, dtype);
    const Matrix down = reserve(down_memory, pairs, hidden, dtype);
    const auto project_pairs = [&](const Linear& linear, Matrix x, int64_t inputs, Matrix out) {
      LinearCall call = linear_call(linear, x, inputs);
      call.projections.emplace_back(linear.projection).out = out;
      project(call, rows, threads_);
    };
    step_.begin_stage("ctx2lora::step.experts_up");
    project_pairs(op.gate_up, matrix(op.x), op.x.width, gate);
    step_.begin_stage("ctx2lora::step.activation");
    if (const auto* clamped = std::get_if<ClampedGate>(&op.activation)) {
      gated(*clamped, gate, gate, pairs, width, threads_);
    } else {
      gated(std::get<Activation>(op.activation), gate, gate.from(0, width), gate, pairs, width,
            threads_);
    }
    step_.begin_stage("ctx2lora::step.experts_down");
    for (Row& row : rows) row.input = row.output;
    project_pairs(op.down, gate, width, down);
    threads_.for_each(tokens_, k * hidden / 4, [&](int64_t token) {
      sum_choices(down.from(token * k, 0), &ids[token * k], routing(token), k, experts,
                  at(op.out, token), hidden);
    });
  }

  void operator()(const launch::NormOrRope& op) {
    const RowNorm norm(op.norm, op.x.width, 0);
    const RowRope rope = angles(op.rotary);
    transform_heads(op.x, op.out, [&](float* x, int64_t token, int64_t) {
      norm.apply(isa_, x);
      rope.apply(isa_, x, token);
    });
  }

  void operator()(const launch::Arithmetic& op) const {
    const int64_t width = op.x.width;
    transform_heads(op.x, op.out, [&](float* x, int64_t token, int64_t head) {
      float* y = thread_row(width, 1);
      if (op.view) {
        isa_.widen(at(*op.view, token, head % op.view->heads), y, op.y_width);
      } else if (op.constant) {
        isa_.widen(op.constant, y, op.y_width);
      } else {
        *y = op.number;
      }
      std::fill(y + op.y_width, y + width, float(*y));
      for (int64_t i = 0; i < width; ++i) x[i] = op.is_sum ? x[i] + y[i] : x[i] * y[i];
    });
  }

  void operator()(const launch::Activate& op) const {
    const int64_t width = op.x.width;
    transform_heads(op.x, op.out, [&](float* x, int64_t, int64_t) {
      if (op.activation == Activation::kSigmoid) return isa_.sigmoid(x, width);
      if (op.activation == Activation::kSoftcap) return isa_.softcap(x, width, op.cap);
      float* ones = thread_row(width, 1);
      std::fill_n(ones, padded(width), 1.0f);
      isa_.gated(op.activation, x, ones, width);
    });
  }

 private:
  // The view's heads must be adjacent.
  Matrix matrix(const View& view) const { return buffers_[view.buffer].from(0, view.offset); }

  Pointer at(const View& view, int64_t token, int64_t head = 0) const {
    return matrix(view).row(token) + head * view.head_stride;
  }

  std::vector<float> widened(Pointer values, int64_t count) const {
    std::vector<float> floats(values ? padded(count) : 0);
    if (values) isa_.widen(values, floats.data(), count);
    return floats;
  }

  // out = transform(x), which changes one head at a time, as a row of floats.
  template <class Transform>
  void transform_heads(const View& x, const View& out, const Transform& transform) const {
    step_.begin_stage(out.buffer == kLogitsBuffer ? "ctx2lora::step.head"
                                                  : "ctx2lora::step.unfused");
    threads_.for_each(tokens_, x.columns(), [&](int64_t token) {
      float* row = thread_row(x.width);
      for (int64_t head = 0; head < x.heads; ++head) {
        isa_.widen(at(x, token, head), row, x.width);
        transform(row, token, head);
        isa_.narrow(row, at(out, token, head), x.width);
      }
    });
  }

  // The caller adds the projections, whose sites begin with that of `first`.
  LinearCall linear_call(const Linear& first, Matrix x, int64_t inputs) const {
    LinearCall call{x, inputs, first.experts, {}, step_.pool, step_.is_invariant};
    if (call.pool.entries) call.pool.entries += first.site;
    return call;
  }

  void group_by_adapter() {
    rows_.resize(tokens_);
    for (int64_t token = 0; token < tokens_; ++token) {
      rows_[token] = {token, token, 0, step_.slots[origins_[token]]};
    }
    std::stable_sort(rows_.begin(), rows_.end(),
                     [](const Row& a, const Row& b) { return a.slot < b.slot; });
  }

  // Layers with the same frequencies share one table.
  RowRope angles(const std::optional<Rotary>& rotary) {
    if (!rotary) return {};
    const int64_t pairs = rotary->pairs;
    std::vector<float>& table =
        cos_sin_[{rotary->inv_freq.address, rotary->long_inv_freq.address, pairs, rotary->scale,
                  rotary->growth_rate, rotary->growth_period}];
    if (table.empty()) {
      table.resize(tokens_ * 2 * pairs);
      const std::vector<float> short_inv_freq = widened(rotary->inv_freq, pairs),
                               long_inv_freq = widened(rotary->long_inv_freq, pairs);
      threads_.for_each(tokens_, 64 * pairs, [&](int64_t token) {
        const int32_t position = step_.positions[origins_[token]];
        const bool is_long = rotary->long_inv_freq && step_.is_long[origins_[token]];
        const float* inv_freq = (is_long ? long_inv_freq : short_inv_freq).data();
        const float periods = position / rotary->growth_period;
        const float scale = rotary->scale * (1 + rotary->growth_rate * std::log1p(periods));
        for (int64_t i = 0; i < pairs; ++i) {
          const float angle = position * inv_freq[i];
          table[token * 2 * pairs + i] = std::cos(angle) * scale;
          table[token * 2 * pairs + pairs + i] = std::sin(angle) * scale;
        }
      });
    }
    return {table.data(), pairs, rotary->in_pairs};
  }

  const Isa& isa_;
  const Step& step_;
  const Threads& threads_;
  int64_t tokens_;  // the step's, until `DropTokens` leaves fewer
  std::vector<CacheGroup> groups_;
  std::vector<int32_t> origins_;  // the index in the step of each of those tokens
  std::vector<Matrix> buffers_;
  std::vector<Row> rows_;
  std::map<std::tuple<void*, void*, int64_t, float, float, int64_t>, std::vector<float>> cos_sin_;
};

}  // namespace

void run_step(const Program& program, const Step& step, Matrix logits, const Threads& threads) {
  if (step.tokens == 0) return;
  Team::run(threads, [&](const Threads& team) {
    Replay replay(program, step, logits, team);
    for (const Launch& launch : program.launches) {
      if (replay.has_tokens()) std::visit(replay, launch);
    }
  });
}

}  // namespace ctx2lora::cpu
