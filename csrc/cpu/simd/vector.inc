// `Vec`, a SIMD vector of kLanes floats, with loads that widen from bf16 and fp16, stores that
// round to them, and shuffles. Arithmetic uses the compiler's vector extension. Intrinsics appear
// only where that has no good translation. A "word" is 32 bits, and a "quad" is four of them.

constexpr int kLanes = CTX2LORA_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
// Two bf16 values that are neighbours along a dot product, in one word. See bf16_dot.inc.
enum class Bf16Pair : uint32_t {};

template <class Word>
constexpr int kValuesIn = std::is_same_v<Word, Bf16Pair> ? 2 : 1;

template <class V>
CTX2LORA_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
CTX2LORA_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// Prefetching cannot fault, so the address may lie past the end of the memory.
CTX2LORA_INLINE void prefetch(const void* address, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead));
}

CTX2LORA_INLINE Vec splat(float value) { return value - Vec{}; }

// Unlike `splat`, this does no arithmetic on the value, so it also works for a Bf16Pair.
CTX2LORA_INLINE Vec broadcast(const float* from) { return (Vec)(Bits{} + read<uint32_t>(from)); }

// sum + x * w. T is the type that w was loaded from; for Bf16Pair, each lane adds two products.
template <class T>
CTX2LORA_INLINE Vec multiply_add(Vec sum, Vec x, Vec w) {
#if defined(CTX2LORA_AVX512_BF16)
  if constexpr (std::is_same_v<T, Bf16Pair>) return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
#endif
  return sum + x * w;
}

// A vector of Words from one vector of floats, or for Bf16Pair from two, which it rounds.
template <class Word>
CTX2LORA_INLINE Vec to_words(const Vec* values) {
#if defined(CTX2LORA_AVX512_BF16)
  if constexpr (std::is_same_v<Word, Bf16Pair>) {
    const Bits zip =
        Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    const auto halves = _mm512_cvtne2ps_pbh(values[1], values[0]);
    return (Vec)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)halves);
  }
#endif
  return values[0];
}

// A barrier for the optimiser. In a loop that uses every register, GCC would otherwise reorder the
// steps and reload their operands.
template <class V>
CTX2LORA_INLINE void keep_in_register([[maybe_unused]] V& value) {
#if defined(CTX2LORA_AVX2) || defined(CTX2LORA_AVX512)
  V copy = value;  // an array element that an asm refers to could be left in memory
  asm volatile("" : "+v"(copy));
  value = copy;
#endif
}

CTX2LORA_INLINE Bits load_halves(const void* from) {
#if defined(CTX2LORA_AVX512)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from));
#elif defined(CTX2LORA_AVX2)
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<HalfBits>(from), Bits);
#endif
}

CTX2LORA_INLINE void store_halves(void* to, Bits bits) {
  write(to, __builtin_convertvector(bits, HalfBits));
}

CTX2LORA_INLINE Vec load(const float* from) { return read<Vec>(from); }

CTX2LORA_INLINE Vec load(const Bf16Pair* from) { return read<Vec>(from); }

CTX2LORA_INLINE Vec load(const BFloat16* from) {
#if defined(CTX2LORA_AVX2)
  // The load fills both 128-bit halves, so one byte shuffle replaces a zero-extension and a shift.
  const Bits byte_indices = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)),
                                  (__m256i)byte_indices);
#else
  return (Vec)(load_halves(from) << 16);
#endif
}

