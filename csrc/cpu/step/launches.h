// The launches of a lowered program. `step/lower.py` and `step/program.py` define their fields.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "cpu/ops/elementwise.h"
#include "cpu/ops/linear.h"
#include "cpu/ops/recurrent.h"
#include "cpu/runtime/paged_cache.h"
#include "route_rule.h"

namespace ctx2lora::cpu {

// Memory for one value at a time, with a row for each token.
struct Buffer {
  int64_t columns;
  Dtype dtype;
};

constexpr int64_t kLogitsBuffer = 0;  // the caller supplies this one

// Some columns of a buffer, as [tokens, heads, width].
struct View {
  int64_t buffer, offset, heads, head_stride, width;

  int64_t columns() const { return heads * width; }
};

struct Linear {
  Projection projection;  // its `out` is not read
  int64_t experts, site;
};

struct Rotary {
  Pointer inv_freq;
  int64_t pairs;  // the features of a head after the first 2 * pairs do not turn
  float scale;
  bool in_pairs;
  Pointer long_inv_freq;  // may be null
  float growth_rate = 0;
  int64_t growth_period = 1;
};

struct PagedState {
  PagedCache cache;
  int64_t group, window;
};

namespace launch {

struct EmbedNorm {
  Projection table;
  float scale;
  std::vector<int64_t> placeholders;
  int64_t placeholders_row;
  View embedded;
  std::optional<Norm> norm;
  std::optional<View> normed;
};

struct GroupedLinear {
  const char* stage;
  View x;
  std::vector<Linear> linears;
  std::vector<View> outs;
};

struct AddNorm {
  View residual, branch;
  std::optional<View> gate, addend;
  std::optional<Norm> branch_norm;
  float scale;
  View sum;
  std::optional<Norm> norm;
  std::optional<View> normed;
};

struct RopeStore {
  std::optional<View> query, out;
  View key, value;
  std::optional<Norm> query_norm, key_norm;
  std::optional<Rotary> query_rotary, rotary;
  PagedState state;
};

struct GatedActivation {
  View gate, up, out;
  Activation activation;
  std::optional<Norm> up_norm;
};

struct DropTokens {
  std::vector<View> values;
};

struct Attention {
  View query, out;
  PagedState state;
  float scale, softcap;
  Pointer sinks;  // may be null
};

struct Conv {
  std::vector<View> inputs;
  View out;
  ShortConv conv;  // without its inputs and its output
};

struct Delta {
  View query, key, value, beta, dt, out;
  Pointer a_log, dt_bias;
  RecurrentStates states;
};

struct Route {
  View logits, out;
  RouteRule rule;
  Pointer selection_bias, expert_scale;  // each may be null
};

struct Experts {
  View x, routing, out;
  Linear gate_up, down;
  std::variant<Activation, ClampedGate> activation;
};

// The rest serve the ops that no pattern has fused.
struct NormOrRope {
  View x, out;
  std::optional<Norm> norm;
  std::optional<Rotary> rotary;
};

struct Arithmetic {
  bool is_sum;  // if not, it is a product
  View x, out;
  // y is a view, or else a constant row, or else the number.
  std::optional<View> view;
  Pointer constant;
  int64_t y_width;  // that of x, or 1
  float number;
};

struct Activate {
  View x, out;
  Activation activation;
  float cap;
};

}  // namespace launch

using Launch =
    std::variant<launch::EmbedNorm, launch::GroupedLinear, launch::AddNorm, launch::RopeStore,
                 launch::GatedActivation, launch::DropTokens, launch::Attention, launch::Route,
                 launch::Experts, launch::Conv, launch::Delta, launch::NormOrRope,
                 launch::Arithmetic, launch::Activate>;

}  // namespace ctx2lora::cpu
