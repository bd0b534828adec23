// How a router chooses. `routing.py` defines the meaning of each field.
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

// What is wrong with a rule, or null. It takes the ops' own integers, before they are narrowed.
inline const char* route_rule_error(int64_t experts, int64_t k, int64_t scoring, int64_t groups,
                                    int64_t top_groups) {
  if (experts < 1 || experts > kMaxExperts) return "the number of experts is out of range";
  if (scoring < 0 || scoring > 2) return "unknown scoring";
  if (groups < 1 || experts % groups != 0) return "the groups do not divide the experts";
  if (top_groups < 1 || top_groups > groups) return "top_groups is out of range";
  if (k < 1 || k > kMaxTopK || k > top_groups * (experts / groups)) return "k is out of range";
  return nullptr;
}

}  // namespace ctx2lora
