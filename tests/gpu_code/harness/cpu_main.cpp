// Runs one op of the CPU kernels.
#include <thread>

#include "buffers.h"
#include "cpu/lora/gradients.h"
#include "cpu/lora/stacked.h"
#include "cpu/ops/linear.h"
#include "cpu/ops/paged_attention.h"
#include "cpu/ops/quant_linear.h"
#include "cpu/ops/recurrent.h"
#include "cpu/ops/routing.h"
#include "cpu/ops/sample.h"
#include "cpu/simd/isa/isa.h"
#include "cpu/training/attention.h"

using namespace ctx2lora;
using namespace ctx2lora::cpu;

void run_on_new_threads(int64_t workers, const std::function<void()>& work) {
  std::vector<std::jthread> threads;
  for (int64_t i = 0; i < workers; ++i) threads.emplace_back(work);
}

void run_lora(Buffers& b, Dtype dtype) {
  const int64_t inputs = b.integer("inputs"), projections = b.integer("projections");
  const bool transposed = b.integer("transposed");
  LinearCall call{{{b.data("x"), dtype}, inputs},
                  inputs,
                  1,
                  {},
                  {{b.data("factors"), dtype},
                   b.integer("pool_size"),
                   b.data<LoraEntry>("table"),
                   projections}};
  for (int64_t i = 0; i < projections; ++i) {
    const auto part = [&](const char* name) {
      return Pointer{b.data(name + std::to_string(i)), dtype};
    };
    const int64_t width = b.integer("width" + std::to_string(i));
    call.projections.push_back({{part("out"), width},
                                width,
                                {part("weight"), transposed ? width : inputs},
                                transposed,
                                0,
                                {part("bias"), 0}});
  }
  std::vector<Row> rows;
  for (int64_t token = 0; token < b.integer("tokens"); ++token) {
    rows.push_back({token, token, 0, b.data<int32_t>("slots")[token / b.integer("length")]});
  }
  project(call, rows, {3, run_on_new_threads});
}

void run_packed(Buffers& b, Dtype dtype) {
  const int64_t inputs = b.integer("inputs"), width = b.integer("rows");
  QuantWeight w{Form(b.integer("form")), b.data<uint32_t>("values")};
  w.tiles = ceil_div(width, kQuantTileRows), w.columns = round_up(inputs, kBlockColumns);
  w.group = b.integer("group"), w.int8_activations = b.integer("int8_activations");
  w.table = b.data<float>("table"), w.order = b.data<int32_t>("order");
  if ((w.units = b.data<uint16_t>("units"))) {
    w.int8_scales = b.data<int8_t>("scales"), w.int8_offsets = b.data<int8_t>("offsets");
    w.unit_shift = std::countr_zero<uint64_t>(kUnitColumns / w.group);
  } else {
    const Dtype kind = Dtype(b.integer("scale_dtype"));
    w.scales = {b.data("scales"), kind}, w.offsets = {b.data("offsets"), kind};
  }
  const Projection projection{{{b.data("out"), dtype}, width}, width, {}, false, 0, {}, w};
  std::vector<Row> rows;
  for (int64_t token = 0; token < b.integer("tokens"); ++token)
    rows.push_back({token, token, 0, -1});
  project({{{b.data("x"), dtype}, inputs}, inputs, 1, {projection}, {}}, rows,
          {3, run_on_new_threads});
  QuantRowReader(w, inputs).read(width - 1, b.data<float>("last_row"));
}

// All rows have the last slot, whose matrices end where their buffers do.
void run_stacked(Buffers& b, Dtype dtype) {
  const int64_t inputs = b.integer("inputs"), width = b.integer("width"), rows = b.integer("rows");
  const int64_t max_rank = b.integer("max_rank");
  const std::vector<SlotRun> runs{{b.data<int32_t>("order"), rows, 1, 0, b.integer("rank"), 0.5f}};
  const Shrunk shrunk{{b.data("shrunk"), Dtype::kFloat32}, rows, max_rank};
  const Threads threads{3, run_on_new_threads};
  shrink(shrunk, {{b.data("x"), dtype}, inputs}, 1,
         {{{b.data("a"), dtype}, max_rank * inputs, 0, inputs}}, runs, threads);
  expand({{b.data("out"), dtype}, width}, shrunk,
         {{{b.data("b"), dtype}, max_rank * width, 0, width}}, runs, threads);
}

void run_attention(Buffers& b, Dtype dtype) {
  const int64_t heads = b.integer("heads"), key_heads = b.integer("key_heads");
  const int64_t head_dim = b.integer("head_dim"), block_size = b.integer("block_size");
  const PagedCache cache{{b.data("cache"), dtype},
                         key_heads * 2 * block_size * head_dim,
                         key_heads,
                         block_size,
                         head_dim};
  const Chunk chunk{0, b.integer("tokens"), b.integer("position"), b.data<int32_t>("block_table")};
  paged_attention({{b.data("queries"), dtype}, heads * head_dim}, cache, {chunk},
                  {heads, 0.25f, 0, b.integer("window")},
                  {{b.data("out"), dtype}, heads * head_dim}, {3, run_on_new_threads});
}

