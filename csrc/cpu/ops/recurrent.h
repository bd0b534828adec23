// The layers that keep a state of fixed size for each sequence: a short causal convolution, and the
// gated delta rule. `step/program.py` has their formulas.
//
// Both take their tokens one after the other, in fp32, so no bit depends on where a chunk ends.
#pragma once

#include <vector>

#include "cpu/runtime/matrix.h"
#include "cpu/runtime/threads.h"

namespace ctx2lora::cpu {

// The tokens that one sequence has in this step: rows [row, row + tokens) of the inputs.
struct RecurrentChunk {
  int64_t row, tokens;
  int64_t source;      // the place of its state before them, or -1 for zeros
  int64_t place;       // where its state goes after them. It may be `source`
  int64_t kept;        // where a copy goes after `kept_after` of them
  int64_t kept_after;  // -1 for no copy
};

// One layer's states, in fp32.
struct RecurrentStates {
  float* data;
  int64_t stride;  // from one place to the next

  float* at(int64_t place) const { return data + place * stride; }
};

// Adjacent columns of the convolution's input.
struct ConvInput {
  Matrix x;
  int64_t width;
};

struct ShortConv {
  std::vector<ConvInput> inputs;  // side by side, they are [tokens, columns]
  Pointer weight;                 // [columns, taps]
  Pointer bias;                   // may be null
  int64_t columns, taps;
  bool with_silu;
  RecurrentStates states;  // each is [taps - 1, columns]: the last inputs, the oldest first
  Matrix out;
};

// [tokens, heads, width], where the heads may lie apart.
struct HeadRows {
  Matrix rows;
  int64_t heads, head_stride, width;

  Pointer at(int64_t token, int64_t head) const { return rows.row(token) + head * head_stride; }
  Pointer element(int64_t token, int64_t index) const {
    return at(token, index / width) + index % width;
  }
};

struct GatedDelta {
  HeadRows query, key, value;  // consecutive value heads share a query and a key
  HeadRows beta, dt;           // each has an element for each value head
  Pointer a_log, dt_bias;      // [value heads]
  RecurrentStates states;      // each is [value heads, key width, value width]
  Matrix out;
};

// The caller must have checked the places.
void short_conv(const ShortConv& conv, const std::vector<RecurrentChunk>& chunks,
                const Threads& threads);
void gated_delta(const GatedDelta& rule, const std::vector<RecurrentChunk>& chunks,
                 const Threads& threads);

}  // namespace ctx2lora::cpu
