// From the fields of a lowered program to its launches.
//
// Python has checked the shapes already, with better messages. The checks here keep memory safe.
#pragma once

#include "cpu/bindings/fields.h"
#include "cpu/bindings/paged.h"
#include "cpu/step/program.h"

namespace ctx2lora::cpu {

class ProgramReader {
 public:
  using Field = FieldTree::Field;

  // The first `paged_groups` of the caches are paged, and the others are recurrent.
  ProgramReader(const Tensors& caches, int64_t paged_groups, int64_t sites)
      : caches_(caches), sites_(sites) {
    for (int64_t group = 0; group < paged_groups; ++group) {
      groups_.push_back({as_paged_cache(caches[group]), caches[group].size(1)});
    }
  }

  Program read(Field root) {
    for (const Field buffer : root["buffers"].items()) {
      const Dtype dtype = buffer.flag("is_fp32") ? Dtype::kFloat32 : groups_[0].cache.data.dtype;
      program_.buffers.push_back({buffer["columns"].integer(), dtype});
    }
    for (const Field each : root["views"].items()) views_.push_back(read_view(each));
    const std::vector<Field> launches = root["launches"].items();
    program_.launches.reserve(launches.size());
    for (const Field each : launches) program_.launches.push_back(launch(each));
    require(has_dropped_tokens_, "the logits");
    return std::move(program_);
  }

  int64_t vocabulary = INT32_MAX;  // the rows of the smallest embedding
  int64_t places = INT32_MAX;      // of the smallest group of recurrent states
  mutable bool needs_sequence_info = false;

 private:
  static void require(bool fits, const char* what) {
    STD_TORCH_CHECK(fits, "the program's shapes do not fit at ", what);
  }

  // Calls `read` with the field of that name and with `extra`, if the record has the field.
  template <class Result, class... Extra>
  std::optional<Result> optional(Field record, std::string_view name,
                                 Result (ProgramReader::*read)(Field, Extra...) const,
                                 Extra... extra) const {
    const std::optional<Field> field = record.find(name);
    return field ? std::optional((this->*read)(*field, extra...)) : std::nullopt;
  }

  View read_view(Field f) const {
    const View view{f["buffer"].integer(program_.buffers.size()), f["offset"].integer(),
                    f["heads"].integer(), f["head_stride"].integer(), f["width"].integer()};
    const int64_t end = view.offset + (view.heads - 1) * view.head_stride + view.width;
    require(view.columns() > 0 && end <= program_.buffers[view.buffer].columns, "a view");
    return view;
  }

  View view(Field f) const {
    const View view = views_[f.integer(views_.size())];
    // The logits have a row only for each token that stays.
    require(view.buffer != kLogitsBuffer || has_dropped_tokens_, "the logits");
    return view;
  }

  View shaped(Field f, int64_t heads, int64_t width) const {
    const View result = view(f);
    require(result.heads == heads && result.width == width, "a view");
    return result;
  }

  View row(Field f, int64_t width) const { return shaped(f, 1, width); }

  View dense(Field f) const {
    const View result = view(f);
    require(result.heads == 1 || result.head_stride == result.width, "adjacent heads");
    return result;
  }

  View flat(Field f) const {
    const View result = view(f);
    require(result.heads == 1, "a view without heads");
    return result;
  }

  Pointer vector(Field f, int64_t size) const {
    const Tensor& values = f.tensor();
    require(values.dim() == 1 && values.size(0) == size && values.is_contiguous(), "a vector");
    return float_data(values, "a vector of the program");
  }

  Pointer vector_or_null(Field record, std::string_view name, int64_t size) const {
    return optional(record, name, &ProgramReader::vector, size).value_or(Pointer{});
  }

  Norm norm(Field f, int64_t width) const {
    return {vector_or_null(f, "weight", width), f["offset"].real(), f["epsilon"].real()};
  }

