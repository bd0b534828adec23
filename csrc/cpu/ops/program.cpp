#include "cpu/ops/program.h"

#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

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

// The residual stream and the logits are fp32. What goes into or comes out of a linear layer has
// the model's dtype, as it has in transformers.
class Forward {
 public:
  Forward(const Decoder& decoder, const Step& step, const Threads& threads)
      : isa_(active_isa()),
        decoder_(decoder),
        step_(step),
        threads_(threads),
        hidden_(decoder.hidden_size),
        tokens_(step.tokens),
        chunks_(step.chunks),
        residual_(buffer(kResidual, tokens_, hidden_, Dtype::kFloat32)),
        normed_(buffer(kNormed, tokens_, hidden_)),
        branch_(buffer(kBranch, tokens_, hidden_)) {
    for (size_t i = 0; i < chunks_.size(); ++i) {
      slots_.insert(slots_.end(), chunks_[i].tokens, step.adapter_slots[i]);
    }
    group_by_adapter();
  }

  void run(Matrix logits) {
    const std::vector<DecoderLayer>& layers = decoder_.layers;
    embed(layers[0].attention_norm);
    for (size_t index = 0; index < layers.size(); ++index) {
      const DecoderLayer& layer = layers[index];
      const bool is_last = index + 1 == layers.size();
      PagedCache cache = step_.cache;
      cache.data = cache.data + index * step_.layer_stride;

      const Matrix queries = project_and_store(layer.attention, cache);
      if (is_last) keep_wanted(queries, layer.attention.q.projection.width);
      if (tokens_ == 0) return;
      step_.begin_stage("ctx2lora::step.attention");
      const Matrix attended = buffer(kNarrow, tokens_, layer.attention.o.in);
      AttentionRule rule = layer.attention.rule;
      rule.is_invariant = step_.is_invariant;
      paged_attention(queries, cache, chunks_, rule, attended, threads_);
      step_.begin_stage("ctx2lora::step.o_proj");
      linear({&layer.attention.o}, attended, branch_, rows_);
      add_and_norm(layer.attention_output_norm, layer.residual_scale, layer.mlp_norm);

      if (layer.mlp) mlp(*layer.mlp);
      if (layer.moe) moe(*layer.moe, layer.mlp.has_value());
      add_and_norm(layer.mlp_output_norm, layer.residual_scale,
                   is_last ? decoder_.norm : layers[index + 1].attention_norm);
    }
    head(logits);
  }

 private:
  enum Buffer { kResidual, kNormed, kBranch, kWide, kNarrow, kGains, kBuffers };

  // What the buffer held before is lost.
  Matrix buffer(Buffer which, int64_t rows, int64_t width, std::optional<Dtype> wanted = {}) const {
    thread_local Scratch buffers[kBuffers];
    const Dtype dtype = wanted.value_or(step_.cache.data.dtype);
    const int64_t stride = padded(width);
    return {{buffers[which].reserve(rows * stride * element_size(dtype) / 4), dtype}, stride};
  }

  static float* floats(Matrix matrix, int64_t row) {
    return static_cast<float*>(matrix.row(row).address);
  }

  // Up to two norms' gains at a time.
  std::pair<const float*, const float*> gains(const Norm* first, const Norm* second,
                                              int64_t width) const {
    const Matrix both = buffer(kGains, 2, width, Dtype::kFloat32);
    return {first ? gain_of(*first, floats(both, 0), width) : nullptr,
            second ? gain_of(*second, floats(both, 1), width) : nullptr};
  }

  void group_by_adapter() {
    rows_.resize(tokens_);
    for (int64_t token = 0; token < tokens_; ++token)
      rows_[token] = {token, token, 0, slots_[token]};
    std::stable_sort(rows_.begin(), rows_.end(),
                     [](const Row& a, const Row& b) { return a.slot < b.slot; });
  }

  // The outputs lie side by side.
  void linear(std::initializer_list<const Linear*> linears, Matrix x, Matrix out,
              const std::vector<Row>& rows) const {
    const Linear& first = **linears.begin();
    LinearCall layer{x, first.in, first.experts, {}, step_.pool, step_.is_invariant};
    if (layer.pool.entries) layer.pool.entries += first.site;
    for (const Linear* each : linears) {
      Projection& projection = layer.projections.emplace_back(each->projection);
      projection.out = out, out = out.from(0, projection.width);
    }
    project(layer, rows, threads_);
  }

  void embed(const Norm& norm) const {
    step_.begin_stage("ctx2lora::step.embedding");
    const Projection& table = decoder_.embedding;
    const float* gain = gains(&norm, nullptr, hidden_).first;
    threads_.for_each(tokens_, hidden_, [&](int64_t token) {
      float* x = floats(residual_, token);
      if (table.quant) {
        std::fill(x + hidden_, x + round_up(hidden_, kMaxLanes), 0.0f);
        QuantRowReader(table.quant, hidden_).read(step_.token_ids[token], x);
      } else {
        isa_.widen(table.weight.row(step_.token_ids[token]), x, hidden_);
      }
      for (int64_t i = 0; i < hidden_; ++i) x[i] *= decoder_.embedding_scale;
      write_normed(token, gain, norm.epsilon);
    });
  }

