// c[m, n] += x[m, k] @ weight[n, k]^T in fp32, for many rows of x on AVX-512.
//
// Vectors run across the rows of x, and single weights are broadcast. So it is x that is transposed
// into panels, and only once. The weight is read in its own order, and the sums stay in registers
// through all of k.

// Copies a matrix and pads it with zeros. It goes element by element, since a call to memcpy would
// make the caller spill all of its sums.
template <class T>
CTX2LORA_INLINE void copy_padded(const T* from, int64_t stride, int64_t rows, int64_t columns,
                                 T* to, int padded_rows, int padded_columns) {
  CTX2LORA_NO_UNROLL for (int i = 0; i < padded_rows * padded_columns; ++i) {
    const int row = i / padded_columns, column = i % padded_columns;
    to[i] = row < rows && column < columns ? from[row * stride + column] : T{};
  }
}

// totals[j] = row j of the weight times the panel of x, for j < kColumns. Meanwhile it prefetches
// the weight's next kColumns rows.
template <int kVectors, int kColumns, class T>
__attribute__((noinline)) void broadcast_tile(const Tile<T>& t, int64_t rows, int64_t columns,
                                              float* totals) {
  constexpr int kStep = 2 * kLanes;
  constexpr int kLines = ceil_div(kStep * sizeof(T), kCacheLine);
  constexpr bool kIsSplit = std::is_same_v<T, BFloat16>;
  const int64_t row_bytes = t.w_stride * sizeof(T);
  Vec sums[kColumns][kVectors] = {};
  alignas(kCacheLine) float wide[kColumns][kStep];
  const auto widen_rows = [&](const T* from, int64_t stride) CTX2LORA_INLINED {
    CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j, from += stride) {
      store(wide[j], load_half(from, 0)), store(wide[j] + kLanes, load_half(from, 1));
    }
  };
  const auto multiply_half = [&](const float* x, int half, const auto& fetch) CTX2LORA_INLINED {
    x += half * (kIsSplit ? 1 : kLanes) * kPanelWidth;
    const float* const first = wide[0] + half * kLanes;
    CTX2LORA_NO_UNROLL for (const float* w = first; w < first + kLanes; ++w) {
      fetch();
      Vec inputs[kVectors];
      CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
        // The panel comes from the L2 cache, in an order that the hardware cannot predict.
        prefetch(x + v * kLanes, kStep * kPanelWidth * sizeof(float));
        keep_in_register(inputs[v] = load(x + v * kLanes));
      }
      CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j) {
        const Vec factor = splat(w[j * kStep]);
        CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v)
            keep_in_register(sums[j][v] += factor * inputs[v]);
      }
      x += (kIsSplit ? 2 : 1) * kPanelWidth;
    }
  };
  for (int64_t k = 0; k < t.depth; k += kStep) {
    if (columns >= kColumns && k + kStep <= t.depth) {
      widen_rows(t.w + k, t.w_stride);
    } else {
      T edge[kColumns * kStep];
      copy_padded(t.w + k, t.w_stride, columns, t.depth - k, edge, kColumns, kStep);
      widen_rows(edge, kStep);
    }
    uintptr_t next = reinterpret_cast<uintptr_t>(t.w + k) + kColumns * row_bytes;
    multiply_half(t.x + k * kPanelWidth, 0, [&]() CTX2LORA_INLINED {
      CTX2LORA_UNROLL for (int line = 0; line < kLines; ++line)
          prefetch_line(next + line * kCacheLine);
      next += row_bytes;
    });
    t.factor_prefetcher->advance(rows * kColumns * kStep);
    multiply_half(t.x + k * kPanelWidth, 1, []() CTX2LORA_INLINED {});
  }
  CTX2LORA_UNROLL for (int j = 0; j < kColumns; ++j) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v)
        store(totals + j * kPanelWidth + v * kLanes, sums[j][v]);
  }
}

// Multiplies up to kPanelWidth rows of x by up to as many rows of the weight, and adds the
// transposed totals to c.
template <int kVectors, class T>
void broadcast_square(Tile<T> t, int64_t rows, int64_t columns) {
  constexpr int kColumns = std::min(kTileRows * kTileVectors / kVectors, kBroadcastColumns);
  alignas(kCacheLine) float totals[kPanelWidth][kPanelWidth];
  const T* const w = t.w;
  for (int64_t n = 0; n < columns; n += kColumns) {
    // The last tile overlaps the one before it, so that it is whole.
    const int64_t first = std::max<int64_t>(std::min(n, columns - kColumns), 0);
    t.w = w + first * t.w_stride;
    broadcast_tile<kVectors, kColumns>(t, rows, columns - first, totals[first]);
    t.factor_prefetcher->use_arrived();
  }
  for (int64_t n = columns; n < round_up(columns, kLanes); ++n)
    std::fill_n(totals[n], kPanelWidth, 0.0f);
  for (int64_t first = 0; first < rows; first += 4) {
    for (int64_t n = 0; n < columns; n += kLanes) {
      Vec words[4];
      load_transposed(totals[n] + first, kPanelWidth, words);
      CTX2LORA_UNROLL for (int i = 0; i < 4; ++i) {
        if (first + i >= rows) break;
        float* c = t.c + (first + i) * t.c_stride + n;
        store(c, load(c) + words[i]);
      }
    }
  }
}

template <class T>
void broadcast_nk(const Gemm& g, const T* w) {
  const int64_t panels = ceil_div(g.m, kPanelWidth), stride = g.weight.stride;
  const int64_t max_depth =
      round_up(ceil_div(g.k, ceil_div(g.k * g.m, kBroadcastFloats)), kMaxStep);
  FactorPrefetcher nothing;
  for (int64_t k = 0; k < g.k; k += max_depth) {
    const int64_t depth = std::min(max_depth, g.k - k),
                  size = round_up(depth, kMaxStep) * kPanelWidth;
    const auto panel_rows = [&](int64_t p) {
      return std::min<int64_t>(kPanelWidth, g.m - p * kPanelWidth);
    };
    for (int64_t p = 0; p < panels; ++p) {
      float* panel = g.scratch + p * size;
      pack_nk(g.x + p * kPanelWidth * g.x_stride + k, g.x_stride, panel_rows(p), depth, panel);
      std::fill(panel + depth * kPanelWidth, panel + size, 0.0f);
    }
    for (int64_t n = 0; n < g.n; n += kPanelWidth) {
      for (int64_t p = 0; p < panels; ++p) {
        Tile<T> t{g.scratch + p * size,
                  0,
                  w + n * stride + k,
                  stride,
                  g.c + p * kPanelWidth * g.c_stride + n,
                  g.c_stride,
                  depth};
        t.factor_prefetcher = g.factor_prefetcher ? g.factor_prefetcher : &nothing;
        const int64_t vectors = ceil_div(panel_rows(p), kLanes);
        (vectors == 1 ? broadcast_square<1, T>
         : vectors == 2
             ? broadcast_square<2, T>
             : broadcast_square<3, T>)(t, panel_rows(p), std::min<int64_t>(kPanelWidth, g.n - n));
      }
    }
  }
}
