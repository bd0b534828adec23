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
  Region next;    // the part of the weight to prefetch, which is as large as the strip
  FactorPrefetcher* factor_prefetcher;
};

// With up to 8 rows of x, a vector has room for two pairs of each row.
CTX2LORA_INLINE Vec broadcast_two(const float* from) {
  return (Vec)_mm512_set1_epi64(read<int64_t>(from));
}

// Adds a strip's products with 8, 16 or 32 rows of x to totals[tile * kSide + column]. With 16
// rows, even and odd pairs have separate sums. That hides the instruction's latency, and gives a
// row the same bits as with 8 rows.
template <int kRows>
__attribute__((noinline)) void multiply_strip(const TiledStrip& s, int64_t row_count, Vec* totals) {
  constexpr int kSums = kRows < kSide ? 1 : 2, kAdvance = kRows > kSide ? 1 : 2;
  const int64_t second = kRows > kSide ? s.tile_stride : kLanes;
  Vec sums[kSums][kStripColumns] = {};
  const float* x = s.x;
  FactorPrefetcher& factor_prefetcher = *s.factor_prefetcher;
  // The next strip is prefetched one row after the other. Taken side by side, rows of 4 KB would
  // all fall into the L1 cache's set that holds this strip's lines.
  constexpr int kBytes = kHalfStep * kStripColumns * sizeof(Bf16Pair);
  const char* next = static_cast<const char*>(s.next.matrix.data.address);
  const int64_t row_bytes = s.next.columns * sizeof(BFloat16);
  int64_t left_in_row = row_bytes;
  const float* x_below = x + second;
  CTX2LORA_NO_UNROLL for (int64_t k = 0; k < s.words; k += kHalfStep) {
    factor_prefetcher.advance(row_count * kStripColumns * 2 * kHalfStep);
    CTX2LORA_UNROLL for (int word = 0; word < kHalfStep; word += kAdvance) {
      if (word * kBytes / kHalfStep % kCacheLine == 0) prefetch(next, word * kBytes / kHalfStep);
      Vec rows[2] = {load(x + word * kLanes), load(x_below + word * kLanes)};
      if (kRows < kSide) rows[0] = zip<0>(rows[0], rows[1]);
      CTX2LORA_UNROLL for (int j = 0; j < kStripColumns; ++j) {
        CTX2LORA_UNROLL for (int i = 0; i < kSums; ++i) {
          const float* at = s.w[j] + k + word + (kRows == kSide ? i : 0);
          const Vec w = kRows < kSide ? broadcast_two(at) : broadcast(at);
          sums[i][j] = multiply_add<Bf16Pair>(sums[i][j], rows[i], w);
          keep_in_register(sums[i][j]);
        }
      }
    }
    x += kHalfStep * kLanes, x_below += kHalfStep * kLanes, next += kBytes;
    if ((left_in_row -= kBytes) <= 0) {
      next += s.next.matrix.stride * sizeof(BFloat16) - row_bytes + left_in_row;
      left_in_row = row_bytes;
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
    multiply_strip<2 * kSide>(s, std::min<int64_t>(rows, 2 * kSide), totals);
  }
  if (rows > 0)
    (rows > kSide / 2 ? multiply_strip<kSide> : multiply_strip<kSide / 2>)(s, rows, totals);
}

// Adds the products of `depth` inputs from `k` to the totals of kStripColumns outputs from `n`.
CTX2LORA_INLINE void add_strip(const Gemm& g, int64_t n, int64_t k, int64_t depth, Vec* totals) {
  const int64_t whole = depth / kStepValues * kSide;
  // A strip prefetches the one below it. The last one prefetches the first of the next inputs.
  const Matrix next = n + kStripColumns < g.n ? g.weight.from(n + kStripColumns, k)
                      : k + depth < g.k       ? g.weight.from(0, k + depth)
                                              : g.weight.from(n, k);
  const bool is_contiguous = depth == g.weight.stride;
  FactorPrefetcher nothing;
  TiledStrip s{
      g.x + k / 2 * kLanes,
      kSide * g.x_stride,
      {},
      whole,
      is_contiguous ? Region{next, 1, kStripColumns * depth} : Region{next, kStripColumns, depth},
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
        if (g.factor_prefetcher) g.factor_prefetcher->use_arrived();
      }
      for (int64_t m = 0; m < g.m; m += kSide) {
        add_to_rows<true>(totals + m, std::min<int64_t>(kSide, g.m - m), g.c + m * g.c_stride + n,
                          g.c_stride);
      }
    }
  }
}
