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
// A tile's fp32 sums stay in the L2 cache from the base product to the final rounding. Its adapters
// run in the pauses of the base product, as lora_deltas.h describes.
#include "cpu/ops/linear.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cpu/ops/float_linear.h"
#include "cpu/ops/lora_deltas.h"
#include "cpu/ops/quant_linear.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/isa/isa.h"

namespace ctx2lora::cpu {
namespace {

// Rows of one block that have the same adapter.
struct Run {
  Span rows;
  const LoraEntry* entries;
};

// Up to kMaxBlockRows rows that have the same expert. Projection p has the rank slices from
// Plan::slice_starts[first_start + p] up to the next start.
struct Block {
  Span rows, runs;
  int64_t first_start;
  bool expands_early = false;  // see lora_deltas.h
};

// The columns are numbered through all projections, as if they were one wide layer. Each projection
// begins at a multiple of kQuantTileRows, and so does every piece of it.
struct TileTask {
  int64_t block;
  Span columns;
  Span shrinks;  // its share of the block's rank slices
};

// For batch invariance, blocks stay below the size at which another kernel would take over.
int64_t max_block_rows(const LinearCall& call) {
  static_assert(kMinQuantPanelRows > 8 && kMinPanelRows > 8, "a block has a multiple of 8 rows");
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
    const int64_t likely_runs = call.pool.entries ? std::min(total, most) : 0;
    runs.reserve(likely_runs), slices.reserve(likely_runs * call.projections.size());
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

  // A block's rank slices in `count` projections from `first` on.
  Span slices_of(const Block& block, int64_t first, int64_t count = 1) const {
    const int64_t* starts = &slice_starts[block.first_start + first];
    return {starts[0], starts[count] - starts[0]};
  }

  std::vector<Block> blocks;
  std::vector<Run> runs;
  std::vector<RankSlice> slices;
  std::vector<int64_t> slice_starts{0};
  std::vector<TileTask> tiles;
  int64_t shrunk_floats = 0;

 private:
  void add_block(Span rows) {
    const int64_t first_run = runs.size();
    for (int64_t first = rows.first, end = first; first < rows.end(); first = end) {
      const int64_t slot = rows_[first].slot;
      while (end < rows.end() && rows_[end].slot == slot) ++end;
      if (slot < 0) continue;
      runs.push_back({{first, end - first}, call_.pool.entries + slot * call_.pool.slot_stride});
    }
    Block& block = blocks.emplace_back(
        Block{rows, {first_run, std::ssize(runs) - first_run}, std::ssize(slice_starts) - 1});
    // Each choice rounds in its own way, so batch invariance needs the same one for all blocks.
    const bool hides_factors = call_.is_invariant || can_hide_factors(block);
    // In the order of the columns, so that a thread mostly runs the shrinks that it needs itself.
    for (int64_t p = 0; p < std::ssize(call_.projections); ++p) {
      for (int64_t r = first_run; r < std::ssize(runs); ++r) add_slices(runs[r], p, hides_factors);
      slice_starts.push_back(slices.size());
    }
    block.expands_early =
        block.runs.count > 0 && hides_factors && (call_.is_invariant || has_large_b(block));
  }

  // The sum of the block's ranks on a projection. The entries have yet to be checked.
  int64_t total_rank(const Block& block, int64_t p) const {
    int64_t ranks = 0;
    for (int64_t r = block.runs.first; r < block.runs.end(); ++r) {
      ranks += std::clamp<int64_t>(runs[r].entries[p].rank, 0, kMaxRank);
    }
    return ranks;
  }

  // Whether the base product leaves memory the time to deliver half of the factors. If not, they
  // are read fastest in long slices.
  bool can_hide_factors(const Block& block) const {
    if (block.rows.count < kMinHidingRows) return false;
    int64_t multiply_adds = 0, values = 0;
    for (int64_t p = 0; p < std::ssize(call_.projections); ++p) {
      const Projection& projection = call_.projections[p];
      if (!projection.has_weight()) return false;
      multiply_adds += block.rows.count * call_.in_features * projection.width;
      values += total_rank(block, p) * (call_.in_features + projection.width);
    }
    const int64_t lines = values * element_size(call_.pool.factors.dtype) / kCacheLine;
    return multiply_adds / kMinWorkPerFactorLine >= lines / 2;
  }

  // During the base product, either B or the deltas must wait in the cache. The deltas do if they
  // are much smaller.
  bool has_large_b(const Block& block) const {
    int64_t excess = 0;  // bytes in a column of each projection
    for (int64_t p = 0; p < std::ssize(call_.projections); ++p) {
      excess += total_rank(block, p) * element_size(call_.pool.factors.dtype) -
                block.rows.count * element_size(Dtype::kFloat32) * kMinEarlyExpandGain;
    }
    return excess > 0;
  }

  void add_slices(const Run& run, int64_t p, bool hides_factors) {
    const LoraEntry& entry = run.entries[p];
    if (entry.is_empty()) return;
    const Row& row = rows_[run.rows.first];
    const int64_t in = call_.in_features, width = call_.projections[p].width;
    if (!entry.fits(call_.pool.size, in, width, call_.num_experts)) {
      throw std::invalid_argument("the table entry of slot " + std::to_string(row.slot) +
                                  " does not fit the pool at this layer's shape");
    }
    const bool is_streamed = hides_factors && run.rows.count < kMinPanelRows;
    const int64_t most = is_streamed ? kStreamedRankStep : kRankStep;
    const int64_t step = balanced_part(entry.rank, most, kMaxLanes);
    for (int64_t first = 0; first < entry.rank; first += step) {
      const int64_t above = row.expert * entry.rank + first;  // rows of A and of B
      slices.push_back({run.rows,
                        {first, std::min(step, entry.rank - first)},
                        call_.pool.factors + (entry.a + above * in),
                        call_.pool.factors + (entry.b + above * width),
                        static_cast<float>(entry.scale),
                        shrunk_floats});
      shrunk_floats += run.rows.count * slices.back().shrunk_stride();
    }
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
      // The block's first tiles run at the same time, so they share its shrinks.
      const Span all = slices_of(blocks[block], 0, call_.projections.size());
      const int64_t sharers = std::min(pieces, threads);
      const auto shrinks_before = [&](int64_t piece) {
        return all.count * std::min(piece, sharers) / sharers;
      };
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const int64_t first = steps * piece / pieces * kColumnStep;
        const int64_t end = std::min(steps * (piece + 1) / pieces * kColumnStep, width);
        const int64_t before = shrinks_before(piece);
        tiles.push_back({block,
                         {first, end - first},
                         {all.first + before, shrinks_before(piece + 1) - before}});
      }
    }
  }