  Rotary rotary(Field f, int64_t width) const {
    const int64_t pairs = f["inv_freq"].tensor().numel();
    require(pairs > 0 && 2 * pairs <= width, "a rotary embedding");
    Rotary result{vector(f["inv_freq"], pairs), pairs, f["scale"].real(), f.flag("in_pairs"),
                  vector_or_null(f, "long_inv_freq", pairs)};
    if (const std::optional<Field> growth = f.find("growth")) {
      result.growth_rate = (*growth)["rate"].real();
      result.growth_period = (*growth)["period"].integer();
    }
    require(result.growth_period > 0, "a rotary embedding");
    if (result.long_inv_freq) needs_sequence_info = true;
    return result;
  }

  // Each state has `size` floats.
  RecurrentStates recurrent_states(Field f, int64_t size) {
    const int64_t group = f["group"].integer(caches_.size());
    const Tensor& cache = caches_[group];
    require(group >= std::ssize(groups_) && !has_dropped_tokens_ && cache.dim() > 2 &&
                cache.is_cpu() && cache.is_contiguous() &&
                cache.scalar_type() == ScalarType::Float && cache.numel() > 0 &&
                cache.numel() == cache.size(0) * cache.size(1) * size,
            "a recurrent state");
    places = std::min(places, cache.size(0)), needs_sequence_info = true;
    float* first = static_cast<float*>(cache.data_ptr()) + f["layer"].integer(cache.size(1)) * size;
    return {first, cache.size(1) * size};
  }

  PagedState state(Field f) const {
    const int64_t group = f["group"].integer(groups_.size());
    auto [cache, layers] = groups_[group];
    cache.data = cache.data + f["layer"].integer(layers) * (cache.block_stride / layers);
    require(f["heads"].integer() == cache.heads && f["head_dim"].integer() == cache.head_dim,
            "the cache");
    return {cache, group, f["window"].integer()};
  }

  Tensor tensor(Field f) const { return f.tensor(); }

  Weight weight(Field f) const {
    if (!f.is_record()) return {f.tensor()};
    const auto part = [&](const char* name) { return optional(f, name, &ProgramReader::tensor); };
    return {
        f["values"].tensor(),  part("scales"),       part("offsets"),           part("units"),
        part("table"),         part("order"),        f["form"].integer(),       f["rows"].integer(),
        f["inputs"].integer(), f["group"].integer(), f.flag("int8_activations")};
  }

  Linear linear(Field f, int64_t inputs, bool is_stack = false) const {
    const Weight matrix = weight(f["weight"]);
    require(matrix.dim() == 2 + is_stack && matrix.values.numel() > 0, "a weight");
    return {as_projection(matrix, optional(f, "bias", &ProgramReader::tensor), inputs),
            matrix.experts(), f["site"].integer(sites_)};
  }

  static Activation activation(Field f, bool is_gated) {
    const std::string_view name = f.word();
    if (name == "silu") return Activation::kSilu;
    if (name == "gelu_tanh") return Activation::kGeluTanh;
    if (name == "sigmoid") return Activation::kSigmoid;
    STD_TORCH_CHECK(!is_gated && name == "softcap", "the CPU's kernels do not know the activation ",
                    name);
    return Activation::kSoftcap;
  }

  launch::EmbedNorm embed_norm(Field f) {
    const Weight table = weight(f["table"]);
    require(table.dim() == 2 && table.values.numel() > 0, "the embedding");
    const int64_t width = table.in();
    const Projection rows = as_projection(table, {}, width);
    STD_TORCH_CHECK(!rows.is_transposed, "the embedding must have contiguous rows");
    STD_TORCH_CHECK(table.form || rows.weight.data.dtype == groups_[0].cache.data.dtype,
                    "the cache must have the model's dtype");
    vocabulary = std::min(vocabulary, table.out());
    std::vector<int64_t> placeholders;
    int64_t placeholders_row = 0;
    if (const std::optional<Field> record = f.find("placeholders")) {
      for (const Field id : (*record)["ids"].items()) placeholders.push_back(id.integer());
      placeholders_row = (*record)["embedded_as"].integer(table.out());
    }
    return {rows,
            f["scale"].real(),
            placeholders,
            placeholders_row,
            row(f["embedded"], width),
            optional(f, "norm", &ProgramReader::norm, width),
            optional(f, "normed", &ProgramReader::row, width)};
  }

