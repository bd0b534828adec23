// Consecutive decoder layers in one call, on a cache that grows or on a paged one.
#include <cstring>
#include <tuple>

#include "attention_bindings.h"
#include "decoder.h"

namespace ctx2lora::cpu {
namespace {

// The arguments that both ops begin with.
struct Arguments {
  Tensor x;
  Tensors weights;
  OptionalTensors biases, norms;
  double epsilon;
  Tensor cos, sin;
  OptionalTensor factors, table;
  int64_t site;
  OptionalTensor order, starts;
};

class Stack {
 public:
  explicit Stack(Arguments arguments) : a_(std::move(arguments)) {
    STD_TORCH_CHECK(a_.x.dim() == 3 && a_.x.numel() > 0, "x must be [rows, tokens, features]");
    a_.x = with_contiguous_rows(a_.x);
    const int64_t rows = a_.x.size(0), tokens = a_.x.size(1);
    const size_t count = a_.weights.size() / kDecoderProjections;
    STD_TORCH_CHECK(count > 0 && a_.weights.size() == count * kDecoderProjections &&
                        a_.biases.size() == a_.weights.size() &&
                        a_.norms.size() == count * kDecoderNorms,
                    "each layer needs 7 weights, 7 biases and 4 norms");
    STD_TORCH_CHECK(!a_.factors == !a_.table && !a_.table == !a_.order && !a_.order == !a_.starts,
                    "a pool and a row table go together");
    const LoraPool pool =
        a_.factors ? pool_of(*a_.factors, *a_.table, a_.site, a_.weights.size()) : LoraPool{};
    const CosSin cos_sin = cos_sin_of(a_.cos, a_.sin, rows, tokens);
    step = {rows,
            tokens,
            a_.x.size(2),
            a_.cos.size(2),
            cos_sin,
            a_.factors ? rows_by_slot(rows * tokens, a_.table->size(0), *a_.order, *a_.starts, true)
                       : bare_rows(rows * tokens)};
    for (size_t index = 0; index < count; ++index) layers_.push_back(layer_at(index, pool));
  }

  size_t size() const { return layers_.size(); }

  int64_t key_heads(size_t layer) const {
    return layers_[layer].projections[kKey].width / step.head_width;
  }

  // Both functions take the layer's number.
  void run(const std::function<Matrix(size_t)>& out_of,
           const std::function<CachedAttention(size_t)>& attention_of) const {
    Matrix x = matrix_of(a_.x, "x");
    for (size_t index = 0; index < size(); ++index) {
      const Matrix out = out_of(index);
      run_layer(layers_[index], step, x, out, attention_of(index), torch_threads());
      x = out;
    }
  }

  DecoderStep step;

 private:
  DecoderLayer layer_at(size_t index, LoraPool pool) {
    if (pool.entries) pool.entries += index * kDecoderProjections;
    DecoderLayer layer{{}, {}, pool};
    const auto width_of = [&](int projection) { return layer.projections[projection].width; };
    for (int p = 0; p < kDecoderProjections; ++p) {
      const int64_t in = p == kOutput ? width_of(kQuery) : p == kDown ? width_of(kUp) : step.width;
      const size_t at = index * kDecoderProjections + p;
      STD_TORCH_CHECK(a_.weights[at].numel() > 0, "a weight is empty");
      layer.projections[p] = linear_of(a_.weights[at], a_.biases[at], in);
    }
    STD_TORCH_CHECK(step.head_width > 0 && width_of(kKey) % step.head_width == 0 &&
                        width_of(kQuery) % width_of(kKey) == 0 &&
                        width_of(kValue) == width_of(kKey) && width_of(kGate) == width_of(kUp) &&
                        width_of(kOutput) == step.width && width_of(kDown) == step.width,
                    "the shapes of a layer's weights do not agree");
    for (int n = 0; n < kDecoderNorms; ++n) {
      OptionalTensor& weight = a_.norms[index * kDecoderNorms + n];
      const bool is_on_heads = n == kOnQueries || n == kOnKeys;
      STD_TORCH_CHECK(weight || is_on_heads, "only the norms of queries and keys may be None");
      if (weight) {
        layer.norms[n] = {norm_weight_of(*weight, is_on_heads ? step.head_width : step.width), 0,
                          static_cast<float>(a_.epsilon)};
      }
    }
    return layer;
  }

