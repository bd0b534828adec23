// Computes the formula of linear.h. A `Plan` cuts the call into tasks, and each thread runs a
// `Worker`:
//
//                     q                 k        v         the columns of all projections
//            +--------+--------+--------+--------+
//   block 0  |  tile  |  tile  |  tile  |  tile  |         a block: rows with one expert
//            +--------+--------+--------+--------+         a run: rows of a block with one adapter
//   block 1  |       tile      |       tile      |
//            +-----------------+-----------------+
//
// A tile's fp32 sums stay in the L2 cache through the base product, the LoRA expand (B) and the
// final rounding. The LoRA shrinks (A x) are shared by all tiles, so they are tasks of their own.
#include "cpu/ops/linear.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>

#include "cpu/ops/quant_linear.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {
namespace {

struct Span {
  int64_t first, count;
};

// Rows of one block that have the same adapter. Their scale * A x is [projections, rows,
// rank_stride], at offset `shrunk` of the call's buffer.
struct Run {
  Span rows;
  const LoraEntry* entries;
  int64_t expert, shrunk, rank_stride;
};

// Up to kMaxBlockRows rows that have the same expert.
struct Block {
  Span rows, runs;
};

struct ShrinkTask {
  int64_t run, projection;
  Span ranks;
};

// The columns are numbered through all projections, as if they were one wide layer. Each projection
// begins at a multiple of kQuantTileRows, and so does every piece of it.
struct TileTask {
  int64_t block;
  Span columns;
};

// For batch invariance, blocks stay below the size at which another kernel would take over.
int64_t max_block_rows(const LinearCall& call) {
  if (!call.is_invariant) return kMaxBlockRows;
  const auto dequantizes = [](const Projection& p) { return p.quant && !p.quant.int8_activations; };
  const bool is_dequantized =
      std::any_of(call.projections.begin(), call.projections.end(), dequantizes);
  return ((is_dequantized ? kMinQuantPanelRows : kMinPanelRows) - 1) / 8 * 8;
}

class Plan {
 public:
  Plan(const LinearCall& call, const std::vector<Row>& rows, int64_t threads)
      : call_(call), rows_(rows) {
    const int64_t total = rows.size(), most = max_block_rows(call);
    for (int64_t first = 0, end = 0; first < total; first = end) {
      while (end < total && rows[end].expert == rows[first].expert) ++end;
      const int64_t step = round_up(ceil_div(end - first, ceil_div(end - first, most)), 8);
      for (int64_t row = first; row < end; row += step) add_block({row, std::min(step, end - row)});
    }
    // Largest first, so that the last tasks, which decide how long threads idle, are small.
    std::stable_sort(blocks.begin(), blocks.end(),
                     [](const Block& a, const Block& b) { return a.rows.count > b.rows.count; });
    add_tiles(threads);
  }

  std::vector<Block> blocks;
  std::vector<Run> runs;
  std::vector<ShrinkTask> shrinks;
  std::vector<TileTask> tiles;
  int64_t shrunk_floats = 0;

 private:
  void add_block(Span rows) {
    const int64_t first_run = runs.size(), last = rows.first + rows.count;
    for (int64_t first = rows.first, end = first; first < last; first = end) {
      while (end < last && rows_[end].slot == rows_[first].slot) ++end;
      if (rows_[first].slot >= 0) add_run({first, end - first});
    }
    blocks.push_back({rows, {first_run, static_cast<int64_t>(runs.size()) - first_run}});
  }

  void add_run(Span rows) {
    const Row& row = rows_[rows.first];
    const LoraEntry* entries = call_.pool.entries + row.slot * call_.pool.slot_stride;
    const int64_t projections = call_.projections.size();
    int64_t max_rank = 0;
    for (int64_t p = 0; p < projections; ++p) {
      if (entries[p].is_empty()) continue;
      if (!entries[p].fits(call_.pool.size, call_.in_features, call_.projections[p].width,
                           call_.num_experts)) {
        throw std::invalid_argument("the table entry of slot " + std::to_string(row.slot) +
                                    " does not fit the pool at this layer's shape");
      }
      const int64_t rank = entries[p].rank;
      for (int64_t first = 0; first < rank; first += kRankStep) {
        shrinks.push_back(
            {static_cast<int64_t>(runs.size()), p, {first, std::min(kRankStep, rank - first)}});
      }
      max_rank = std::max(max_rank, rank);
    }
    runs.push_back({rows, entries, row.expert, shrunk_floats, round_up(max_rank, kMaxLanes)});
    shrunk_floats += projections * rows.count * runs.back().rank_stride;
  }