CTX2LORA_INLINE Vec load(const Float16* from) {
#if defined(CTX2LORA_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(CTX2LORA_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Bits half = load_halves(from);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are.
  const Bits subnormal = (Bits)((Vec)((Bits)splat(0.5f) + magnitude) - 0.5f);
  const Bits finite = magnitude < 0x0400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

CTX2LORA_INLINE void store(float* to, Vec value) { write(to, value); }

// Drops the low `kDropped` bits, rounding to nearest and ties to even.
template <int kDropped>
CTX2LORA_INLINE Bits round_off(Bits bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
}

CTX2LORA_INLINE void store(BFloat16* to, Vec value) {
  store_halves(to, value == value ? round_off<16>((Bits)value) : Bits{} + 0x7fc0);
}

CTX2LORA_INLINE void store(Float16* to, Vec value) {
#if defined(CTX2LORA_AVX512)
  write(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CTX2LORA_AVX2)
  write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec magnitude = (Vec)((Bits)value & 0x7fffffff);
  const Bits normal = round_off<13>((Bits)magnitude - ((127 - 15) << 23));
  const Bits subnormal = (Bits)(magnitude + 0.5f) - (Bits)splat(0.5f);
  const Bits finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Bits special = value == value ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  store_halves(to, (magnitude < 0x1p16f ? finite : special) | ((Bits)value >> 16 & 0x8000));
#endif
}

// Loads `count` < kLanes elements and zeros, touching no memory after them.
template <class T>
CTX2LORA_INLINE Vec load_first(const T* from, int64_t count) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
CTX2LORA_INLINE Vec load_up_to(const T* from, int64_t count) {
  return count >= kLanes ? load(from) : load_first(from, count);
}

template <class T>
CTX2LORA_INLINE void store_first(T* to, Vec value, int64_t count) {
  T padded[kLanes];
  store(padded, value);
  std::memcpy(to, padded, count * sizeof(T));
}

// With kPrefetches it reads ahead, which in a matrix reaches into the next rows.
template <bool kPrefetches = false, class T>
CTX2LORA_INLINE void widen_as(const T* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    if (kPrefetches) prefetch(from + i, kRowBytesAhead);
    store(to + i, load(from + i));
  }
  for (; i < round_up(count, kMaxLanes); i += kLanes) {
    store(to + i, i < count ? load_first(from + i, count - i) : Vec{});
  }
}

// Loads one half of 2 * kLanes elements. For bf16, half 0 is the even elements and half 1 the odd
// ones, because each then takes a single shift or mask. Other dtypes come in their order.
template <class T>
CTX2LORA_INLINE Vec load_half(const T* from, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return (Vec)(half == 0 ? read<Bits>(from) << 16 : read<Bits>(from) & 0xffff0000);
  } else {
    return load(from + half * kLanes);
  }
}

// The sum of the vector's quads.
CTX2LORA_INLINE Quad fold(Vec v) {
#if CTX2LORA_LANES == 16
  return (__builtin_shufflevector(v, v, 0, 1, 2, 3) + __builtin_shufflevector(v, v, 4, 5, 6, 7)) +
         (__builtin_shufflevector(v, v, 8, 9, 10, 11) +
          __builtin_shufflevector(v, v, 12, 13, 14, 15));
#elif CTX2LORA_LANES == 8
  return __builtin_shufflevector(v, v, 0, 1, 2, 3) + __builtin_shufflevector(v, v, 4, 5, 6, 7);
#else
  return v;
#endif
}

// Loads sixteen bytes from each of the rows 0, 4, 8, ... of a matrix, side by side.
template <class T>
CTX2LORA_INLINE Vec gather_quads(const T* from, [[maybe_unused]] int64_t stride) {
#if defined(CTX2LORA_AVX2)
  return _mm256_set_m128(read<Quad>(from + 4 * stride), read<Quad>(from));
#elif defined(CTX2LORA_AVX512)
  Vec quads = _mm512_zextps128_ps512(read<Quad>(from));
  quads = _mm512_insertf32x4(quads, read<Quad>(from + 4 * stride), 1);
  quads = _mm512_insertf32x4(quads, read<Quad>(from + 8 * stride), 2);
  return _mm512_insertf32x4(quads, read<Quad>(from + 12 * stride), 3);
#else
  Quad quads[kLanes / 4];
  for (int i = 0; i < kLanes / 4; ++i) quads[i] = read<Quad>(from + 4 * i * stride);
  return read<Vec>(quads);
#endif
}

