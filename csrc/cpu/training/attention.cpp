// A task takes one key head of one row, and goes through the queries that share it a block at a
// time. So each gradient has one writer, and the bits do not depend on the threads. The backward
// pass computes the softmax again, which spares the forward pass from keeping it.
#include "cpu/training/attention.h"

#include <cmath>

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {
namespace {

// Floats in a thread's scratch memory, with rows that the products may read up to their padding.
struct Block {
  float* data = nullptr;
  int64_t stride = 0;

  float* row(int64_t index) const { return data + index * stride; }
  Block from(int64_t first_row, int64_t column) const { return {row(first_row) + column, stride}; }
};

// c[m, n] += x[m, k] @ weight[k, n]
void add_product(Block c, Block x, Block weight, int64_t m, int64_t n, int64_t k) {
  if (n == 0 || k == 0) return;
  active_isa().gemm_kn(
      {x.data, x.stride, {{weight.data}, weight.stride}, c.data, c.stride, m, n, k});
}

void clear(Block block, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) std::fill_n(block.row(i), round_up(columns, kMaxLanes), 0.0f);
}

void widen(Matrix from, Block to, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) active_isa().widen(from.row(i), to.row(i), columns);
}

void narrow(Block from, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) active_isa().narrow(from.row(i), to.row(i), columns);
}

// `from` is [rows, columns]. The rows of `to` are padded with zeros.
void transpose(Block from, Block to, int64_t rows, int64_t columns) {
  for (int64_t first = 0; first < rows; first += kMaxLanes) {
    const int64_t count = std::min(kMaxLanes, rows - first);
    for (int64_t j = 0; j < columns; ++j) {
      float* out = to.row(j) + first;
      for (int64_t i = 0; i < count; ++i) out[i] = from.row(first + i)[j];
      std::fill(out + count, out + kMaxLanes, 0.0f);
    }
  }
}

class KeyHead {
 public:
  KeyHead(const RowAttention& call, int64_t task)
      : c_(call), row_(task / call.key.heads), head_(task % call.key.heads) {
    const int64_t keys = c_.key.tokens, width = std::max(c_.key.width, c_.value.width);
    const struct {
      std::vector<Block*> blocks;
      int64_t rows, columns;
    } shapes[] = {{{&keys_, &values_}, keys, width},
                  {{&keys_t_, &values_t_, &grad_keys_t_, &grad_values_t_}, width, keys},
                  {{&queries_, &outputs_}, kTrainingQueries, width},
                  {{&transposed_}, width, kTrainingQueries},
                  {{&weights_, &grad_scores_}, kTrainingQueries, keys}};
    int64_t size = 0;
    for (const auto& s : shapes) size += std::ssize(s.blocks) * s.rows * padded(s.columns);
    thread_local Scratch scratch;
    float* memory = scratch.reserve(size);
    for (const auto& s : shapes) {
      for (Block* block : s.blocks) {
        *block = {memory, padded(s.columns)};
        memory += s.rows * block->stride;
      }
    }
    widen(c_.key.at(row_, head_, 0), keys_, keys, c_.key.width);
    widen(c_.value.at(row_, head_, 0), values_, keys, c_.value.width);
    transpose(keys_, keys_t_, keys, c_.key.width);
  }

  void forward(const Heads& out) {
    const int64_t width = c_.value.width;
    for_each_block([&](const Queries& q) {
      clear(outputs_, q.count, width);
      add_product(outputs_, weights_, values_.from(q.first_key, 0), q.count, width, q.keys);
      narrow(outputs_, out.at(row_, q.head, q.first), q.count, width);
    });
  }

