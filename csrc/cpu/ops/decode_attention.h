// Decode attention on transformers' own, contiguous KV cache, for the patched layers:
//
//   out[row, head] = softmax(scale * q[row, head] K^T where the mask is true) V
//
// The queries are [rows, heads, 1, head_dim], and the keys and values are [rows, kv_heads, tokens,
// head_dim].
#pragma once

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

// [rows, tokens], true where a key is visible. If `data` is null, all keys are.
struct Mask {
  const bool* data = nullptr;
  int64_t row_stride = 0;
};

// `out` is [rows, heads, head_dim], and contiguous. A query that sees no key gives zeros.
void attend(const Heads& queries, const Heads& keys, const Heads& values, float scale, Mask mask,
            Pointer out, const Threads& threads);

}  // namespace ctx2lora::cpu
