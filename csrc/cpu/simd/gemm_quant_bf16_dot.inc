// The product of quant_tiles.inc with AVX512-BF16's dot product, for x in bf16.
//
// Most codes' values are exact in bf16 until they are scaled, so the weight is not rounded. NF4's
// are not exact. They are scaled and then rounded, as dequantising to bf16 does.

// A Decoder that looks up both values of a pair at once, for 4-bit codes.
struct PairLookup {
  static constexpr int kPerWord = 4;
  static constexpr float kScaleFactor = 1;
  static constexpr bool kAppliesScale = false;

  CTX2LORA_INLINE explicit PairLookup(const QuantWeight& w) {
    // The table has the 16 values twice, since the lookup reads a fifth bit.
    uint16_t values[32];
    for (int i = 0; i < 32; ++i) {
      const float value =
          w.form == Form::kTable4 ? w.table[i % 16] : i % 16 - zero_point(Form::kInt4);
      values[i] = read<uint32_t>(&value) >> 16;
    }
    table = read<__m512i>(values);
  }

  CTX2LORA_INLINE Vec operator()(Bits words, int index, Vec /*scale*/) const {
    const Bits codes = words >> code_shift(Form::kInt4, first_column<Bf16Pair>(index));
    return (Vec)_mm512_permutexvar_epi16((__m512i)codes, table);
  }

  __m512i table;
};

void quant_bf16_tiles_nk(const QuantGemm& g) {
  const QuantWeight& w = g.weight;
  if (w.has_bf16_nibbles()) return quant_by_tiles<Bf16Pair>(g, PairLookup(w));
  if (w.form == Form::kTable4) return quant_tiles_nk_as<Bf16Pair, Form::kTable4>(g);
  if (w.form == Form::kInt8) return quant_tiles_nk_as<Bf16Pair, Form::kInt8>(g);
  quant_tiles_nk_as<Bf16Pair, Form::kFloat8>(g);
}
