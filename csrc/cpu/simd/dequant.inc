// Decodes a quantised weight's codes, scales and offsets into floats, in registers. A vector holds
// the same column of kLanes rows; runtime/quant_weight.h has the layout.

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntQuad __attribute__((vector_size(16)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));

// Prefetches into the L2 cache, which keeps more misses in flight than the L1 does. On a Zen, that
// is a third faster.
CTX2LORA_INLINE void prefetch_far(const void* address, int64_t bytes_ahead) {
  prefetch_line(reinterpret_cast<uintptr_t>(address) + bytes_ahead);
}

// The index of element [row, index] in a tiled array that has `count` words, scales or offsets for
// each row. The same element of the next rows of the tile follows it.
CTX2LORA_INLINE int64_t tiled_index(int64_t row, int64_t index, int64_t count) {
  return (row / kQuantTileRows * count + index) * kQuantTileRows + row % kQuantTileRows;
}

CTX2LORA_INLINE Vec load(const int8_t* from) {
#if defined(CTX2LORA_AVX512)
  return __builtin_convertvector((Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)),
                                 Vec);
#elif defined(CTX2LORA_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  return __builtin_convertvector(read<LaneBytes>(from), Vec);
#endif
}

// Loads kCount vectors of scales (kWhich = 0) or offsets (1) from the tiled indices `at`, and
// prefetches those that lie `ahead` of them.
template <int kWhich, int kCount>
CTX2LORA_INLINE void load_scales_or_offsets(const QuantWeight& w, const int64_t* at, int64_t ahead,
                                            Vec (&to)[kCount]) {
  const auto load_from = [&]<class T>(const T* values) CTX2LORA_INLINED {
    CTX2LORA_UNROLL for (int i = 0; i < kCount; ++i) {
      prefetch_far(values + at[i], ahead * sizeof(T));
      to[i] = load(values + at[i]);
    }
  };
  if (!w.units) {
    const auto [address, dtype] = kWhich ? w.offsets : w.scales;
    if (dtype == Dtype::kFloat16) return load_from(static_cast<const Float16*>(address));
    if (dtype == Dtype::kBFloat16) return load_from(static_cast<const BFloat16*>(address));
    return load_from(static_cast<const float*>(address));
  }
  load_from(kWhich ? w.int8_offsets : w.int8_scales);
  CTX2LORA_UNROLL for (int i = 0; i < kCount; ++i) {
    const uint64_t index = at[i], super_block = index / kQuantTileRows >> w.unit_shift;
    const uint16_t* units =
        w.units + (2 * super_block + kWhich) * kQuantTileRows + index % kQuantTileRows;
    if (kWhich == 0) prefetch_far(units, 2 * sizeof(*units) * ahead >> w.unit_shift);
    to[i] *= load(reinterpret_cast<const Float16*>(units));
  }
}

// A weight is `value * scale + offset`. An integer form's value always has its zero point
// subtracted, so this adds it back to the stored offsets.
template <int kCount>
CTX2LORA_INLINE void load_offsets(const QuantWeight& w, const int64_t* at, int64_t ahead,
                                  const Vec (&scales)[kCount], Vec (&to)[kCount]) {
  Vec stored[kCount];
  load_scales_or_offsets<1>(w, at, ahead, stored);
  CTX2LORA_UNROLL for (int i = 0; i < kCount; ++i) {
    to[i] = stored[i] + float(zero_point(w.form)) * scales[i];
  }
}

// Gives the values of the codes in a word.
template <Form kForm>
class Dequantizer {
 public:
  static constexpr int kPerWord = 32 / code_bits(kForm), kRest = 32 - code_bits(kForm);
  // Processors with narrow vectors have few shift units. There an integer code is left in the high
  // bits of its lane, which saves a shift, and the scale is divided to make up for that.
  static constexpr bool kKeepsHighBits = zero_point(kForm) != 0 && kLanes < 16;
  static constexpr float kScaleFactor = kKeepsHighBits ? 1.0f / (1 << kRest) : 1;

  CTX2LORA_INLINE explicit Dequantizer(const QuantWeight& w) {
    if constexpr (code_bits(kForm) == 4) {
      float table[16];
      for (int i = 0; i < 16; ++i) table[i] = kForm == Form::kTable4 ? w.table[i] : i - 8;
      std::memcpy(table_, table, sizeof(table));
    }
  }

