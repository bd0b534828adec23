// From the flat form of `decoder_records.py` to ours, checking every shape.
#pragma once

#include "cpu/bindings/arguments.h"
#include "cpu/ops/program.h"

namespace ctx2lora::cpu {

// Fields are read in their order, which braces guarantee and a function's arguments do not.
class DecoderReader {
 public:
  DecoderReader(const Tensors& tensors, const Tensor& numbers, const PagedCache& cache,
                int64_t sites)
      : tensors_(tensors), cache_(cache), sites_(sites) {
    STD_TORCH_CHECK(
        numbers.is_cpu() && numbers.scalar_type() == ScalarType::Double && numbers.is_contiguous(),
        "the decoder's numbers must be contiguous float64 on the CPU");
    next_ = static_cast<const double*>(numbers.data_ptr()), end_ = next_ + numbers.numel();
  }

  Decoder decoder() {
    start_record();
    const Weight embedding = weight();
    STD_TORCH_CHECK(embedding.dim() == 2 && embedding.values.numel() > 0,
                    "the embedding must be a matrix");
    hidden_ = embedding.in(), vocabulary = embedding.out();
    Decoder decoder{as_projection(embedding, {}, hidden_), hidden_, real()};
    STD_TORCH_CHECK(!decoder.embedding.is_transposed, "the embedding must have contiguous rows");
    STD_TORCH_CHECK(embedding.form || decoder.embedding.weight.data.dtype == cache_.data.dtype,
                    "the cache must have the model's dtype");
    const int64_t layers = integer();
    STD_TORCH_CHECK(layers > 0, "the decoder has no layers");
    for (int64_t index = 0; index < layers; ++index) decoder.layers.push_back(layer());
    decoder.norm = norm(hidden_), decoder.head = linear(hidden_, kAny);
    decoder.logit_scale = real(), decoder.logit_softcap = real();
    STD_TORCH_CHECK(next_ == end_, "the decoder has too many numbers");
    return decoder;
  }

  int64_t vocabulary = 0;

 private:
  static constexpr int64_t kAny = -1, kNone = -1, kPacked = -2;

  double peek() const {
    STD_TORCH_CHECK(next_ < end_, "the decoder has too few numbers");
    return *next_;
  }

  float real() {
    const double value = peek();
    return ++next_, value;
  }

  int64_t integer() {
    const double value = peek();
    STD_TORCH_CHECK(value >= 0 && value < 0x1p53,
                    "a count or an index of the decoder is out of range");
    return ++next_, value;
  }

  void start_record() { integer(); }

  const Tensor& tensor() {
    const size_t index = integer();
    STD_TORCH_CHECK(index < tensors_.size(), "the decoder has too few tensors");
    return tensors_[index];
  }

  template <class Read>
  auto optional(const Read& read) -> std::optional<decltype(read())> {
    if (peek() != kNone) return read();
    return ++next_, std::nullopt;
  }

  Weight weight() {
    if (peek() != kPacked) return {tensor()};
    ++next_, start_record();
    const auto part = [&] { return optional([&] { return tensor(); }); };
    return {tensor(),  part(),    part(),    part(),    part(),        part(),
            integer(), integer(), integer(), integer(), integer() != 0};
  }

  Pointer vector(int64_t size) {
    const Tensor& values = tensor();
    STD_TORCH_CHECK(values.dim() == 1 && values.size(0) == size && values.is_contiguous(),
                    "a vector of the decoder must have ", size, " adjacent elements");
    return float_data(values, "a vector of the decoder");
  }

  Norm norm(int64_t width) {
    start_record();
    return {vector(width), real(), real()};
  }

  std::optional<Norm> optional_norm(int64_t width) {
    return optional([&] { return norm(width); });
  }

  // With `experts`, the weight is a stack.
  Linear linear(int64_t in, int64_t out, int64_t experts = 0) {
    start_record();
    const Weight weight = this->weight();
    STD_TORCH_CHECK(weight.dim() == (experts ? 3 : 2) && weight.values.numel() > 0 &&
                        (!experts || weight.experts() == experts) &&
                        (out == kAny || weight.out() == out),
                    "the shapes of a layer's weights do not agree");
    const Linear linear{as_projection(weight, optional([&] { return tensor(); }), in), in,
                        std::max<int64_t>(experts, 1), integer()};
    STD_TORCH_CHECK(linear.site < sites_, "the pool's table has no site ", linear.site);
    return linear;
  }

  Linear sibling_of(const Linear& before, int64_t out) {
    const Linear next = linear(before.in, out);
    STD_TORCH_CHECK(next.site == before.site + 1,
                    "layers that share an input need consecutive sites");
    return next;
  }

  Activation activation() {
    const int64_t value = integer();
    STD_TORCH_CHECK(value <= int64_t(Activation::kGeluTanh), "unknown activation");
    return Activation(value);
  }

  SelfAttention attention() {
    start_record();
    const int64_t head_dim = cache_.head_dim, key_width = cache_.heads * head_dim;
    const Linear q = linear(hidden_, kAny), k = sibling_of(q, key_width),
                 v = sibling_of(k, key_width);
    STD_TORCH_CHECK(q.projection.width % key_width == 0,
                    "the queries do not fit the cache's heads");
    const auto rotary = [&] {
      start_record();
      STD_TORCH_CHECK(head_dim % 2 == 0, "a rotary embedding needs an even head_dim");
      return Rotary{vector(head_dim / 2), real()};
    };
    return {q,
            k,
            v,
            linear(q.projection.width, hidden_),
            optional_norm(head_dim),
            optional_norm(head_dim),
            optional(rotary),
            {q.projection.width / head_dim, real(), real(), integer()}};
  }

  Mlp mlp() {
    start_record();
    const Linear gate = linear(hidden_, kAny);
    const int64_t width = gate.projection.width;
    return {gate, sibling_of(gate, width), linear(width, hidden_), activation(),
            optional([&] { return linear(hidden_, 1); })};
  }

  Moe moe() {
    start_record();
    const Linear router = linear(hidden_, kAny);
    start_record();
    const int64_t experts = router.projection.width, k = integer(), scoring = integer();
    const int64_t groups = integer(), top_groups = integer();
    const bool group_by_top2 = integer(), renormalize = integer();
    const RouteRule rule =
        checked_rule(experts, k, scoring, groups, top_groups, group_by_top2, renormalize, real());
    const Linear gate_up = linear(hidden_, kAny, experts);
    STD_TORCH_CHECK(gate_up.projection.width % 2 == 0, "gated experts need an even width");
    return {router, rule, gate_up, linear(gate_up.projection.width / 2, hidden_, experts),
            activation()};
  }

  DecoderLayer layer() {
    start_record();
    const DecoderLayer layer{norm(hidden_),
                             attention(),
                             optional_norm(hidden_),
                             norm(hidden_),
                             optional([&] { return mlp(); }),
                             optional([&] { return moe(); }),
                             optional_norm(hidden_),
                             real()};
    STD_TORCH_CHECK(layer.mlp || layer.moe, "a layer needs an MLP or experts");
    return layer;
  }

  const Tensors& tensors_;
  const PagedCache& cache_;
  const int64_t sites_;
  const double *next_, *end_;
  int64_t hidden_ = 0;
};

}  // namespace ctx2lora::cpu