// All tokens have the only slot.
void run_factor_gradients(Buffers& b, Dtype dtype) {
  const int64_t tokens = b.integer("tokens"), in = b.integer("inputs"), out = b.integer("width");
  const LoraPool pool{
      {b.data("factors"), dtype}, b.integer("pool_size"), b.data<LoraEntry>("table"), 1};
  std::vector<Row> rows;
  for (int64_t token = 0; token < tokens; ++token) rows.push_back({token, token, 0, 0});
  const int64_t offset = 0;
  factor_gradients({{{b.data("x"), dtype}, in},
                    {{b.data("grad"), dtype}, out},
                    tokens,
                    in,
                    out,
                    1,
                    1,
                    pool,
                    &offset,
                    b.data<float>("result"),
                    b.integer("size")},
                   rows, {3, run_on_new_threads});
}

// One row, whose two heads share a key head.
void run_row_attention(Buffers& b, Dtype dtype) {
  const int64_t tokens = b.integer("tokens"), width = b.integer("width");
  const auto heads = [&](const char* name, int64_t count) {
    return Heads{{b.data(name), dtype}, 1, count, tokens, width, 0, tokens * width, width};
  };
  const RowAttention call{
      heads("q", 2), heads("k", 1), heads("v", 1), 0.25f, false, b.data<bool>("mask"), 0, tokens};
  const Threads threads{3, run_on_new_threads};
  row_attention(call, heads("out", 2), threads);
  row_attention_gradients(call, heads("grad", 2), {heads("dq", 2), heads("dk", 1), heads("dv", 1)},
                          threads);
}

// One chunk goes through both layers. It resumes from place 0, ends in 1, and keeps a copy in 2.
void run_recurrent(Buffers& b, Dtype dtype) {
  const int64_t heads = b.integer("heads"), taps = b.integer("taps");
  const int64_t key = b.integer("key_width"), value = b.integer("value_width");
  const int64_t columns = 2 * key + heads * value;
  const std::vector<RecurrentChunk> chunks{{0, b.integer("tokens"), 0, 1, 2, b.integer("kept")}};
  const auto at = [&](const char* name) { return Pointer{b.data(name), dtype}; };
  const Threads threads{3, run_on_new_threads};
  short_conv({.inputs = {{{at("x"), columns}, columns}},
              .weight = at("weight"),
              .bias = {},
              .columns = columns,
              .taps = taps,
              .with_silu = true,
              .states = {b.data<float>("history"), (taps - 1) * columns},
              .out = {at("mixed"), columns}},
             chunks, threads);
  const auto mixed = [&](int64_t first, int64_t count, int64_t width) {
    return HeadRows{{at("mixed") + first, columns}, count, width, width};
  };
  gated_delta({.query = mixed(0, 1, key),
               .key = mixed(key, 1, key),
               .value = mixed(2 * key, heads, value),
               .beta = {{at("beta"), heads}, 1, heads, heads},
               .dt = {{at("dt"), heads}, 1, heads, heads},
               .a_log = at("a_log"),
               .dt_bias = at("dt_bias"),
               .states = {b.data<float>("states"), heads * key * value},
               .out = {at("out"), heads * value}},
              chunks, threads);
}

int main(int, char** arguments) {
  Buffers b;
  const std::string op = arguments[1];
  const Dtype dtype = Dtype(b.integer("dtype"));
  if (op == "lora") run_lora(b, dtype);
  if (op == "packed") run_packed(b, dtype);
  if (op == "stacked") run_stacked(b, dtype);
  if (op == "attention") run_attention(b, dtype);
  if (op == "factor_gradients") run_factor_gradients(b, dtype);
  if (op == "row_attention") run_row_attention(b, dtype);
  if (op == "recurrent") run_recurrent(b, dtype);
  if (op == "sample") {
    const Sampling settings{1, double(b.integer("min_p")), double(b.integer("top_k")),
                            double(b.integer("top_p"))};
    *b.data<int64_t>("id") = sample({b.data("logits"), dtype}, b.integer("count"), settings, 0.5);
  }
  if (op == "sort") {
    sort_by_expert(b.data<int64_t>("ids"), b.integer("pairs"), b.integer("experts"),
                   b.data<int32_t>("order"), b.data<int32_t>("counts"), b.data<int32_t>("offsets"));
  }
  if (op == "route") {
    const RouteRule rule = b.route_rule();
    for (int64_t token = 0; token < b.integer("tokens"); ++token) {
      route_token(rule, Pointer{b.data("logits"), dtype} + token * rule.experts,
                  b.data<float>("bias"), b.data<float>("weights") + token * rule.k,
                  b.data<int64_t>("ids") + token * rule.k);
    }
  }
  b.write();
}