  launch::GroupedLinear grouped_linear(Field f) const {
    launch::GroupedLinear op{f["stage"].word().data(), flat(f["x"])};
    const std::vector<Field> linears = f["linears"].items(), outs = f["outs"].items();
    op.linears.reserve(linears.size());
    require(!linears.empty() && linears.size() == outs.size(), "a group of projections");
    for (int64_t i = 0; i < std::ssize(linears); ++i) {
      const Linear& next = op.linears.emplace_back(linear(linears[i], op.x.width));
      require(next.site == op.linears[0].site + i, "the sites of a group of projections");
      op.outs.push_back(row(outs[i], next.projection.width));
    }
    return op;
  }

  launch::AddNorm add_norm(Field f) const {
    const View sum = flat(f["sum"]);
    return {row(f["residual"], sum.width),
            row(f["branch"], sum.width),
            optional(f, "gate", &ProgramReader::row, int64_t{1}),
            optional(f, "addend", &ProgramReader::row, sum.width),
            optional(f, "branch_norm", &ProgramReader::norm, sum.width),
            f["scale"].real(),
            sum,
            optional(f, "norm", &ProgramReader::norm, sum.width),
            optional(f, "normed", &ProgramReader::row, sum.width)};
  }

  launch::RopeStore rope_store(Field f) const {
    const PagedState paged = state(f["state"]);
    const int64_t heads = paged.cache.heads, width = paged.cache.head_dim;
    const std::optional<View> query = optional(f, "query", &ProgramReader::view);
    require(!query || query->width == width, "the query");
    return {query,
            query ? std::optional(shaped(f["out"], query->heads, width)) : std::nullopt,
            shaped(f["key"], heads, width),
            shaped(f["value"], heads, width),
            optional(f, "query_norm", &ProgramReader::norm, width),
            optional(f, "key_norm", &ProgramReader::norm, width),
            optional(f, "query_rotary", &ProgramReader::rotary, width),
            optional(f, "rotary", &ProgramReader::rotary, width),
            paged};
  }

  launch::GatedActivation gated_activation(Field f) const {
    const View out = dense(f["out"]);
    const std::optional<Field> name = f.find("activation");
    return {shaped(f["gate"], out.heads, out.width), shaped(f["up"], out.heads, out.width), out,
            name ? activation(*name, true) : Activation::kNone,
            optional(f, "up_norm", &ProgramReader::norm, out.width)};
  }

  launch::Conv conv(Field f) {
    launch::Conv op{{}, flat(f["out"])};
    int64_t columns = 0;
    for (const Field each : f["inputs"].items()) {
      columns += op.inputs.emplace_back(view(each)).columns();
    }
    const Tensor& weight = f["taps"].tensor();
    const int64_t taps = weight.numel() / op.out.width;
    require(columns == op.out.width && weight.numel() == columns * taps && taps > 1 &&
                taps <= kMaxConvTaps && weight.is_contiguous(),
            "a convolution");
    op.conv = {{},
               float_data(weight, "the taps"),
               vector_or_null(f, "bias", columns),
               columns,
               taps,
               f.flag("with_silu"),
               recurrent_states(f["state"], (taps - 1) * columns)};
    return op;
  }

  launch::Delta delta(Field f) {
    const View key = view(f["key"]), value = view(f["value"]), out = dense(f["out"]);
    const View beta = view(f["beta"]), dt = view(f["dt"]);
    require(value.heads % key.heads == 0 && beta.columns() == value.heads &&
                dt.columns() == value.heads && out.columns() == value.columns(),
            "the delta rule");
    return {shaped(f["query"], key.heads, key.width),
            key,
            value,
            beta,
            dt,
            out,
            vector(f["a_log"], value.heads),
            vector(f["dt_bias"], value.heads),
            recurrent_states(f["state"], value.columns() * key.width)};
  }

  launch::DropTokens drop_tokens(Field f) {
    launch::DropTokens op;
    for (const Field value : f["values"].items()) op.values.push_back(dense(value));
    has_dropped_tokens_ = true;
    return op;
  }

