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

CTX2LORA_INLINE Vec broadcast_two(const float* from) {
  return (Vec)_mm512_set1_epi64(read<int64_t>(from));
}

// Adds a strip's products with 8, 16, 24 or 32 rows of x to totals[tile * kSide + column]. With
// fewer than 32, a vector holds two pairs of each of 8 rows. So at most 7 rows are padding, a
// broadcast serves up to three products, and a row has the same bits with 8, 16 and 24.
template <int kRows>
__attribute__((noinline)) void multiply_strip(const TiledStrip& s, int64_t row_count, Vec* totals) {
  constexpr bool kTakesTwoPairs = kRows < 2 * kSide;
  constexpr int kAdvance = kTakesTwoPairs ? 2 : 1, kSums = kRows * kAdvance / kLanes;
  Vec sums[kSums][kStripColumns] = {};
  const float* x = s.x;
  FactorPrefetcher& factor_prefetcher = *s.factor_prefetcher;
  // The next strip is prefetched one row after the other. Taken side by side, rows of 4 KB would
  // all fall into the L1 cache's set that holds this strip's lines.
  constexpr int kBytes = kHalfStep * kStripColumns * sizeof(Bf16Pair);
  const char* next = static_cast<const char*>(s.next.matrix.data.address);
  const int64_t row_bytes = s.next.columns * sizeof(BFloat16);
  int64_t left_in_row = row_bytes;
  const float* x_below = x + (kRows > kSide ? s.tile_stride : 0);
  CTX2LORA_NO_UNROLL for (int64_t k = 0; k < s.words; k += kHalfStep) {
    factor_prefetcher.advance(row_count * kStripColumns * 2 * kHalfStep);
    CTX2LORA_UNROLL for (int word = 0; word < kHalfStep; word += kAdvance) {
      if (word * kBytes / kHalfStep % kCacheLine == 0) prefetch(next, word * kBytes / kHalfStep);
      Vec rows[kSums];
      CTX2LORA_UNROLL for (int i = 0; i < kSums; ++i) {
        const float* pairs = (i < kAdvance ? x : x_below) + word * kLanes;
        rows[i] = load(pairs);
        if constexpr (kTakesTwoPairs) {
          const Vec later = load(pairs + kLanes);
          keep_in_register(rows[i] = i % 2 ? zip<1>(rows[i], later) : zip<0>(rows[i], later));
        }
      }
      CTX2LORA_UNROLL for (int j = 0; j < kStripColumns; ++j) {
        const float* at = s.w[j] + k + word;
        const Vec w = kTakesTwoPairs ? broadcast_two(at) : broadcast(at);
        CTX2LORA_UNROLL for (int i = 0; i < kSums; ++i) {
          sums[i][j] = multiply_add<Bf16Pair>(sums[i][j], rows[i], w);
          if (!kTakesTwoPairs) keep_in_register(sums[i][j]);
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
    CTX2LORA_UNROLL for (int i = 0; i < kSums; i += kAdvance) {
      const Vec first = sums[i][j], second = sums[std::min(i + 1, kSums - 1)][j];
      totals[i / kAdvance * kSide + j] +=
          kTakesTwoPairs ? every_other<0>(first, second) + every_other<1>(first, second) : first;
    }
  }
}

// 40 rows go as 16 and 24, since 8 have too few sums to hide the instruction's latency.
CTX2LORA_INLINE void multiply_rows(TiledStrip s, int64_t left, Vec* totals) {
  for (int64_t rows; left > 0; left -= rows) {
    rows = round_up(left, 8) == 40 ? kSide : std::min<int64_t>(left, 2 * kSide);
    (rows <= 8    ? multiply_strip<8>
     : rows <= 16 ? multiply_strip<16>
     : rows <= 24 ? multiply_strip<24>
                  : multiply_strip<32>)(s, rows, totals);
    totals += rows, s.x += rows / kSide * s.tile_stride;
  }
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
