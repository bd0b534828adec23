// c[m, n] += x[m, k] times a weight, on AMX, in blocks of 32 rows by 32 outputs. x is bf16, the
// sums are fp32, and values below 1e-38 count as zero. The weight is bf16 [n, k] (`amx_nk`), bf16
// [k, n] (`amx_kn`), or quantised (`amx_quant_nk`).

// Prefetches the next region of a bf16 weight, spread over `steps` calls, and then the LoRA
// factors. It cuts the region into kAmxStreams streams, because a single stream gets only two
// thirds of the memory's bandwidth.
class Lookahead {
 public:
  CTX2LORA_INLINE Lookahead(Region next, int64_t steps, Prefetcher* factor_prefetcher)
      : stream_{next.matrix, ceil_div(next.rows, kAmxStreams), next.columns},
        gap_(stream_.rows * next.matrix.stride * sizeof(BFloat16)),
        lines_(ceil_div(stream_.rows * ceil_div(next.columns, kStepValues), steps)),
        next_(&stream_, 1),
        factor_prefetcher_(factor_prefetcher) {}

  CTX2LORA_INLINE void operator()() {
    const Lines lines = next_.take(lines_);
    for (uintptr_t line = lines.first; line < lines.end; line += kCacheLine) {
      CTX2LORA_UNROLL for (int i = 0; i < kAmxStreams; ++i) prefetch_line(line + i * gap_);
    }
    if (lines.first != lines.end || !factor_prefetcher_) return;
    for (int i = 0; i < kAmxFactorLines && factor_prefetcher_->step();) ++i;
  }

 private:
  Region stream_;
  int64_t gap_, lines_;
  Prefetcher next_, *factor_prefetcher_;
};

// Adds the products of inputs [from, to) to the kBlockSide outputs from `n` on. `weight_tiles`
// returns the tiles of kSide outputs for a range of inputs, and may write them into the panel that
// it is given.
template <bool kWeightIsLeft, class G, class TilesOf>
CTX2LORA_INLINE void add_outputs(const G& g, int64_t n, int64_t from, int64_t to,
                                 const TilesOf& weight_tiles, Lookahead& lookahead) {
  Vec panels[2][kAmxPanelDepth / 2];
  BlockSums sums[kMaxBlockRows / kBlockSide];
  const int halves = g.n - n > kSide ? 2 : 1;
  for (int64_t k = from, depth = balanced_depth(to - from, kAmxPanelDepth); k < to; k += depth) {
    const int64_t end = std::min(k + depth, to), steps = ceil_div(end - k, kStepValues);
    const Tiles first = weight_tiles(n, k, end, panels[0], lookahead);
    const Tiles weight[] = {
        first, halves == 2 ? weight_tiles(n + kSide, k, end, panels[1], lookahead) : first};
    const auto x_from = [&](int64_t m) CTX2LORA_INLINED {
      const float* rows = g.x + m * g.x_stride;
      return kWeightIsLeft ? Tiles{rows + k / 2 * kSide}
                           : Tiles{rows + k / 2, 4 * g.x_stride, kCacheLine};
    };
    for (int64_t m = 0; m < g.m; m += kBlockSide) {
      BlockSums& block_sums = sums[m / kBlockSide];
      if (g.m - m > kSide) {
        add_block<kWeightIsLeft, true>({x_from(m), x_from(m + kSide)}, weight, steps, block_sums,
                                       k == from, lookahead);
      } else {
        add_block<kWeightIsLeft, false>({x_from(m)}, weight, steps, block_sums, k == from,
                                        lookahead);
      }
    }
  }
  for (int64_t m = 0; m < g.m; m += kSide) {
    for (int half = 0; half < halves; ++half) {
      add_to_rows<kWeightIsLeft>(sums[m / kBlockSide][m / kSide % 2][half],
                                 std::min<int64_t>(kSide, g.m - m),
                                 g.c + m * g.c_stride + n + half * kSide, g.c_stride);
    }
  }
}

// ---- A weight [n, k] is a left operand as it lies. So x is transposed, and so are the sums.

