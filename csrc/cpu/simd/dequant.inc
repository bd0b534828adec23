// Decodes a quantised weight's codes, scales and offsets into floats, in registers. A vector holds
// the same column of kLanes rows; runtime/quant_weight.h has the layout.

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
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

CTX2LORA_INLINE Vec load_any(Pointer from, int64_t at) {
  if (from.dtype == Dtype::kFloat16) return load(static_cast<const Float16*>(from.address) + at);
  if (from.dtype == Dtype::kBFloat16) return load(static_cast<const BFloat16*>(from.address) + at);
  return load(static_cast<const float*>(from.address) + at);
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

// Loads kLanes scales (kWhich = 0) or offsets (1) from the tiled index `at`, and prefetches those
// of later groups.
template <int kWhich>
CTX2LORA_INLINE Vec load_scale_or_offset(const QuantWeight& w, int64_t at) {
  if (!w.units) {
    const Pointer floats = kWhich ? w.offsets : w.scales;
    prefetch_far((floats + at).address, kScaleBytesAhead);
    return load_any(floats, at);
  }
  const uint64_t index = at, super_block = index / kQuantTileRows >> w.unit_shift;
  const uint16_t* units =
      w.units + (2 * super_block + kWhich) * kQuantTileRows + index % kQuantTileRows;
  const int8_t* multiples = (kWhich ? w.int8_offsets : w.int8_scales) + at;
  prefetch_far(multiples, kScaleBytesAhead), prefetch_far(units, kScaleBytesAhead / 2);
  return load(multiples) * load(reinterpret_cast<const Float16*>(units));
}

constexpr float zero_point(Form form) {
  return form == Form::kInt4 ? 8 : form == Form::kInt8 ? 128 : 0;
}

// A weight is `value(words, column) * scale + offset`. `value` always subtracts an integer form's
// zero point, so `load_group` adds it back to the offset of a weight that has offsets.
template <Form kForm>
class Dequantizer {
 public:
  static constexpr int kPerWord = 32 / code_bits(kForm), kRest = 32 - code_bits(kForm);
  // Processors with narrow vectors have few shift units. There an integer code is left in the high
  // bits of its lane, which saves a shift, and the scale is divided to make up for that.
  static constexpr bool kKeepsHighBits = zero_point(kForm) != 0 && kLanes < 16;

  CTX2LORA_INLINE explicit Dequantizer(const QuantWeight& w) {
    if constexpr (code_bits(kForm) == 4) {
      float table[16];
      for (int i = 0; i < 16; ++i) table[i] = kForm == Form::kTable4 ? w.table[i] : i - 8;
      std::memcpy(table_, table, sizeof(table));
    }
  }

  static CTX2LORA_INLINE void load_group(const QuantWeight& w, int64_t at, Vec& scale,
                                         Vec& offset) {
    scale = load_scale_or_offset<0>(w, at);
    offset = w.has_offsets() ? load_scale_or_offset<1>(w, at) + zero_point(kForm) * scale : Vec{};
    if constexpr (kKeepsHighBits) scale *= 1.0f / (1 << kRest);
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

#define CTX2LORA_FOR_FORM(form, function)            \
  (form == Form::kInt4     ? function<Form::kInt4>   \
   : form == Form::kTable4 ? function<Form::kTable4> \
   : form == Form::kInt8   ? function<Form::kInt8>   \
                           : function<Form::kFloat8>)
