// How a router chooses its experts. `route` in `moe/routing.py` documents each field.
#pragma once

#include <cstdint>

namespace ctx2lora {

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = 32;

enum class Scoring : int32_t { kSoftmax, kSigmoid, kTopkSoftmax };

struct RouteRule {
  int32_t experts, k;
  Scoring scoring;
  int32_t groups, top_groups;
  bool group_by_top2;
  bool renormalize;
  float scale;
};

}  // namespace ctx2lora
