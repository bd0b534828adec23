// Products of bf16 values that are never widened: one instruction multiplies two neighbours along k
// and adds both to an fp32 sum.

void paired_nk(const Gemm& gemm) {
  Gemm g = gemm;
  g.k /= 2, g.weight.stride /= 2;
  const Pair* w = static_cast<const Pair*>(g.weight.data.address);
  if (g.m >= kTileRows) return stream_nk<kTileRows, kTileVectors>(g, w);
  stream_nk<4, 4>(g, w);
}

void paired_kn(const Gemm& g) {
  gemm_by_panels<false, Pair>(g, static_cast<const BFloat16*>(g.weight.data.address));
}