  void backward(const Heads& grad_out, const AttentionGradients& grads) {
    const int64_t keys = c_.key.tokens, width = c_.key.width, value_width = c_.value.width;
    transpose(values_, values_t_, keys, value_width);
    clear(grad_keys_t_, width, keys), clear(grad_values_t_, value_width, keys);
    // Summing these two gradients transposed leaves only small blocks to transpose.
    const auto add_transposed = [&](Block sums, Block x, Block y, const Queries& q, int64_t rows) {
      transpose(x, transposed_, q.count, rows);
      add_product(sums.from(0, q.first_key), transposed_, y, rows, q.keys, q.count);
    };
    for_each_block([&](const Queries& q) {
      widen(grad_out.at(row_, q.head, q.first), outputs_, q.count, value_width);
      add_transposed(grad_values_t_, outputs_, weights_, q, value_width);
      clear(grad_scores_, q.count, q.keys);
      add_product(grad_scores_, outputs_, values_t_.from(0, q.first_key), q.count, q.keys,
                  value_width);
      for (int64_t i = 0; i < q.count; ++i) {
        active_isa().softmax_gradient(grad_scores_.row(i), weights_.row(i), q.keys);
      }
      add_transposed(grad_keys_t_, queries_, grad_scores_, q, width);
      clear(outputs_, q.count, width);
      add_product(outputs_, grad_scores_, keys_.from(q.first_key, 0), q.count, width, q.keys);
      scale(outputs_, q.count);
      narrow(outputs_, grads.query.at(row_, q.head, q.first), q.count, width);
    });
    transpose(grad_keys_t_, keys_, width, keys);
    narrow(keys_, grads.key.at(row_, head_, 0), keys, width);
    transpose(grad_values_t_, values_, value_width, keys);
    narrow(values_, grads.value.at(row_, head_, 0), keys, value_width);
  }

 private:
  // A block of one head's queries, and the range that holds the keys that they see.
  struct Queries {
    int64_t head, first, count, first_key, keys;
  };

  // Each call of `work` finds the scaled queries in `queries_`, and the softmax in `weights_`.
  template <class Work>
  void for_each_block(const Work& work) {
    const int64_t group = c_.query.heads / c_.key.heads, width = c_.key.width;
    for (int64_t first = 0; first < c_.query.tokens; first += kTrainingQueries) {
      Queries q = block_at(first);
      for (q.head = head_ * group; q.head < (head_ + 1) * group; ++q.head) {
        widen(c_.query.at(row_, q.head, first), queries_, q.count, width);
        scale(queries_, q.count);
        clear(weights_, q.count, q.keys);
        add_product(weights_, queries_, keys_t_.from(0, q.first_key), q.count, q.keys, width);
        for (int64_t i = 0; i < q.count; ++i) softmax(q, i);
        work(q);
      }
    }
  }

  Queries block_at(int64_t first) const {
    const int64_t count = std::min(kTrainingQueries, c_.query.tokens - first);
    int64_t begin = 0, end = c_.is_causal ? std::min(first + count, c_.key.tokens) : c_.key.tokens;
    const auto is_seen = [&](int64_t key) {
      for (int64_t query = first; query < first + count; ++query) {
        if (visible_to(query)[key]) return true;
      }
      return false;
    };
    while (c_.mask && end > 0 && !is_seen(end - 1)) --end;
    while (c_.mask && begin < end && !is_seen(begin)) ++begin;
    begin -= begin % kMaxLanes;  // the products write whole vectors, which must stay in the row
    return {0, first, count, begin, end - begin};
  }

  void softmax(const Queries& q, int64_t index) const {
    float* row = weights_.row(index);
    const int64_t query = q.first + index;
    const int64_t count =
        c_.is_causal ? std::clamp<int64_t>(query + 1 - q.first_key, 0, q.keys) : q.keys;
    if (c_.mask) {
      const bool* visible = visible_to(query) + q.first_key;
      for (int64_t key = 0; key < count; ++key) row[key] = visible[key] ? row[key] : -INFINITY;
    }
    active_isa().softmax(row, count);
    std::fill(row + count, row + round_up(q.keys, kMaxLanes), 0.0f);
  }

  const bool* visible_to(int64_t query) const {
    return c_.mask + row_ * c_.mask_row_stride + query * c_.mask_query_stride;
  }

  void scale(Block block, int64_t rows) const {
    const float factor = c_.scale;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < c_.key.width; ++j) block.row(i)[j] *= factor;
    }
  }

  const RowAttention& c_;
  const int64_t row_, head_;
  // A name that ends in `_t_` is stored transposed, as [width, keys].
  Block keys_, values_, keys_t_, values_t_, grad_keys_t_, grad_values_t_;
  Block queries_, outputs_, transposed_, weights_, grad_scores_;
};

}  // namespace

void row_attention(const RowAttention& call, const Heads& out, const Threads& threads) {
  threads.for_each(call.key.rows * call.key.heads, kGrainCost,
                   [&](int64_t task) { KeyHead(call, task).forward(out); });
}

void row_attention_gradients(const RowAttention& call, const Heads& grad_out,
                             const AttentionGradients& grads, const Threads& threads) {
  threads.for_each(call.key.rows * call.key.heads, kGrainCost,
                   [&](int64_t task) { KeyHead(call, task).backward(grad_out, grads); });
}

}  // namespace ctx2lora::cpu
