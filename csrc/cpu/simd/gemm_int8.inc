// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T, for integer codes and int8 activations.
//
// x is quantised in blocks of kBlockColumns columns (`Int8Block`). The codes stay bytes, for VNNI's
// dot product or AVX2's multiply-add, and each block's integer sum is then scaled in fp32:
//
//   c += (scale * x_scale) * (sum(x_code * code) - zero_point * sum(x_code))      without offsets
//   c += (scale * x_scale) * sum(x_code * code) + offset * sum(x)                 with them
//
// A block of the weight stays in registers while all rows of x pass, so one loop serves any batch.

#if defined(CTX2LORA_VNNI) || !(defined(CTX2LORA_AVX2) || defined(CTX2LORA_AVX512))
constexpr bool kMultipliesBytes = true;

// Adds, in each lane, four unsigned bytes of `w` times four signed ones of `x`.
CTX2LORA_INLINE Ints add_products(Ints sums, Bits w, Bits x) {
#if defined(CTX2LORA_VNNI)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#else
  for (int i = 0; i < 32; i += 8) sums += (Ints)(w >> i & 0xff) * ((Ints)(x << (24 - i)) >> 24);
  return sums;
#endif
}

CTX2LORA_INLINE Ints widen_sums(Ints sums, int factor) { return sums * factor; }
#else
// Without VNNI, each lane holds two int16 sums. A block of 4-bit codes cannot overflow them, so an
// 8-bit code is multiplied as two nibbles, or "planes".
constexpr bool kMultipliesBytes = false;
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

CTX2LORA_INLINE Ints add_products(Ints sums, Bits w, Bits x) {
#if defined(CTX2LORA_AVX512)
  return (Ints)((Shorts)sums + (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x));
#else
  return (Ints)((Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x));
#endif
}

CTX2LORA_INLINE Ints widen_sums(Ints sums, int factor) {
#if defined(CTX2LORA_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(factor));
#else
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(factor));
#endif
}
#endif

// GCC would convert the lanes one by one.
CTX2LORA_INLINE void store_low_bytes(void* to, Ints values) {
#if defined(CTX2LORA_AVX512)
  write(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values));
#elif defined(CTX2LORA_AVX2)
  const Ints quads = (Ints)_mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
  write(to, __builtin_shufflevector(quads, quads, 0, 4));
#else
  write(to, __builtin_convertvector(values, LaneBytes));
#endif
}

CTX2LORA_INLINE Ints larger_neighbours(Ints a, Ints b) {
  const Ints even = (Ints)shuffle_quads<0, 2, 4, 6>((Vec)a, (Vec)b);
  const Ints odd = (Ints)shuffle_quads<1, 3, 5, 7>((Vec)a, (Vec)b);
  return even > odd ? even : odd;
}

// The largest of the lanes of each of four vectors.
CTX2LORA_INLINE IntQuad largest_of_each(const Ints (&vectors)[4]) {
  IntQuad quads[kLanes / 4], largest = {};
  write(quads, larger_neighbours(larger_neighbours(vectors[0], vectors[1]),
                                 larger_neighbours(vectors[2], vectors[3])));
  for (const IntQuad quad : quads) largest = quad > largest ? quad : largest;
  return largest;
}

// Quantises one block of up to four rows, whose maxima and sums share the steps across lanes.
template <int kRows>
CTX2LORA_INLINE void quantize_block(const float* x, int64_t stride, const Int8Rule& rule,
                                    Int8Block* to) {
  constexpr int kVectors = kBlockColumns / kLanes;
  constexpr float kShifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Ints largest[kBandRows] = {};  // compared as bits, so that a NaN wins and makes the scale NaN
  CTX2LORA_UNROLL for (int row = 0; row < kRows; ++row) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints size = read<Ints>(x + row * stride + v * kLanes) & 0x7fffffff;
      largest[row] = size > largest[row] ? size : largest[row];
    }
  }
  const Quad peaks = (Quad)largest_of_each(largest);
  const Quad inverses = peaks > 1e-30f ? 127 / peaks : Quad{}, scales = peaks / 127;
  Vec halves[2][kBandRows] = {};
  CTX2LORA_UNROLL for (int row = 0; row < kRows; ++row) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec shifted = load(x + row * stride + v * kLanes) * inverses[row] + kShifter;
      store_low_bytes(to[row].words + v * kLanes / 4, (Ints)shifted);
      halves[2 * v / kVectors][row] += shifted - kShifter;
    }
  }
  const Quad first = sum_each(halves[0][0], halves[0][1], halves[0][2], halves[0][3]);
  const Quad second = sum_each(halves[1][0], halves[1][1], halves[1][2], halves[1][3]);
  const Quad sums = (first + second) * scales;
  const float factor = -rule.zero_point;
  const IntQuad starts[] = {
      __builtin_convertvector((rule.has_halves ? first : first + second) * factor, IntQuad),
      __builtin_convertvector(second * factor, IntQuad)};
  CTX2LORA_UNROLL for (int row = 0; row < kRows; ++row) {
    to[row].scale = scales[row], to[row].sum = sums[row];
    to[row].starts[0] = starts[0][row], to[row].starts[1] = starts[1][row];
  }
}

