// Causal attention on a paged cache for many queries, with FlashAttention's online softmax:
//
//   rows = softmax(softcap(scale * rows @ K^T)) @ V         rows is [queries, head_dim]
//
// This is limited by arithmetic. Vectors run across the queries, so that the running maximum and
// sum never have to combine lanes, and single words of K and V are broadcast.
//
// A Word is a float or a Bf16Pair. With pairs, the scores are as exact as in fp32, and the
// softmax's weights are rounded to bf16 before they meet V, as in PyTorch. Sums are always in fp32.

static_assert(kPrefillKeys % kTileRows == 0 && kMaxPrefillQueries % kPanelWidth == 0,
              "arrays here have room only for whole register tiles and whole panels");

// Up to kPanelWidth queries, one in each lane. `peak` and `total` are the softmax's running maximum
// and sum.
struct QueryPanel {
  float* queries;  // [words of head_dim, kPanelWidth]
  float* sums;     // [head_dim, kPanelWidth]
  Vec position[kTileVectors], peak[kTileVectors], total[kTileVectors];
  int64_t first, count, first_position, last_position;
};

// Up to kPrefillKeys keys and their values. The words of a key run along head_dim, and those of the
// values along the keys.
struct KeyTile {
  int64_t first, count;
  const float* keys[kPrefillKeys / kTileRows];  // each is [kTileRows, words of head_dim]
  float* values;                                // [words of keys, the tile's stride]
  Prefetcher* next;                             // the next tile's part of the cache
  int64_t lines_ahead;                          // of it, for each register tile
};

// sums[i] += the sum over k of x[i * row_step + k * k_step] times row k of the panel.
template <class Word, int kVectors>
CTX2LORA_INLINE void multiply_panel(const float* x, int64_t row_step, int64_t k_step,
                                    const float* panel, int64_t depth, const KeyTile& tile,
                                    Vec (&sums)[kTileRows][kVectors]) {
  Prefetcher& next = *tile.next;
  const int64_t lines = tile.lines_ahead;
  for (int64_t k = 0; k < depth; ++k, x += k_step, panel += kPanelWidth) {
    if (k < lines) next.step();
    Vec w[kVectors];
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      keep_in_register(w[j] = load(panel + j * kLanes));
    }
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      const Vec factor = broadcast(x + i * row_step);
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        keep_in_register(sums[i][j] = multiply_add<Word>(sums[i][j], factor, w[j]));
      }
    }
  }
}

// Writes the scores of the tile's first `count` keys, which is a multiple of kTileRows, and raises
// `peak` to their maximum. A key that a query does not see scores -inf.
template <class Word, int kVectors>
CTX2LORA_INLINE void score_panel(const AttentionTile& t, const QueryPanel& panel,
                                 const KeyTile& keys, int64_t count, Vec (*scores)[kTileVectors],
                                 Vec (&peak)[kVectors]) {
  const int64_t words = t.cache.head_dim / kValuesIn<Word>;
  for (int64_t key = 0; key < count; key += kTileRows) {
    Vec sums[kTileRows][kVectors] = {};
    multiply_panel<Word>(keys.keys[key / kTileRows], words, 1, panel.queries, words, keys, sums);
    const Vec scale = splat(t.scale);
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        peak[j] = max(scores[key + i][j] = sums[i][j] * scale, peak[j]);
      }
    }
  }
  const bool sees_all =
      keys.first + count - 1 <= panel.first_position && keys.first > panel.last_position - t.window;
  if (sees_all && !t.softcap) return;
  CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) peak[j] = panel.peak[j];
  for (int64_t key = 0; key < count; ++key) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Vec score = t.softcap ? softcapped(scores[key][j], t.softcap) : scores[key][j];
      // The distance is unsigned, so a future key is further away than any window.
      const Bits distance = (Bits)panel.position[j] - uint32_t(keys.first + key);
      scores[key][j] = distance < uint32_t(t.window) ? score : splat(-INFINITY);
      peak[j] = max(scores[key][j], peak[j]);
    }
  }
}

