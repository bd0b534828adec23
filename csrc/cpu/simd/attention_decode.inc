// Attention on a paged cache, for the queries of one token:
//
//   rows = softmax(softcap(scale * rows @ K^T)) @ V         rows is [queries, head_dim]
//
// K and V are [keys, head_dim]. Each key is read once for all the tile's queries, vectors run along
// head_dim, and all arithmetic is in fp32.
//
// Widening costs as much as multiplying here, so keys and values are read with `load_half`. Queries
// and results are kept in its order too, except for the last elements of a head if they do not fill
// two vectors.

constexpr int kDecodeRows = decode_rows(kLanes), kTwoVectors = 2 * kLanes;

// c[i, key] = dot(query i, key), for `count` keys. It works in fours, and so may write up to three
// scores past `count`.
template <int kRows, class T>
void score_keys(const Tile<T>& t, int64_t count) {
  const int64_t whole = t.depth / kTwoVectors * kTwoVectors;
  for (int64_t first = 0; first < count; first += 4) {
    Vec sums[kRows][4] = {};
    const T* keys[4];
    CTX2LORA_UNROLL for (int j = 0; j < 4; ++j) {
      keys[j] = t.w + std::min(first + j, count - 1) * t.w_stride;
    }
    const auto step = [&](int64_t d, const auto& load_key) CTX2LORA_INLINED {
      Vec queries[kRows];
      CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) queries[i] = load(t.x + i * t.x_stride + d);
      CTX2LORA_UNROLL for (int j = 0; j < 4; ++j) {
        Vec key = load_key(keys[j]);
        keep_in_register(key);
        CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] += queries[i] * key;
      }
    };
    for (int64_t d = whole; d < t.depth; d += kLanes) {
      step(d, [&](const T* key) CTX2LORA_INLINED { return load_up_to(key + d, t.depth - d); });
    }
    for (int64_t d = 0; d < whole; d += kTwoVectors) {
      prefetch_lines(keys[0] + 4 * d, 4 * kTwoVectors,
                     t.bytes_ahead);  // the four keys are adjacent
      step(d, [&](const T* key) CTX2LORA_INLINED { return load_half(key + d, 0); });
      step(d + kLanes, [&](const T* key) CTX2LORA_INLINED { return load_half(key + d, 1); });
    }
    CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
      write(t.c + i * t.c_stride + first, sum_each(sums[i][0], sums[i][1], sums[i][2], sums[i][3]));
    }
  }
}

// c[i] += the sum over keys of x[i, key] * value[key], for kVectors vectors from element `d` on.
// `load_value(from, j)` loads vector j of a value.
template <int kRows, int kVectors, class T, class LoadValue>
CTX2LORA_INLINE void weigh_columns(const Tile<T>& t, int64_t d, const LoadValue& load_value) {
  Vec sums[kRows][kVectors];
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] =
        load(t.c + i * t.c_stride + d + j * kLanes);
  }
  const T* from = t.w + d;
  for (int64_t key = 0; key < t.depth; ++key, from += t.w_stride) {
    prefetch_lines(from, kVectors * kLanes, t.bytes_ahead);
    Vec weights[kRows];
    CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) weights[i] =
        broadcast(t.x + i * t.x_stride + key);
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      Vec value = load_value(from, j);
      keep_in_register(value);
      CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] += weights[i] * value;
    }
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j)
        store(t.c + i * t.c_stride + d + j * kLanes, sums[i][j]);
  }
}

template <int kRows, class T>
void weigh_values(const Tile<T>& t, int64_t head_dim) {
  const auto in_halves = [&](const T* from, int j) CTX2LORA_INLINED {
    return load_half(from + j / 2 * kTwoVectors, j % 2);
  };
  int64_t d = 0;
  for (; d + 2 * kTwoVectors <= head_dim; d += 2 * kTwoVectors)
    weigh_columns<kRows, 4>(t, d, in_halves);
  for (; d + kTwoVectors <= head_dim; d += kTwoVectors) weigh_columns<kRows, 2>(t, d, in_halves);
  for (; d < head_dim; d += kLanes) {
    weigh_columns<kRows, 1>(
        t, d, [&](const T* from, int) CTX2LORA_INLINED { return load_up_to(from, head_dim - d); });
  }
}

