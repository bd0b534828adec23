#include "attention_bindings.h"

namespace ctx2lora::cpu {
namespace {

// `make_windows` takes the numbers of rows, of queries in each and of keys in each.
template <class MakeWindows>
Tensor attention(Tensor query, Tensor key, Tensor value, double scale,
                 const MakeWindows& make_windows) {
  const Heads q = heads_of(query, "query"), k = heads_of(key, "key"), v = heads_of(value, "value");
  STD_TORCH_CHECK(k.rows == q.rows && k.width == q.width && k.heads > 0 && q.heads % k.heads == 0 &&
                      v.rows == k.rows && v.heads == k.heads && v.tokens == k.tokens,
                  "the shapes of query, key and value do not agree");
  const Tensor out = empty({q.rows, q.tokens, q.heads, v.width}, query.scalar_type());
  attend(q, k, v, scale, make_windows(q.rows, q.tokens, k.tokens), floats_of(out, "out"),
         torch_threads());
  return out;
}

Tensor decode_attention(Tensor query, Tensor key, Tensor value, std::optional<Tensor> mask,
                        double scale) {
  return attention(query, key, value, scale, [&](int64_t rows, int64_t tokens, int64_t keys) {
    STD_TORCH_CHECK(tokens == 1, "there must be one query a row");
    return windows_of_mask(mask, rows, tokens, keys);
  });
}

Tensor span_attention(Tensor query, Tensor key, Tensor value, Tensor spans, double scale) {
  return attention(query, key, value, scale, [&](int64_t rows, int64_t tokens, int64_t keys) {
    return windows_of_spans(spans, rows, tokens, keys);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("decode_attention", TORCH_BOX(&decode_attention));
  m.impl("span_attention", TORCH_BOX(&span_attention));
}

}  // namespace ctx2lora::cpu