[[maybe_unused]] void quantize_band(const float* x, int64_t x_stride, int64_t rows, int64_t blocks,
                                    Int8Rule rule, Int8Block* to, int64_t stride) {
  for (int64_t block = 0; block < blocks; ++block, x += kBlockColumns, to += stride) {
    rows == 1 ? quantize_block<1>(x, x_stride, rule, to)
              : quantize_block<kBandRows>(x, x_stride, rule, to);
  }
}

// kGroups is the number of the weight's groups in a block of x: one, or two for Q6_K.
template <Form kForm_, bool kHasOffsets_, int kGroups_ = 1>
struct Scheme {
  static constexpr Form kForm = kForm_;
  static constexpr bool kHasOffsets = kHasOffsets_;
  static constexpr int kGroups = kGroups_;
};

// Multiplies kRows rows of x by one group of one block, whose codes `w` are in registers.
template <class S, int kRows, int kVectors, int kQuads, int kPlanes>
CTX2LORA_INLINE void int8_rows(const Bits (&w)[kVectors][kQuads][kPlanes], int group,
                               const Vec* scales, const Vec* offsets, const Int8Block* x,
                               float* totals, int64_t stride) {
  // Sums in int16 have no room for the start, so they get it at the end.
  const auto start = [&](int row)
                         CTX2LORA_INLINED { return S::kHasOffsets ? 0 : x[row].starts[group]; };
  Ints sums[kRows][kVectors][kPlanes] = {};
  CTX2LORA_UNROLL for (int row = 0; row < kRows; ++row) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v][0] +=
        kMultipliesBytes ? start(row) : 0;
  }
  CTX2LORA_UNROLL for (int q = 0; q < kQuads; ++q) {
    CTX2LORA_UNROLL for (int row = 0; row < kRows; ++row) {
      const Bits values = Bits{} + x[row].words[group * kQuads + q];
      CTX2LORA_UNROLL for (int i = 0; i < kVectors * kPlanes; ++i) {
        Ints& sum = sums[row][i / kPlanes][i % kPlanes];
        keep_in_register(sum = add_products(sum, w[i / kPlanes][q][i % kPlanes], values));
      }
    }
  }
  CTX2LORA_UNROLL for (int row = 0; row < kRows; ++row, totals += stride) {
    const Vec x_scale = splat(x[row].scale), x_sum = splat(x[row].sum);
    const int late_start = kMultipliesBytes ? 0 : start(row);
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      Ints whole = widen_sums(sums[row][v][0], 1) + late_start;
      if constexpr (kPlanes == 2) whole += widen_sums(sums[row][v][1], 16);
      const Vec dot = __builtin_convertvector(whole, Vec);
      const Vec total = load(totals + v * kLanes) + dot * (x_scale * scales[v]);
      store(totals + v * kLanes, S::kHasOffsets ? total + x_sum * offsets[v] : total);
    }
  }
}

// Multiplies one group of one block, for kRegisterVectors vectors of outputs and every row of x.
template <class S, int kRegisterVectors>
CTX2LORA_INLINE void int8_group(const uint32_t* const* codes, int group, const Vec* scales,
                                const Vec* offsets, const Int8Block* x, int64_t rows, float* totals,
                                int64_t stride) {
  constexpr int kQuads = kBlockColumns / 4 / S::kGroups;
  constexpr int kPlanes = S::kForm == Form::kInt8 && !kMultipliesBytes ? 2 : 1;
  Bits w[kRegisterVectors][kQuads][kPlanes];
  CTX2LORA_UNROLL for (int v = 0; v < kRegisterVectors; ++v) {
    CTX2LORA_UNROLL for (int q = 0; q < kQuads * kPlanes; ++q) {
      const int at = group * kQuads * kPlanes + q;
      w[v][q / kPlanes][q % kPlanes] =
          S::kForm == Form::kInt8 && kMultipliesBytes
              ? read<Bits>(codes[v] + at * kQuantTileRows)
              : read<Bits>(codes[v] + at / 2 * kQuantTileRows) >> at % 2 * 4 & 0x0f0f0f0f;
    }
  }
  constexpr int kRows = kMultipliesBytes && kLanes == 16 ? kVnniTileRows : 1;
  const Int8Block* const end = x + rows;
  CTX2LORA_NO_UNROLL for (; end - x >= kRows; x += kRows, totals += kRows * stride) {
    int8_rows<S, kRows>(w, group, scales, offsets, x, totals, stride);
  }
  if constexpr (kRows == 1) return;
  CTX2LORA_NO_UNROLL for (; x < end; ++x, totals += stride) {
    int8_rows<S, 1>(w, group, scales, offsets, x, totals, stride);
  }
}

