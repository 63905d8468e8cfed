// For a long launch: orders a plan's rows, and stores the bits of its partial tiles.
#pragma once

#include "kernels/plan/classify.cuh"
#include "kernels/walk/kept_tiles.cuh"

namespace foveate::instance {

// One block sorts each batch of kPlannerThreads rows by their work. The batches stay whole, since
// their rows share keys in the cache, and start from the slice's heavier end.
FOVEATE_INLINE void order_rows(const PlannerParams& params) {
  __shared__ int work[kPlannerThreads];
  const int tiles = params.plan.tiling.query_tiles;
  const u32 batches = ceil_div(tiles, kPlannerThreads);
  const u32 first_row = blockIdx.x / batches * tiles;
  const int* kept = params.plan.kept_tiles + first_row;
  const int first_tile = blockIdx.x % batches * kPlannerThreads;
  const int count = min(kPlannerThreads, tiles - first_tile), mine = threadIdx.x;
  if (mine < count) work[mine] = kept[first_tile + mine];
  __syncthreads();
  if (mine >= count) return;
  // A stretch's last cuts are mostly unused.
  const int last = tiles - 1 - (is_cut(params) ? (tiles - 1) % CutTile::kInStretch : 0);
  int rank = kept[0] > kept[last] ? first_tile : tiles - first_tile - count;
  for (int other = 0; other < count; ++other) {
    rank += work[other] > work[mine] || (work[other] == work[mine] && other > mine);
  }
  params.plan.order[first_row + rank] = first_tile + mine;
}

// Lane `run` holds that run's `start`.
FOVEATE_INLINE void store_step(const PlannerParams& params, const Mask& mask, u32 row, int start,
                               u32* words) {
  const Tiling& tiling = params.plan.tiling;
  const Slice at(tiling, row / tiling.query_tiles);
  for (int warp = threadIdx.x / kWarpSize; warp * 16 < tiling.tile_queries; warp += kWarps) {
    const u32 first_query = params.plan.queries_of(row).at(warp * 16);
    const auto upper = mask.row(at.batch, at.head, first_query + row_in_warp(0));
    const auto lower = mask.row(at.batch, at.head, first_query + row_in_warp(1));
    uint2 bits{};
    for (int run = 0; run < params.runs_per_step; ++run) {
      const int first_key = __shfl_sync(kAllLanes, start, run);
      const int slots = slots_before(min(tiling.keys - first_key, tiling.tile_keys));
      const int first_slot = run * tiling.tile_keys / kQuad;
      int slot = 0;
      for (u32 known[kThreadRows];
           can_recall(params) && slot < slots && first_query < tiling.queries &&
           recall_square(params, at, first_query, first_key + slot * kQuad, known);
           slot += kSquareSlots) {
        bits.x |= (known[0] & lowest_bits(slots - slot)) << (first_slot + slot);
        bits.y |= (known[1] & lowest_bits(slots - slot)) << (first_slot + slot);
      }
#pragma unroll(Mask::kUnroll ? 4 : 1)
      for (; slot < slots; ++slot) {
        const auto column =
            mask.column(at.batch, at.head, Key<1>{first_key + column_in_tile(slot), 0});
        bits.x |= u32{mask.element(upper, column, 0)} << (first_slot + slot);
        bits.y |= u32{mask.element(lower, column, 0)} << (first_slot + slot);
      }
    }
    reinterpret_cast<uint2*>(words)[warp * kWarpSize + lane_index()] = bits;
  }
}

// A row's blocks take its partial steps in turn.
FOVEATE_INLINE void store_bits(const PlannerParams& params, const Mask& mask, u32 block) {
  const Tiling& tiling = params.plan.tiling;
  const StoredBits& stored = params.stored_bits;
  const u32 row = block / params.blocks_per_row;
  int met = 0, mine = block % params.blocks_per_row;
  const auto read_word = [&](int index) {
    TileWord word = params.plan.words[i64{row} * tiling.words_per_row() + index];
    if (params.runs_per_step == 1) word.kept &= ~word.full;
    return word;
  };
  for (KeptTiles tiles(tiling.words_per_row(), params.upwards); mine < stored.tiles_per_row;) {
    const auto step = tiles.next(read_word, params.runs_per_step, tiling.tile_keys, tiling.keys);
    if (!step.any) return;
    if (!step.partial || met++ != mine) continue;
    store_step(params, mask, row, step.start,
               stored.of_tile(row * stored.tiles_per_row + mine, tiling.tile_queries));
    mine += params.blocks_per_row;
  }
}

// Two independent jobs in one launch.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_refine(const __grid_constant__ PlannerParams params,
                   const __grid_constant__ Mask mask) {
  await_earlier_kernels();
  if (blockIdx.x < params.ordering_blocks) return order_rows(params);
  store_bits(params, mask, blockIdx.x - params.ordering_blocks);
}

}  // namespace foveate::instance
