// c[m, n] += x[m, k] @ dequantize(weight)[n, k]^T for up to some dozens of rows, with x in bands of
// Words: floats or Bf16Pairs.
//
// The codes are decoded in registers and multiplied unscaled. Scales and offsets are applied to the
// sum of each "span", a range of columns that lies within one group of the weight:
//
//   c += scale * dot(x, values) + offset * sum(x)         for each span
//
// A register tile holds both a span's sums and the running totals, because on a Zen 5 storing a
// vector takes the place of two multiply-adds. The totals start from c, so a row has the same bits
// however the product is cut up.
//
// A `Decoder` turns a word of codes into kPerWord vectors of Words. These hold the codes' values
// over kScaleFactor, or with kAppliesScale the values times their scale.

constexpr int kTileParts = kQuantTileRows / kLanes;  // vectors in a tile of the weight
constexpr int kQuantStreams = quant_streams(kLanes), kQuantVectors = kQuantStreams * kTileParts;

// Some spans of kQuantStreams tiles of the weight, which each band of x is multiplied by in turn.
struct QuantSlab {
  int64_t outputs[kQuantVectors];
  int64_t first_span, spans;
  const uint32_t* codes[kQuantVectors];
  // Meanwhile the codes that lie `bytes_ahead` are prefetched. Each step of each whole band
  // gets `step_bytes` further in them. A short band has no time for such counting.
  int64_t bytes_ahead, step_bytes;
  // The first band decodes the scales as it goes, and leaves them here for the others. Decoding
  // them all beforehand would leave memory idle meanwhile.
  Vec scales[kQuantSlabSpans][kQuantVectors], offsets[kQuantSlabSpans][kQuantVectors];
  // The tiled indices of the next span's scales, and the columns that are left in its group.
  int64_t groups[kQuantVectors], columns_left, scales_ahead;

  CTX2LORA_INLINE void decode_scales(const QuantGemm& g, int64_t span, float factor) {
    const QuantWeight& w = g.weight;
    Vec found[kQuantVectors];
    load_scales_or_offsets<0>(w, groups, scales_ahead, found);
    CTX2LORA_UNROLL for (int v = 0; v < kQuantVectors; ++v) scales[span][v] = found[v] * factor;
    if (g.x_sums) load_offsets(w, groups, scales_ahead, found, offsets[span]);
    if ((columns_left -= g.span) > 0) return;
    columns_left = w.group;
    for (int64_t& at : groups) at += kQuantTileRows;
  }
};

// Multiplies the first kRows rows of a band of x by kVectors of the slab's, from `first` on.
template <class Word, int kRows, int kVectors, class Decoder>
__attribute__((noinline)) void quant_tile(const QuantGemm& g, const Decoder decode, QuantSlab& slab,
                                          int64_t band, int first) {
  constexpr int kStepWords = kStepColumns / kValuesIn<Word>;
  // The registers hold either a word of each row of x, or all the decoded vectors: the fewer.
  constexpr int kAtOnce = kRows < kVectors ? 1 : kVectors;
  if (kVectors == kQuantVectors) first = 0;
  const auto for_each_sum = [](const auto& work) CTX2LORA_INLINED {
    CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
      CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) work(i, v);
    }
  };
  const auto c = [&](int i, int v) CTX2LORA_INLINED {
    return g.c + (band * kBandRows + i) * g.c_stride + slab.outputs[first + v];
  };
  Vec totals[kRows][kVectors];
  for_each_sum([&](int i, int v) CTX2LORA_INLINED { totals[i][v] = load(c(i, v)); });

  const int64_t steps = g.span / kStepColumns, span_words = steps * kStepWords * kBandRows;
  const float* x = g.x + band * g.x_stride + slab.first_span * span_words;
  const uint32_t* codes[kVectors];
  CTX2LORA_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = slab.codes[first + v];
  const int64_t bytes_ahead = slab.bytes_ahead;
  int64_t at = 0, due = bytes_ahead + band * slab.spans * steps * slab.step_bytes;
  int64_t fetched = round_up(due, kCacheLine);
  for (int64_t span = 0; span < slab.spans; ++span) {
    if (kRows == kBandRows) g.factor_prefetcher->advance(kRows * kVectors * kLanes * g.span);
    if (band == 0 && first == 0) slab.decode_scales(g, span, Decoder::kScaleFactor);
    const Vec *scales = slab.scales[span] + first, *offsets = slab.offsets[span] + first;
    Vec sums[kRows][kVectors] = {};
    const float* const end = x + span_words;
    do {
      for (due += slab.step_bytes; kRows == kBandRows && fetched < due; fetched += kCacheLine) {
        CTX2LORA_UNROLL for (int v = 0; v < kVectors; v += kTileParts) {
          prefetch_far(codes[v], fetched);
        }
      }
      CTX2LORA_UNROLL for (int word = 0; word < kStepWords; ++word) {
        const int index = word % Decoder::kPerWord;
        CTX2LORA_UNROLL for (int done = 0; done < kVectors; done += kAtOnce) {
          Vec w[kVectors];
          CTX2LORA_UNROLL for (int v = done; v < done + kAtOnce; ++v) {
            const uint32_t* from = codes[v] + at + word / Decoder::kPerWord * kQuantTileRows;
            if (kRows < kBandRows && index == 0 && v % kTileParts == 0)
              prefetch_far(from, bytes_ahead);
            keep_in_register(w[v] = decode(read<Bits>(from), index, scales[v]));
          }
          CTX2LORA_UNROLL for (int i = 0; i < kRows; ++i) {
            const Vec values = broadcast(x + i * kStepWords + word);
            CTX2LORA_UNROLL for (int v = done; v < done + kAtOnce; ++v) {
              keep_in_register(sums[i][v] = multiply_add<Word>(sums[i][v], values, w[v]));
            }
          }
        }
      }
      at += kStepWords / Decoder::kPerWord * kQuantTileRows, x += kStepWords * kBandRows;
    } while (x < end);
    for_each_sum([&](int i, int v) CTX2LORA_INLINED {
      totals[i][v] += Decoder::kAppliesScale ? sums[i][v] : sums[i][v] * scales[v];
    });
    if (!g.x_sums) continue;
    const float* x_sums = g.x_sums + band * g.x_sums_stride + (slab.first_span + span) * kBandRows;
    for_each_sum([&](int i, int v) CTX2LORA_INLINED { totals[i][v] += x_sums[i] * offsets[v]; });
  }
  for_each_sum([&](int i, int v) CTX2LORA_INLINED { store(c(i, v), totals[i][v]); });
}

