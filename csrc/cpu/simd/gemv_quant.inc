// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T, for a few rows of x, which is not quantised.
//
// This is limited by memory bandwidth, so the codes stream through the registers once. Scales and
// offsets are applied to each group's sum and not to each weight:
//
//   c += scale * dot(x, values) + offset * sum(x)         for each group

// The arithmetic of `stream_quant` for an x in fp32. One word of codes is multiplied by kPerWord
// words of x.
template <Form kForm>
struct FloatInput {
  static constexpr int kPerWord = Dequantizer<kForm>::kPerWord;
  CTX2LORA_INLINE Vec value(Bits code_words, int column) const {
    return dequantizer.value(code_words, column);
  }
  static CTX2LORA_INLINE Vec add(Vec sum, const float* x, Vec value) {
    return sum + splat(*x) * value;
  }
  const Dequantizer<kForm>& dequantizer;
};

// Multiplies kRows rows of x by kTiles tiles of the weight. The tiles lie `gap` rows apart, for the
// reason that `stream_nk` gives. Those past the weight's end repeat the first, and are not stored.
template <Form kForm, typename Input, int kRows, int kTiles>
void stream_quant_tiles(const QuantGemm& g, int64_t first, int64_t gap) {
  constexpr int kParts = kQuantTileRows / kLanes, kVectors = kTiles * kParts;
  constexpr int kPerWord = Input::kPerWord;
  const QuantWeight w = g.weight;
  const Dequantizer<kForm> dequantizer(w);
  const Input input{dequantizer};
  const int64_t words = w.words(), groups = w.groups(),
                group_words = w.group / dequantizer.kPerWord;
  const auto vector_row = [&](int v) { return first + v / kParts * gap + v % kParts * kLanes; };
  const uint32_t* codes[kVectors];
  int64_t scales[kVectors];
  Vec totals[kRows][kVectors] = {};
  CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t row = vector_row(v) < g.n ? vector_row(v) : first;
    codes[v] = w.codes + tiled_index(row, 0, words), scales[v] = tiled_index(row, 0, groups);
  }
  for (int64_t group = 0, word = 0; group < groups; ++group) {
    Vec sums[kRows][kVectors] = {};
    for (const int64_t end = std::min(word + group_words, words); word < end; ++word) {
      Bits code_words[kVectors];
      CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v % kParts == 0) prefetch_far(codes[v] + word * kQuantTileRows, kCodeBytesAhead);
        code_words[v] = read<Bits>(codes[v] + word * kQuantTileRows);
      }
      CTX2LORA_UNROLL for (int column = 0; column < kPerWord; ++column) {
        CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec value = input.value(code_words[v], column);
          CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
            sums[i][v] =
                input.add(sums[i][v], g.x + i * g.x_stride + word * kPerWord + column, value);
            keep_in_register(sums[i][v]);
          }
        }
      }
    }
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec scale, offset;
      dequantizer.load_group(w, scales[v] + group * kQuantTileRows, scale, offset);
      CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
        totals[i][v] += sums[i][v] * scale;
        if (g.x_sums) totals[i][v] += g.x_sums[i * groups + group] * offset;
      }
    }
  }
  for (int v = 0; v < kVectors && vector_row(v) < g.n; ++v) {
    for (int i = 0; i < kRows; ++i) {
      float* c = g.c + i * g.c_stride + vector_row(v);
      store(c, load(c) + totals[i][v]);
    }
  }
}

// x goes in groups of four rows. Only the first group reads the codes from memory; the others find
// them in the cache.
template <Form kForm, typename Input = FloatInput<kForm>>
void stream_quant(const QuantGemm& g) {
  constexpr int kTiles = quant_streams(kLanes);
  const int64_t gap = round_up(ceil_div(g.n, kTiles), kQuantTileRows);
  for (int64_t n = 0; n < gap; n += kQuantTileRows) {
    for (QuantGemm left = g; left.m > 0; left = left.below(4)) {
      (left.m == 1   ? stream_quant_tiles<kForm, Input, 1, kTiles>
       : left.m == 2 ? stream_quant_tiles<kForm, Input, 2, kTiles>
       : left.m == 3 ? stream_quant_tiles<kForm, Input, 3, kTiles>
                     : stream_quant_tiles<kForm, Input, 4, kTiles>)(left, n, gap);
    }
  }
}