// Cuts the rows into tiles of nearly equal height, and calls `work` with each tile and with its
// height as a compile-time constant.
template <int kRows = kDecodeRows, class T, class Work>
CTX2LORA_INLINE void in_row_tiles(Tile<T> t, int64_t rows, const Work& work) {
  for (; rows > (kRows - 1) * ceil_div(rows, kRows); rows -= kRows, t = t.below(kRows)) {
    work(t, std::integral_constant<int, kRows>{});
  }
  if constexpr (kRows > 1) in_row_tiles<kRows - 1>(t, rows, work);
}

// Permutes the tile's rows into the order of `load_half`, or with kIsBack, back from it.
template <class T, bool kIsBack>
CTX2LORA_INLINE void reorder_rows(const AttentionTile& t) {
  if constexpr (!std::is_same_v<T, BFloat16>) return;
  for (int64_t i = 0; i < t.queries; ++i) {
    for (int64_t d = 0; d + kTwoVectors <= t.cache.head_dim; d += kTwoVectors) {
      float *row = t.rows + i * t.stride + d, before[kTwoVectors];
      std::memcpy(before, row, sizeof(before));
      for (int n = 0; n < kLanes; ++n) {
        if (kIsBack) row[2 * n] = before[n], row[2 * n + 1] = before[kLanes + n];
        if (!kIsBack) row[n] = before[2 * n], row[kLanes + n] = before[2 * n + 1];
      }
    }
  }
}

template <class T>
void decode_attention_as(const AttentionTile& t) {
  const int64_t head_dim = t.cache.head_dim, length = t.end_key - t.first_key;
  const int64_t stride = padded(length);
  float* const scores = t.scratch;

  // The loops read all keys and then all values. They are scattered over blocks, which no hardware
  // prefetcher can follow, so each run is listed here and prefetches a later one.
  struct Run {
    const T* data;
    int64_t first, count;
  } runs[2 * kDecodeKeys];
  int64_t blocks = 0;
  for (int64_t key = 0; key < length; key += runs[blocks++].count) {
    const KeyRun run = t.run_at(t.first_key + key, t.end_key);
    runs[blocks] = {static_cast<const T*>(run.keys.address), key, run.count};
  }
  for (int64_t b = 0; b < blocks; ++b) {
    runs[blocks + b] = {runs[b].data + t.cache.value_offset(), runs[b].first, runs[b].count};
  }
  const auto bytes_ahead = [&](int64_t b) {
    return (runs[std::min(b + kDecodeBlocksAhead, 2 * blocks - 1)].data - runs[b].data) *
           int64_t(sizeof(T));
  };
  for (int64_t b = 0; b < kDecodeBlocksAhead; ++b) {
    const int64_t bytes = runs[b].count * head_dim * sizeof(T);
    for (int64_t line = 0; line < bytes; line += kCacheLine) prefetch(runs[b].data, line);
  }

  for (int64_t i = 0; i < t.queries; ++i) {
    float* row = t.rows + i * t.stride;
    for (int64_t d = 0; d < head_dim; d += kLanes) store(row + d, load(row + d) * t.scale);
  }
  reorder_rows<T, false>(t);
  for (int64_t b = 0; b < blocks; ++b) {
    const Tile<T> tile{t.rows, t.stride, runs[b].data,  head_dim, scores + runs[b].first,
                       stride, head_dim, bytes_ahead(b)};
    in_row_tiles(tile, t.queries, [&](const Tile<T>& part, auto rows) CTX2LORA_INLINED {
      score_keys<rows()>(part, runs[b].count);
    });
  }
  for (int64_t i = 0; i < t.queries; ++i) {
    if (t.softcap) softcap(scores + i * stride, length, t.softcap);
    t.log_sums[i] = softmax(scores + i * stride, length);
  }
  std::fill_n(t.rows, t.queries * t.stride, 0.0f);
  for (int64_t b = blocks; b < 2 * blocks; ++b) {
    const Tile<T> tile{
        scores + runs[b].first, stride,        runs[b].data, head_dim, t.rows, t.stride,
        runs[b].count,          bytes_ahead(b)};
    in_row_tiles(tile, t.queries, [&](const Tile<T>& part, auto rows) CTX2LORA_INLINED {
      weigh_values<rows()>(part, head_dim);
    });
  }
  reorder_rows<T, true>(t);
}
