// MoE routing: choosing a token's top k experts from its logits, and sorting the choices by expert.
// `moe/routing.py` has the reference for every rule.
//
//   scores  = softmax(logits) or sigmoid(logits)             [experts]
//   ids     = top_k(scores + bias), within the best groups   [k]
//   weights = scale * scores[ids], perhaps renormalised      [k]
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"
#include "route_rule.h"

namespace ctx2lora::cpu {

// Writes one token's k weights and ids, best first. `bias` may be null.
void route_token(const RouteRule& rule, Pointer logits, const float* bias, float* weights,
                 int64_t* ids);

// A stable counting sort of the (token, choice) pairs by expert. Expert e has the `counts[e]` pairs
// from order[offsets[e]] on. Ids outside [0, experts) go last, from offsets[experts] on.
void sort_by_expert(const int64_t* ids, int32_t pairs, int32_t experts, int32_t* order,
                    int32_t* counts, int32_t* offsets);

}  // namespace ctx2lora::cpu
