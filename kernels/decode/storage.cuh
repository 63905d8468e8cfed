// A decoding block's shared memory.
#pragma once

#include "kernels/params/decode.h"
#include "kernels/tile/register_tile.cuh"
#include "kernels/tile/ring.cuh"

namespace foveate::instance {

constexpr int kKeyChunks = kShape.chunks(kShape.head_size);
constexpr int kValueChunks = kShape.chunks(kShape.value_size);
constexpr int kChunk = DecodeShape::kChunk, kLineChunks = DecodeShape::kLine / kChunk;

struct alignas(DecodeShape::kLine) Storage {
  float4 tiles[kShape.stages][kShape.stage_bytes() / sizeof(float4)];
  float4 statistics[kShape.stages][2][kWarpSize];
  DecodeStep steps[kShape.stages];
  Ring<kShape.stages> ring;

  // The chunks of a line are permuted by the key, so that 8 keys' lie in different banks.
  FOVEATE_INLINE u32 address(u32 stage, u32 key, u32 chunk) const {
    return shared_address(tiles[stage]) + key * kShape.row_bytes() +
           (chunk ^ key % kLineChunks) * kChunk;
  }
};
static_assert(sizeof(Storage) == kShape.shared_bytes());

// The address of the chunk whose number differs by these bits from one in a row's first line.
FOVEATE_INLINE u32 chunk_after(u32 address, int chunks) {
  return (address ^ chunks % kLineChunks * kChunk) + chunks / kLineChunks * DecodeShape::kLine;
}

// Those of one strip, among a tile's bits.
FOVEATE_INLINE u32 bits_of(const u32 (&tile)[kDecodeLoaders], u32 strip) {
  return tile[strip * kStrip / kWarpSize] >> strip * kStrip % kWarpSize & lowest_bits(kStrip);
}

}  // namespace foveate::instance
