// Exact products with a packed weight, in fp32.

// Columns `first` to `end` of kLanes rows, as vectors that lie `stride` apart.
template <Form kForm>
CTX2LORA_INLINE void unpack_columns(const Packed& w, const Unpacker<kForm>& unpacker, int64_t row,
                                    int64_t first, int64_t end, float* to, int64_t stride) {
  constexpr int kPerWord = Unpacker<kForm>::kPerWord;
  const uint32_t* codes = w.codes + place_of(row, first / kPerWord, w.words());
  for (int64_t k = first, group = first / w.group; k < end; ++group) {
    Vec scale, offset;
    unpacker.load_group(w, place_of(row, group, w.groups()), scale, offset);
    for (const int64_t stop = std::min((group + 1) * w.group, end); k < stop; k += kPerWord) {
      const Bits packed = read<Bits>(codes);
      CTX2LORA_UNROLL for (int column = 0; column < kPerWord; ++column, to += stride) {
        store(to, unpacker.value(packed, column) * scale + offset);
      }
      codes += kPackedRows;
    }
  }
}

template <Form kForm>
void packed_by_panels(const PackedGemm& g) {
  constexpr int kPerWord = Unpacker<kForm>::kPerWord;
  alignas(kCacheLine) float panel[kPanelDepth * kPanelWidth];
  const Packed w = g.weight;
  const Unpacker<kForm> unpacker(w);
  const Matrix tiles{{const_cast<uint32_t*>(w.codes)}, w.words() * kPackedRows};
  for (int64_t n = 0; n < g.n; n += kPanelWidth) {
    const int64_t rows = round_up(std::min<int64_t>(kPanelWidth, g.n - n), kLanes);
    for (int64_t k = 0; k < w.columns; k += kPanelDepth) {
      const int64_t end = std::min<int64_t>(k + kPanelDepth, w.columns);
      for (int64_t row = 0; row < rows; row += kLanes) {
        unpack_columns(w, unpacker, n + row, k, end, panel + row, kPanelWidth);
      }
      const int64_t next_k = end % w.columns, next_n = next_k ? n : n + kPanelWidth;
      const Region next{tiles.from(next_n / kPackedRows, next_k / kPerWord * kPackedRows),
                        ceil_div(kPanelWidth, kPackedRows), kPanelDepth / kPerWord * kPackedRows};
      Prefetcher next_panel(&next, next_n < g.n);
      Tile<float> t{g.x + k, g.x_stride, panel, kPanelWidth, g.c + n, g.c_stride, end - k};
      t.next_panel = &next_panel, t.afterwards = g.afterwards;
      outer_rows<false>(t, g.m, rows);
    }
  }
}

template <Form kForm>
void unpack_tile_as(const Packed& w, float* to) {
  const Unpacker<kForm> unpacker(w);
  for (int row = 0; row < kPackedRows; row += kLanes) {
    unpack_columns(w, unpacker, row, 0, w.columns, to + row, kPackedRows);
  }
}

void packed_nk(const PackedGemm& g) {
  if (g.m < kMinPackedPanelRows) return CTX2LORA_FOR_FORM(g.weight.form, stream_packed)(g);
  CTX2LORA_FOR_FORM(g.weight.form, packed_by_panels)(g);
}

void unpack_tile(const Packed& w, float* to) { CTX2LORA_FOR_FORM(w.form, unpack_tile_as)(w, to); }