  // Adds the branch to the residual stream, and normalises that for the next branch.
  void add_and_norm(const std::optional<Norm>& own, float scale, const Norm& next) const {
    step_.begin_stage("ctx2lora::step.add_and_norm");
    const auto gain = gains(own ? &*own : nullptr, &next, hidden_);
    threads_.for_each(tokens_, hidden_, [&](int64_t token) {
      thread_local Scratch scratch;
      float* term = scratch.reserve(padded(hidden_));
      isa_.widen(branch_.row(token), term, hidden_);
      if (own) isa_.rms_norm(term, gain.first, hidden_, own->epsilon);
      isa_.add_scaled(floats(residual_, token), {term}, scale, hidden_);
      write_normed(token, gain.second, next.epsilon);
    });
  }

  void write_normed(int64_t token, const float* gain, float epsilon) const {
    thread_local Scratch scratch;
    float* x = scratch.reserve(padded(hidden_));
    isa_.widen(residual_.row(token), x, hidden_);
    isa_.rms_norm(x, gain, hidden_, epsilon);
    isa_.narrow(x, normed_.row(token), hidden_);
  }

  // [tokens, head_dim]: each token's cosines and then its sines. Layers share them.
  const float* cos_sin_of(const Rotary& rotary) {
    const int64_t head_dim = step_.cache.head_dim, half = head_dim / 2;
    std::vector<float>& table = cos_sin_[{rotary.inv_freq.address, rotary.scale}];
    if (table.empty()) {
      table.resize(tokens_ * head_dim);
      std::vector<float> inv_freq(padded(half));
      isa_.widen(rotary.inv_freq, inv_freq.data(), half);
      threads_.for_each(tokens_, 32 * head_dim, [&](int64_t token) {
        for (int64_t i = 0; i < half; ++i) {
          const float angle = step_.positions[token] * inv_freq[i];
          table[token * head_dim + i] = std::cos(angle) * rotary.scale;
          table[token * head_dim + half + i] = std::sin(angle) * rotary.scale;
        }
      });
    }
    return table.data();
  }

  // Writes the keys and values into the cache, and returns the queries.
  Matrix project_and_store(const SelfAttention& a, const PagedCache& cache) {
    const int64_t head_dim = cache.head_dim, heads = a.rule.heads;
    const int64_t width = (heads + 2 * cache.heads) * head_dim;
    const Matrix qkv = buffer(kWide, tokens_, width);
    step_.begin_stage("ctx2lora::step.qkv_proj");
    linear({&a.q, &a.k, &a.v}, normed_, qkv, rows_);
    step_.begin_stage("ctx2lora::step.rotary_and_cache");
    const auto gain =
        gains(a.q_norm ? &*a.q_norm : nullptr, a.k_norm ? &*a.k_norm : nullptr, head_dim);
    const float* cos_sin = a.rotary ? cos_sin_of(*a.rotary) : nullptr;
    threads_.for_each(tokens_, 2 * width, [&](int64_t token) {
      thread_local Scratch scratch;
      float* x = scratch.reserve(padded(head_dim));
      const auto rotate = [&](Pointer from, Pointer to, const std::optional<Norm>& norm,
                              const float* gain) {
        isa_.widen(from, x, head_dim);
        if (norm) isa_.rms_norm(x, gain, head_dim, norm->epsilon);
        if (cos_sin) isa_.rotate(x, cos_sin + token * head_dim, head_dim / 2);
        isa_.narrow(x, to, head_dim);
      };
      const auto part = [&](int64_t head) { return qkv.row(token) + head * head_dim; };
      for (int64_t head = 0; head < heads; ++head)
        rotate(part(head), part(head), a.q_norm, gain.first);
      const int64_t block = step_.slot_mapping[token] / cache.block_size;
      const int64_t offset = step_.slot_mapping[token] % cache.block_size;
      for (int64_t head = 0; head < cache.heads; ++head) {
        const Pointer key = cache.key(block, head, offset);
        rotate(part(heads + head), key, a.k_norm, gain.second);
        isa_.widen(part(heads + cache.heads + head), x, head_dim);
        // A hidden key's weight is zero, and zero times NaN would spoil earlier tokens, whose
        // blocks other sequences may share. A key that is hidden does no harm, so the fault moves
        // there.
        if (!is_finite(x, head_dim)) {
          std::fill_n(x, head_dim, NAN);
          isa_.narrow(x, key, head_dim);
          std::fill_n(x, head_dim, 0.0f);
        }
        isa_.narrow(x, key + cache.value_offset(), head_dim);
      }
    });
    return qkv;
  }

