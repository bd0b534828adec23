// c[m, n] += x[m, k] times a weight [n, k] or [k, n], with x and the weight in bf16 and c in fp32.
//
// Widening bf16 to fp32 halves the values in a vector. AVX512-BF16 avoids that with a dot product
// of "pairs": two values that are neighbours along k, in one 32-bit lane.
//
//   x:        | x0 x1 | x2 x3 | ...
//   weight:   | w0 w1 | w2 w3 | ...
//   sums:     lane 0 += x0 * w0 + x1 * w1,   lane 1 += x2 * w2 + x3 * w3,   ...
//
// A bf16 matrix [rows, k] already is a matrix of pairs [rows, k / 2], so the loops of gemm_f32.inc
// serve unchanged. Only a weight [k, n] needs panels, in which two of its rows are zipped together.

void bf16_dot_nk(const Gemm& gemm) {
  Gemm g = gemm;
  g.k /= 2, g.weight.stride /= 2;
  const Bf16Pair* w = static_cast<const Bf16Pair*>(g.weight.data.address);
  if (g.m >= kTileRows) return stream_nk<kTileRows, kTileVectors>(g, w);
  stream_nk<4, 4, false>(g, w);
}

void bf16_dot_kn(const Gemm& g) {
  gemm_by_panels<false, Bf16Pair>(g, static_cast<const BFloat16*>(g.weight.data.address));
}
