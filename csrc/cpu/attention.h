// Attention for a few queries, each of which streams its keys and values once.
#pragma once

#include <functional>

#include "matrix.h"
#include "threads.h"

namespace ctx2lora::cpu {

// The keys that one query sees: `length` of them from `start` in its row, except where `visible`
// is false.
struct Window {
  int64_t start, length;
  const bool* visible;
};

using WindowOf = std::function<Window(int64_t row, int64_t token)>;

// `out` is [rows, tokens, heads, features], and contiguous. A query that sees no key gives zeros.
void attend(const Heads& queries, const Heads& keys, const Heads& values, float scale,
            const WindowOf& window_of, Pointer out, const Threads& threads);

}  // namespace ctx2lora::cpu
