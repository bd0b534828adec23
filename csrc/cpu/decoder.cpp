#include "decoder.h"

#include <memory>
#include <utility>

namespace ctx2lora::cpu {

void run_layer(const DecoderLayer& layer, const DecoderStep& step, Matrix x, Matrix out,
               const CachedAttention& attention, const Threads& threads) {
  const int64_t count = step.rows * step.tokens, width = step.width, head_width = step.head_width;
  auto projections = layer.projections;
  const int64_t q_width = projections[kQuery].width, mlp_width = projections[kGate].width;

  int64_t total_width = width + q_width;
  for (const Projection& projection : projections) total_width += projection.width;
  const std::unique_ptr<char[]> memory(new char[count * total_width * size_of(x.data.dtype)]);
  Pointer unused{memory.get(), x.data.dtype};
  const auto take = [&](int64_t columns) {
    return Matrix{std::exchange(unused, unused + count * columns), columns};
  };
  const Matrix normed = take(width), attended = take(q_width);
  for (Projection& projection : projections) projection.out = take(projection.width);

  const auto apply = [&](Matrix input, int first, int last) {
    Layer linear{input, input.stride, 1, {&projections[first], &projections[last] + 1}, layer.pool};
    if (linear.pool.entries) linear.pool.entries += first;
    project(linear, step.work, threads);
  };
  const auto heads_of = [&](int projection) {
    const Matrix all = projections[projection].out;
    return Heads{all.data,    step.rows,  all.stride / head_width,
                 step.tokens, head_width, step.tokens * all.stride,
                 head_width,  all.stride};
  };
  const auto rotated = [&](int projection, const Norm& norm) {
    const Heads heads = heads_of(projection);
    const Matrix each{heads.data, head_width};
    if (norm.weight) rms_norm(each, norm, each, count * heads.heads, head_width, threads);
    rotary(heads, step.cos_sin, heads, threads);
    return heads;
  };

  rms_norm(x, layer.norms[kBeforeAttention], normed, count, width, threads);
  apply(normed, kQuery, kValue);
  attention(rotated(kQuery, layer.norms[kOnQueries]), rotated(kKey, layer.norms[kOnKeys]),
            heads_of(kValue), attended.data);
  apply(attended, kOutput, kOutput);
  add(x, projections[kOutput].out, out, count, width, threads);

  rms_norm(out, layer.norms[kBeforeMlp], normed, count, width, threads);
  apply(normed, kGate, kUp);
  const Matrix gate = projections[kGate].out;
  swiglu(gate, projections[kUp].out, gate, count, mlp_width, threads);
  apply(gate, kDown, kDown);
  add(out, projections[kDown].out, out, count, width, threads);
}

}  // namespace ctx2lora::cpu
