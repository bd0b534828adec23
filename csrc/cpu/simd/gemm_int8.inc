// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T, for integer codes and int8 activations.
//
// x is quantised in blocks of kBlockColumns columns (`Int8Block`). The codes stay bytes, for VNNI's
// dot product or AVX2's multiply-add, and each block's integer sum is then scaled in fp32:
//
//   dot = x_scale * sum(x_code * code)
//   c  += scale * dot + offset * sum(x)            with offsets
//   c  += scale * (dot - zero_point * sum(x))      without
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

[[maybe_unused]] void quantize_row(const float* x, int64_t blocks, Int8Block* to, int64_t stride) {
  constexpr int kVectors = kBlockColumns / kLanes;
  constexpr float kShifter = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  for (const float* end = x + blocks * kBlockColumns; x < end; x += kBlockColumns, to += stride) {
    uint32_t largest = 0;  // compared as bits, so that a NaN wins and makes the scale NaN
    for (int i = 0; i < kBlockColumns; ++i) {
      largest = std::max(largest, read<uint32_t>(x + i) & 0x7fffffff);
    }
    const float peak = read<float>(&largest), inverse = peak > 1e-30f ? 127 / peak : 0;
    Vec sums[2] = {};
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec shifted = load(x + v * kLanes) * inverse + kShifter;
      write(to->words + v * kLanes / 4, __builtin_convertvector((Ints)shifted, LaneBytes));
      sums[2 * v / kVectors] += shifted - kShifter;
    }
    const Quad totals =
        sum_each(sums[0], sums[1], sums[0] + sums[1], Vec{}) * (to->scale = peak / 127);
    to->half_sums[0] = totals[0], to->half_sums[1] = totals[1], to->sum = totals[2];
  }
}

// kGroups is the number of the weight's groups in a block of x: one, or two for Q6_K.
template <Form kForm_, bool kHasOffsets_, int kGroups_ = 1>
struct Scheme {
  static constexpr Form kForm = kForm_;
  static constexpr bool kHasOffsets = kHasOffsets_;
  static constexpr int kGroups = kGroups_;
};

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
  CTX2LORA_NO_UNROLL for (const Int8Block* end = x + rows; x < end; ++x, totals += stride) {
    Ints sums[kRegisterVectors][kPlanes] = {};
    CTX2LORA_UNROLL for (int q = 0; q < kQuads; ++q) {
      const Bits values = Bits{} + x->words[group * kQuads + q];
      CTX2LORA_UNROLL for (int i = 0; i < kRegisterVectors * kPlanes; ++i) {
        Ints& sum = sums[i / kPlanes][i % kPlanes];
        sum = add_products(sum, w[i / kPlanes][q][i % kPlanes], values);
        keep_in_register(sum);
      }
    }
    const Vec scale = splat(x->scale), sum = splat(S::kGroups == 1 ? x->sum : x->half_sums[group]);
    CTX2LORA_UNROLL for (int v = 0; v < kRegisterVectors; ++v) {
      Ints whole = widen_sums(sums[v][0], 1);
      if constexpr (kPlanes == 2) whole += widen_sums(sums[v][1], 16);
      const Vec dot = __builtin_convertvector(whole, Vec) * scale;
      const Vec total = load(totals + v * kLanes);
      store(totals + v * kLanes, S::kHasOffsets
                                     ? total + dot * scales[v] + sum * offsets[v]
                                     : total + (dot - zero_point(S::kForm) * sum) * scales[v]);
    }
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
  const auto vector_row = [&](int v) { return row + v / kParts * gap + v % kParts * kLanes; };
  alignas(kCacheLine) float totals[kMaxBlockRows][kVectors * kLanes];
  std::fill_n(totals[0], rows * kVectors * kLanes, 0.0f);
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
        CTX2LORA_UNROLL for (int h = 0; h < kRegisterVectors; ++h) {
          scales[h] = load_scale_or_offset<0>(w, groups[v + h] + group * kQuantTileRows);
          offsets[h] = S::kHasOffsets ? load_scale_or_offset<1>(w, groups[v + h]) : Vec{};
        }
        int8_group<S, kRegisterVectors>(codes + v, group, scales, offsets, g.x_int8 + block * rows,
                                        rows, totals[0] + v * kLanes, kVectors * kLanes);
      }
    }
    if (rows >= kMinPrefetchingRows) g.factor_prefetcher->step();
    const bool is_last = --left == 0;
    left = is_last ? group_blocks : left;
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      codes[v] += kWords * kQuantTileRows, groups[v] += is_last * S::kGroups * kQuantTileRows;
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* c = g.c + i * g.c_stride + vector_row(v);
      store(c, load(c) + load(totals[i] + v * kLanes));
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