  void add_tiles(int64_t threads) {
    int64_t width = 0;
    for (const Projection& each : call_.projections) width += round_up(each.width, kQuantTileRows);
    const int64_t steps = ceil_div(width, kColumnStep), block_count = blocks.size();
    const auto cost = [](const Block& block) { return std::max(block.rows.count, kRowsPerRead); };
    int64_t total_cost = 0;
    for (const Block& block : blocks) total_cost += cost(block);
    // No task gets more than a quarter of a thread's share, however uneven the experts are. A
    // single block is just split evenly among the threads, since wide tiles stream best.
    const int64_t tasks = threads * (block_count == 1 ? 1 : 4);
    for (int64_t block = 0; block < block_count; ++block) {
      int64_t pieces = std::max(ceil_div(width * blocks[block].rows.count, kMaxTileFloats),
                                ceil_div(cost(blocks[block]) * tasks, total_cost));
      if (block_count == 1) pieces = round_up(pieces, threads);
      pieces = std::min(pieces, steps);
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const int64_t first = steps * piece / pieces * kColumnStep;
        const int64_t end = std::min(steps * (piece + 1) / pieces * kColumnStep, width);
        tiles.push_back({block, {first, end - first}});
      }
    }
  }

  const LinearCall& call_;
  const std::vector<Row>& rows_;
};

// The part of a tile that lies in one projection, and its fp32 sums.
struct Piece {
  int64_t projection;
  Span columns;
  float* sums;
};

// Computes tiles on one thread. It runs its first base product before the shrinks, so that the
// factors are prefetched behind that arithmetic, and a thread that is ahead takes more shrinks.
class Worker {
 public:
  Worker(const LinearCall& call, const std::vector<Row>& rows, const Plan& plan, float* shrunk,
         SharedTasks& shrinks, int64_t threads)
      : isa_(active_isa()),
        call_(call),
        rows_(rows),
        plan_(plan),
        shrunk_(shrunk),
        shrinks_(shrinks),
        quant_(call),
        threads_(std::min<int64_t>(threads, plan.tiles.size())) {}

  void operator()(int64_t tile) {
    const Block& block = plan_.blocks[plan_.tiles[tile].block];
    const Span columns = plan_.tiles[tile].columns;
    const int64_t stride = padded(columns.count) + kMaxLanes * (call_.projections.size() - 1);
    thread_local Scratch scratch;
    float* sums = scratch.reserve((block.rows.count + 1) * stride);
    cut_into_pieces(columns, sums);

    const int64_t total = plan_.shrinks.size(), share = std::min(tile, threads_);
    const int64_t first = total * share / threads_;
    list_factors(block, {first, std::min(total * (share + 1) / threads_, total) - first});
    Prefetcher factor_prefetcher(factors_.data(), factors_.size());
    for (const Piece& piece : pieces_) base_product(block, piece, stride, factor_prefetcher);
    shrinks_.finish(first, [&](int64_t task) { shrink(plan_.shrinks[task]); });
    for (const Piece& piece : pieces_)
      expand_and_store(block, piece, stride, sums + block.rows.count * stride);
  }

 private:
  void cut_into_pieces(Span columns, float* sums) {
    pieces_.clear();
    int64_t first = columns.first, end = first + columns.count;
    for (size_t p = 0; p < call_.projections.size(); ++p) {
      const int64_t width = call_.projections[p].width, from = std::max<int64_t>(first, 0);
      if (const int64_t count = std::min(end, width) - from; count > 0) {
        pieces_.push_back({static_cast<int64_t>(p), {from, count}, sums});
        sums += round_up(count, kMaxLanes);
      }
      first -= round_up(width, kQuantTileRows), end -= round_up(width, kQuantTileRows);
    }
  }

  // Lists the factors to prefetch: A for this tile's share of the shrinks, and B for its columns.
  void list_factors(const Block& block, Span shrinks) {
    factors_.clear();
    for (int64_t s = shrinks.first; s < shrinks.first + shrinks.count; ++s) {
      const ShrinkTask& task = plan_.shrinks[s];
      factors_.push_back({factor_a(task), 1, task.ranks.count * call_.in_features});
    }
    for (const Piece& piece : pieces_) {
      for (int64_t r = block.runs.first; r < block.runs.first + block.runs.count; ++r) {
        const Run& run = plan_.runs[r];
        if (const int64_t rank = run.entries[piece.projection].rank; rank > 0) {
          factors_.push_back(
              {factor_b(run, piece.projection, piece.columns), rank, piece.columns.count});
        }
      }
    }
  }

