// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T, for an x that is not quantised.
//
// A few rows go to quant_tiles.inc. For many, a panel of the weight is dequantised into the L1
// cache and multiplied as in gemm_f32.inc. A Word is a float or a Bf16Pair. A panel of pairs holds
// the same weight as dequantising to bf16 gives.

// Writes columns [first, end) of kLanes rows. Each Word of columns becomes a vector, and those lie
// `stride` apart.
template <class Word, Form kForm>
CTX2LORA_INLINE void write_columns(const QuantWeight& w, const Dequantizer<kForm>& dequantizer,
                                   int64_t row, int64_t first, int64_t end, float* to,
                                   int64_t stride) {
  const auto write_word = [&](const Vec(&values)[kValuesIn<Word>])
                              CTX2LORA_INLINED { store(to, to_words<Word>(values)), to += stride; };
  dequantize_columns<kValuesIn<Word>>(w, dequantizer, row, first, end, write_word);
}

// Multiplies the columns [first, end).
template <class Word, Form kForm>
void quant_panel_pass(const QuantGemm& g, int64_t first, int64_t end) {
  constexpr int kPerWord = Dequantizer<kForm>::kPerWord, kValues = kValuesIn<Word>;
  alignas(kCacheLine) float panel[kPanelDepth * kPanelWidth];
  const Word* const words = reinterpret_cast<const Word*>(panel);
  const QuantWeight w = g.weight;
  const Dequantizer<kForm> dequantizer(w);
  const Matrix tiles{{const_cast<uint32_t*>(w.codes)}, w.words() * kQuantTileRows};
  const int64_t depth = balanced_part(end - first, kPanelDepth * kValues, kBlockColumns);
  for (int64_t n = 0; n < g.n; n += kPanelWidth) {
    const int64_t rows = round_up(std::min<int64_t>(kPanelWidth, g.n - n), kLanes);
    for (int64_t k = first; k < end; k += depth) {
      const int64_t stop = std::min(k + depth, end);
      for (int64_t row = 0; row < rows; row += kLanes) {
        write_columns<Word>(w, dequantizer, n + row, k, stop, panel + row, kPanelWidth);
      }
      const int64_t next_k = stop < end ? stop : first, next_n = stop < end ? n : n + kPanelWidth;
      const Region next{tiles.from(next_n / kQuantTileRows, next_k / kPerWord * kQuantTileRows),
                        ceil_div(kPanelWidth, kQuantTileRows), depth / kPerWord * kQuantTileRows};
      Prefetcher next_panel(&next, next_n < g.n);
      Tile<Word> t{g.x + k / kValues, g.x_stride,          words, kPanelWidth, g.c + n,
                   g.c_stride,        (stop - k) / kValues};
      t.next_panel = &next_panel, t.factor_prefetcher = g.factor_prefetcher;
      outer_rows<false>(t, g.m, rows);
      g.factor_prefetcher->use_arrived();
    }
  }
}

// Each pass takes as much of x as stays in the L2 cache.
template <class Word>
void quant_panel_nk(const QuantGemm& g) {
  const int64_t columns = g.weight.columns;
  const int64_t most = kBroadcastFloats / g.m * kValuesIn<Word>;
  for (int64_t k = 0, step = balanced_part(columns, most, kBlockColumns); k < columns; k += step) {
    with_form(g.weight.form, [&](auto form) CTX2LORA_INLINED {
      quant_panel_pass<Word, form()>(g, k, std::min(k + step, columns));
    });
  }
}

// The first of the columns that operand `index` of a word of codes holds. A pair's second is two
// columns later: with 4 bits, that code lies 16 bits higher in the word.
template <class Word>
constexpr int first_column(int index) {
  return kValuesIn<Word> == 1 ? index : index / 2 * 4 + index % 2;
}

// A Decoder for quant_tiles.inc that takes each code's value as a float. Those of a table need not
// be exact in bf16, so they are scaled and then rounded, as in a panel.
template <class Word, Form kForm>
struct FloatDecoder {
  static constexpr int kPerWord = Dequantizer<kForm>::kPerWord / kValuesIn<Word>;
  static constexpr float kScaleFactor = Dequantizer<kForm>::kScaleFactor;
  static constexpr bool kAppliesScale = kValuesIn<Word> == 2 && kForm == Form::kTable4;

  CTX2LORA_INLINE Vec operator()(Bits words, int index, Vec scale) const {
    const Vec first = dequantizer.value(words, first_column<Word>(index));
    if constexpr (kValuesIn<Word> == 1) return first;
    const Vec second = dequantizer.value(words, first_column<Word>(index) + 2);
    const Vec scaled[] = {first * scale, second * scale};
    return kAppliesScale ? to_words<Word>(scaled) : (Vec)((Bits)first >> 16 | (Bits)second);
  }

  Dequantizer<kForm> dequantizer;
};

template <class Word, Form kForm>
void quant_tiles_nk_as(const QuantGemm& g) {
  quant_by_tiles<Word>(g, FloatDecoder<Word, kForm>{Dequantizer<kForm>(g.weight)});
}