  // Once the last keys are stored, only the tokens whose logits are wanted go on.
  void keep_wanted(Matrix queries, int64_t width) {
    if (std::ssize(step_.logit_indices) == tokens_) return;
    const Chunk* chunk = step_.chunks.data();
    chunks_.clear(), tokens_ = 0;
    for (const int64_t token : step_.logit_indices) {
      while (token >= chunk->row + chunk->tokens) ++chunk;
      chunks_.push_back({tokens_, 1, chunk->position + token - chunk->row, chunk->block_table});
      std::memmove(queries.row(tokens_).address, queries.row(token).address,
                   width * element_size(queries.data.dtype));
      std::memmove(floats(residual_, tokens_), floats(residual_, token),
                   residual_.stride * sizeof(float));
      slots_[tokens_++] = slots_[token];
    }
    group_by_adapter();
  }

  void mlp(const Mlp& m) const {
    const int64_t width = m.down.in;
    const Matrix gate = buffer(kWide, tokens_, 2 * width);
    step_.begin_stage("ctx2lora::step.gate_up_proj");
    linear({&m.gate, &m.up}, normed_, gate, rows_);
    step_.begin_stage("ctx2lora::step.activation");
    gated(m.activation, gate, gate.from(0, width), gate, tokens_, width, threads_);
    step_.begin_stage("ctx2lora::step.down_proj");
    linear({&m.down}, gate, branch_, rows_);
    if (!m.output_gate) return;
    const Matrix logits = buffer(kNarrow, tokens_, 1, Dtype::kFloat32);
    linear({&*m.output_gate}, normed_, logits, rows_);
    threads_.for_each(tokens_, hidden_, [&](int64_t token) {
      const float weight = 1 / (1 + std::exp(-*floats(logits, token)));
      const int64_t only = 0;
      sum_choices(branch_.from(token, 0), &only, &weight, 1, 1, {}, branch_.row(token), hidden_);
    });
  }

  void moe(const Moe& m, bool adds_to_branch) const {
    const int64_t k = m.rule.k, pairs = tokens_ * k, width = m.down.in;
    const Matrix logits = buffer(kNarrow, tokens_, m.rule.experts, Dtype::kFloat32);
    step_.begin_stage("ctx2lora::step.route_and_sort");
    linear({&m.router}, normed_, logits, rows_);
    std::vector<float> topk_weights(pairs);
    std::vector<int64_t> topk_ids(pairs);
    threads_.for_each(tokens_, 8 * m.rule.experts, [&](int64_t token) {
      route_token(m.rule, logits.row(token), nullptr, &topk_weights[token * k],
                  &topk_ids[token * k]);
    });

    // By expert, and within one still by adapter.
    std::vector<int64_t> next(m.rule.experts + 1);
    for (const int64_t expert : topk_ids) ++next[expert + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    std::vector<Row> rows(pairs);
    for (const Row& row : rows_) {
      for (int64_t pair = row.input * k; pair < (row.input + 1) * k; ++pair) {
        rows[next[topk_ids[pair]]++] = {row.input, pair, int32_t(topk_ids[pair]), row.slot};
      }
    }

    const Matrix gate = buffer(kWide, pairs, 2 * width), down = buffer(kNarrow, pairs, hidden_);
    step_.begin_stage("ctx2lora::step.experts_up");
    linear({&m.gate_up}, normed_, gate, rows);
    step_.begin_stage("ctx2lora::step.activation");
    gated(m.activation, gate, gate.from(0, width), gate, pairs, width, threads_);
    step_.begin_stage("ctx2lora::step.experts_down");
    for (Row& row : rows) row.input = row.output;
    linear({&m.down}, gate, down, rows);
    threads_.for_each(tokens_, k * hidden_ / 4, [&](int64_t token) {
      const Pointer out = branch_.row(token);
      sum_choices(down.from(token * k, 0), &topk_ids[token * k], &topk_weights[token * k], k,
                  m.rule.experts, adds_to_branch ? out : Pointer{}, out, hidden_);
    });
  }

  void head(Matrix logits) const {
    step_.begin_stage("ctx2lora::step.head");
    linear({&decoder_.head}, normed_, logits, rows_);
    if (decoder_.logit_scale == 1 && decoder_.logit_softcap == 0) return;
    const int64_t width = decoder_.head.projection.width;
    threads_.for_each(tokens_, width, [&](int64_t token) {
      thread_local Scratch scratch;
      float* x = scratch.reserve(padded(width));
      std::fill_n(x, padded(width), 0.0f);
      isa_.add_scaled(x, logits.row(token), decoder_.logit_scale, width);
      if (decoder_.logit_softcap) isa_.softcap(x, width, decoder_.logit_softcap);
      isa_.narrow(x, logits.row(token), width);
    });
  }

  const Isa& isa_;
  const Decoder& decoder_;
  const Step& step_;
  const Threads& threads_;
  const int64_t hidden_;
  int64_t tokens_;
  std::vector<Chunk> chunks_;
  const Matrix residual_, normed_, branch_;
  std::vector<int32_t> slots_;  // of each token
  std::vector<Row> rows_;
  std::map<std::pair<void*, float>, std::vector<float>> cos_sin_;
};

}  // namespace

void run_step(const Decoder& decoder, const Step& step, Matrix logits, const Threads& threads) {
  if (step.tokens == 0) return;
  Team::run(threads, [&](const Threads& own) { Forward(decoder, step, own).run(logits); });
}

}  // namespace ctx2lora::cpu
