// Products of bf16 values that are never widened: one instruction multiplies two neighbours along k
// and adds both to an fp32 sum.

void bf16_dot_nk(const Gemm& gemm) {
  Gemm g = gemm;
  g.k /= 2, g.weight.stride /= 2;
  const Bf16Pair* w = static_cast<const Bf16Pair*>(g.weight.data.address);
  if (g.m >= kTileRows) return stream_nk<kTileRows, kTileVectors>(g, w);
  stream_nk<4, 4>(g, w);
}

void bf16_dot_kn(const Gemm& g) {
  gemm_by_panels<false, Bf16Pair>(g, static_cast<const BFloat16*>(g.weight.data.address));
}