  const LinearCall& call_;
  const std::vector<Row>& rows_;
};

// The part of a tile that lies in one projection, with its fp32 sums and its adapters' deltas.
struct Piece {
  int64_t projection;
  Span columns;
  float *sums, *deltas;  // the same, unless the block expands early
};

// Computes tiles on one thread.
class Worker {
 public:
  Worker(const LinearCall& call, const std::vector<Row>& rows, const Plan& plan, Shrinks& shrinks)
      : isa_(active_isa()),
        call_(call),
        rows_(rows),
        plan_(plan),
        floats_(call),
        quant_(call),
        lora_(call, rows.data(), shrinks, floats_) {}

  void operator()(int64_t index) {
    const TileTask& tile = plan_.tiles[index];
    const Block& block = plan_.blocks[tile.block];
    const int64_t stride = padded(tile.columns.count) + kMaxLanes * (call_.projections.size() - 1);
    const int64_t floats = block.rows.count * stride, to_deltas = block.expands_early ? floats : 0;
    thread_local Scratch scratch;
    float* spare_row = scratch.reserve(stride + to_deltas + floats);
    cut_into_pieces(tile.columns, spare_row + stride, to_deltas);

    lora_.reserve(plan_.slices_of(block, 0, call_.projections.size()).count);
    lora_.add_shrinks(tile.shrinks);
    int64_t base_columns = 0;
    for (const Piece& piece : pieces_) {
      const Projection& projection = call_.projections[piece.projection];
      lora_.add_expands(plan_.slices_of(block, piece.projection), projection.width, piece.columns,
                        piece.deltas, stride, block.rows.first);
      if (projection.has_weight()) base_columns += piece.columns.count;
    }
    lora_.start(block.rows.count * base_columns * call_.in_features, block.expands_early);
    for (const Piece& piece : pieces_) base_product(block, piece, stride);
    lora_.finish();
    for (const Piece& piece : pieces_) store(block, piece, stride, spare_row);
  }

