// Choosing experts, and grouping the choices by expert.
#pragma once

#include <cstdint>

#include "cpu/runtime/matrix.h"
#include "route_rule.h"

namespace ctx2lora::cpu {

// Writes one token's k weights and ids, best first. `bias` may be null.
void route_token(const RouteRule& rule, Pointer logits, const float* bias, float* weights,
                 int64_t* ids);

// A stable counting sort. Ids outside [0, experts) go last, after offsets[experts].
void sort_by_expert(const int64_t* ids, int32_t pairs, int32_t experts, int32_t* order,
                    int32_t* counts, int32_t* offsets);

}  // namespace ctx2lora::cpu