  // The scale and the offset that go with `value`.
  static CTX2LORA_INLINE void load_group(const QuantWeight& w, int64_t at, Vec& scale,
                                         Vec& offset) {
    Vec scales[1], offsets[1] = {};
    load_scales_or_offsets<0>(w, &at, kScalesAhead, scales);
    if (w.has_offsets()) load_offsets(w, &at, kScalesAhead, scales, offsets);
    scale = scales[0] * kScaleFactor, offset = offsets[0];
  }

  CTX2LORA_INLINE Vec value(Bits words, int column) const {
    const Bits low = words >> code_shift(kForm, column);
    if constexpr (kForm == Form::kFloat8) {
      // A subnormal code that is decoded as a normal one comes out too large. For exactly those
      // codes, `subnormal` is the smaller of the two.
      const Vec normal = (Vec)(((low & 0x7f) << 20) + ((127 - 7) << 23));
      const Vec subnormal = 2 * normal - 0x1p-6f;
      return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (low << 24 & 0x80000000));
    } else if constexpr (kForm == Form::kInt8 || kKeepsHighBits) {
      const Bits negated_tops = words ^ (kForm == Form::kInt8 ? 0x80808080 : 0x88888888);
      const Ints top = (Ints)(negated_tops << (kRest - code_shift(kForm, column)));
      return __builtin_convertvector(kKeepsHighBits ? top & -(1 << kRest) : top >> kRest, Vec);
    } else {
      return look_up(low);
    }
  }

 private:
  // Indexes the table with the low four bits of each lane.
  CTX2LORA_INLINE Vec look_up(Bits codes) const {
#if defined(CTX2LORA_AVX512)
    return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, table_[0]);
#elif defined(CTX2LORA_AVX2)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table_[0], (__m256i)codes),
                            _mm256_permutevar8x32_ps(table_[1], (__m256i)codes),
                            (Vec)(codes << 28));
#else
    Vec values;
    for (int i = 0; i < kLanes; ++i) values[i] = table_[codes[i] % 16 / kLanes][codes[i] % kLanes];
    return values;
#endif
  }

  Vec table_[16 / kLanes];
};

// Dequantises columns [first, end) of kLanes rows, and hands them to `use`, kColumns at a time.
// With `bytes_ahead`, it prefetches the codes that lie so far ahead.
template <int kColumns, Form kForm, class Use>
CTX2LORA_INLINE void dequantize_columns(const QuantWeight& w, const Dequantizer<kForm>& dequantizer,
                                        int64_t row, int64_t first, int64_t end, const Use& use,
                                        int64_t bytes_ahead = 0) {
  constexpr int kPerWord = Dequantizer<kForm>::kPerWord;
  const uint32_t* codes = w.codes + tiled_index(row, first / kPerWord, w.words());
  for (int64_t k = first, group = first / w.group; k < end; ++group) {
    Vec scale, offset;
    dequantizer.load_group(w, tiled_index(row, group, w.groups()), scale, offset);
    for (const int64_t stop = std::min((group + 1) * w.group, end); k < stop; k += kPerWord) {
      const Bits code_words = read<Bits>(codes);
      if (bytes_ahead) prefetch_far(codes, bytes_ahead);
      CTX2LORA_UNROLL for (int column = 0; column < kPerWord; column += kColumns) {
        Vec values[kColumns];
        CTX2LORA_UNROLL for (int i = 0; i < kColumns; ++i) {
          values[i] = dequantizer.value(code_words, column + i) * scale + offset;
        }
        use(values);
      }
      codes += kQuantTileRows;
    }
  }
}

// Calls `work` with the form as a compile-time constant.
template <class Work>
CTX2LORA_INLINE void with_form(Form form, const Work& work) {
  if (form == Form::kInt4) return work(std::integral_constant<Form, Form::kInt4>{});
  if (form == Form::kTable4) return work(std::integral_constant<Form, Form::kTable4>{});
  if (form == Form::kInt8) return work(std::integral_constant<Form, Form::kInt8>{});
  work(std::integral_constant<Form, Form::kFloat8>{});
}
