// Every block size and limit of the CPU kernels. Some depend on the floats in a vector, `lanes`.
#pragma once

#include <cstdint>

namespace ctx2lora::cpu {

// ---- Float products. "Rows" are rows of x, which are tokens.

// A register tile is tile_rows x kTileVectors vectors of sums, which fill 3/4 of the registers.
constexpr int tile_rows(int lanes) { return lanes == 16 ? 8 : 4; }
constexpr int kTileVectors = 3;
// A panel of the weight then takes 24 or 18 KB of an L1 cache of 32 KB.
constexpr int panel_depth(int lanes) { return lanes == 16 ? 128 : 192; }
constexpr int kMinPanelRows = 20;  // with fewer, writing a panel costs more than it saves
// On Intel, gemm_f32_broadcast.inc measured 3-20% faster than panels with 16 lanes, and slower
// with 8.
constexpr bool broadcasts_weights(int lanes) { return lanes == 16; }
// The most outputs in a broadcast tile. With more, a LoRA rank of 16 would have to be padded.
constexpr int kBroadcastColumns = 12;
// So many floats of x are multiplied at a time, so that they stay in the L2 cache.
constexpr int64_t kBroadcastFloats = 80 * 1024;
// The prefetch distance in each stream of a weight. All streams together cover memory's latency.
constexpr int kBytesAhead = 768;

// ---- bf16 dot products

constexpr int64_t kMinBf16DotKnRows = 8;  // a weight [k, n] must first be zipped into pairs
constexpr int64_t kMinBf16TiledRows = 5;  // with fewer, streaming the weight keeps up with memory
constexpr int64_t kTransposeStepsAhead = 4;  // the prefetch distance in a row of x, in cache lines
constexpr int kStripColumns = 8;  // more weight rows of 4 KB would overfill a set of the L1 cache

// ---- Quantised weights

// Prefetch distances in a stream of the weight.
constexpr int kCodeBytesAhead = 4096, kScalesAhead = 512;
// Tiles of the weight that are read at once, and the most vectors of sums in a register tile.
constexpr int quant_streams(int lanes) { return lanes == 16 ? 3 : lanes == 8 ? 2 : 1; }
constexpr int quant_tile_sums(int lanes) { return lanes == 16 ? 12 : 8; }
// Limits on what all rows are multiplied by in turn, so that its codes stay in the L1 cache.
constexpr int kQuantSlabColumns = 512, kQuantSlabSpans = 16;
constexpr int64_t kMaxSpanColumns = 128;  // scaling the sums then costs under 2%
// With fewer rows, decoding in each band's registers is cheaper than writing a panel. The second
// is for 4-bit codes that one lookup turns into bf16.
constexpr int64_t kMinQuantPanelRows = 9, kMinLookupPanelRows = 64;
// With fewer rows, pairing decoded floats costs more than the bf16 dot product saves.
constexpr int64_t kMinQuantPairRows = 3;
constexpr int kInt8Streams = 2;   // tiles that the int8 product reads at once; 3 are a tenth slower
constexpr int kVnniTileRows = 4;  // eight independent sums then hide the latency of a dot product
// So many blocks of x are multiplied at a time, so that they stay in the L2 cache.
constexpr int64_t kMaxInt8Blocks = 8192;

// ---- AMX

constexpr int64_t kMinAmxKnRows = 12;    // a weight [k, n] must first be zipped into pairs
constexpr int64_t kMinAmxQuantRows = 9;  // with fewer, writing the panel costs more than it saves
constexpr int64_t kMinAmxInt8Rows = 25;  // with fewer, the int8 product is faster
constexpr int64_t kAmxDepth = 2048;      // a block's rows of x then stay in the L2 cache
constexpr int64_t kAmxPanelDepth = 384;  // the panels then take 24 KB of an L1 cache of 48 KB
// Each step prefetches from this many streams of the weight, or this many lines of LoRA factors.
constexpr int kAmxStreams = 8, kAmxFactorLines = 4;

// ---- Splitting a linear op among threads

constexpr int64_t kMaxBlockRows = 128;         // writing a panel then costs 2% of using it
constexpr int64_t kMaxTileFloats = 48 * 1024;  // a tile of sums stays in the L2 cache
constexpr int64_t kColumnStep = 48;            // a multiple of every instruction set's panel width
constexpr int64_t kRowsPerRead = 6;  // reading a weight takes as long as this many rows' FMAs
constexpr int64_t kRankStep = 96;    // ranks in one shrink task, so that threads share a high rank
// The same where the factors hide behind the base product, for fewer than kMinPanelRows rows with
// one adapter. A slice then fits the cache.
constexpr int64_t kStreamedRankStep = 16;
constexpr int64_t kMinHidingRows = 5;  // with fewer, the weight alone keeps memory busy
// A base product prefetches at most one cache line of factors for so many multiply-adds. More
// would only stall it.
constexpr int64_t kMinWorkPerFactorLine = 512;
// Early expands cost a pass that zeroes the deltas and one that adds them. That pays once B is this
// many times as large as they are.
constexpr int64_t kMinEarlyExpandGain = 2;
// So many bytes of LoRA factors may wait in the L2 cache to be used.
constexpr int64_t kMaxFactorBytesAhead = 256 * 1024;
// The prefetch distance in a tile's output, whose rows are too short for the hardware prefetcher.
constexpr int64_t kOutputRowsAhead = 4;
// Columns of a stacked B in one task, so that threads can share a single row.
constexpr int64_t kMaxExpandColumns = 768;

// ---- Attention. A query is one head of one token.

constexpr int64_t kMinPrefillQueries = 12;   // fewer would leave most of a vector empty
constexpr int64_t kMaxPrefillQueries = 192;  // whole panels; widening the keys then costs 1%
constexpr int64_t kPrefillKeys = 64;  // keys at a time, so that their scores stay in the L1 cache
constexpr int64_t kDecodeKeys = 512;  // keys in one task, so that threads share a long context
constexpr int64_t kDecodeBlocksAhead = 2;  // the prefetch distance, in blocks of the cache
// Queries in a decode tile. Each has four vectors of sums.
constexpr int decode_rows(int lanes) { return lanes == 16 ? 4 : 3; }

// ---- Recurrent layers

constexpr int64_t kMaxConvTaps = 8;
constexpr int64_t kConvColumns = 512;  // in one task, whose window and taps stay in the L1 cache
constexpr int64_t kDeltaTokens = 16;   // that pass over a strip of the state while it is in the L1
// Vectors across a strip of the state. Each needs three registers.
constexpr int delta_vectors(int lanes) { return lanes == 16 ? 4 : 2; }
// Prefetch distances in tokens, whose rows are too far apart for the hardware prefetcher.
constexpr int64_t kConvRowsAhead = 4, kDeltaRowsAhead = 8;

// ---- Sampling

constexpr int64_t kDrawBlock = 256;  // probabilities that a draw skips with one sum of vectors

// ---- Norms and activations

// The prefetch distance in their input, which another core has often just written.
constexpr int kRowBytesAhead = 3072;

// ---- Experts

constexpr int64_t kMaxKeptPairBytes = 64 << 20;  // of their outputs, kept from call to call

// ---- Training

constexpr int64_t kTrainingQueries = 64;  // in a block of attention with gradients

// ---- Checksums

constexpr int64_t kChecksumWindows = 2048;     // windows in one task
constexpr int64_t kChecksumWindowsAhead = 16;  // too far apart for the hardware prefetcher

// ---- Threads

constexpr int64_t kGrainCost = 8192;  // simple operations that are worth waking a thread for
constexpr int64_t kMaxStackedGrainCost = 8 * kGrainCost;  // half a megabyte of bf16 factors
// A task of the factors' gradients takes so many columns, and gathers so many tokens at a time.
constexpr int64_t kGradientColumns = 192, kGradientTokens = 64;
constexpr int64_t kProductsPerOperation = 4;  // LoRA FMAs that cost one simple operation
constexpr int kSpins = 20000;  // spins before a yield: some microseconds, as long as a small task

}  // namespace ctx2lora::cpu
