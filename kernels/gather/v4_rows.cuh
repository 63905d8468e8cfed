// An eighth of a row of RowFormat::kV4Fp8, on its way through a lane's registers: the same eight
// columns of every slab.
#pragma once

#include "kernels/hw/sm90_sync.cuh"
#include "kernels/params/mla_cache.h"
#include "kernels/tile/e4m3.cuh"

namespace foveate {

struct V4Share {
  static_assert(V4Row::kTileSize == kSlabColumns);

  uint2 tiles[V4Row::kTiles], rotary[2], scales;

  FOVEATE_INLINE static int row_in_turn() { return lane_index() / 8; }
  FOVEATE_INLINE static int part() { return lane_index() % 8; }

  // Pages start at multiples of 8 bytes only.
  FOVEATE_INLINE static V4Share fetch(const u8* row, int scales_offset) {
    V4Share share;
    share.scales = load_pair_once(row + scales_offset);
    const u8* latent = as_base(row + part() * 8);
    FOVEATE_UNROLL for (int tile = 0; tile < V4Row::kTiles; ++tile) {
      share.tiles[tile] = load_pair_once(latent + tile * V4Row::kTileSize);
    }
    FOVEATE_UNROLL for (int half = 0; half < 2; ++half) {
      share.rotary[half] = load_pair_once(latent + part() * 8 + sizeof(V4Row::latent) + half * 8);
    }
    return share;
  }

  // It calls `store(slab, 16 bytes)`. The scales are powers of two, so bf16 products are exact.
  FOVEATE_INLINE void expand(auto store) const {
    FOVEATE_UNROLL for (int tile = 0; tile < V4Row::kTiles; ++tile) {
      const float scale = decode_e8m0((tile < 4 ? scales.x : scales.y) >> tile % 4 * 8);
      const u32 both = __byte_perm(bit_cast<u32>(scale), 0, 0x3232);
      const auto scaled = [&](u32 pair) {
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(both));
        return pair;
      };
      const uint4 wide = widen_eight<BFloat16>(tiles[tile].x, tiles[tile].y);
      store(tile, uint4{scaled(wide.x), scaled(wide.y), scaled(wide.z), scaled(wide.w)});
    }
    store(V4Row::kTiles, uint4{rotary[0].x, rotary[0].y, rotary[1].x, rotary[1].y});
  }
};

}  // namespace foveate