void amx_nk(const Gemm& g) {
  const Matrix w{{g.weight.data.address, Dtype::kBFloat16}, g.weight.stride};
  // Weights in a memory-mapped file are seldom aligned, which makes loading a tile nearly 3x as
  // slow. So a tile is copied into the panel if it is used more than once. It is also copied at the
  // weight's edge, since a tile is always loaded whole.
  const bool is_reused = g.m > kBlockSide;
  const auto weight_tiles = [&](int64_t n, int64_t first, int64_t end, Vec* panel,
                                Lookahead& lookahead) CTX2LORA_INLINED {
    const int64_t rows = std::min<int64_t>(kSide, g.n - n);
    if (!is_reused && rows == kSide && end % kStepValues == 0) {
      return Tiles{w.from(n, first).data.address, 2 * w.stride, kCacheLine};
    }
    Vec* to = panel;
    for (int64_t k = first; k < end; k += kStepValues, lookahead()) {
      CTX2LORA_UNROLL for (int64_t i = 0; i < kSide; ++i) {
        *to++ = load_values(w.row(n + std::min(i, rows - 1)) + k, end - k);
      }
    }
    return Tiles{panel};
  };
  const MatrixUnit unit;
  const int64_t depth = balanced_depth(g.k, kAmxDepth);
  const int64_t steps = depth / kStepValues * (ceil_div(g.m, kBlockSide) + 2 * is_reused);
  for (int64_t k = 0; k < g.k; k += depth) {
    for (int64_t n = 0; n < g.n; n += kBlockSide) {
      const int64_t next_n = n + kBlockSide < g.n ? n + kBlockSide : 0;
      const int64_t next_k = next_n ? k : k + depth;
      const Region next{w.from(next_n, next_k), std::min<int64_t>(kBlockSide, g.n - next_n),
                        std::min(depth, g.k - next_k)};
      Lookahead lookahead(next_k < g.k ? next : Region{}, steps, g.factor_prefetcher);
      add_outputs<true>(g, n, k, std::min(k + depth, g.k), weight_tiles, lookahead);
    }
  }
}

// ---- The other weights have their outputs side by side, so they become right operands.

void amx_kn(const Gemm& g) {
  const Matrix w{{g.weight.data.address, Dtype::kBFloat16}, g.weight.stride};
  const auto weight_tiles = [&](int64_t n, int64_t first, int64_t end, Vec* panel,
                                Lookahead&) CTX2LORA_INLINED {
    const int64_t columns = std::min<int64_t>(kSide, g.n - n);
    const auto row = [&](int64_t k) CTX2LORA_INLINED {
      const Vec values = k < end ? load_values(w.row(k) + n, columns) : Vec{};
      return load_halves(&values);
    };
    for (int64_t k = first; k < round_up(end, kStepValues); k += 2) {
      panel[(k - first) / 2] = (Vec)(row(k) | row(k + 1) << 16);
    }
    return Tiles{panel};
  };
  const MatrixUnit unit;
  const int64_t blocks = ceil_div(g.m, kBlockSide), depth = blocks * kStepValues;
  const int64_t steps = depth / kStepValues * blocks * ceil_div(g.n, kBlockSide);
  for (int64_t k = 0; k < g.k; k += depth) {
    const int64_t end = std::min(k + depth, g.k);
    Lookahead lookahead({w.from(end, 0), std::min(depth, g.k - end), g.n}, steps,
                        g.factor_prefetcher);
    for (int64_t n = 0; n < g.n; n += kBlockSide) {
      add_outputs<false>(g, n, k, end, weight_tiles, lookahead);
    }
  }
}

// Turns each float into a pair: the nearest bf16 value, and the remainder.
CTX2LORA_INLINE Vec split_into_bf16_pair(Vec values) {
  const Bits first = ((Bits)values + 0x8000) & 0xffff0000;
  return (Vec)(first | (Bits)(values - (Vec)first) >> 16);
}

// A dequantised weight does not fit bf16, so it is multiplied as the sum of two bf16 parts, and x
// holds each value twice. With int8 activations, one part is precise enough.
template <Form kForm, int kParts>
void amx_quant_in(const QuantGemm& g) {
  const QuantWeight w = g.weight;
  const Dequantizer<kForm> dequantizer(w);
  const auto weight_tiles = [&](int64_t row, int64_t first, int64_t end, Vec* panel,
                                Lookahead&) CTX2LORA_INLINED {
    Vec* to = panel;
    const auto write_pair = [&](const Vec(&values)[2]) CTX2LORA_INLINED {
      if (kParts == 1) *to++ = to_words<Bf16Pair>(values);
      if (kParts == 2) *to++ = split_into_bf16_pair(values[0]);
      if (kParts == 2) *to++ = split_into_bf16_pair(values[1]);
    };
    const int64_t to_next_outputs = kBlockSide * w.words() * sizeof(*w.codes);
    dequantize_columns<2>(w, dequantizer, row, first / kParts, end / kParts, write_pair,
                          to_next_outputs);
    return Tiles{panel};
  };
  const MatrixUnit unit;
  Lookahead lookahead({}, 1, g.factor_prefetcher);
  const int64_t inputs = w.columns * kParts, depth = balanced_depth(inputs, kAmxDepth);
  for (int64_t k = 0; k < inputs; k += depth) {
    for (int64_t n = 0; n < g.n; n += kBlockSide) {
      add_outputs<false>(g, n, k, std::min(k + depth, inputs), weight_tiles, lookahead);
    }
  }
}

void amx_quant_nk(const QuantGemm& g) {
  with_form(g.weight.form, [&](auto form) CTX2LORA_INLINED {
    g.weight.int8_activations ? amx_quant_in<form(), 1>(g) : amx_quant_in<form(), 2>(g);
  });
}
