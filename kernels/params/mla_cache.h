// The rows of MLA, and their FP8 forms.
#pragma once

#include "kernels/expr/element.h"

namespace foveate {

// A value is a key's latent part. A rotary part may follow it.
constexpr int kLatentSize = 512, kRotarySize = 64, kMlaKeySize = kLatentSize + kRotarySize;

struct QuantizedRow {
  static constexpr int kTiles = 4, kTileSize = kLatentSize / kTiles;
  Float8E4M3 latent[kLatentSize];
  float scales[kTiles];
  BFloat16 rotary[kRotarySize];
};
static_assert(sizeof(QuantizedRow) == 656);

// DeepSeek V4's. All of it is the value. A page has its rows first, and then their scales.
struct V4Row {
  static constexpr int kTiles = 7, kTileSize = 64;
  static constexpr int kScaleBytes = 8;  // One in e8m0 for each tile, and one unused.
  Float8E4M3 latent[kTiles * kTileSize];
  BFloat16 rotary[kRotarySize];

  // How far behind the start of a page's row its scales lie.
  FOVEATE_INLINE static int scales_offset(u32 row, u32 page_size) {
    return static_cast<int>((page_size - row) * u32{sizeof(V4Row)} + row * kScaleBytes);
  }
};
constexpr int kV4KeyBytes = sizeof(V4Row) + V4Row::kScaleBytes;
static_assert(kV4KeyBytes == 584);

// A bare exponent, or NaN.
FOVEATE_INLINE float decode_e8m0(u8 bits) {
  return bit_cast<float>(u32{bits} << 23 | (bits == 0 || bits == 0xff ? 1U << 22 : 0));
}

// The least power of two that brings a tile into range: FlashMLA's readers round scales to bf16 or
// to a bare exponent. It stays a normal float, so that a tile of zeros can be divided by it.
FOVEATE_INLINE float scale_for(float largest) {
  constexpr u32 kFraction = 0x7fffff;
  const u32 bits = bit_cast<u32>(greater(0x1p-126F, largest / kLargestE4M3));
  return bit_cast<float>((bits + kFraction) & ~kFraction);
}

// Rounds to nearest, ties to even, and saturates.
FOVEATE_INLINE Float8E4M3 encode_e4m3(float x) {
  const u32 bits = bit_cast<u32>(x);
  const u32 magnitude = lesser(bits & 0x7fffffffU, bit_cast<u32>(kLargestE4M3));
  // Floats near 2^14 are spaced like subnormal e4m3, so the addition does the rounding.
  const u32 subnormal =
      bit_cast<u32>(bit_cast<float>(magnitude) + 0x1p14F) - bit_cast<u32>(0x1p14F);
  const u32 normal = (magnitude - (120U << 23) + 0x7ffffU + (magnitude >> 20 & 1)) >> 20;
  const u32 rounded = magnitude < 121U << 23 ? subnormal : normal;
  return {static_cast<u8>(x != x ? 0x7fU : rounded | (bits >> 24 & 0x80U))};
}

struct QuantizeParams {
  const void* from;
  i64 rows, stride;  // In elements.
  QuantizedRow* to;
};
constexpr int kQuantizeThreads = 256;

}  // namespace foveate
