// Matrix products in fp32, on a weight that is read in place, in fp32, bf16 or fp16:
//
//   nk:   c[m, n] += x[m, k] @ weight[n, k]^T
//   kn:   c[m, n] += x[m, k] @ weight[k, n]
//
// With fewer than kMinPanelRows rows of x, a product is limited by memory bandwidth, so the weight
// streams through the registers once (`stream_nk`, `stream_kn`). With more it is limited by
// arithmetic, so a panel of the weight is first widened into the L1 cache, and the inner loop has
// nothing but loads and FMAs (`gemm_by_panels`).

constexpr int kTileRows = tile_rows(kLanes);
constexpr int kPanelWidth = kTileVectors * kLanes, kPanelDepth = panel_depth(kLanes);

template <class T>
CTX2LORA_INLINE void prefetch_lines(const T* from, int count, int64_t bytes_ahead) {
  CTX2LORA_UNROLL for (size_t line = 0; line < count * sizeof(T); line += kCacheLine) {
    prefetch(from, bytes_ahead + line);
  }
}

// The operands of a register tile: a few rows of x, a few outputs, and `depth` inputs.
template <class T>
struct Tile {
  const float* x;
  int64_t x_stride;
  const T* w;
  int64_t w_stride;
  float* c;
  int64_t c_stride;
  int64_t depth;
  int64_t bytes_ahead = 0;           // how far ahead of its loads a streaming tile prefetches
  Prefetcher* next_panel = nullptr;  // what a tile on a panel prefetches
  FactorPrefetcher* factor_prefetcher = nullptr;

  CTX2LORA_INLINE Tile below(int64_t rows) const {
    Tile moved = *this;
    moved.x += rows * x_stride, moved.c += rows * c_stride;
    return moved;
  }
};

// ---- Dot products: the weight is [n, k] and vectors run along k.

// One vector of k. `load_weight` is given the start of a weight row, and loads that vector of it.
template <int kRows, int kColumns, class T, class LoadWeight>
CTX2LORA_INLINE void dot_step(const Tile<T>& t, int64_t k, const LoadWeight& load_weight,
                              Vec (&sums)[kRows][kColumns]) {
  Vec w[kColumns];
  CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j) {
    keep_in_register(w[j] = load_weight(t.w + j * t.w_stride));
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    Vec x = load(t.x + k * kRows + i * kLanes);
    if (kColumns > 1) keep_in_register(x);
    CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j) {
      keep_in_register(sums[i][j] = multiply_add<T>(sums[i][j], x, w[j]));
    }
  }
}

// Computes kRows x kColumns outputs, whose columns lie `gap` apart in c. x is in the order that
// `interleave_rows` writes.
template <int kRows, int kColumns, class T>
void dot_tile(const Tile<T>& t, int64_t gap) {
  constexpr int kStep = 2 * kLanes, kLine = std::max<int>(kCacheLine / sizeof(T), kStep);
  const int64_t whole = t.depth / kLine * kLine;
  Vec sums[kRows][kColumns] = {};
  for (int64_t k = whole; k < t.depth; k += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, t.depth - k);
    dot_step(t, k, [&](const T* row) CTX2LORA_INLINED { return load_first(row + k, count); }, sums);
  }
  for (int64_t k = 0; k < whole; k += kLine) {
    CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j) {
      prefetch_lines(t.w + j * t.w_stride + k, kLine, t.bytes_ahead);
    }
    CTX2LORA_UNROLL for (int part = 0; part < kLine / kLanes; ++part) {
      const auto load_weight = [&](const T* row) CTX2LORA_INLINED {
        return load_half(row + k + part / 2 * kStep, part % 2);
      };
      dot_step(t, k + part * kLanes, load_weight, sums);
    }
  }
  CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j) {
    CTX2LORA_UNROLL for (int first = 0; first < kRows; first += 4) {
      const Quad totals = sum_each(sums[first][j], sums[(first + 1) % kRows][j],
                                   sums[(first + 2) % kRows][j], sums[(first + 3) % kRows][j]);
      CTX2LORA_UNROLL for (int i = 0; i < 4; ++i) {
        if (first + i < kRows) t.c[(first + i) * t.c_stride + j * gap] += totals[i];
      }
    }
  }
}

