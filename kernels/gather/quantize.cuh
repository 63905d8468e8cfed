// Writes MLA's FP8 cache. The generated source defines Element in namespace `instance`, and then
// includes this file.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/mla_cache.h"

namespace foveate::instance {

// One warp to each row.
extern "C" __global__ void __launch_bounds__(kQuantizeThreads)
    foveate_quantize(const __grid_constant__ QuantizeParams params) {
  constexpr int kEach = QuantizedRow::kTileSize / kWarpSize;
  struct alignas(kEach * sizeof(Element)) Chunk {
    Element values[kEach];
  };
  await_earlier_kernels();
  if (warp_in_grid() >= params.rows) return;
  const Element* from = static_cast<const Element*>(params.from) + warp_in_grid() * params.stride;
  QuantizedRow& to = params.to[warp_in_grid()];
  Chunk chunks[QuantizedRow::kTiles];
  FOVEATE_UNROLL for (int tile = 0; tile < to.kTiles; ++tile) {
    chunks[tile] = reinterpret_cast<const Chunk*>(from + tile * to.kTileSize)[lane_index()];
  }
  FOVEATE_UNROLL for (int i = lane_index(); i < kRotarySize; i += kWarpSize) {
    to.rotary[i] = encode<BFloat16>(decode(from[kLatentSize + i]));
  }
  FOVEATE_UNROLL for (int tile = 0; tile < to.kTiles; ++tile) {
    float largest = 0;
    FOVEATE_UNROLL for (const Element value : chunks[tile].values) largest =
        fmaxf(largest, fabsf(decode(value)));
    const float scale = scale_for(max_lanes<kWarpSize>(largest));
    u32 bytes = 0;
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
      bytes |= u32{encode_e4m3(decode(chunks[tile].values[i]) / scale).bits} << 8 * i;
    }
    reinterpret_cast<u32*>(to.latent + tile * to.kTileSize)[lane_index()] = bytes;
    if (lane_index() == 0) to.scales[tile] = scale;
  }
}

}  // namespace foveate::instance
