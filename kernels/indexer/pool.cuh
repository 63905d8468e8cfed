// Blocks' scores from their keys', one thread block to each list.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/indexer.h"

namespace foveate {

extern "C" __global__ void __launch_bounds__(PoolParams::kThreads)
    foveate_pool_scores(const __grid_constant__ PoolParams params) {
  await_earlier_kernels();
  const ScoreRows& keys = params.keys;
  const u32 tile = blockIdx.x / keys.tile_lists(), within = blockIdx.x % keys.tile_lists();
  const ListPlace first_list = keys.first_of(tile);
  if (within >= keys.lists_from(first_list)) return;
  const ListPlace own = keys.after(first_list, within);
  const KeySpan span = params.candidates.of(own.batch, own.query);
  const float* scores = keys.row(tile, within);
  const i64 size = params.block_size;
  for (i64 block = span.begin / params.block_size + threadIdx.x; block * size < span.end;
       block += PoolParams::kThreads) {
    const i64 end = lesser<i64>((block + 1) * size, span.end);
    float pooled = params.pooling.neutral();
    for (i64 key = greater<i64>(block * size, span.begin); key < end; ++key) {
      pooled = params.pooling.join(pooled, scores[key]);
    }
    params.blocks.row(tile, within)[block] = pooled;
  }
}

}  // namespace foveate
