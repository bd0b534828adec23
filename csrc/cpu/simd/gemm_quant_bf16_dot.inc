// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T with AVX512-BF16's dot product, for x in bf16.
//
// Most codes' values are exact in bf16 until they are scaled. So they are multiplied unscaled, and
// the scale and the offset are applied to each group's fp32 sum, as in gemv_quant.inc. NF4's values
// are not exact. They are scaled and then rounded, which gives the same weight as dequantising to
// bf16 does.

constexpr int kPanelGroups = kQuantBf16PanelDepth / 8;  // at most: a group has 8 or more columns

struct Bf16Panel {
  Vec pairs[kQuantBf16PanelDepth / 2][kTileVectors];
  Vec scales[kPanelGroups][kTileVectors], offsets[kPanelGroups][kTileVectors];
  int64_t first, end;  // columns
};

// Pairs two vectors of floats that are exact in bf16, so that their low halves are zero.
CTX2LORA_INLINE Bits high_halves(Vec first, Vec second) { return (Bits)first >> 16 | (Bits)second; }

// The values of the 16 codes in bf16. They are there twice, since the lookup reads a fifth bit.
template <Form kForm>
CTX2LORA_INLINE __m512i bf16_table(const Dequantizer<kForm>& dequantizer) {
  const Bits even = Bits{0, 2, 4, 6, 8, 10, 12, 14, 0, 2, 4, 6, 8, 10, 12, 14};
  return (__m512i)high_halves(dequantizer.value(even, 0), dequantizer.value(even + 1, 0));
}

// The first column of a pair. The second is two columns later, whose code lies 16 bits higher in
// the word, so one shift and one lookup decode both.
constexpr int first_column(int pair) { return pair / 2 * 4 + pair % 2; }

template <Form kForm>
CTX2LORA_INLINE Vec decode_pair(const Dequantizer<kForm>& dequantizer, __m512i table,
                                Bits code_words, int pair) {
  const int column = first_column(pair);
  if constexpr (code_bits(kForm) == 4) {
    return (Vec)_mm512_permutexvar_epi16((__m512i)(code_words >> code_shift(kForm, column)), table);
  }
  return (Vec)high_halves(dequantizer.value(code_words, column),
                          dequantizer.value(code_words, column + 2));
}

// The arithmetic of `stream_quant` for an x in bf16 pairs. It takes half the instructions of
// `FloatInput`.
template <Form kForm>
struct Bf16Input {
  static constexpr int kPerWord = Dequantizer<kForm>::kPerWord / 2;
  CTX2LORA_INLINE explicit Bf16Input(const Dequantizer<kForm>& source)
      : dequantizer(source), table(bf16_table(source)) {}
  CTX2LORA_INLINE Vec value(Bits code_words, int pair) const {
    return decode_pair(dequantizer, table, code_words, pair);
  }
  static CTX2LORA_INLINE Vec add(Vec sum, const float* x, Vec value) {
    return multiply_add<Bf16Pair>(sum, broadcast(x), value);
  }
  const Dequantizer<kForm>& dequantizer;
  const __m512i table;
};

template <Form kForm>
void stream_quant_bf16(const QuantGemm& g) {
  stream_quant<kForm, Bf16Input<kForm>>(g);
}

// For NF4: the scales go into the pairs, and the panel's own scales are 1.
void fill_scaled_panel(const QuantWeight& w, int64_t row, int vector, Bf16Panel& panel) {
  const Dequantizer<Form::kTable4> dequantizer(w);
  const Bits order =
      Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
  const uint32_t* codes = w.codes + tiled_index(row, panel.first / 8, w.words());
  for (int64_t k = panel.first, group = k / w.group, i = 0; k < panel.end; ++group, ++i) {
    Vec scale;
    dequantizer.load_group(w, tiled_index(row, group, w.groups()), scale, panel.offsets[i][vector]);
    panel.scales[i][vector] = splat(1);
    for (const int64_t end = std::min((group + 1) * w.group, panel.end); k < end; k += 8) {
      const Bits code_words = read<Bits>(codes + (k - panel.first) / 8 * kQuantTileRows);
      CTX2LORA_UNROLL for (int pair = 0; pair < 4; ++pair) {
        const int column = first_column(pair);
        const auto halves = _mm512_cvtne2ps_pbh(dequantizer.value(code_words, column + 2) * scale,
                                                dequantizer.value(code_words, column) * scale);
        panel.pairs[(k - panel.first) / 2 + pair][vector] =
            (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)halves);
      }
    }
  }
}

