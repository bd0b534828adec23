// Functions of a vector of floats.

// exp(x), within two ulps up to x = 88. Results below the smallest normal float are zero. A
// result that is to be rounded into a Bf16Pair takes a shorter series, which is within 6e-5.
template <class Word = float>
CTX2LORA_INLINE Vec exp_of_negative(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
  constexpr float kTerms[] = {1, 1, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040};
  constexpr int kDegree = std::is_same_v<Word, Bf16Pair> ? 4 : 7;
  Vec series = splat(kTerms[kDegree]);
  CTX2LORA_UNROLL for (int i = kDegree - 1; i >= 0; --i) series = series * r + kTerms[i];
  return x < -87.3f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

CTX2LORA_INLINE Vec exp(Vec x) { return x > 88.37f ? splat(INFINITY) : exp_of_negative(x); }

CTX2LORA_INLINE float sum(Vec v) { return sum_each(v, v, v, v)[0]; }

// A NaN in `a` is passed over.
CTX2LORA_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

// cap * tanh(x / cap)
CTX2LORA_INLINE Vec softcapped(Vec x, float cap) {
  return cap - 2 * cap / (1 + exp(x * (2 / cap)));
}