// The height of the next tile: kMaxRows if that many rows are left, and otherwise up to four.
template <int kMaxRows>
constexpr int64_t dot_tile_rows(int64_t left) {
  return left >= kMaxRows ? kMaxRows : std::min<int64_t>(left, 4);
}

template <int kMaxRows, int kColumns, class T>
CTX2LORA_INLINE void dot_rows(Tile<T> t, int64_t left, int64_t gap) {
  for (int64_t rows; left > 0; left -= rows, t = t.below(rows)) {
    rows = dot_tile_rows<kMaxRows>(left);
    // Each tile prefetches further than the one above, so that memory is busy during all of them.
    t.bytes_ahead += kBytesAhead;
    if (rows == kMaxRows) dot_tile<kMaxRows, kColumns>(t, gap);
    if constexpr (kMaxRows > 4)
      if (rows == 4) dot_tile<4, kColumns>(t, gap);
    if constexpr (kMaxRows > 3)
      if (rows == 3) dot_tile<3, kColumns>(t, gap);
    if constexpr (kMaxRows > 2)
      if (rows == 2) dot_tile<2, kColumns>(t, gap);
    if (rows == 1) dot_tile<1, kColumns>(t, gap);
  }
}

// Copies x into the scratch in the order in which `dot_tile` reads it: one vector of each of a
// tile's rows, and then the next vector of each. Elements are ordered as `load_half` orders the
// weight's.
template <int kMaxRows, class T>
CTX2LORA_INLINE void interleave_rows(const Gemm& g, int64_t stride) {
  constexpr int kLine = kCacheLine / sizeof(T);
  const int64_t split = std::is_same_v<T, BFloat16> ? g.k / kLine * kLine : 0;
  for (int64_t first = 0, rows; first < g.m; first += rows) {
    rows = dot_tile_rows<kMaxRows>(g.m - first);
    for (int64_t i = 0; i < rows; ++i) {
      const float* from = g.x + (first + i) * g.x_stride;
      float* to = g.scratch + first * stride + i * kLanes;
      for (int64_t k = 0; k < split; k += 2 * kLanes) {
        const Vec low = load(from + k), high = load(from + k + kLanes);
        store(to + k * rows, every_other<0>(low, high));
        store(to + (k + kLanes) * rows, every_other<1>(low, high));
      }
      for (int64_t k = split; k < g.k; k += kLanes) store(to + k * rows, load(from + k));
    }
  }
}

// The weight is cut into kStreams ranges of rows, and a tile takes one row from each. Memory then
// sees a few long sequential reads. Adjacent short rows would defeat the hardware prefetcher and
// lose a third of the bandwidth.
//
// With very few rows, memory has no time to spare for the LoRA factors, and even the test for them
// between two tiles would slow the streams. Those callers leave out kHidesFactors.
template <int kMaxRows, int kStreams, bool kHidesFactors = true, class T>
void stream_nk(const Gemm& g, const T* w) {
  const int64_t stride = g.weight.stride, x_stride = round_up(g.k, kLanes), gap = g.n / kStreams;
  interleave_rows<kMaxRows, T>(g, x_stride);
  for (int64_t n = 0; n < gap; ++n) {
    const Tile<T> t{g.scratch, x_stride, w + n * stride, gap * stride, g.c + n, g.c_stride, g.k};
    dot_rows<kMaxRows, kStreams>(t, g.m, gap);
    if (kHidesFactors && g.factor_prefetcher) {
      g.factor_prefetcher->use_arrived();
      g.factor_prefetcher->advance(g.m * kStreams * g.k * kValuesIn<T>);
    }
  }
  for (int64_t n = gap * kStreams; n < g.n; ++n) {
    const Tile<T> t{g.scratch, x_stride, w + n * stride, 0, g.c + n, g.c_stride, g.k};
    dot_rows<kMaxRows, 1>(t, g.m, 0);
  }
}

// ---- Outer products: the weight is [k, n] and vectors run along n.

