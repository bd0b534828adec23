#include <cmath>

#include "bindings.h"
#include "scratch.h"

namespace ctx2lora::cpu {
namespace {

// The keys that one query sees: `length` of them from `start` in a row of the keys, except where
// `visible` is false.
struct Window {
  int64_t row, start, length;
  const bool* visible;
};

void check_shapes(const Tensor& query, const Tensor& key, const Tensor& value) {
  STD_TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
                  "query, key and value must be [rows, heads, tokens, features]");
  STD_TORCH_CHECK(key.size(0) == query.size(0) && key.size(3) == query.size(3) && key.size(1) > 0 &&
                      query.size(1) % key.size(1) == 0 && value.size(0) == key.size(0) &&
                      value.size(1) == key.size(1) && value.size(2) == key.size(2),
                  "the shapes of query, key and value do not agree");
}

// `window_of` takes a query's number, which counts through rows and then tokens.
template <class WindowOf>
Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
              const WindowOf& window_of) {
  const int64_t rows = query.size(0), heads = query.size(1), tokens = query.size(2);
  const int64_t depth = query.size(3), key_heads = key.size(1), width = value.size(3);
  const Tensor out = empty({rows, tokens, heads, width}, query.scalar_type());
  const Heads queries(query, "query"), keys(key, "key"), values(value, "value");
  const Matrix to = matrix_of(out, "out");
  const Isa& isa = active_isa();
  const int64_t group = heads / key_heads, q_stride = padded(depth), o_stride = padded(width);
  const int64_t cost = group * key.size(2) * depth;

  // The query heads that share a key head share one pass over its keys and values.
  torch_threads().for_each(rows * tokens * key_heads, cost, [&](int64_t task) {
    const int64_t number = task / key_heads, head = task % key_heads;
    const auto [row, start, length, visible] = window_of(number);
    const int64_t s_stride = padded(length);
    thread_local Scratch scratch;
    float* q = scratch.reserve(group * (q_stride + s_stride + o_stride));
    float* scores = q + group * q_stride;
    float* sums = scores + group * s_stride;
    std::fill_n(scores, group * (s_stride + o_stride), 0.0f);
    for (int64_t i = 0; i < group; ++i)
      isa.widen(queries.at(row, head * group + i, number % tokens).data, q + i * q_stride, depth);
    isa.gemm_nk({q, q_stride, keys.at(row, head, start), scores, s_stride, group, length, depth});
    for (float* score = scores; score < sums; score += s_stride) {
      for (int64_t t = 0; t < length; ++t)
        score[t] = visible && !visible[t] ? -INFINITY : score[t] * static_cast<float>(scale);
      isa.softmax(score, length);
    }
    isa.gemm_kn(
        {scores, s_stride, values.at(row, head, start), sums, o_stride, group, width, length});
    for (int64_t i = 0; i < group; ++i)
      isa.narrow(sums + i * o_stride, to.row(task * group + i), width);
  });
  return out;
}

Tensor decode_attention(Tensor query, Tensor key, Tensor value, std::optional<Tensor> mask,
                        double scale) {
  check_shapes(query, key, value);
  STD_TORCH_CHECK(query.size(2) == 1, "there must be one query a row");
  const int64_t rows = query.size(0), length = key.size(2);
  const bool* visible = nullptr;
  int64_t mask_stride = 0;
  if (mask) {
    STD_TORCH_CHECK(mask->is_cpu() && mask->scalar_type() == ScalarType::Bool && mask->dim() == 4 &&
                        (mask->size(0) == rows || mask->size(0) == 1) && mask->size(1) == 1 &&
                        mask->size(2) == 1 && mask->size(3) == length,
                    "the mask must be boolean, and [rows or 1, 1, 1, keys]");
    if (mask->stride(3) != 1) mask = torch::stable::contiguous(*mask);
    visible = static_cast<const bool*>(mask->data_ptr());
    mask_stride = mask->size(0) == 1 ? 0 : mask->stride(0);
  }
  return attend(query, key, value, scale, [&](int64_t row) {
    return Window{row, 0, length, visible ? visible + row * mask_stride : nullptr};
  });
}

Tensor span_attention(Tensor query, Tensor key, Tensor value, Tensor spans, double scale) {
  check_shapes(query, key, value);
  const int64_t tokens = query.size(2);
  STD_TORCH_CHECK(
      query.size(0) == 1 && spans.dim() == 2 && spans.size(0) == tokens && spans.size(1) == 2,
      "there must be one row, and spans of [tokens, 2]");
  const int32_t* bounds = indices_of(spans, "spans");
  for (const int32_t* span = bounds; span < bounds + 2 * tokens; span += 2) {
    STD_TORCH_CHECK(0 <= span[0] && span[0] < span[1] && span[1] <= key.size(2),
                    "a span is empty or lies outside the keys");
  }
  return attend(query, key, value, scale, [&](int64_t token) {
    return Window{0, bounds[2 * token], bounds[2 * token + 1] - bounds[2 * token], nullptr};
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("decode_attention", TORCH_BOX(&decode_attention));
  m.impl("span_attention", TORCH_BOX(&span_attention));
}

}  // namespace ctx2lora::cpu
