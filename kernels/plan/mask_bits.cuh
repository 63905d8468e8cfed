// Writes a costly mask's bits, and reads them in place of the mask.
#pragma once

#include "kernels/params/planner.h"
#include "kernels/plan/bounds.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate::instance {

struct Slice {
  int batch, head;
  FOVEATE_INLINE Slice(const Tiling& tiling, u32 index)
      : batch(index / tiling.heads), head(index % tiling.heads) {}
};

// One block to each word of the plan. A thread takes one key and a quarter of a tile's queries.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_remember(const __grid_constant__ MaskBits bits, const __grid_constant__ Mask mask) {
  await_earlier_kernels();
  if constexpr (!Mask::kUnroll) {
    constexpr int kTile = MaskBits::kTile, kParts = kPlannerThreads / kTile, kEach = kTile / kParts;
    __shared__ u32 first_slot;
    const Tiling& tiling = bits.plan.tiling;
    const TileWord word = bits.plan.words[blockIdx.x];
    u32 partial = word.kept & ~word.full;
    if (threadIdx.x == 0) {
      bits.first_slots[blockIdx.x] = first_slot = atomicAdd(bits.used, __popc(partial));
    }
    __syncthreads();
    const u32 row = blockIdx.x / tiling.words_per_row(), part = threadIdx.x / kTile;
    const u32 first_query = row % tiling.query_tiles * kTile + part * kEach;
    const Slice at(tiling, row / tiling.query_tiles);
    for (u32 slot = first_slot; partial != 0 && slot < bits.slots; partial &= partial - 1, ++slot) {
      const u32 tile = blockIdx.x % tiling.words_per_row() * kTilesPerWord + __ffs(partial) - 1;
      const int key = lesser<u32>(tile * kTile + threadIdx.x % kTile, tiling.keys - 1);
      const auto column = mask.column(at.batch, at.head, Key<1>{key, 0});
      u32 kept = 0;
#pragma unroll 1
      for (int i = 0; i < kEach; ++i) {
        const int query = lesser<u32>(first_query + i, tiling.queries - 1);
        kept |= u32{mask.element(mask.row(at.batch, at.head, query), column, 0)} << i;
      }
      reinterpret_cast<u16*>(bits.tiles + u64{slot} * kTile + threadIdx.x % kTile)[part] = kept;
    }
  }
}

constexpr int kSquare = 16, kSquareSlots = kSquare / kQuad;

FOVEATE_INLINE bool can_recall(const PlannerParams& params) {
  return !Mask::kUnroll && params.mask_bits.given();
}

// A lane's bits of the aligned square that starts at this pair, for each of its two rows. Returns
// false if there was no room for them.
FOVEATE_INLINE bool recall_square(const PlannerParams& params, Slice at, u32 first_row,
                                  u32 first_column, u32 (&rows)[kThreadRows]) {
  const bool turned = params.transposed;
  const MaskBits::Tile tile = params.mask_bits.tile_at(
      at.batch, at.head, turned ? first_column : first_row, turned ? first_row : first_column);
  FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
    rows[row] = 0;
    FOVEATE_UNROLL for (int slot = 0; slot < kSquareSlots; ++slot) {
      const u32 down = first_row + row_in_warp(row), across = first_column + column_in_tile(slot);
      const u64 queries = tile.queries_of(turned ? down : across);
      rows[row] |= (queries >> (turned ? across : down) % MaskBits::kTile & 1) << slot;
    }
  }
  return tile.known;
}

// The same for the range over a whole tile, which a warp finds together.
FOVEATE_INLINE bool recall_tile(const PlannerParams& params, Slice at, TileQueries queries,
                                int key_tile, Interval<bool>& range) {
  const Tiling& tiling = params.plan.tiling;
  range = {true, false};
  for (int down = 0; down < queries.count; down += kSquare) {
    for (int across = 0; across < tiling.keys_in(key_tile); across += kSquare) {
      u32 rows[kThreadRows];
      if (!recall_square(params, at, queries.at(down), key_tile * tiling.tile_keys + across,
                         rows)) {
        return false;
      }
      range.low &= __all_sync(kAllLanes, (rows[0] & rows[1]) == lowest_bits(kSquareSlots)) != 0;
      range.high |= __any_sync(kAllLanes, (rows[0] | rows[1]) != 0) != 0;
      if (!range.low && range.high) return true;
    }
  }
  return true;
}

}  // namespace foveate::instance