template <class Word, int kVectors>
void attend_panel(const AttentionTile& t, QueryPanel& panel, const KeyTile& keys) {
  constexpr int kValues = kValuesIn<Word>;
  const int64_t count = std::min(keys.count, panel.last_position + 1 - keys.first);
  const int64_t words = ceil_div(count, kValues);
  Vec scores[kPrefillKeys][kTileVectors], peak[kVectors];
  CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) peak[j] = panel.peak[j];
  score_panel<Word>(t, panel, keys, round_up(count, kTileRows), scores, peak);

  // The weights replace the scores. They are summed after they are rounded, so that they still add
  // up to one in the end.
  Vec total[kVectors] = {}, decay[kVectors];
  const Vec one[] = {splat(1), splat(1)}, ones = to_words<Word>(one);
  for (int64_t word = 0; word < words; ++word) {
    CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
      Vec weights[kValues];
      CTX2LORA_UNROLL for (int i = 0; i < kValues; ++i) {
        weights[i] = exp_of_negative<Word>(scores[word * kValues + i][j] - peak[j]);
      }
      total[j] = multiply_add<Word>(total[j], ones, scores[word][j] = to_words<Word>(weights));
    }
  }
  CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
    decay[j] = exp_of_negative(panel.peak[j] - peak[j]);
    panel.peak[j] = peak[j], panel.total[j] = panel.total[j] * decay[j] + total[j];
  }

  for (int64_t d = 0; d < t.cache.head_dim; d += kTileRows) {
    float* const to = panel.sums + d * kPanelWidth;
    Vec sums[kTileRows][kVectors];
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = load(to + i * kPanelWidth + j * kLanes) * decay[j];
      }
    }
    multiply_panel<Word>(keys.values + d, 1, t.stride, reinterpret_cast<const float*>(scores),
                         words, keys, sums);
    CTX2LORA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      CTX2LORA_UNROLL for (int j = 0; j < kVectors; ++j) {
        store(to + i * kPanelWidth + j * kLanes, sums[i][j]);
      }
    }
  }
}

// Transposes the queries [first, end) into `memory`, which has room for two panels.
template <class Word>
void start_panel(const AttentionTile& t, int64_t first, int64_t end, float* memory,
                 QueryPanel& panel) {
  panel.queries = memory, panel.sums = memory + t.stride * kPanelWidth;
  panel.first = first, panel.count = end - first;
  panel.first_position = t.position + first / t.group;
  panel.last_position = t.position + (end - 1) / t.group;
  pack_nk(t.rows + first * t.stride, t.stride, panel.count, t.cache.head_dim / kValuesIn<Word>,
          panel.queries);
  std::fill_n(panel.sums, round_up(t.cache.head_dim, kLanes) * kPanelWidth, 0.0f);
  uint32_t positions[kPanelWidth];
  for (uint32_t i = 0; i < kPanelWidth; ++i) {
    positions[i] = t.position + uint32_t(first + i) / uint32_t(t.group);
  }
  for (int j = 0; j < kTileVectors; ++j) {
    panel.position[j] = read<Vec>(positions + j * kLanes);
    // With -inf as the peak, a query that has seen no key yet would compute -inf - -inf = NaN.
    panel.peak[j] = splat(-FLT_MAX), panel.total[j] = Vec{};
  }
}

// Transposes the panel's sums back into the tile's rows, and divides them by the softmax's total.
void finish_panel(const AttentionTile& t, const QueryPanel& panel) {
  for (int64_t i = 0; t.log_sums && i < panel.count; ++i) {
    const int64_t j = i / kLanes, lane = i % kLanes;
    t.log_sums[panel.first + i] = panel.peak[j][lane] + __builtin_logf(panel.total[j][lane]);
  }
  for (int64_t first = 0; first < panel.count; first += 4) {
    const Quad scales = 1 / read<Quad>(reinterpret_cast<const float*>(panel.total) + first);
    for (int64_t d = 0; d < t.cache.head_dim; d += kLanes) {
      Vec sums[4];
      load_transposed(panel.sums + d * kPanelWidth + first, kPanelWidth, sums);
      CTX2LORA_UNROLL for (int i = 0; i < 4; ++i) {
        if (first + i >= panel.count) break;
        store(t.rows + (panel.first + first + i) * t.stride + d, sums[i] * scales[i]);
      }
    }
  }
}

// Finds the tile's keys in the cache, whose dtype is T. They are read in place if they are words
// already and lie together. Otherwise they are copied to `to`, and padded with zeros.
template <class Word, class T>
CTX2LORA_INLINE void gather_keys(const AttentionTile& t, KeyTile& tile, float* to) {
  using Stored = std::conditional_t<kValuesIn<Word> == 1, T, Word>;
  const int64_t words = t.cache.head_dim / kValuesIn<Word>, end = tile.first + tile.count;
  const float** keys = tile.keys;
  for (int64_t first = tile.first; first < end; first += kTileRows, ++keys) {
    if (const KeyRun run = t.run_at(first, end);
        sizeof(Stored) == sizeof(float) && run.count >= kTileRows) {
      *keys = static_cast<const float*>(run.keys.address);
      continue;
    }
    *keys = to;
    const int64_t last = std::min(first + kTileRows, end);
    for (int64_t key = first; key < last;) {
      const KeyRun run = t.run_at(key, last);
      widen_as(static_cast<const Stored*>(run.keys.address), to, run.count * words);
      key += run.count, to += run.count * words;
    }
    std::fill_n(to, (first + kTileRows - last) * words, 0.0f);
  }
}

