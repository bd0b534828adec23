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

// Rows of one block with one adapter. Their shrunk values lie at `shrunk`, as
// [projections, rows, rank_stride].
struct Run {
  Span rows;
  const LoraEntry* entries;
  int64_t expert, shrunk, rank_stride;
};

// Rows with one expert.
struct Block {
  Span rows, runs;
};

struct ShrinkTask {
  int64_t run, projection;
  Span ranks;
};

// The columns count through all projections, as if they were one wide layer. Each projection begins
// at a multiple of kPackedRows, and so does every piece of it.
struct TileTask {
  int64_t block;
  Span columns;
};

// Invariant blocks stay below the sizes from which another kernel takes over.
int64_t most_block_rows(const Layer& layer) {
  if (!layer.is_invariant) return kMaxBlockRows;
  const auto unpacks = [](const Projection& p) { return p.packed && !p.packed.rounds_input; };
  const bool is_unpacked = std::any_of(layer.projections.begin(), layer.projections.end(), unpacks);
  return ((is_unpacked ? kMinPackedPanelRows : kMinPanelRows) - 1) / 8 * 8;
}

class Plan {
 public:
  Plan(const Layer& layer, const std::vector<Row>& rows, int64_t threads)
      : layer_(layer), rows_(rows) {
    const int64_t total = rows.size(), most = most_block_rows(layer);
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
    const LoraEntry* entries = layer_.pool.entries + row.slot * layer_.pool.slot_stride;
    const int64_t projections = layer_.projections.size();
    int64_t max_rank = 0;
    for (int64_t p = 0; p < projections; ++p) {
      if (entries[p].is_empty()) continue;
      if (!entries[p].fits(layer_.pool.size, layer_.in, layer_.projections[p].width,
                           layer_.experts)) {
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
    for (const Projection& each : layer_.projections) width += round_up(each.width, kPackedRows);
    const int64_t steps = ceil_div(width, kColumnStep), block_count = blocks.size();
    const auto cost = [](const Block& block) { return std::max(block.rows.count, kRowsPerRead); };
    int64_t total_cost = 0;
    for (const Block& block : blocks) total_cost += cost(block);
    // No task gets more than a quarter of a thread's share, however uneven the experts are. A
    // single block is simply cut evenly, since wide strips stream best.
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

  const Layer& layer_;
  const std::vector<Row>& rows_;
};

// A tile's columns in one projection, and their sums.
struct Piece {
  int64_t projection;
  Span columns;
  float* sums;
};

// One thread's share of the tiles. Its first base product comes before the shrinks, so that the
// factors arrive from memory behind that arithmetic, and a thread that is ahead takes more of them.
class Worker {
 public:
  Worker(const Layer& layer, const std::vector<Row>& rows, const Plan& plan, float* shrunk,
         SharedTasks& shrinks, int64_t threads)
      : isa_(active_isa()),
        layer_(layer),
        rows_(rows),
        plan_(plan),
        shrunk_(shrunk),
        shrinks_(shrinks),
        packed_(layer),
        threads_(std::min<int64_t>(threads, plan.tiles.size())) {}

  void operator()(int64_t tile) {
    const Block& block = plan_.blocks[plan_.tiles[tile].block];
    const Span columns = plan_.tiles[tile].columns;
    const int64_t stride = padded(columns.count) + kMaxLanes * (layer_.projections.size() - 1);
    thread_local Scratch scratch;
    float* sums = scratch.reserve((block.rows.count + 1) * stride);
    cut(columns, sums);

    const int64_t total = plan_.shrinks.size(), share = std::min(tile, threads_);
    const int64_t first = total * share / threads_;
    list_factors(block, {first, std::min(total * (share + 1) / threads_, total) - first});
    Prefetcher afterwards(factors_.data(), factors_.size());
    for (const Piece& piece : pieces_) start(block, piece, stride, afterwards);
    shrinks_.finish(first, [&](int64_t task) { shrink(plan_.shrinks[task]); });
    for (const Piece& piece : pieces_)
      finish(block, piece, stride, sums + block.rows.count * stride);
  }

 private:
  void cut(Span columns, float* sums) {
    pieces_.clear();
    int64_t first = columns.first, end = first + columns.count;
    for (size_t p = 0; p < layer_.projections.size(); ++p) {
      const int64_t width = layer_.projections[p].width, from = std::max<int64_t>(first, 0);
      if (const int64_t count = std::min(end, width) - from; count > 0) {
        pieces_.push_back({static_cast<int64_t>(p), {from, count}, sums});
        sums += round_up(count, kMaxLanes);
      }
      first -= round_up(width, kPackedRows), end -= round_up(width, kPackedRows);
    }
  }

  // Those that the tile reads after its base product.
  void list_factors(const Block& block, Span shrinks) {
    factors_.clear();
    for (int64_t s = shrinks.first; s < shrinks.first + shrinks.count; ++s) {
      const ShrinkTask& task = plan_.shrinks[s];
      factors_.push_back({a_of(task), 1, task.ranks.count * layer_.in});
    }
    for (const Piece& piece : pieces_) {
      for (int64_t r = block.runs.first; r < block.runs.first + block.runs.count; ++r) {
        const Run& run = plan_.runs[r];
        if (const int64_t rank = run.entries[piece.projection].rank; rank > 0) {
          factors_.push_back(
              {b_of(run, piece.projection, piece.columns), rank, piece.columns.count});
        }
      }
    }
  }

  void start(const Block& block, const Piece& piece, int64_t stride, Prefetcher& afterwards) {
    const Projection& projection = layer_.projections[piece.projection];
    const Span rows = block.rows, columns = piece.columns;
    const int64_t expert = rows_[rows.first].expert;
    for (int64_t i = 0; i < rows.count; ++i) {
      float* sums = piece.sums + i * stride;
      if (!projection.has_weight()) {
        isa_.widen(out_of(piece, rows.first + i), sums, columns.count);
      } else if (projection.bias.data) {
        isa_.widen(projection.bias.row(expert) + columns.first, sums, columns.count);
      } else {
        std::fill_n(sums, round_up(columns.count, kMaxLanes), 0.0f);
      }
    }
    if (!projection.has_weight()) return;
    if (projection.packed) {
      const Packed weight = projection.packed.from(expert, columns.first);
      return packed_.multiply(&rows_[rows.first], rows.count, weight, piece.sums, stride,
                              columns.count, afterwards);
    }
    const Matrix weight{projection.weight.data + expert * projection.expert_stride,
                        projection.weight.stride};
    const bool transposed = projection.is_transposed;
    multiply(rows, transposed ? weight.from(0, columns.first) : weight.from(columns.first, 0),
             transposed, piece.sums, stride, columns.count, projection.width, &afterwards);
  }

  void shrink(const ShrinkTask& task) {
    const Run& run = plan_.runs[task.run];
    float* shrunk = shrunk_of(run, task.projection) + task.ranks.first;
    for (int64_t i = 0; i < run.rows.count; ++i) {
      std::fill_n(shrunk + i * run.rank_stride, round_up(task.ranks.count, kMaxLanes), 0.0f);
    }
    multiply(run.rows, a_of(task), false, shrunk, run.rank_stride, task.ranks.count,
             task.ranks.count, nullptr);
    const float scale = run.entries[task.projection].scale;
    for (int64_t i = 0; i < run.rows.count; ++i) {
      for (int64_t r = 0; r < task.ranks.count; ++r) shrunk[i * run.rank_stride + r] *= scale;
    }
  }

  void finish(const Block& block, const Piece& piece, int64_t stride, float* spare_row) {
    for (int64_t r = block.runs.first; r < block.runs.first + block.runs.count; ++r) {
      const Run& run = plan_.runs[r];
      adapt(run, piece.projection, piece.columns,
            piece.sums + (run.rows.first - block.rows.first) * stride, stride, spare_row);
    }
    for (int64_t i = 0; i < block.rows.count; ++i) {
      isa_.narrow(piece.sums + i * stride, out_of(piece, block.rows.first + i),
                  piece.columns.count);
    }
  }

  void adapt(const Run& run, int64_t p, Span columns, float* tile, int64_t stride,
             float* spare_row) {
    const LoraEntry& entry = run.entries[p];
    if (entry.rank > 0) {
      isa_.gemm_kn({shrunk_of(run, p), run.rank_stride, b_of(run, p, columns), tile, stride,
                    run.rows.count, columns.count, entry.rank});
    }
    const auto combine = [&](int64_t offset, auto operation) {
      if (offset < 0) return;
      isa_.widen(layer_.pool.factors + (offset + columns.first), spare_row, columns.count);
      for (float* row = tile; row < tile + run.rows.count * stride; row += stride) {
        for (int64_t n = 0; n < columns.count; ++n) row[n] = operation(row[n], spare_row[n]);
      }
    };
    combine(entry.gain, [](float sum, float gain_less_one) { return sum * (1 + gain_less_one); });
    combine(entry.bias, [](float sum, float bias) { return sum + bias; });
  }

  Pointer out_of(const Piece& piece, int64_t row) const {
    return layer_.projections[piece.projection].out.row(rows_[row].output) + piece.columns.first;
  }

  Matrix a_of(const ShrinkTask& task) const {
    const Run& run = plan_.runs[task.run];
    const LoraEntry& entry = run.entries[task.projection];
    const Matrix a{layer_.pool.factors + entry.a, layer_.in};
    return a.from(run.expert * entry.rank + task.ranks.first, 0);
  }

  Matrix b_of(const Run& run, int64_t p, Span columns) const {
    const Matrix b{layer_.pool.factors + run.entries[p].b, layer_.projections[p].width};
    return b.from(run.expert * run.entries[p].rank, columns.first);
  }

  float* shrunk_of(const Run& run, int64_t p) const {
    return shrunk_ + run.shrunk + p * run.rows.count * run.rank_stride;
  }

  // How x is laid out for a product.
  enum Input { kFloats, kPairs, kTiles };

  Input input_for(int64_t rows, Matrix weight, bool transposed) const {
    if (layer_.x.data.dtype != Dtype::kBFloat16 || weight.data.dtype != Dtype::kBFloat16) {
      return kFloats;
    }
    const bool has_pairs = layer_.in % 2 == 0;
    if (transposed) {
      const bool pays =
          isa_.amx_kn ? rows >= kMinAmxKnRows : isa_.paired_kn && rows >= kMinPairedKnRows;
      return has_pairs && pays && !layer_.is_invariant ? kPairs : kFloats;
    }
    if (isa_.tiled_nk && (rows >= kMinTiledRows || layer_.is_invariant)) return kTiles;
    return has_pairs && weight.stride % 2 == 0 && isa_.paired_nk ? kPairs : kFloats;
  }

  // Adds these rows of x times a weight to `sums`.
  void multiply(Span rows, Matrix weight, bool transposed, float* sums, int64_t stride,
                int64_t columns, int64_t whole_columns, Prefetcher* afterwards) {
    const Input input = input_for(rows.count, weight, transposed);
    const float* x = gather(rows, input);
    Gemm g{x, x_stride_, weight, sums, stride, rows.count, columns, layer_.in, nullptr, afterwards};
    g.whole_n = whole_columns;
    if (input == kTiles) return isa_.tiled_nk(g);
    if (transposed) {
      return (input == kFloats ? isa_.gemm_kn : isa_.amx_kn ? isa_.amx_kn : isa_.paired_kn)(g);
    }
    thread_local Scratch scratch;
    g.scratch = scratch.reserve(gemm_scratch(g.m, g.k));
    (input == kFloats ? isa_.gemm_nk : isa_.paired_nk)(g);
  }

  // Consecutive tasks often want the same rows of x, or some of them.
  const float* gather(Span rows, Input input) {
    const int64_t skipped = rows.first - gathered_.first;
    if (input == input_ && skipped >= 0 && skipped + rows.count <= gathered_.count &&
        (input != kTiles || skipped % kTiledRows == 0)) {
      return x_ + skipped * x_stride_;
    }
    thread_local Scratch scratch;
    const int64_t words = input == kFloats ? layer_.in : ceil_div(layer_.in, 2);
    x_stride_ = input == kTiles ? round_up(words, kMaxLanes) : padded(words);
    x_ = scratch.reserve((rows.count + (input == kFloats ? 0 : kTiledRows)) * x_stride_);
    Pointer from[kMaxBlockRows];
    for (int64_t i = 0; i < rows.count; ++i) {
      from[i] = layer_.x.row(rows_[rows.first + i].input);
      if (input == kPairs) from[i].dtype = Dtype::kFloat32;  // which copies the bits
      if (input != kTiles) isa_.widen(from[i], x_ + i * x_stride_, words);
    }
    if (input == kTiles) isa_.transpose_rows(from, rows.count, layer_.in, x_);
    gathered_ = rows, input_ = input;
    return x_;
  }

  const Isa& isa_;
  const Layer& layer_;
  const std::vector<Row>& rows_;
  const Plan& plan_;
  float* shrunk_;
  SharedTasks& shrinks_;
  PackedProducts packed_;
  int64_t threads_, x_stride_ = 0;
  float* x_ = nullptr;
  Input input_ = kFloats;
  Span gathered_{0, 0};
  std::vector<Piece> pieces_;
  std::vector<Region> factors_;
};

}  // namespace

void project(const Layer& layer, const std::vector<Row>& rows, const Threads& threads) {
  const Plan plan(layer, rows, threads.count);
  const std::unique_ptr<float[]> shrunk(new float[plan.shrunk_floats]);
  SharedTasks shrinks(plan.shrinks.size());
  threads.share(plan.tiles.size(),
                [&] { return Worker(layer, rows, plan, shrunk.get(), shrinks, threads.count); });
}

}  // namespace ctx2lora::cpu