// A band is one register tile, or two if its sums would not fit.
template <class Word, int kRows, class Decoder>
CTX2LORA_INLINE void quant_band(const QuantGemm& g, const Decoder& decode, QuantSlab& slab,
                                int64_t band) {
  constexpr int kVectors =
      kQuantVectors / (kRows * kQuantVectors > quant_tile_sums(kLanes) ? 2 : 1);
  quant_tile<Word, kRows, kVectors>(g, decode, slab, band, 0);
  if constexpr (kVectors < kQuantVectors) {
    // Within one tile, a repeated stream stores the same totals again. Here it would add to them.
    if (slab.outputs[kVectors] == slab.outputs[0]) return;
    quant_tile<Word, kRows, kVectors>(g, decode, slab, band, kVectors);
  }
}

// Multiplies the spans [first, end) of the slab's outputs.
template <class Word, class Decoder>
void quant_slabs(const QuantGemm& g, const Decoder& decode, int64_t first, int64_t end,
                 QuantSlab& slab) {
  const QuantWeight& w = g.weight;
  for (int v = 0; v < kQuantVectors; ++v) {
    slab.groups[v] = tiled_index(slab.outputs[v], first * g.span / w.group, w.groups());
  }
  slab.columns_left = w.group - first * g.span % w.group;
  const int64_t most = std::min<int64_t>(kQuantSlabSpans, kQuantSlabColumns / g.span);
  const int64_t step = balanced_part(end - first, most), whole = g.m / kBandRows;
  for (slab.first_span = first; slab.first_span < end; slab.first_span += step) {
    slab.spans = std::min(step, end - slab.first_span);
    const int64_t word = slab.first_span * g.span * code_bits(w.form) / 32;
    for (int v = 0; v < kQuantVectors; ++v) {
      slab.codes[v] = w.codes + tiled_index(slab.outputs[v], word, w.words());
    }
    for (int64_t band = 0; band < whole; ++band) quant_band<Word, kBandRows>(g, decode, slab, band);
    if (g.m % kBandRows == 1) quant_band<Word, 1>(g, decode, slab, whole);
    if (g.m % kBandRows == 2) quant_band<Word, 2>(g, decode, slab, whole);
    if (g.m % kBandRows == 3) quant_band<Word, 3>(g, decode, slab, whole);
    g.factor_prefetcher->use_arrived();
  }
}

// Cuts the weight into kQuantStreams streams of tiles, for the reason that `stream_nk` gives. A
// stream that ends early repeats the first.
template <class Word, class Decoder>
void quant_by_tiles(const QuantGemm& g, const Decoder& decode) {
  const QuantWeight& w = g.weight;
  const int64_t spans = w.columns / g.span, bands = ceil_div(g.m, kBandRows);
  const int64_t column_bytes = code_bits(w.form) * kQuantTileRows / 8;
  const int64_t gap = round_up(ceil_div(g.n, kQuantStreams), kQuantTileRows);
  // A pass takes as much of x as stays in the L2 cache. If there are several, what a stream needs
  // next does not follow in memory, but lies in its next tile.
  const int64_t pass = ceil_div(spans, ceil_div(bands * g.x_stride, kBroadcastFloats));
  QuantSlab slab;
  slab.bytes_ahead = (pass < spans ? w.columns : kQuantSlabColumns) * column_bytes;
  slab.scales_ahead = pass < spans ? w.groups() * kQuantTileRows : kScalesAhead;
  slab.step_bytes = ceil_div(kStepColumns * column_bytes, std::max<int64_t>(g.m / kBandRows, 1));
  for (int64_t first = 0; first < spans; first += pass) {
    for (int64_t n = 0; n < gap; n += kQuantTileRows) {
      for (int v = 0; v < kQuantVectors; ++v) {
        const int64_t tile = n + v / kTileParts * gap;
        slab.outputs[v] = (tile < g.n ? tile : n) + v % kTileParts * kLanes;
      }
      quant_slabs<Word>(g, decode, first, std::min(first + pass, spans), slab);
    }
  }
}