// Multiplies the column blocks [first, end) of kTiles tiles of the weight, which lie `gap` rows
// apart.
template <class S, int kTiles>
void int8_tiles(const QuantGemm& g, int64_t row, int64_t gap, int64_t first, int64_t end) {
  constexpr int kParts = kQuantTileRows / kLanes, kVectors = kTiles * kParts;
  constexpr int kRegisterVectors = kLanes == 16 ? std::min(kTiles, 2) : 1,
                kWords = code_bits(S::kForm);
  const QuantWeight w = g.weight;
  const int64_t rows = g.m, group_blocks = ceil_div(w.group, kBlockColumns);
  const Int8Block* const x = reinterpret_cast<const Int8Block*>(g.x);
  const auto vector_row = [&](int v) { return row + v / kParts * gap + v % kParts * kLanes; };
  alignas(kCacheLine) float totals[kMaxBlockRows][kVectors * kLanes];
  // The totals start from c, so that a row has the same bits however the columns are cut up.
  for (int64_t i = 0; i < rows; ++i) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(totals[i] + v * kLanes, load(g.c + i * g.c_stride + vector_row(v)));
    }
  }
  const uint32_t* codes[kVectors];
  int64_t groups[kVectors];
  CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
    codes[v] = w.codes + tiled_index(vector_row(v), first * kWords, w.words());
    groups[v] = tiled_index(vector_row(v), first * kBlockColumns / w.group, w.groups());
  }
  for (int64_t block = first, left = group_blocks - first % group_blocks; block < end; ++block) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; v += kRegisterVectors) {
      CTX2LORA_UNROLL for (int line = 0; line < kRegisterVectors * kWords; ++line) {
        if (line % kParts != v % kParts) continue;  // a tile's vectors share cache lines
        prefetch_far(codes[v + line / kWords] + line % kWords * kQuantTileRows, kCodeBytesAhead);
      }
      CTX2LORA_UNROLL for (int group = 0; group < S::kGroups; ++group) {
        Vec scales[kRegisterVectors], offsets[kRegisterVectors];
        int64_t at[kRegisterVectors];
        for (int h = 0; h < kRegisterVectors; ++h) at[h] = groups[v + h] + group * kQuantTileRows;
        load_scales_or_offsets<0>(w, at, kScalesAhead, scales);
        if (S::kHasOffsets) load_scales_or_offsets<1>(w, at, kScalesAhead, offsets);
        int8_group<S, kRegisterVectors>(codes + v, group, scales, offsets, x + block * g.x_stride,
                                        rows, totals[0] + v * kLanes, kVectors * kLanes);
      }
    }
    g.factor_prefetcher->advance(rows * kVectors * kLanes * kBlockColumns);
    const bool is_last = --left == 0;
    left = is_last ? group_blocks : left;
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      codes[v] += kWords * kQuantTileRows, groups[v] += is_last * S::kGroups * kQuantTileRows;
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(g.c + i * g.c_stride + vector_row(v), load(totals[i] + v * kLanes));
    }
  }
}

template <class S>
void int8_nk_as(const QuantGemm& g) {
  const int64_t blocks = g.weight.columns / kBlockColumns;
  const int64_t step = ceil_div(blocks, ceil_div(blocks * g.m, kMaxInt8Blocks));
  const int64_t gap = ceil_div(g.n, kQuantTileRows) / kInt8Streams * kQuantTileRows;
  for (int64_t first = 0; first < blocks; first += step) {
    const int64_t end = std::min(first + step, blocks);
    for (int64_t n = 0; n < gap; n += kQuantTileRows) {
      int8_tiles<S, kInt8Streams>(g, n, gap, first, end);
      g.factor_prefetcher->use_arrived();
    }
    for (int64_t n = gap * kInt8Streams; n < g.n; n += kQuantTileRows) {
      int8_tiles<S, 1>(g, n, 0, first, end);
    }
  }
}

void int8_nk(const QuantGemm& g) {
  const QuantWeight& w = g.weight;
  if (w.group < kBlockColumns) return int8_nk_as<Scheme<Form::kInt8, false, 2>>(g);
  if (w.form == Form::kInt4) {
    if (w.has_offsets()) return int8_nk_as<Scheme<Form::kInt4, true>>(g);
    return int8_nk_as<Scheme<Form::kInt4, false>>(g);
  }
  if (w.has_offsets()) return int8_nk_as<Scheme<Form::kInt8, true>>(g);
  int8_nk_as<Scheme<Form::kInt8, false>>(g);
}