template <int kRows, int kVectors, bool kWhole, bool kStreaming, class T>
CTX2LORA_INLINE void outer_step(const Tile<T>& t, int64_t k, [[maybe_unused]] int64_t columns,
                                Vec (&sums)[kRows][kVectors]) {
  Vec w[kVectors];
  CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
    const T* from = t.w + k * (kStreaming ? t.w_stride : kPanelWidth) + j * kLanes;
    if (kStreaming && j * kLanes * sizeof(T) % kCacheLine == 0) prefetch(from, t.bytes_ahead);
    w[j] = kWhole ? load(from) : load_first(from, columns);
    if (!kStreaming) keep_in_register(w[j]);
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    const Vec x = broadcast(t.x + i * t.x_stride + k);
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = multiply_add<T>(sums[i][j], x, w[j]);
      if (!kStreaming) keep_in_register(sums[i][j]);
    }
  }
}

// Computes kRows x kVectors vectors of outputs. Without kWhole there is one partial vector, of
// `columns` elements. With kStreaming it reads the weight itself, and otherwise a panel.
template <int kRows, int kVectors, bool kWhole, bool kStreaming, class T>
CTX2LORA_INLINE void outer_tile(const Tile<T>& t, int64_t columns) {
  Vec sums[kRows][kVectors];
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = load(t.c + i * t.c_stride + j * kLanes);
    }
  }
  bool fetching = !kStreaming;
  const int64_t unrolled = t.depth / 4 * 4;
  for (int64_t k = 0; k < unrolled; k += 4) {
    if (fetching) fetching = t.next_panel->step();
    if (std::is_same_v<T, Bf16Pair> && fetching)
      fetching = t.next_panel->step();  // pairs use twice the bytes
    CTX2LORA_UNROLL for (int step = 0; step < 4; ++step) {
      outer_step<kRows, kVectors, kWhole, kStreaming>(t, k + step, columns, sums);
    }
  }
  for (int64_t k = unrolled; k < t.depth; ++k) {
    outer_step<kRows, kVectors, kWhole, kStreaming>(t, k, columns, sums);
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      store(t.c + i * t.c_stride + j * kLanes, sums[i][j]);
    }
  }
}

// Covers `columns` with the widest tiles that fit.
template <int kRows, bool kStreaming, class T>
void outer_columns(Tile<T> t, int64_t columns) {
  constexpr int kWidest = kRows == 1 ? 8 : kStreaming && kRows <= kTileRows / 2 ? 4 : kTileVectors;
  while (columns > 0) {
    int64_t done = kLanes;
    if (columns >= kWidest * kLanes) {
      outer_tile<kRows, kWidest, true, kStreaming>(t, done = kWidest * kLanes);
    } else if (kWidest > 4 && columns >= 4 * kLanes) {
      outer_tile<kRows, std::min(kWidest, 4), true, kStreaming>(t, done = 4 * kLanes);
    } else if (columns >= 2 * kLanes) {
      outer_tile<kRows, 2, true, kStreaming>(t, done = 2 * kLanes);
    } else if (columns >= kLanes) {
      outer_tile<kRows, 1, true, kStreaming>(t, kLanes);
    } else {
      outer_tile<kRows, 1, false, kStreaming>(t, done = columns);
    }
    if (kStreaming && t.factor_prefetcher) t.factor_prefetcher->advance(kRows * done * t.depth);
    t.w += done, t.c += done, columns -= done;
  }
}

template <bool kStreaming, class T>
CTX2LORA_INLINE void outer_rows(Tile<T> t, int64_t rows, int64_t columns) {
  // A panel is one tile wide, and its share of the LoRA factors is prefetched here. Any more code
  // in `outer_columns` makes GCC spill one of AVX2's sums.
  const auto prefetch_factors = [&](int64_t height) CTX2LORA_INLINED {
    if (kStreaming || !t.factor_prefetcher) return;
    t.factor_prefetcher->advance(height * columns * t.depth * kValuesIn<T>);
  };
  if constexpr (kTileRows > 4) {
    for (; rows >= kTileRows; rows -= kTileRows, t = t.below(kTileRows)) {
      prefetch_factors(kTileRows), outer_columns<kTileRows, kStreaming>(t, columns);
    }
  }
  for (; rows > 4; rows -= 4, t = t.below(4)) {
    prefetch_factors(4), outer_columns<4, kStreaming>(t, columns);
  }
  prefetch_factors(rows);
  if (rows == 4) outer_columns<4, kStreaming>(t, columns);
  if (rows == 3) outer_columns<3, kStreaming>(t, columns);
  if (rows == 2) outer_columns<2, kStreaming>(t, columns);
  if (rows == 1) outer_columns<1, kStreaming>(t, columns);
}

