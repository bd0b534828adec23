// Runs one op of the CUDA kernels in emulation.

// clang-format off
#include "cuda_emulation.h"
// clang-format on

#include "buffers.h"
#include "cuda/lora.cuh"
#include "cuda/route.cuh"
#include "cuda/sort.cuh"

using namespace ctx2lora;
using namespace ctx2lora::cuda;

template <class T>
void run(const std::string& op, Buffers& b) {
  if (op == "route") {
    const RouteParams p{b.data("logits"),         b.integer("experts"),   b.data<float>("bias"),
                        b.data<float>("weights"), b.data<int64_t>("ids"), b.route_rule()};
    return launch_route<T>(p, b.integer("tokens"), nullptr);
  }
  if (op == "sort") {
    return launch_sort(
        {b.data<int64_t>("ids"), b.data<int32_t>("order"), b.data<int32_t>("counts"),
         b.data<int32_t>("offsets"), int32_t(b.integer("pairs")), int32_t(b.integer("experts"))},
        nullptr);
  }
  LoraParams p{};
  p.x = b.data("x"), p.x_row_stride = p.num_inputs = b.integer("inputs");
  p.num_tokens = b.integer("tokens"), p.tokens_per_row = b.integer("length"),
  p.ids = b.data<int32_t>("slots");
  p.factors = b.data("factors"), p.pool_size = b.integer("pool_size");
  p.entries = b.data<LoraEntry>("table"), p.num_slots = b.integer("slot_count");
  p.entry_slot_stride = p.num_projections = b.integer("projections");
  for (int i = 0; i < p.num_projections; ++i) {
    p.outs[i] = b.data("out" + std::to_string(i));
    p.out_row_strides[i] = p.widths[i] = b.integer("width" + std::to_string(i));
  }
  std::vector<float> partial(p.num_tokens * p.num_projections * kMaxSplits * kMaxRank, NAN);
  p.partial = b.integer("fused") ? nullptr : partial.data();
  launch_lora<T>(p, b.integer("rank_hint"), nullptr);
  *b.data<int64_t>("launches") = emulation::launches;
}

int main(int, char** arguments) {
  Buffers buffers;
  emulation::backwards = buffers.integer("backwards");
  const int64_t dtype = buffers.integer("dtype");
  (dtype == 0 ? run<float> : dtype == 1 ? run<__nv_bfloat16> : run<__half>)(arguments[1], buffers);
  buffers.write();
}