  void base_product(const Block& block, const Piece& piece, int64_t stride,
                    Prefetcher& factor_prefetcher) {
    const Projection& projection = call_.projections[piece.projection];
    const Span rows = block.rows, columns = piece.columns;
    const int64_t expert = rows_[rows.first].expert;
    for (int64_t i = 0; i < rows.count; ++i) {
      float* sums = piece.sums + i * stride;
      if (!projection.has_weight()) {
        isa_.widen(output_row(piece, rows.first + i), sums, columns.count);
      } else if (projection.bias.data) {
        isa_.widen(projection.bias.row(expert) + columns.first, sums, columns.count);
      } else {
        std::fill_n(sums, round_up(columns.count, kMaxLanes), 0.0f);
      }
    }
    if (!projection.has_weight()) return;
    if (projection.quant) {
      const QuantWeight weight = projection.quant.from(expert, columns.first);
      return quant_.multiply(&rows_[rows.first], rows.count, weight, piece.sums, stride,
                             columns.count, factor_prefetcher);
    }
    const Matrix weight{projection.weight.data + expert * projection.expert_stride,
                        projection.weight.stride};
    const bool transposed = projection.is_transposed;
    multiply(rows, transposed ? weight.from(0, columns.first) : weight.from(columns.first, 0),
             transposed, piece.sums, stride, columns.count, projection.width, &factor_prefetcher);
  }

  void shrink(const ShrinkTask& task) {
    const Run& run = plan_.runs[task.run];
    float* shrunk = shrunk_rows(run, task.projection) + task.ranks.first;
    for (int64_t i = 0; i < run.rows.count; ++i) {
      std::fill_n(shrunk + i * run.rank_stride, round_up(task.ranks.count, kMaxLanes), 0.0f);
    }
    multiply(run.rows, factor_a(task), false, shrunk, run.rank_stride, task.ranks.count,
             task.ranks.count, nullptr);
    const float scale = run.entries[task.projection].scale;
    for (int64_t i = 0; i < run.rows.count; ++i) {
      for (int64_t r = 0; r < task.ranks.count; ++r) shrunk[i * run.rank_stride + r] *= scale;
    }
  }

  void expand_and_store(const Block& block, const Piece& piece, int64_t stride,
                        float* scratch_row) {
    for (int64_t r = block.runs.first; r < block.runs.first + block.runs.count; ++r) {
      const Run& run = plan_.runs[r];
      apply_adapter(run, piece.projection, piece.columns,
                    piece.sums + (run.rows.first - block.rows.first) * stride, stride, scratch_row);
    }
    for (int64_t i = 0; i < block.rows.count; ++i) {
      isa_.narrow(piece.sums + i * stride, output_row(piece, block.rows.first + i),
                  piece.columns.count);
    }
  }

  void apply_adapter(const Run& run, int64_t p, Span columns, float* tile, int64_t stride,
                     float* scratch_row) {
    const LoraEntry& entry = run.entries[p];
    if (entry.rank > 0) {
      isa_.gemm_kn({shrunk_rows(run, p), run.rank_stride, factor_b(run, p, columns), tile, stride,
                    run.rows.count, columns.count, entry.rank});
    }
    const auto combine = [&](int64_t offset, auto operation) {
      if (offset < 0) return;
      isa_.widen(call_.pool.factors + (offset + columns.first), scratch_row, columns.count);
      for (float* row = tile; row < tile + run.rows.count * stride; row += stride) {
        for (int64_t n = 0; n < columns.count; ++n) row[n] = operation(row[n], scratch_row[n]);
      }
    };
    combine(entry.gain, [](float sum, float gain_less_one) { return sum * (1 + gain_less_one); });
    combine(entry.bias, [](float sum, float bias) { return sum + bias; });
  }

  Pointer output_row(const Piece& piece, int64_t row) const {
    return call_.projections[piece.projection].out.row(rows_[row].output) + piece.columns.first;
  }

  Matrix factor_a(const ShrinkTask& task) const {
    const Run& run = plan_.runs[task.run];
    const LoraEntry& entry = run.entries[task.projection];
    const Matrix a{call_.pool.factors + entry.a, call_.in_features};
    return a.from(run.expert * entry.rank + task.ranks.first, 0);
  }

  Matrix factor_b(const Run& run, int64_t p, Span columns) const {
    const Matrix b{call_.pool.factors + run.entries[p].b, call_.projections[p].width};
    return b.from(run.expert * run.entries[p].rank, columns.first);
  }