 private:
  void cut_into_pieces(Span columns, float* sums, int64_t to_deltas) {
    pieces_.clear();
    int64_t first = columns.first, end = columns.end();
    for (size_t p = 0; p < call_.projections.size(); ++p) {
      const int64_t width = call_.projections[p].width, from = std::max<int64_t>(first, 0);
      if (const int64_t count = std::min(end, width) - from; count > 0) {
        pieces_.push_back({static_cast<int64_t>(p), {from, count}, sums, sums + to_deltas});
        sums += round_up(count, kMaxLanes);
      }
      first -= round_up(width, kQuantTileRows), end -= round_up(width, kQuantTileRows);
    }
  }

  void base_product(const Block& block, const Piece& piece, int64_t stride) {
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
                             columns.count, lora_);
    }
    const Matrix weight{projection.weight.data + expert * projection.expert_stride,
                        projection.weight.stride};
    const bool transposed = projection.is_transposed;
    floats_.multiply(&rows_[rows.first], rows.count,
                     transposed ? weight.from(0, columns.first) : weight.from(columns.first, 0),
                     transposed, piece.sums, stride, columns.count, projection.width, lora_);
  }

  // Finishes a row at a time, so that it stays in the L1 cache.
  void store(const Block& block, const Piece& piece, int64_t stride, float* spare_row) {
    int64_t r = block.runs.first;
    for (int64_t row = block.rows.first; row < block.rows.end(); ++row) {
      const int64_t at = (row - block.rows.first) * stride;
      if (row + kOutputRowsAhead < block.rows.end()) {
        prefetch_for_writing(output_row(piece, row + kOutputRowsAhead), piece.columns.count);
      }
      if (r < block.runs.end() && row >= plan_.runs[r].rows.first) {
        const Run& run = plan_.runs[r];
        apply_adapter(run.entries[piece.projection], piece.columns, piece.sums + at,
                      piece.deltas + at, spare_row);
        if (row + 1 == run.rows.end()) ++r;
      }
      isa_.narrow(piece.sums + at, output_row(piece, row), piece.columns.count);
    }
  }

  void apply_adapter(const LoraEntry& entry, Span columns, float* sums, float* deltas,
                     float* spare_row) const {
    if (entry.rank > 0 && deltas != sums)
      isa_.add_scaled(sums, {deltas}, 1, round_up(columns.count, kMaxLanes));
    if (entry.gain >= 0) {
      isa_.widen(call_.pool.factors + (entry.gain + columns.first), spare_row, columns.count);
      for (int64_t n = 0; n < columns.count; ++n) sums[n] *= 1 + spare_row[n];
    }
    if (entry.bias >= 0) {
      isa_.add_scaled(sums, call_.pool.factors + (entry.bias + columns.first), 1, columns.count);
    }
  }

  Pointer output_row(const Piece& piece, int64_t row) const {
    return call_.projections[piece.projection].out.row(rows_[row].output) + piece.columns.first;
  }

  const Isa& isa_;
  const LinearCall& call_;
  const std::vector<Row>& rows_;
  const Plan& plan_;
  FloatLinear floats_;
  QuantLinear quant_;
  LoraDeltas lora_;
  std::vector<Piece> pieces_;
};

}  // namespace

void project(const LinearCall& call, const std::vector<Row>& rows, const Threads& threads) {
  const Plan plan(call, rows, threads.count);
  thread_local Scratch shrunk;
  Shrinks shrinks{plan.slices, shrunk.reserve(plan.shrunk_floats), SharedTasks(plan.slices.size())};
  threads.share(plan.tiles.size(), [&] { return Worker(call, rows, plan, shrinks); });
}

}  // namespace ctx2lora::cpu