  Arguments a_;
  std::vector<DecoderLayer> layers_;
};

// Each layer's keys and then its values.
std::vector<Heads> checked_cache(Tensors& cache, const Stack& stack, Dtype dtype, int64_t rows) {
  STD_TORCH_CHECK(cache.size() == 2 * stack.size(), "each layer needs keys and values");
  std::vector<Heads> all;
  for (size_t i = 0; i < cache.size(); ++i) {
    const Heads& each = all.emplace_back(heads_of(cache[i], "the cache"));
    STD_TORCH_CHECK(each.data.dtype == dtype && each.rows == rows &&
                        each.heads == stack.key_heads(i / 2) && each.width == stack.step.head_width,
                    "the cache does not have the layers' shape and dtype");
  }
  return all;
}

void copy_tokens(Matrix from, Matrix to, int64_t tokens, int64_t width) {
  if (from.stride == width && to.stride == width) width *= tokens, tokens = tokens > 0;
  for (int64_t token = 0; token < tokens; ++token) {
    std::memcpy(to.row(token).address, from.row(token).address, width * size_of(to.data.dtype));
  }
}

std::tuple<Tensors, Tensors> decoder_layers(Tensor x, Tensors weights, OptionalTensors biases,
                                            OptionalTensors norms, double epsilon, Tensor cos,
                                            Tensor sin, OptionalTensor factors,
                                            OptionalTensor table, int64_t site,
                                            OptionalTensor order, OptionalTensor starts,
                                            double scale, Tensors cache, OptionalTensor mask) {
  const Stack stack({x, std::move(weights), std::move(biases), std::move(norms), epsilon, cos, sin,
                     factors, table, site, order, starts});
  const int64_t rows = stack.step.rows, tokens = stack.step.tokens, width = stack.step.head_width;
  const std::vector<Heads> before = checked_cache(cache, stack, floats_of(x, "x").dtype, rows);
  const int64_t past = before[0].tokens;
  for (const Heads& each : before) {
    STD_TORCH_CHECK(each.tokens == past, "all of the cache must have one length");
  }
  const WindowOf windows = windows_of_mask(mask, rows, tokens, past + tokens);
  const Threads threads = torch_threads();

  Tensors outs, grown;
  const auto out_of = [&](size_t) { return matrix_of(outs.emplace_back(shaped_like(x)), "out"); };
  const auto extended = [&](const Heads& old, const Heads& added) {
    grown.push_back(empty({rows, old.heads, past + tokens, width}, x.scalar_type()));
    const Heads all = heads_of(grown.back(), "the cache");
    threads.for_each(rows * all.heads, all.tokens * width / 4, [&](int64_t task) {
      const int64_t row = task / all.heads, head = task % all.heads;
      copy_tokens(old.at(row, head, 0), all.at(row, head, 0), past, width);
      copy_tokens(added.at(row, head, 0), all.at(row, head, past), tokens, width);
    });
    return all;
  };
  stack.run(out_of, [&](size_t layer) {
    return [&, layer](const Heads& q, const Heads& k, const Heads& v, Pointer out) {
      const Heads keys = extended(before[2 * layer], k);
      const Heads values = extended(before[2 * layer + 1], v);
      attend(q, keys, values, scale, windows, out, threads);
    };
  });
  return {std::move(outs), std::move(grown)};
}

const int64_t* places_of(const Tensor& index, const std::vector<Heads>& cache) {
  const int64_t* places = longs_of(index, "the places in the cache");
  int64_t limit = INT64_MAX;
  for (const Heads& each : cache) limit = std::min(limit, each.tokens);
  STD_TORCH_CHECK(std::all_of(places, places + index.numel(),
                              [&](int64_t place) { return place >= 0 && place < limit; }),
                  "a place lies outside the cache");
  return places;
}

// The outputs are one tensor, since PyTorch cannot trace an op that mutates and returns a list.
Tensor paged_decoder_layers_(Tensor x, Tensors weights, OptionalTensors biases,
                             OptionalTensors norms, double epsilon, Tensor cos, Tensor sin,
                             OptionalTensor factors, OptionalTensor table, int64_t site,
                             OptionalTensor order, OptionalTensor starts, double scale,
                             Tensors cache, Tensor writes, Tensor reads, Tensor spans) {
  const Stack stack({x, std::move(weights), std::move(biases), std::move(norms), epsilon, cos, sin,
                     factors, table, site, order, starts});
  for (const Tensor& each : cache) {
    STD_TORCH_CHECK(each.dim() == 4 && each.stride(3) == 1,
                    "a paged cache must be [1, heads, places, adjacent features]");
  }
  const Dtype dtype = floats_of(x, "x").dtype;
  const std::vector<Heads> pages = checked_cache(cache, stack, dtype, 1);
  const int64_t tokens = stack.step.tokens, width = stack.step.head_width, length = reads.numel();
  const WindowOf windows = windows_of_spans(spans, stack.step.rows, tokens, length);
  STD_TORCH_CHECK(writes.numel() == tokens, "each token needs a place in the cache");
  const int64_t *write_at = places_of(writes, pages), *read_at = places_of(reads, pages);
  const Threads threads = torch_threads();

  // Writes the step's tokens, and gathers what attention reads.
  const auto exchanged = [&](const Heads& stored, const Heads& added, Tensor& room) {
    const Heads all = heads_of(room, "the cache");
    const auto copy = [&](const Heads& from, int64_t source, const Heads& to, int64_t target) {
      copy_tokens({from.at(0, 0, source).data, from.head_stride},
                  {to.at(0, 0, target).data, to.head_stride}, to.heads, width);
    };
    for (int64_t t = 0; t < tokens; ++t) copy(added, t, stored, write_at[t]);
    threads.for_each(length, all.heads * width / 4,
                     [&](int64_t t) { copy(stored, read_at[t], all, t); });
    return all;
  };
  const Tensor outs = empty({int64_t(stack.size()), 1, tokens, x.size(2)}, x.scalar_type());
  const auto out_of = [&](size_t layer) { return matrix_of(outs, "out").from(layer * tokens, 0); };
  stack.run(out_of, [&](size_t layer) {
    return [&, layer](const Heads& q, const Heads& k, const Heads& v, Pointer out) {
      Tensor keys = empty({1, k.heads, length, width}, x.scalar_type());
      Tensor values = empty({1, k.heads, length, width}, x.scalar_type());
      attend(q, exchanged(pages[2 * layer], k, keys), exchanged(pages[2 * layer + 1], v, values),
             scale, windows, out, threads);
    };
  });
  return outs;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(ctx2lora, CPU, m) {
  m.impl("decoder_layers", TORCH_BOX(&decoder_layers));
  m.impl("paged_decoder_layers_", TORCH_BOX(&paged_decoder_layers_));
}

}  // namespace ctx2lora::cpu