template <class Word, class T>
CTX2LORA_INLINE void gather_values(const AttentionTile& t, const KeyTile& tile) {
  constexpr int kValues = kValuesIn<Word>;
  const int64_t head_dim = t.cache.head_dim, stride = t.stride;
  const T* values[kPrefillKeys + 1];
  for (int64_t key = 0; key < tile.count;) {
    const KeyRun run = t.run_at(tile.first + key, tile.first + tile.count);
    const T* from = static_cast<const T*>(run.keys.address) + t.cache.value_offset();
    for (int64_t i = 0; i < run.count; ++i) values[key++] = from + i * head_dim;
  }
  values[tile.count] = values[tile.count - 1];  // completes the last pair, with a weight of zero
  float* to = tile.values;
  for (int64_t key = 0; key < tile.count; key += kValues, to += stride) {
    const T *first = values[key], *last = values[key + kValues - 1];
    const auto gather = [&](int64_t d, const auto& load_part) CTX2LORA_INLINED {
      const Vec parts[] = {load_part(first + d), load_part(last + d)};
      store(to + d, to_words<Word>(parts));
    };
    int64_t d = 0;
    for (; d + kLanes <= head_dim; d += kLanes) {
      gather(d, [&](const T* from) CTX2LORA_INLINED { return load(from); });
    }
    if (d == head_dim) continue;
    gather(d, [&](const T* from) CTX2LORA_INLINED { return load_first(from, head_dim - d); });
  }
}

// Lists the keys and values of the tile that starts at `first`, if there is one.
Prefetcher keys_from(const AttentionTile& t, int64_t first, Region (&regions)[kPrefillKeys]) {
  int64_t count = 0;
  for (const int64_t end = std::min(first + kPrefillKeys, t.end_key); first < end;) {
    const KeyRun run = t.run_at(first, end);
    regions[count++] = {{run.keys, t.cache.value_offset()}, 2, run.count * t.cache.head_dim};
    first += run.count;
  }
  return Prefetcher(regions, count);
}

template <class Word, class T>
void prefill_attention_as(const AttentionTile& t) {
  const int64_t head_dim = t.cache.head_dim;
  Region regions[kPrefillKeys];
  Prefetcher next = keys_from(t, t.first_key, regions);
  while (next.step()) continue;
  KeyTile tile{t.first_key, 0, {}, t.scratch + kPrefillKeys * t.stride, &next, 0};
  // The panels are equally wide, since a single vector has too few sums to keep the core busy.
  const int64_t vectors = ceil_div(t.queries, kLanes), count = ceil_div(vectors, kTileVectors);
  QueryPanel panels[kMaxPrefillQueries / kPanelWidth];
  for (int64_t p = 0; p < count; ++p) {
    const int64_t end = std::min(vectors * (p + 1) / count * kLanes, t.queries);
    float* memory = tile.values + (kPrefillKeys + 2 * p * kPanelWidth) * t.stride;
    start_panel<Word>(t, vectors * p / count * kLanes, end, memory, panels[p]);
  }
  tile.lines_ahead = ceil_div(2 * kPrefillKeys * head_dim * sizeof(T) / kCacheLine,
                              count * ((kPrefillKeys + head_dim) / kTileRows));
  for (; tile.first < t.end_key; tile.first += kPrefillKeys) {
    const int64_t end = std::min(tile.first + kPrefillKeys, t.end_key);
    tile.count = end - tile.first;
    gather_keys<Word, T>(t, tile, t.scratch);
    gather_values<Word, T>(t, tile);
    next = keys_from(t, end, regions);
    for (QueryPanel* panel = panels; panel < panels + count; ++panel) {
      if (tile.first > panel->last_position || end - 1 <= panel->first_position - t.window)
        continue;
      (panel->count <= kLanes       ? attend_panel<Word, 1>
       : panel->count <= 2 * kLanes ? attend_panel<Word, 2>
                                    : attend_panel<Word, 3>)(t, *panel, tile);
    }
  }
  for (int64_t p = 0; p < count; ++p) finish_panel(t, panels[p]);
}
