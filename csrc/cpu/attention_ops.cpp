#include <cmath>

#include "bindings.h"
#include "scratch.h"

namespace ctx2lora::cpu {
namespace {

// A tensor [rows, heads, tokens, features], as one matrix for each row and head.
class Heads {
 public:
  Heads(const Tensor& tensor, const char* name)
      : tensor_(tensor.stride(3) == 1 ? tensor : torch::stable::contiguous(tensor)),
        data_(floats_of(tensor_, name)),
        strides_{tensor_.stride(0), tensor_.stride(1), tensor_.stride(2)} {}

  Matrix at(int64_t row, int64_t head) const {
    return {data_ + (row * strides_[0] + head * strides_[1]), strides_[2]};
  }

 private:
  Tensor tensor_;
  Pointer data_;
  int64_t strides_[3];
};

Tensor decode_attention(Tensor query, Tensor key, Tensor value, std::optional<Tensor> mask,
                        double scale) {
  STD_TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
                  "query, key and value must be [rows, heads, tokens, features]");
  const int64_t rows = query.size(0), heads = query.size(1), depth = query.size(3);
  const int64_t key_heads = key.size(1), length = key.size(2), width = value.size(3);
  STD_TORCH_CHECK(query.size(2) == 1 && key.size(0) == rows && key.size(3) == depth &&
                      key_heads > 0 && heads % key_heads == 0 && value.size(0) == rows &&
                      value.size(1) == key_heads && value.size(2) == length,
                  "the shapes of query, key and value do not agree");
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
  const Tensor out = empty({rows, 1, heads, width}, query.scalar_type());
  const Heads queries(query, "query"), keys(key, "key"), values(value, "value");
  const Matrix to = matrix_of(out, "out");
  const Isa& isa = active_isa();
  const int64_t group = heads / key_heads;
  const int64_t q_stride = padded(depth), s_stride = padded(length), o_stride = padded(width);

  // The query heads that share a key head share one pass over its keys and values.
  torch_threads().for_each(rows * key_heads, group * length * depth, [&](int64_t task) {
    const int64_t row = task / key_heads, head = task % key_heads;
    thread_local Scratch scratch;
    float* q = scratch.reserve(group * (q_stride + s_stride + o_stride));
    float* scores = q + group * q_stride;
    float* sums = scores + group * s_stride;
    std::fill_n(scores, group * (s_stride + o_stride), 0.0f);
    for (int64_t i = 0; i < group; ++i)
      isa.widen(queries.at(row, head * group + i).data, q + i * q_stride, depth);
    isa.gemm_nk({q, q_stride, keys.at(row, head), scores, s_stride, group, length, depth});
    for (float* score = scores; score < sums; score += s_stride) {
      for (int64_t t = 0; t < length; ++t) {
        score[t] = visible && !visible[row * mask_stride + t]
                       ? -INFINITY
                       : score[t] * static_cast<float>(scale);
      }
      isa.softmax(score, length);
    }
    isa.gemm_kn({scores, s_stride, values.at(row, head), sums, o_stride, group, width, length});
    for (int64_t i = 0; i < group; ++i)
      isa.narrow(sums + i * o_stride, to.row(task * group + i), width);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("decode_attention", TORCH_BOX(&decode_attention));
}

}  // namespace ctx2lora::cpu
