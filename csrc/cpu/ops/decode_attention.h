// Attention for one query a row on transformers' own cache, as the patched path needs it.
#pragma once

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

// True where a key is visible. If null, all are.
struct Mask {
  const bool* data = nullptr;
  int64_t row_stride = 0;
};

// `out` is [rows, heads, head_dim], and contiguous. A query that sees no key gives zeros.
void attend(const Heads& queries, const Heads& keys, const Heads& values, float scale, Mask mask,
            Pointer out, const Threads& threads);

}  // namespace ctx2lora::cpu
