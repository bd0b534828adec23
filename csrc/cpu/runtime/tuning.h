// Every block size and limit of the CPU kernels. Some depend on the floats in a vector, `lanes`.
#pragma once

#include <cstdint>

namespace ctx2lora::cpu {

// ---- Matrix products

constexpr int tile_rows(int lanes) {
  return lanes == 16 ? 8 : 4;
}  // sums fill 3/4 of the registers
constexpr int kTileVectors = 3;
constexpr int panel_depth(int lanes) { return lanes == 16 ? 128 : 192; }  // 24 or 18 KB, of 32
constexpr int kMinPanelRows = 20;  // below this, packing costs more than it saves
// Measured on Intel: against panels of the weight, 3-20% faster with 16 lanes and slower with 8.
constexpr bool broadcasts_weights(int lanes) { return lanes == 16; }
constexpr int kBroadcastColumns = 12;  // at most; a rank of 16 should not have to be padded
constexpr int64_t kBroadcastFloats = 80 * 1024;  // of x at a time, which stay in the L2 cache
constexpr int kBytesAhead = 768;                 // a memory latency's worth, over all the streams

constexpr int64_t kMinBf16DotKnRows = 8;  // pairs of a transposed weight must be packed first

constexpr int64_t kMinBf16TiledRows = 5;  // with fewer, dot products keep up with memory
constexpr int kStripColumns = 8;          // more rows of 4 KB would overfill a set of the L1 cache
// Fetched for every 4 that are used. With 32 rows, memory has time for the factors too.
constexpr int strip_lines_ahead(int rows) { return rows > 16 ? 6 : 4; }

// ---- Packed weights

constexpr int kCodeBytesAhead = 4096, kScaleBytesAhead = 1024;          // in each stream
constexpr int quant_streams(int lanes) { return lanes == 16 ? 4 : 1; }  // 16 or 8 sums
constexpr int64_t kMinQuantPanelRows = 9;  // up to here, unpacking twice is cheaper than a panel
constexpr int64_t kMinQuantBf16PanelRows = 3;  // with fewer, a tile of pairs waits on its own sums
constexpr int kQuantBf16PanelDepth = 256;      // 24 KB of pairs
constexpr int kInt8Streams = 2;                // streams of an integer product; 4 measure the same
constexpr int64_t kMaxInt8Blocks = 8192;       // of x at a time, which stay in the L2 cache
constexpr int64_t kMinPrefetchingRows = 4;     // with fewer, memory is never idle

// ---- The matrix unit

constexpr int64_t kMinAmxKnRows = 12;    // a transposed weight must be paired up first
constexpr int64_t kMinAmxQuantRows = 9;  // with fewer, writing the panel costs more than it saves
constexpr int64_t kMinAmxInt8Rows = 25;  // with fewer, products of bytes are faster
constexpr int64_t kAmxDepth = 2048;      // a block's rows of x then stay in the L2 cache
constexpr int64_t kAmxPanelDepth = 384;  // 24 KB, of 48
constexpr int kAmxStreams = 8, kAmxFactorLines = 4;  // fetched at each step

// ---- Sharing a projection among threads

constexpr int64_t kMaxBlockRows = 128;         // packing a panel then costs 2% of using it
constexpr int64_t kMaxTileFloats = 48 * 1024;  // a tile of sums stays in the L2 cache
constexpr int64_t kColumnStep = 48;            // whole panels for every instruction set
constexpr int64_t kRowsPerRead = 6;  // reading a weight takes as long as this many rows' FMAs
constexpr int64_t kRankStep = 96;    // lets threads share one high-rank adapter
// Of a stacked B in one task, so that threads can share a row.
constexpr int64_t kMaxExpandColumns = 768;

// ---- Attention. A query is one head of one token.

constexpr int64_t kMinPrefillQueries = 12;   // fewer would leave most of a vector empty
constexpr int64_t kMaxPrefillQueries = 192;  // whole panels; widening the keys then costs 1%
constexpr int64_t kPrefillKeys = 64;         // at a time: their scores stay in the L1 cache
constexpr int64_t kDecodeKeys = 512;         // in one task, so that threads share a long context
constexpr int64_t kDecodeBlocksAhead = 2;
constexpr int decode_rows(int lanes) { return lanes == 16 ? 4 : 3; }  // each has four sums

// ---- Checksums

constexpr int64_t kChecksumWindows = 2048;     // in one task
constexpr int64_t kChecksumWindowsAhead = 16;  // they lie too far apart for the hardware to fetch

// ---- Threads

constexpr int64_t kGrainCost = 8192;  // simple operations that are worth waking a thread for
constexpr int64_t kMaxStackedGrainCost = 8 * kGrainCost;  // half a megabyte of bf16 factors
constexpr int64_t kProductsPerOperation = 4;              // in a LoRA product, which memory bounds
constexpr int kSpins = 20000;  // some microseconds, as long as a small task takes

}  // namespace ctx2lora::cpu