// Sweeps kStreams weight rows at a time from left to right. They lie far apart, for the reason that
// `stream_nk` gives.
template <int kStreams, class T>
void stream_kn(const Gemm& g, const T* w) {
  const int64_t stride = g.weight.stride, gap = g.k / kStreams;
  const int64_t row_bytes = stride * sizeof(T);
  float x[kMinPanelRows * kStreams];
  for (int64_t k = 0; k < gap; ++k) {
    for (int64_t i = 0; i < g.m; ++i) {
      for (int j = 0; j < kStreams; ++j) x[i * kStreams + j] = g.x[i * g.x_stride + k + j * gap];
    }
    Tile<T> t{x, kStreams, w + k * stride, gap * stride, g.c, g.c_stride, kStreams, row_bytes};
    t.factor_prefetcher = g.factor_prefetcher;
    outer_rows<true>(t, g.m, g.n);
    if (g.factor_prefetcher) g.factor_prefetcher->use_arrived();
  }
  if (const int64_t k = gap * kStreams; k < g.k) {
    const Tile<T> t{g.x + k, g.x_stride, w + k * stride, stride, g.c, g.c_stride, g.k - k};
    outer_rows<true>(t, g.m, g.n);
  }
}

// With a k as small as a LoRA rank, the sums stay in registers through all of it.
template <class T>
void small_k_kn(const Gemm& g, const T* w) {
  Tile<T> t{g.x, g.x_stride, w, g.weight.stride, g.c, g.c_stride, g.k};
  t.factor_prefetcher = g.factor_prefetcher;
  outer_rows<true>(t, g.m, g.n);
}

// ---- Panels
//
// A panel is a piece of the weight, copied into the L1 cache as [depth, kPanelWidth] words,
// whichever layout it had. A word is a float or a Bf16Pair.

template <class T>
void pack_nk(const T* w, int64_t stride, int64_t columns, int64_t depth, float* panel) {
  constexpr int kPerWord = 4 / sizeof(T), kStep = 4 * kPerWord;
  for (int64_t n = 0; n < columns; n += kLanes) {
    const int64_t rows = std::min<int64_t>(kLanes, columns - n);
    for (int64_t k = 0; k < depth; k += kStep) {
      Vec words[4];
      if (rows == kLanes && k + kStep <= depth) {
        load_transposed(w + n * stride + k, stride, words);
      } else {
        T padded[kLanes][kStep] = {};
        for (int64_t row = 0; row < rows; ++row) {
          std::copy_n(w + (n + row) * stride + k, std::min<int64_t>(kStep, depth - k), padded[row]);
        }
        load_transposed(reinterpret_cast<const T*>(padded), kStep, words);
      }
      CTX2LORA_UNROLL for (int i = 0; i < kStep; ++i) {
        store(panel + (k + i) * kPanelWidth + n, widen_word<T>(words[i / kPerWord], i % kPerWord));
      }
    }
  }
}

template <class Word, class T>
void pack_kn(const T* w, int64_t stride, int64_t columns, int64_t depth, float* panel) {
  for (int64_t k = 0; k < depth; k += kValuesIn<Word>, panel += kPanelWidth) {
    CTX2LORA_UNROLL for (int n = 0; n < kPanelWidth; n += kLanes) {
      if (n >= columns) break;
      const T* from = w + k * stride + n;
      Vec words = load_up_to(from, columns - n);
      if constexpr (std::is_same_v<Word, Bf16Pair>) {
        const Vec below = load_up_to(from + stride, columns - n);
        words = (Vec)((Bits)words >> 16 | (Bits)below);
      }
      store(panel + n, words);
    }
  }
}

