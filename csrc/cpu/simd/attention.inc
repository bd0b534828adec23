// Attention on a paged cache, for the queries of one `AttentionTile`:
//
//   rows = softmax(softcap(rows @ K^T)) @ V         rows is [queries, head_dim], and already scaled
//
// K and V are [keys, head_dim]. Each key is read once for all the tile's queries, and all
// arithmetic is in fp32.

// Consecutive keys that lie in one block of the cache.
struct KeyRun {
  Pointer keys;
  int64_t count;
};

CTX2LORA_INLINE KeyRun run_at(const AttentionTile& t, int64_t first, int64_t end) {
  const uint32_t size = t.cache.block_size, block = uint32_t(first) / size;
  const int64_t offset = first - block * size;
  return {t.cache.key(t.block_table[block], t.head, offset), std::min(size - offset, end - first)};
}

// ---- Decode: the queries of one token. Vectors run along head_dim.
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
    const KeyRun run = run_at(t, t.first_key + key, t.end_key);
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

// ---- Prefill: many queries, with FlashAttention's online softmax.
//
// This is limited by arithmetic. Vectors run across the queries, so that the running maximum and
// sum never have to combine lanes.

// Up to kPanelWidth queries, one in each lane. `peak` and `total` are the softmax's running maximum
// and sum.
struct QueryPanel {
  float *queries, *sums;  // [head_dim, kPanelWidth]
  Vec position[kTileVectors], peak[kTileVectors], total[kTileVectors];
  int64_t count, first_position, last_position;
};

// Keys and values in fp32, with zeros up to a multiple of kTileRows.
struct KeyTile {
  const float *keys, *values;
  int64_t stride, first, count;
};

// sums[i] += the sum over k of x[i * row_step + k * k_step] times row k of the panel.
template <int kVectors>
CTX2LORA_INLINE void multiply_panel(const float* x, int64_t row_step, int64_t k_step,
                                    const float* panel, int64_t depth, Prefetcher& next,
                                    Vec (&sums)[kTileRows][kVectors]) {
  for (int line = 0; line < 4; ++line) next.step();
  for (int64_t k = 0; k < depth; ++k, x += k_step, panel += kPanelWidth) {
    Vec w[kVectors];
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      keep_in_register(w[j] = load(panel + j * kLanes));
    }
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      const Vec factor = broadcast(x + i * row_step);
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j)
          keep_in_register(sums[i][j] += factor * w[j]);
    }
  }
}

template <int kVectors>
void attend_panel(const AttentionTile& t, QueryPanel& panel, const KeyTile& keys,
                  Prefetcher& next) {
  const int64_t head_dim = t.cache.head_dim;
  const int64_t count = std::min(keys.count, panel.last_position + 1 - keys.first);
  alignas(kCacheLine) float scores[kPrefillKeys][kPanelWidth];
  for (int64_t key = 0; key < count; key += kTileRows) {
    Vec sums[kTileRows][kVectors] = {};
    multiply_panel(keys.keys + key * keys.stride, keys.stride, 1, panel.queries, head_dim, next,
                   sums);
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j)
          store(scores[key + i] + j * kLanes, sums[i][j]);
    }
  }
  if (t.softcap) {
    for (int64_t key = 0; key < count; ++key) softcap(scores[key], kVectors * kLanes, t.softcap);
  }
  if (keys.first + count - 1 > panel.first_position ||
      keys.first <= panel.last_position - t.window) {
    for (int64_t key = 0; key < count; ++key) {
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        // The distance is unsigned, so a future key is further away than any window.
        const Bits distance = (Bits)panel.position[j] - uint32_t(keys.first + key);
        float* score = scores[key] + j * kLanes;
        store(score, distance < uint32_t(t.window) ? load(score) : splat(-INFINITY));
      }
    }
  }

  Vec peak[kVectors], total[kVectors] = {}, decay[kVectors];
  CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) peak[j] = panel.peak[j];
  for (int64_t key = 0; key < count; ++key) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) peak[j] =
        max(load(scores[key] + j * kLanes), peak[j]);
  }
  for (int64_t key = 0; key < count; ++key) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Vec power = exp_of_negative(load(scores[key] + j * kLanes) - peak[j]);
      store(scores[key] + j * kLanes, power);
      total[j] += power;
    }
  }
  CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
    decay[j] = exp_of_negative(panel.peak[j] - peak[j]);
    panel.peak[j] = peak[j], panel.total[j] = panel.total[j] * decay[j] + total[j];
  }

  for (int64_t d = 0; d < head_dim; d += kTileRows) {
    Vec sums[kTileRows][kVectors] = {};
    multiply_panel(keys.values + d, 1, keys.stride, scores[0], count, next, sums);
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        float* to = panel.sums + (d + i) * kPanelWidth + j * kLanes;
        store(to, load(to) * decay[j] + sums[i][j]);
      }
    }
  }
}