template <Form kForm>
void fill_panel(const QuantWeight& w, int64_t row, int vector, Bf16Panel& panel) {
  constexpr int kPerWord = Dequantizer<kForm>::kPerWord;
  const Dequantizer<kForm> dequantizer(w);
  const __m512i table = bf16_table(dequantizer);
  const int64_t words = (panel.end - panel.first) / kPerWord;
  const uint32_t* codes = w.codes + tiled_index(row, panel.first / kPerWord, w.words());
  for (int64_t word = 0; word < words; ++word) {
    const Bits code_words = read<Bits>(codes + word * kQuantTileRows);
    CTX2LORA_UNROLL for (int pair = 0; pair < kPerWord / 2; ++pair) {
      panel.pairs[word * kPerWord / 2 + pair][vector] =
          decode_pair(dequantizer, table, code_words, pair);
    }
  }
  const int64_t first = panel.first / w.group, count = ceil_div(panel.end, w.group) - first;
  const int64_t at = tiled_index(row, first, w.groups());
  for (int64_t i = 0; i < count; ++i) {
    dequantizer.load_group(w, at + i * kQuantTileRows, panel.scales[i][vector],
                           panel.offsets[i][vector]);
  }
}

template <int kRows>
void quant_bf16_tile(const QuantGemm& g, const Bf16Panel& panel, int64_t n, Prefetcher& next) {
  const int64_t size = g.weight.group, first = panel.first / size, groups = g.weight.groups();
  Vec totals[kRows][kTileVectors] = {};
  for (int64_t k = panel.first, group = 0; k < panel.end; ++group) {
    const bool begins = k == (first + group) * size;
    Vec sums[kRows][kTileVectors] = {};
    for (const int64_t end = std::min((first + group + 1) * size, panel.end); k < end; k += 8) {
      if (!next.step()) g.factor_prefetcher->step();
      CTX2LORA_UNROLL for (int pair = 0; pair < 4; ++pair) {
        const Vec* w = panel.pairs[((k - panel.first) >> 1) + pair];
        CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
          const Vec x = broadcast(g.x + i * g.x_stride + (k >> 1) + pair);
          CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[i][v] = multiply_add<Bf16Pair>(sums[i][v], x, w[v]);
            keep_in_register(sums[i][v]);
          }
        }
      }
    }
    CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
      CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[i][v] +=
          sums[i][v] * panel.scales[group][v];
      if (!g.x_sums || !begins) continue;
      const Vec sum = splat(g.x_sums[i * groups + first + group]);
      CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[i][v] +=
          sum * panel.offsets[group][v];
    }
  }
  CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
    CTX2LORA_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      float* c = g.c + i * g.c_stride + n + v * kLanes;
      if (n + v * kLanes < g.n) store(c, load(c) + totals[i][v]);
    }
  }
}

void quant_bf16_dot_nk(const QuantGemm& g) {
  const QuantWeight& w = g.weight;
  if (g.m < kMinQuantBf16PanelRows) {
    return (w.form == Form::kInt4 ? stream_quant_bf16<Form::kInt4>
                                  : stream_quant_bf16<Form::kTable4>)(g);
  }
  const auto fill = w.fits_bf16() ? CTX2LORA_FOR_FORM(w.form, fill_panel) : fill_scaled_panel;
  const int64_t per_word = 32 / code_bits(w.form);
  const Matrix tiles{{const_cast<uint32_t*>(w.codes)}, w.words() * kQuantTileRows};
  Bf16Panel panel;
  for (int64_t n = 0; n < g.n; n += kPanelWidth) {
    for (panel.first = 0; panel.first < w.columns; panel.first = panel.end) {
      panel.end = std::min<int64_t>(panel.first + kQuantBf16PanelDepth, w.columns);
      for (int v = 0; v < kTileVectors; ++v)
        fill(w, n + v * kLanes < g.n ? n + v * kLanes : n, v, panel);
      const int64_t next_k = panel.end % w.columns, next_n = next_k ? n : n + kPanelWidth;
      const Region region{tiles.from(next_n / kQuantTileRows, next_k / per_word * kQuantTileRows),
                          kTileVectors, kQuantBf16PanelDepth / per_word * kQuantTileRows};
      Prefetcher next(&region, next_n < g.n);
      for (QuantGemm left = g; left.m > 0; left = left.below(4)) {
        (left.m == 1   ? quant_bf16_tile<1>
         : left.m == 2 ? quant_bf16_tile<2>
         : left.m == 3 ? quant_bf16_tile<3>
                       : quant_bf16_tile<4>)(left, panel, n, next);
      }
      while (next.step()) continue;
    }
  }
}
