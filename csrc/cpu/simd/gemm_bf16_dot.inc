// c[m, n] += x[m, k] @ weight[n, k]^T with AVX512-BF16's dot product, for kMinBf16TiledRows or more
// rows of x, in the layout of bf16_tiles.inc.
//
// A vector holds one pair of each row of x, and a pair of the weight is broadcast. So no sum
// crosses lanes, and a weight in a memory-mapped file, which is seldom aligned, loads as fast as
// any.

constexpr int kHalfStep = kSide / 2;  // words

// A strip is kStripColumns outputs, which are rows of the weight.
struct TiledStrip {
  const float* x;
  int64_t tile_stride;
  const float* w[kStripColumns];
  int64_t words;  // pairs along k; a multiple of kSide
  Prefetcher *next, *factor_prefetcher;
};

// With up to 8 rows of x, a vector has room for two pairs of each row.
CTX2LORA_INLINE Vec interleave_halves(Vec a, Vec b) {
  return __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

CTX2LORA_INLINE Vec broadcast_two(const float* from) {
  return (Vec)_mm512_set1_epi64(read<int64_t>(from));
}

// Adds a strip's products with 8, 16 or 32 rows of x to totals[tile * kSide + column]. With 16
// rows, even and odd pairs have separate sums. That hides the instruction's latency, and gives a
// row the same bits as with 8 rows.
template <int kRows>
__attribute__((noinline)) void multiply_strip(const TiledStrip& s, Vec* totals) {
  constexpr int kSums = kRows < kSide ? 1 : 2, kAdvance = kRows > kSide ? 1 : 2;
  constexpr int kLines = strip_lines_ahead(kRows);
  const int64_t second = kRows > kSide ? s.tile_stride : kLanes;
  Vec sums[kSums][kStripColumns] = {};
  const float* x = s.x;
  // A branch in the inner loop would spill the sums, so that loop always prefetches. It runs for as
  // long as one range of lines lasts, and prefetches x again when nothing is left.
  for (int64_t k = 0; k < s.words;) {
    int64_t steps = (s.words - k) / kHalfStep;
    Lines lines = s.next->take(steps * kLines);
    if (lines.first == lines.end) lines = s.factor_prefetcher->take(steps * kLines);
    if (lines.first == lines.end) {
      lines.first = reinterpret_cast<uintptr_t>(x);
    } else {
      steps = ceil_div(lines.end - lines.first, kLines * kCacheLine);
    }
    CTX2LORA_NO_UNROLL for (const int64_t end = k + steps * kHalfStep; k < end; k += kHalfStep) {
      CTX2LORA_UNROLL for (int word = 0; word < kHalfStep; word += kAdvance) {
        if (word / kAdvance < kLines) prefetch_line(lines.first + word / kAdvance * kCacheLine);
        Vec rows[2] = {load(x + word * kLanes), load(x + word * kLanes + second)};
        if (kRows < kSide) rows[0] = interleave_halves(rows[0], rows[1]);
        CTX2LORA_UNROLL for (int j = 0; j < kStripColumns; ++j) {
          CTX2LORA_UNROLL for (int i = 0; i < kSums; ++i) {
            const float* at = s.w[j] + k + word + (kRows == kSide ? i : 0);
            const Vec w = kRows < kSide ? broadcast_two(at) : broadcast(at);
            sums[i][j] = multiply_add<Bf16Pair>(sums[i][j], rows[i], w);
          }
        }
      }
      x += kHalfStep * kLanes, lines.first += kLines * kCacheLine;
    }
  }
  CTX2LORA_UNROLL for (int j = 0; j < kStripColumns; ++j) {
    const Vec first = sums[0][j], last = sums[kSums - 1][j];
    if (kRows < kSide) totals[j] += every_other<0>(first, first) + every_other<1>(first, first);
    if (kRows == kSide) totals[j] += first + last;
    if (kRows > kSide) totals[j] += first, totals[kSide + j] += last;
  }
}

CTX2LORA_INLINE void multiply_rows(TiledStrip s, int64_t rows, Vec* totals) {
  for (; rows > kSide; rows -= 2 * kSide, totals += 2 * kSide, s.x += 2 * s.tile_stride) {
    multiply_strip<2 * kSide>(s, totals);
  }
  if (rows > 0) (rows > kSide / 2 ? multiply_strip<kSide> : multiply_strip<kSide / 2>)(s, totals);
}

// Adds the products of `depth` inputs from `k` to the totals of kStripColumns outputs from `n`.
CTX2LORA_INLINE void add_strip(const Gemm& g, int64_t n, int64_t k, int64_t depth, Vec* totals) {
  const int64_t next_n = std::min(n + kStripColumns, g.n), whole = depth / kStepValues * kSide;
  Region ahead{g.weight.from(next_n, k), std::min<int64_t>(kStripColumns, g.n - next_n), depth};
  if (depth == g.weight.stride) ahead = {ahead.matrix, 1, ahead.rows * depth};
  Prefetcher next(&ahead, next_n < g.n), nothing(nullptr, 0);

  TiledStrip s{g.x + k / 2 * kLanes,
               kSide * g.x_stride,
               {},
               whole,
               &next,
               g.factor_prefetcher ? g.factor_prefetcher : &nothing};
  // At the weight's edge, a strip repeats its last row. Those sums land in the padding of c.
  const auto row = [&](int j) { return g.weight.row(std::min(n + j, g.n - 1)) + k; };
  for (int j = 0; j < kStripColumns; ++j) s.w[j] = static_cast<const float*>(row(j).address);
  multiply_rows(s, g.m, totals);

  if (const int64_t rest = depth - 2 * whole; rest > 0) {
    Vec edge[kStripColumns];
    for (int j = 0; j < kStripColumns; ++j) {
      edge[j] = load_values(row(j) + 2 * whole, rest);
      s.w[j] = reinterpret_cast<const float*>(edge + j);
    }
    s.x += whole * kLanes, s.words = kSide;
    multiply_rows(s, g.m, totals);
  }
}

void bf16_dot_tiled_nk(const Gemm& g) {
  const int64_t rows = round_up(g.m, kSide),
                most = balanced_depth(g.k, 2 * kBroadcastFloats / rows);
  Vec totals[kMaxBlockRows];
  for (int64_t k = 0; k < g.k; k += most) {
    for (int64_t n = 0; n < g.n; n += kSide) {
      std::fill_n(totals, rows, Vec{});
      for (int64_t j = 0; j < std::min<int64_t>(kSide, g.n - n); j += kStripColumns) {
        add_strip(g, n + j, k, std::min(most, g.k - k), totals + j);
      }
      for (int64_t m = 0; m < g.m; m += kSide) {
        add_to_rows<true>(totals + m, std::min<int64_t>(kSide, g.m - m), g.c + m * g.c_stride + n,
                          g.c_stride);
      }
    }
  }
}
