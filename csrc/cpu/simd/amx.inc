// The instructions of AMX, Intel's matrix unit, which multiplies bf16 values into fp32 sums.
//
// Each of its eight registers is a tile of 16 rows of 16 words. One instruction computes
//
//   sums[16, 16] += left[16, 32] @ right[32, 16]
//
// where `left` is row-major, and `right` is [16, 16] pairs of values that are neighbours along k.

constexpr int kBlockSide = 2 * kSide;

struct alignas(kCacheLine) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Configures the registers for one call. PyTorch's own products set other shapes in the same
// threads, so a configuration cannot be kept between calls.
struct MatrixUnit {
  static constexpr TileShapes kShapes{};
  CTX2LORA_INLINE MatrixUnit() { asm volatile("ldtilecfg %0" ::"m"(kShapes)); }
  CTX2LORA_INLINE ~MatrixUnit() { asm volatile("tilerelease"); }
};

// These use assembly, because GCC's intrinsics take no template arguments and do not tell the
// optimiser which memory they read.
template <int kTile>
CTX2LORA_INLINE void load_tile(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTile) : "memory");
}

// A load with a non-temporal hint, so that it does not evict the weight's panel from the L1 cache.
template <int kTile>
CTX2LORA_INLINE void stream_tile(const void* from, int64_t row_bytes) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(kTile) : "memory");
}

template <int kTile>
CTX2LORA_INLINE void start_sums(const void* partial_sums, bool is_first) {
  if (!is_first) return load_tile<kTile>(partial_sums, kCacheLine);
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
CTX2LORA_INLINE void store_sums(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(kCacheLine), "i"(kTile) : "memory");
}

template <int kSums, int kXTile, int kWeightTile, bool kWeightIsLeft>
CTX2LORA_INLINE void add_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums),
               "i"(kWeightIsLeft ? kWeightTile : kXTile),
               "i"(kWeightIsLeft ? kXTile : kWeightTile));
}

// A sequence of tiles in memory, one for each step along k.
struct Tiles {
  const void* first;
  int64_t row_bytes = kCacheLine, step_bytes = kSide * kCacheLine;

  CTX2LORA_INLINE const void* at(int64_t step) const {
    return static_cast<const char*>(first) + step * step_bytes;
  }
};

// The sums of a block of 32 rows by 32 outputs, as 2 x 2 tiles.
using BlockSums = Vec[2][2][kSide];

// Adds `steps` steps along k to a block's sums. Registers 0 to 3 hold the sums, 4 and 5 the tiles
// of x, and 6 and 7 those of the weight.
template <bool kWeightIsLeft, bool kTwoXTiles, class EachStep>
CTX2LORA_INLINE void add_block(const Tiles (&x)[2], const Tiles (&weight)[2], int64_t steps,
                               BlockSums& sums, bool is_first, EachStep& each_step) {
  start_sums<0>(sums[0][0], is_first), start_sums<1>(sums[0][1], is_first);
  if (kTwoXTiles) start_sums<2>(sums[1][0], is_first), start_sums<3>(sums[1][1], is_first);
  for (int64_t step = 0; step < steps; ++step) {
    stream_tile<4>(x[0].at(step), x[0].row_bytes);
    load_tile<6>(weight[0].at(step), weight[0].row_bytes);
    add_products<0, 4, 6, kWeightIsLeft>();
    if (kTwoXTiles) stream_tile<5>(x[1].at(step), x[1].row_bytes);
    load_tile<7>(weight[1].at(step), weight[1].row_bytes);
    add_products<1, 4, 7, kWeightIsLeft>();
    if (kTwoXTiles) add_products<2, 5, 6, kWeightIsLeft>(), add_products<3, 5, 7, kWeightIsLeft>();
    each_step();
  }
  store_sums<0>(sums[0][0]), store_sums<1>(sums[0][1]);
  if (kTwoXTiles) store_sums<2>(sums[1][0]), store_sums<3>(sums[1][1]);
}