  launch::Attention attention(Field f) const {
    const PagedState paged = state(f["state"]);
    const View query = dense(f["query"]), out = dense(f["out"]);
    require(query.width == paged.cache.head_dim && query.heads % paged.cache.heads == 0 &&
                out.columns() == query.columns(),
            "attention");
    return {query,
            out,
            paged,
            f["scale"].real(),
            f["softcap"].real(),
            vector_or_null(f, "sinks", query.heads)};
  }

  launch::Route route(Field f) const {
    const View logits = flat(f["logits"]);
    const Field r = f["rule"];
    const RouteRule rule =
        checked_rule(logits.width, r["k"].integer(), r["scoring"].integer(), r["groups"].integer(),
                     r["top_groups"].integer(), r.flag("group_by_top2"), r.flag("renormalize"),
                     r["scale"].real());
    return {logits, row(f["out"], 2 * rule.k), rule,
            vector_or_null(f, "selection_bias", logits.width),
            vector_or_null(f, "expert_scale", logits.width)};
  }

  launch::Experts experts(Field f) const {
    const View x = flat(f["x"]), routing = flat(f["routing"]);
    const Linear gate_up = linear(f["gate_up"], x.width, true);
    const Linear down = linear(f["down"], gate_up.projection.width / 2, true);
    require(gate_up.projection.width % 2 == 0 && down.experts == gate_up.experts &&
                program_.buffers[routing.buffer].dtype == Dtype::kFloat32,
            "the experts");
    launch::Experts op{x, routing, row(f["out"], down.projection.width), gate_up, down};
    if (const Field gate = f["activation"]; gate.is_record()) {
      op.activation = ClampedGate{gate["slope"].real(), gate["limit"].real()};
    } else {
      op.activation = activation(gate, true);
    }
    return op;
  }

  // These ops give a value of their input's shape.
  Launch elementwise(Field f, std::string_view kind) const {
    const View x = view(f["x"]), out = shaped(f["out"], x.heads, x.width);
    if (kind == "Activate") {
      return launch::Activate{x, out, activation(f["activation"], false), f["cap"].real()};
    }
    if (kind == "Norm" || kind == "Rope") {
      return launch::NormOrRope{x, out, optional(f, "norm", &ProgramReader::norm, x.width),
                                optional(f, "rotary", &ProgramReader::rotary, x.width)};
    }
    launch::Arithmetic op{kind == "Add", x, out, optional(f, "y", &ProgramReader::view), {}, 1};
    if (op.view) {
      op.y_width = op.view->width;
    } else if (const std::optional<Field> constant = f.find("constant")) {
      op.y_width = constant->tensor().numel(), op.constant = vector(*constant, op.y_width);
    } else {
      op.number = f["number"].real();
    }
    require(op.y_width == 1 || op.y_width == x.width, "a sum or a product");
    return op;
  }

  Launch launch(Field f) {
    const std::string_view kind = f["kind"].word();
    if (kind == "GroupedLinear") return grouped_linear(f);
    if (kind == "AddNorm") return add_norm(f);
    if (kind == "RopeStore") return rope_store(f);
    if (kind == "Attention") return attention(f);
    if (kind == "GatedActivation") return gated_activation(f);
    if (kind == "Route") return route(f);
    if (kind == "Experts") return experts(f);
    if (kind == "Conv") return conv(f);
    if (kind == "GatedDelta") return delta(f);
    if (kind == "EmbedNorm") return embed_norm(f);
    if (kind == "DropTokens") return drop_tokens(f);
    for (const char* known : {"Activate", "Add", "Multiply", "Norm", "Rope"}) {
      if (kind == known) return elementwise(f, kind);
    }
    STD_TORCH_CHECK(false, "the CPU's kernels do not know the launch ", kind);
  }

  struct Group {
    PagedCache cache;  // of its first layer
    int64_t layers;
  };

  const Tensors& caches_;
  std::vector<Group> groups_;  // the paged ones
  std::vector<View> views_;
  const int64_t sites_;
  Program program_;
  bool has_dropped_tokens_ = false;
};

}  // namespace ctx2lora::cpu