  float* shrunk_rows(const Run& run, int64_t p) const {
    return shrunk_ + run.shrunk + p * run.rows.count * run.rank_stride;
  }

  // How a kernel wants x: as fp32 rows, as rows of bf16 pairs, or as transposed bf16 tiles.
  enum Input { kFloats, kBf16Pairs, kBf16Tiles };

  Input choose_input(int64_t rows, Matrix weight, bool transposed) const {
    if (call_.x.data.dtype != Dtype::kBFloat16 || weight.data.dtype != Dtype::kBFloat16) {
      return kFloats;
    }
    const bool has_pairs = call_.in_features % 2 == 0;
    if (transposed) {
      const bool is_faster =
          isa_.amx_kn ? rows >= kMinAmxKnRows : isa_.bf16_dot_kn && rows >= kMinBf16DotKnRows;
      return has_pairs && is_faster && !call_.is_invariant ? kBf16Pairs : kFloats;
    }
    if (isa_.bf16_tiled_nk && (rows >= kMinBf16TiledRows || call_.is_invariant)) return kBf16Tiles;
    return has_pairs && weight.stride % 2 == 0 && isa_.bf16_dot_nk ? kBf16Pairs : kFloats;
  }

  // Adds these rows of x times a weight to `sums`.
  void multiply(Span rows, Matrix weight, bool transposed, float* sums, int64_t stride,
                int64_t columns, int64_t full_columns, Prefetcher* factor_prefetcher) {
    const Input input = choose_input(rows.count, weight, transposed);
    const float* x = gather(rows, input);
    Gemm g{x,       x_stride_,        weight, sums, stride, rows.count, columns, call_.in_features,
           nullptr, factor_prefetcher};
    g.full_n = full_columns;
    if (input == kBf16Tiles) return isa_.bf16_tiled_nk(g);
    if (transposed) {
      return (input == kFloats ? isa_.gemm_kn : isa_.amx_kn ? isa_.amx_kn : isa_.bf16_dot_kn)(g);
    }
    thread_local Scratch scratch;
    g.scratch = scratch.reserve(gemm_scratch(g.m, g.k));
    (input == kFloats ? isa_.gemm_nk : isa_.bf16_dot_nk)(g);
  }

  // Copies these rows of x into scratch memory, in the kernel's layout. Consecutive tasks often
  // want the same rows, or some of them, so the last copy is reused.
  const float* gather(Span rows, Input input) {
    const int64_t skipped = rows.first - gathered_.first;
    if (input == input_ && skipped >= 0 && skipped + rows.count <= gathered_.count &&
        (input != kBf16Tiles || skipped % kBf16TileRows == 0)) {
      return x_ + skipped * x_stride_;
    }
    thread_local Scratch scratch;
    const int64_t words = input == kFloats ? call_.in_features : ceil_div(call_.in_features, 2);
    x_stride_ = input == kBf16Tiles ? round_up(words, kMaxLanes) : padded(words);
    x_ = scratch.reserve((rows.count + (input == kFloats ? 0 : kBf16TileRows)) * x_stride_);
    Pointer from[kMaxBlockRows];
    for (int64_t i = 0; i < rows.count; ++i) {
      from[i] = call_.x.row(rows_[rows.first + i].input);
      // Read as a float, a pair keeps its bits in `widen`.
      if (input == kBf16Pairs) from[i].dtype = Dtype::kFloat32;
      if (input != kBf16Tiles) isa_.widen(from[i], x_ + i * x_stride_, words);
    }
    if (input == kBf16Tiles) isa_.transpose_rows(from, rows.count, call_.in_features, x_);
    gathered_ = rows, input_ = input;
    return x_;
  }

  const Isa& isa_;
  const LinearCall& call_;
  const std::vector<Row>& rows_;
  const Plan& plan_;
  float* shrunk_;
  SharedTasks& shrinks_;
  QuantLinear quant_;
  int64_t threads_, x_stride_ = 0;
  float* x_ = nullptr;
  Input input_ = kFloats;
  Span gathered_{0, 0};
  std::vector<Piece> pieces_;
  std::vector<Region> factors_;
};

}  // namespace

void project(const LinearCall& call, const std::vector<Row>& rows, const Threads& threads) {
  const Plan plan(call, rows, threads.count);
  const std::unique_ptr<float[]> shrunk(new float[plan.shrunk_floats]);
  SharedTasks shrinks(plan.shrinks.size());
  threads.share(plan.tiles.size(),
                [&] { return Worker(call, rows, plan, shrunk.get(), shrinks, threads.count); });
}

}  // namespace ctx2lora::cpu
