// The layout of x for products that broadcast the weight: gemm_bf16_dot.inc and gemm_amx.inc.
//
// They need the same pair of 16 rows in one vector, so x is cut into tiles of 16 rows by 16 pairs,
// and each tile is transposed:
//
//   vector 0:    | row 0: x0 x1   | row 1: x0 x1   | ... | row 15: x0 x1   |
//   ...
//   vector 15:   | row 0: x30 x31 | row 1: x30 x31 | ... | row 15: x30 x31 |
//
// x is then [ceil(m / 16), ceil(k / 32), 16 pairs, 16 rows], and k is padded with zeros. A "step"
// along k is one tile.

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

// Alternates the lanes of the low (0) or the high (1) halves of `a` and `b`.
template <int kHalf>
CTX2LORA_INLINE Vec zip(Vec a, Vec b) {
#define CTX2LORA_TWO(i) 8 * kHalf + i, 8 * kHalf + i + kLanes
  return __builtin_shufflevector(a, b, CTX2LORA_TWO(0), CTX2LORA_TWO(1), CTX2LORA_TWO(2),
                                 CTX2LORA_TWO(3), CTX2LORA_TWO(4), CTX2LORA_TWO(5), CTX2LORA_TWO(6),
                                 CTX2LORA_TWO(7));
}

// Each of the four rounds zips row i with row i + 8.
CTX2LORA_INLINE void transpose_tile(Vec (&tile)[kSide]) {
  CTX2LORA_UNROLL for (int round = 0; round < 4; ++round) {
    Vec zipped[kSide];
    CTX2LORA_UNROLL for (int i = 0; i < kSide / 2; ++i) {
      zipped[2 * i] = zip<0>(tile[i], tile[i + kSide / 2]);
      zipped[2 * i + 1] = zip<1>(tile[i], tile[i + kSide / 2]);
    }
    CTX2LORA_UNROLL for (int i = 0; i < kSide; ++i) tile[i] = zipped[i];
  }
}

// Another core has often just written x, so each tile prefetches a later one.
void transpose_rows(const Pointer* rows, int64_t count, int64_t k, float* to) {
  for (int64_t first = 0; first < count; first += kSide) {
    // A missing row repeats the last one, and its sums are not used.
    const auto row = [&](int64_t i) {
      return static_cast<const BFloat16*>(rows[std::min(first + i, count - 1)].address);
    };
    const BFloat16 *from[kSide], *next[kSide];
    for (int i = 0; i < kSide; ++i) from[i] = row(i), next[i] = row(i + kSide);
    const int64_t ahead = kTransposeStepsAhead * kStepValues;
    for (int64_t at = 0; at < k; at += kStepValues, to += kSide * kLanes) {
      Vec tile[kSide];
      const BFloat16* const* later = at + ahead < k ? from : next;
      const int64_t later_at = at + ahead < k ? at + ahead : at + ahead - k;
      CTX2LORA_UNROLL for (int i = 0; i < kSide; ++i) {
        prefetch(later[i], later_at * sizeof(BFloat16));
        tile[i] = load_values({const_cast<BFloat16*>(from[i] + at)}, k - at);
      }
      transpose_tile(tile);
      CTX2LORA_UNROLL for (int i = 0; i < kSide; ++i) store(to + i * kLanes, tile[i]);
    }
  }
}

// Copies `count` rows from row `first` on into tiles of their own, with `stride` pairs in a row. It
// takes one shuffle for each vector, where transposing those rows again would take four.
void slice_tiles(const float* tiles, int64_t stride, int64_t first, int64_t count, float* to) {
  const int64_t lane = first % kSide, tile_floats = kSide * stride;
  const __m512i lanes =
      _mm512_add_epi32(_mm512_set1_epi32(lane),
                       _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
  const float* low = tiles + first / kSide * tile_floats;
  for (int64_t left = count; left > 0; left -= kSide, low += tile_floats, to += tile_floats) {
    // The next tile may not exist, so it is read only if it holds some of the rows.
    const float* high = lane + left > kSide ? low + tile_floats : low;
    for (int64_t at = 0; at < tile_floats; at += kLanes) {
      store(to + at,
            (Vec)_mm512_permutex2var_ps((__m512)load(low + at), lanes, (__m512)load(high + at)));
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
