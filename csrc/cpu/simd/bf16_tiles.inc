// The layout of x for products that broadcast the weight: gemm_bf16_dot.inc and gemm_amx.inc.
//
// They need the same pair of 16 rows in one vector, so x is cut into tiles of 16 rows by 16 pairs,
// and each tile is transposed:
//
//   vector 0:    | row 0: x0 x1   | row 1: x0 x1   | ... | row 15: x0 x1   |
//   ...
//   vector 15:   | row 0: x30 x31 | row 1: x30 x31 | ... | row 15: x30 x31 |
//
// x is then [ceil(m / 16), ceil(k / 32), 16 pairs, 16 rows], padded with zeros. A "step" along k is
// one tile.

constexpr int kSide = kBf16TileRows, kStepValues = 2 * kSide;

// The size that cuts `total` into the fewest equal parts of at most `most`, rounded up to whole
// steps.
CTX2LORA_INLINE int64_t balanced_depth(int64_t total, int64_t most) {
  return balanced_part(total, most, kStepValues);
}

// Loads up to kStepValues bf16 values, and zeros after the first `count`.
CTX2LORA_INLINE Vec load_values(Pointer from, int64_t count) {
  const __mmask32 mask = count >= kStepValues ? ~0u : (1u << count) - 1;
  return (Vec)_mm512_maskz_loadu_epi16(mask, from.address);
}

void transpose_rows(const Pointer* rows, int64_t count, int64_t k, float* to) {
  for (int64_t first = 0; first < count; first += kSide) {
    for (int64_t at = 0; at < k; at += kStepValues, to += kSide * kLanes) {
      Vec words[kSide] = {};
      for (int64_t i = 0; i < std::min<int64_t>(kSide, count - first); ++i) {
        words[i] = load_values(rows[first + i] + at, k - at);
      }
      for (int word = 0; word < kSide; word += 4) {
        Vec columns[4];
        load_transposed(reinterpret_cast<const float*>(words) + word, kSide, columns);
        CTX2LORA_UNROLL for (int i = 0; i < 4; ++i) store(to + (word + i) * kLanes, columns[i]);
      }
    }
  }
}

// Adds the first `rows` rows of a 16 x 16 tile of sums to c.
template <bool kIsTransposed>
CTX2LORA_INLINE void add_to_rows(const Vec* tile, int64_t rows, float* c, int64_t stride) {
  for (int64_t row = 0; row < rows; row += 4) {
    Vec sums[4] = {tile[row], tile[row + 1], tile[row + 2], tile[row + 3]};
    if (kIsTransposed) load_transposed(reinterpret_cast<const float*>(tile) + row, kSide, sums);
    CTX2LORA_UNROLL for (int i = 0; i < 4; ++i, c += stride) {
      if (row + i < rows) store(c, load(c) + sums[i]);
    }
  }
}