void start_panel(const AttentionTile& t, int64_t first, float* memory, QueryPanel& panel) {
  const int64_t count = std::min<int64_t>(kPanelWidth, t.queries - first);
  panel.queries = memory, panel.sums = memory + t.stride * kPanelWidth, panel.count = count;
  panel.first_position = t.position + first / t.group;
  panel.last_position = t.position + (first + count - 1) / t.group;
  pack_nk(t.rows + first * t.stride, t.stride, count, t.cache.head_dim, panel.queries);
  std::fill_n(panel.sums, t.stride * kPanelWidth, 0.0f);
  uint32_t positions[kPanelWidth];
  for (uint32_t i = 0; i < kPanelWidth; ++i)
    positions[i] = t.position + uint32_t(first + i) / uint32_t(t.group);
  for (int j = 0; j < kTileVectors; ++j) {
    panel.position[j] = read<Vec>(positions + j * kLanes);
    // With -inf as the peak, a query that has seen no key yet would compute -inf - -inf = NaN.
    panel.peak[j] = splat(-FLT_MAX), panel.total[j] = Vec{};
  }
}

template <class T>
void prefill_attention_as(const AttentionTile& t) {
  const int64_t head_dim = t.cache.head_dim, count = ceil_div(t.queries, kPanelWidth);
  float *keys = t.scratch, *values = keys + kPrefillKeys * t.stride;
  QueryPanel panels[kMaxPrefillQueries / kPanelWidth];
  for (int64_t p = 0; p < count; ++p) {
    start_panel(t, p * kPanelWidth, values + (kPrefillKeys + 2 * p * kPanelWidth) * t.stride,
                panels[p]);
  }
  for (int64_t first = t.first_key; first < t.end_key; first += kPrefillKeys) {
    const int64_t end = std::min(first + kPrefillKeys, t.end_key);
    int64_t done = 0;
    while (first + done < end) {
      const KeyRun run = run_at(t, first + done, end);
      const T* from = static_cast<const T*>(run.keys.address);
      for (int64_t i = 0; i < run.count; ++i, ++done, from += head_dim) {
        widen_as(from, keys + done * t.stride, head_dim);
        widen_as(from + t.cache.value_offset(), values + done * t.stride, head_dim);
      }
    }
    std::fill(keys + done * t.stride, keys + round_up(done, kTileRows) * t.stride, 0.0f);

    Region ahead[kPrefillKeys];
    int64_t regions = 0;
    for (int64_t key = end, last = std::min(end + kPrefillKeys, t.end_key); key < last;) {
      const KeyRun run = run_at(t, key, last);
      ahead[regions++] = {{run.keys, t.cache.value_offset()}, 2, run.count * head_dim};
      key += run.count;
    }
    Prefetcher next(ahead, regions);
    const KeyTile tile{keys, values, t.stride, first, done};
    for (QueryPanel* panel = panels; panel < panels + count; ++panel) {
      if (first > panel->last_position || end - 1 <= panel->first_position - t.window) continue;
      const int64_t vectors = ceil_div(panel->count, kLanes);
      (vectors == 1   ? attend_panel<1>
       : vectors == 2 ? attend_panel<2>
                      : attend_panel<3>)(t, *panel, tile, next);
    }
  }
  for (int64_t i = 0; i < t.queries; ++i) {
    const QueryPanel& panel = panels[i / kPanelWidth];
    const int64_t lane = i % kPanelWidth;
    const float scale = 1 / panel.total[lane / kLanes][lane % kLanes];
    for (int64_t d = 0; d < head_dim; ++d) {
      t.rows[i * t.stride + d] = panel.sums[d * kPanelWidth + lane] * scale;
    }
  }
}
