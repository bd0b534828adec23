// Computes the formula of decode_attention.h as two matrix products, with a task for each row and
// KV head.
#include "cpu/ops/decode_attention.h"

#include <cmath>

#include "cpu/runtime/scratch.h"

namespace ctx2lora::cpu {

void attend(const Heads& queries, const Heads& keys, const Heads& values, float scale, Mask mask,
            Pointer out, const Threads& threads) {
  const Isa& isa = active_isa();
  const int64_t depth = keys.width, width = values.width, group = queries.heads / keys.heads;
  const int64_t q_stride = padded(depth), o_stride = padded(width);
  const int64_t tasks = queries.rows * keys.heads;

  // The query heads that share a key head share one pass over its keys and values.
  threads.for_each(tasks, group * keys.tokens * depth, [&](int64_t task) {
    const int64_t head = task % keys.heads, row = task / keys.heads;
    const bool* visible = mask.data + row * mask.row_stride;
    int64_t length = keys.tokens;
    while (visible && length > 0 && !visible[length - 1]) --length;
    const int64_t s_stride = padded(length);
    thread_local Scratch scratch;
    float* q = scratch.reserve(group * (q_stride + s_stride + o_stride));
    thread_local Scratch gemm_buffer;
    float* gemm_work = gemm_buffer.reserve(gemm_scratch(group, depth));
    float* scores = q + group * q_stride;
    float* sums = scores + group * s_stride;
    std::fill_n(scores, group * (s_stride + o_stride), 0.0f);
    for (int64_t i = 0; i < group; ++i)
      isa.widen(queries.at(row, head * group + i, 0).data, q + i * q_stride, depth);
    isa.gemm_nk(
        {q, q_stride, keys.at(row, head, 0), scores, s_stride, group, length, depth, gemm_work});
    for (float* score = scores; score < sums; score += s_stride) {
      for (int64_t t = 0; t < length; ++t)
        score[t] = visible && !visible[t] ? -INFINITY : score[t] * scale;
      isa.softmax(score, length);
    }
    isa.gemm_kn({scores, s_stride, values.at(row, head, 0), sums, o_stride, group, width, length});
    for (int64_t i = 0; i < group; ++i)
      isa.narrow(sums + i * o_stride, out + (task * group + i) * width, width);
  });
}

}  // namespace ctx2lora::cpu
