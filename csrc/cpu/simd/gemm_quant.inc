// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T, in fp32.
//
// From kMinQuantPanelRows rows of x on, a panel of the weight is dequantised into the L1 cache and
// multiplied as in gemm_f32.inc. Fewer rows go to gemv_quant.inc.

// Dequantises columns [first, end) of kLanes rows. Each column becomes a vector, and those lie
// `stride` apart.
template <Form kForm>
CTX2LORA_INLINE void dequantize_columns(const QuantWeight& w, const Dequantizer<kForm>& dequantizer,
                                        int64_t row, int64_t first, int64_t end, float* to,
                                        int64_t stride) {
  constexpr int kPerWord = Dequantizer<kForm>::kPerWord;
  const uint32_t* codes = w.codes + tiled_index(row, first / kPerWord, w.words());
  for (int64_t k = first, group = first / w.group; k < end; ++group) {
    Vec scale, offset;
    dequantizer.load_group(w, tiled_index(row, group, w.groups()), scale, offset);
    for (const int64_t stop = std::min((group + 1) * w.group, end); k < stop; k += kPerWord) {
      const Bits code_words = read<Bits>(codes);
      CTX2LORA_UNROLL for (int column = 0; column < kPerWord; ++column, to += stride) {
        store(to, dequantizer.value(code_words, column) * scale + offset);
      }
      codes += kQuantTileRows;
    }
  }
}

template <Form kForm>
void quant_by_panels(const QuantGemm& g) {
  constexpr int kPerWord = Dequantizer<kForm>::kPerWord;
  alignas(kCacheLine) float panel[kPanelDepth * kPanelWidth];
  const QuantWeight w = g.weight;
  const Dequantizer<kForm> dequantizer(w);
  const Matrix tiles{{const_cast<uint32_t*>(w.codes)}, w.words() * kQuantTileRows};
  for (int64_t n = 0; n < g.n; n += kPanelWidth) {
    const int64_t rows = round_up(std::min<int64_t>(kPanelWidth, g.n - n), kLanes);
    for (int64_t k = 0; k < w.columns; k += kPanelDepth) {
      const int64_t end = std::min<int64_t>(k + kPanelDepth, w.columns);
      for (int64_t row = 0; row < rows; row += kLanes) {
        dequantize_columns(w, dequantizer, n + row, k, end, panel + row, kPanelWidth);
      }
      const int64_t next_k = end % w.columns, next_n = next_k ? n : n + kPanelWidth;
      const Region next{tiles.from(next_n / kQuantTileRows, next_k / kPerWord * kQuantTileRows),
                        ceil_div(kPanelWidth, kQuantTileRows),
                        kPanelDepth / kPerWord * kQuantTileRows};
      Prefetcher next_panel(&next, next_n < g.n);
      Tile<float> t{g.x + k, g.x_stride, panel, kPanelWidth, g.c + n, g.c_stride, end - k};
      t.next_panel = &next_panel, t.factor_prefetcher = g.factor_prefetcher;
      outer_rows<false>(t, g.m, rows);
    }
  }
}

template <Form kForm>
void dequantize_tile_as(const QuantWeight& w, float* to) {
  const Dequantizer<kForm> dequantizer(w);
  for (int row = 0; row < kQuantTileRows; row += kLanes) {
    dequantize_columns(w, dequantizer, row, 0, w.columns, to + row, kQuantTileRows);
  }
}

void quant_nk(const QuantGemm& g) {
  if (g.m < kMinQuantPanelRows) return CTX2LORA_FOR_FORM(g.weight.form, stream_quant)(g);
  CTX2LORA_FOR_FORM(g.weight.form, quant_by_panels)(g);
}

void dequantize_tile(const QuantWeight& w, float* to) {
  CTX2LORA_FOR_FORM(w.form, dequantize_tile_as)(w, to);
}