// The same shuffle in every quad. Indices 0 to 3 choose from `a`, and 4 to 7 from `b`.
template <int kI, int kJ, int kK, int kL>
CTX2LORA_INLINE Vec shuffle_quads(Vec a, Vec b) {
#define CTX2LORA_LANE(index, quad) (4 * quad + index % 4 + index / 4 * kLanes)
#define CTX2LORA_QUAD(q) \
  CTX2LORA_LANE(kI, q), CTX2LORA_LANE(kJ, q), CTX2LORA_LANE(kK, q), CTX2LORA_LANE(kL, q)
#if CTX2LORA_LANES == 16
  return __builtin_shufflevector(a, b, CTX2LORA_QUAD(0), CTX2LORA_QUAD(1), CTX2LORA_QUAD(2),
                                 CTX2LORA_QUAD(3));
#elif CTX2LORA_LANES == 8
  return __builtin_shufflevector(a, b, CTX2LORA_QUAD(0), CTX2LORA_QUAD(1));
#else
  return __builtin_shufflevector(a, b, CTX2LORA_QUAD(0));
#endif
}

// The even (0) or the odd (1) lanes of `a` and then of `b`.
template <int kFirst>
CTX2LORA_INLINE Vec every_other(Vec a, Vec b) {
#define CTX2LORA_FOUR(i) kFirst + i, kFirst + i + 2, kFirst + i + 4, kFirst + i + 6
#if CTX2LORA_LANES == 16
  return __builtin_shufflevector(a, b, CTX2LORA_FOUR(0), CTX2LORA_FOUR(8), CTX2LORA_FOUR(16),
                                 CTX2LORA_FOUR(24));
#elif CTX2LORA_LANES == 8
  return __builtin_shufflevector(a, b, CTX2LORA_FOUR(0), CTX2LORA_FOUR(8));
#else
  return __builtin_shufflevector(a, b, CTX2LORA_FOUR(0));
#endif
}

CTX2LORA_INLINE Vec add_neighbours(Vec a, Vec b) {
  return shuffle_quads<0, 2, 4, 6>(a, b) + shuffle_quads<1, 3, 5, 7>(a, b);
}

// The sum of the lanes of each of four vectors.
CTX2LORA_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  return fold(add_neighbours(add_neighbours(a, b), add_neighbours(c, d)));
}

// Reads sixteen bytes of kLanes rows. words[i] gets the i-th 32-bit word of every row.
template <class T>
CTX2LORA_INLINE void load_transposed(const T* from, int64_t stride, Vec (&words)[4]) {
  const Vec r0 = gather_quads(from, stride), r1 = gather_quads(from + stride, stride);
  const Vec r2 = gather_quads(from + 2 * stride, stride);
  const Vec r3 = gather_quads(from + 3 * stride, stride);
  const Vec low01 = shuffle_quads<0, 1, 4, 5>(r0, r1), high01 = shuffle_quads<2, 3, 6, 7>(r0, r1);
  const Vec low23 = shuffle_quads<0, 1, 4, 5>(r2, r3), high23 = shuffle_quads<2, 3, 6, 7>(r2, r3);
  words[0] = shuffle_quads<0, 2, 4, 6>(low01, low23);
  words[1] = shuffle_quads<1, 3, 5, 7>(low01, low23);
  words[2] = shuffle_quads<0, 2, 4, 6>(high01, high23);
  words[3] = shuffle_quads<1, 3, 5, 7>(high01, high23);
}

// Widens the element that lies in the low (0) or high (1) half of each word.
template <class T>
CTX2LORA_INLINE Vec widen_word(Vec words, [[maybe_unused]] int half) {
  if constexpr (std::is_same_v<T, float>) {
    return words;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return (Vec)(half == 0 ? (Bits)words << 16 : (Bits)words & 0xffff0000);
  } else {
    Float16 halves[kLanes];
    store_halves(halves, half == 0 ? (Bits)words : (Bits)words >> 16);
    return load(halves);
  }
}
