// Products of bf16 values that are never widened: one instruction multiplies two neighbours along k
// and adds both to an fp32 sum. The weight then needs no work of its own, so where it is [n, k],
// dot products straight from memory serve any number of rows.

template <int kRows, bool kWhole>
CTX2LORA_INLINE void paired_step(const Tile<BFloat16>& t,
                                 const BFloat16* const (&rows)[kPairedColumns], int64_t k,
                                 Vec (&sums)[kRows][kPairedColumns]) {
  Vec w[kPairedColumns];
  CTX2LORA_UNROLL for (int j = 0; j < kPairedColumns; ++j) {
    const Pair* from = reinterpret_cast<const Pair*>(rows[j] + k);
    w[j] = kWhole ? load(from) : load_first(from, (t.depth - k) / 2);
    keep_in_register(w[j]);
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    Vec x = load(t.x + i * t.x_stride + k / 2);
    keep_in_register(x);
    CTX2LORA_UNROLL for (int j = 0; j < kPairedColumns; ++j) {
      sums[i][j] = multiply_add<Pair>(sums[i][j], x, w[j]);
    }
  }
}

// Prefetches `lines` at each step. A tile at the edge repeats its last column into the room of c.
// Where this is inlined, GCC spills the sums.
template <int kRows>
__attribute__((noinline)) void paired_tile(const Tile<BFloat16>& t, int64_t columns, int lines) {
  constexpr int kStep = 2 * kLanes;
  const BFloat16* rows[kPairedColumns];
  CTX2LORA_UNROLL for (int j = 0; j < kPairedColumns; ++j) {
    rows[j] = t.w + std::min<int64_t>(j, columns - 1) * t.w_stride;
  }
  Vec sums[kRows][kPairedColumns] = {};
  const int64_t whole = t.depth / kStep * kStep;
  if (whole < t.depth) paired_step<kRows, false>(t, rows, whole, sums);
  for (int64_t k = 0; k < whole; k += kStep) {
    for (int line = 0; line < lines; ++line) {
      if (!t.fetch()) lines = 0;
    }
    paired_step<kRows, true>(t, rows, k, sums);
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    float* c = t.c + i * t.c_stride;
    write(c, read<Quad>(c) + sum_each(sums[i][0], sums[i][1], sums[i][2], sums[i][3]));
  }
}

void paired_nk(const Gemm& g) {
  const bool is_one_pass = g.m <= kPairedRows;
  const int64_t max_depth = is_one_pass ? g.k : kPairedDepth;
  // Enough for a tile's weights, and with time to spare for some of what comes afterwards.
  const int lines = ceil_div(kPairedColumns, ceil_div(g.m, kPairedRows)) + !is_one_pass;
  Prefetcher nothing(nullptr, 0);
  for (int64_t k = 0; k < g.k; k += max_depth) {
    const int64_t depth = std::min(max_depth, g.k - k);
    const int64_t ahead = round_up(ceil_div(kPairedValuesAhead, depth), kPairedColumns);
    for (int64_t n = 0; n < g.n; n += kPairedColumns) {
      const int64_t columns = std::min<int64_t>(kPairedColumns, g.n - n);
      const int64_t next_n = std::min(n + ahead, g.n);
      const Region next{g.weight.from(next_n, k), std::min<int64_t>(kPairedColumns, g.n - next_n),
                        depth};
      Prefetcher next_tile(&next, 1);

      const auto* w = static_cast<const BFloat16*>(g.weight.from(n, k).data.address);
      Tile<BFloat16> t{g.x + k / 2, g.x_stride, w, g.weight.stride, g.c + n, g.c_stride, depth};
      t.next_panel = &next_tile, t.afterwards = g.afterwards ? g.afterwards : &nothing;
      int64_t rows = g.m;
      for (; rows >= kPairedRows; rows -= kPairedRows, t = t.below(kPairedRows)) {
        paired_tile<kPairedRows>(t, columns, lines);
      }
      if (rows == 5) paired_tile<5>(t, columns, lines);
      if (rows == 4) paired_tile<4>(t, columns, lines);
      if (rows == 3) paired_tile<3>(t, columns, lines);
      if (rows == 2) paired_tile<2>(t, columns, lines);
      if (rows == 1) paired_tile<1>(t, columns, lines);
    }
  }
}

void paired_kn(const Gemm& g) {
  gemm_by_panels<false, Pair>(g, static_cast<const BFloat16*>(g.weight.data.address));
}