template <bool kIsNk, class Word, class T>
void gemm_by_panels(const Gemm& g, const T* w) {
  constexpr int kDepth = kPanelDepth * kValuesIn<Word>;
  alignas(kCacheLine) float panel[kPanelDepth * kPanelWidth];
  const int64_t stride = g.weight.stride;
  for (int64_t n = 0; n < g.n; n += kPanelWidth) {
    const int64_t columns = std::min<int64_t>(kPanelWidth, g.n - n);
    for (int64_t k = 0; k < g.k; k += kDepth) {
      const int64_t depth = std::min<int64_t>(kDepth, g.k - k);
      if (kIsNk) pack_nk(w + n * stride + k, stride, columns, depth, panel);
      if (!kIsNk) pack_kn<Word>(w + k * stride + n, stride, columns, depth, panel);

      const int64_t next_k = k + depth < g.k ? k + depth : 0;
      const int64_t next_n = next_k == 0 ? n + columns : n;
      const int64_t next_depth = std::min<int64_t>(kDepth, g.k - next_k);
      const int64_t next_columns = std::min<int64_t>(kPanelWidth, g.n - next_n);
      const Region next = kIsNk ? Region{g.weight.from(next_n, next_k), next_columns, next_depth}
                                : Region{g.weight.from(next_k, next_n), next_depth, next_columns};
      Prefetcher next_panel(&next, next_columns > 0);

      const float* x = g.x + k / kValuesIn<Word>;
      const Word* words = reinterpret_cast<const Word*>(panel);
      Tile<Word> t{x, g.x_stride, words, kPanelWidth, g.c + n, g.c_stride, depth / kValuesIn<Word>};
      t.next_panel = &next_panel, t.factor_prefetcher = g.factor_prefetcher;
      outer_rows<false>(t, g.m, round_up(columns, kLanes));
      if (g.factor_prefetcher) g.factor_prefetcher->use_arrived();
    }
  }
}

// A single row of x would use a panel only once, so the transposed weight goes straight into the
// sums.
template <class T>
CTX2LORA_INLINE void small_k_row(const Tile<T>& t) {
  constexpr int kPerWord = 4 / sizeof(T), kStep = 4 * kPerWord;
  Vec sums[kTileVectors];
  CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[v] = load(t.c + v * kLanes);
  for (int64_t k = 0; k < t.depth; k += kStep) {
    CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      CTX2LORA_UNROLL for (int line = 0; line < kLanes / 4; ++line) t.next_panel->step();
      Vec words[4];
      load_transposed(t.w + v * kLanes * t.w_stride + k, t.w_stride, words);
      CTX2LORA_UNROLL for (int i = 0; i < kStep; ++i) {
        sums[v] += splat(t.x[k + i]) * widen_word<T>(words[i / kPerWord], i % kPerWord);
      }
    }
  }
  CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) store(t.c + v * kLanes, sums[v]);
}

// The nk product for a small k, such as a LoRA rank. Dot products that short would spend their time
// summing lanes, so the weight is transposed even for one row of x.
template <class T>
void small_k_nk_as(const Gemm& g) {
  alignas(kCacheLine) float panel[kPanelDepth * kPanelWidth];
  const T* w = static_cast<const T*>(g.weight.data.address);
  const int64_t stride = g.weight.stride;
  int64_t n = 0;
  if (g.m == 1 && g.k * sizeof(T) % sizeof(Quad) == 0) {
    const int64_t rows = g.n - kPanelWidth;
    const Matrix rest = g.weight.from(kPanelWidth, 0);
    const Region ahead = stride == g.k ? Region{rest, 1, rows * g.k} : Region{rest, rows, g.k};
    Prefetcher next_panel(&ahead, rows > 0);
    for (; n + kPanelWidth <= g.n; n += kPanelWidth) {
      small_k_row<T>({g.x, 0, w + n * stride, stride, g.c + n, 0, g.k, 0, &next_panel});
    }
  }
  Prefetcher nothing(nullptr, 0);
  for (; n < g.n; n += kPanelWidth) {
    const int64_t columns = std::min<int64_t>(kPanelWidth, g.n - n);
    for (int64_t k = 0; k < g.k; k += kPanelDepth) {
      const int64_t depth = std::min<int64_t>(kPanelDepth, g.k - k);
      const int64_t in_whole_loads = std::min(round_up(depth, 16 / sizeof(T)), stride - k);
      pack_nk(w + n * stride + k, stride, columns, in_whole_loads, panel);
      Tile<float> t{g.x + k, g.x_stride, panel, kPanelWidth, g.c + n, g.c_stride, depth};
      t.next_panel = &nothing;
      outer_rows<false>(t, g.m, round_up(columns, kLanes));
    }
  }
}
