// The planner: bound the hoisted values, classify the tiles, then order the rows and store the bits
// of partial tiles. The generated source defines Mask in namespace `instance`, and then includes
// this file.
#pragma once

#include "kernels/params/plan.h"
#include "kernels/plan/bounds.cuh"
#include "kernels/tile/register_tile.cuh"

namespace foveate::instance {

using RowBounds = Mask::Row<Interval>;
using ColumnBounds = Mask::Column<Interval>;
constexpr int kWarps = kPlannerThreads / kWarpSize;

struct Slice {
  int batch, head;
  FOVEATE_INLINE Slice(const Tiling& tiling, u32 index)
      : batch(index / tiling.heads), head(index % tiling.heads) {}
};

// One warp to each tile of queries and each tile of keys.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_bound(const __grid_constant__ PlannerParams params, const __grid_constant__ Mask mask) {
  await_earlier_kernels();
  const Tiling& tiling = params.plan.tiling;
  const u32 per_slice = tiling.query_tiles + tiling.key_tiles;
  const u32 item = warp_in_grid(), slice = item / per_slice;
  if (slice >= tiling.slices()) return;
  const Slice at(tiling, slice);
  if (int tile = item % per_slice; tile < tiling.query_tiles) {
    const auto bounds = bound_hoisted<RowBounds>(tiling.queries_in(tile), [&](int i) {
      return mask.row(at.batch, at.head, tile * tiling.tile_queries + i);
    });
    if (lane_index() == 0) {
      static_cast<RowBounds*>(params.row_bounds)[slice * tiling.query_tiles + tile] = bounds;
    }
  } else {
    tile -= tiling.query_tiles;
    const auto bounds = bound_hoisted<ColumnBounds>(tiling.keys_in(tile), [&](int i) {
      return mask.column(at.batch, at.head, Key<1>{tile * tiling.tile_keys + i, 0});
    });
    if (lane_index() == 0) {
      static_cast<ColumnBounds*>(params.column_bounds)[slice * tiling.key_tiles + tile] = bounds;
    }
  }
}

// The range of the mask over one tile, found by a warp that stops once it has seen both values.
FOVEATE_INLINE Interval<bool> evaluate_tile(const Mask& mask, const Tiling& tiling, Slice at,
                                            int query_tile, int key_tile) {
  const int queries = tiling.queries_in(query_tile), keys = tiling.keys_in(key_tile);
  const auto row = [&](int i) {
    return mask.row(at.batch, at.head, query_tile * tiling.tile_queries + i);
  };
  const auto column = [&](int i) {
    return mask.column(at.batch, at.head, Key<1>{key_tile * tiling.tile_keys + i, 0});
  };
  // A 4 x 8 sample with the corners in it settles most partial tiles.
  const int lane = lane_index();
  bool any = mask.element(row(i64{queries - 1} * (lane / 8) / 3),
                          column(i64{keys - 1} * (lane % 8) / 7), 0);
  bool all = any;
  const auto range = [&] {
    return Interval<bool>{__all_sync(kAllLanes, all) != 0, __any_sync(kAllLanes, any) != 0};
  };
  constexpr int kRowsPerVote = 16;
  for (u32 first_query = 0; first_query < queries; first_query += kRowsPerVote) {
    for (u32 first_key = 0; first_key < keys; first_key += kWarpSize) {
      if (!range().point()) return range();
      const auto mine = column(min(first_key + lane, keys - 1));
#pragma unroll(Mask::kUnroll ? 4 : 1)
      for (u32 query = first_query; query < min(first_query + kRowsPerVote, queries); ++query) {
        const bool kept = mask.element(row(query), mine, 0);
        any |= kept, all &= kept;
      }
    }
  }
  return range();
}

// One block to each row of tiles. A thread bounds a tile; the warps share those left undecided.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_classify(const __grid_constant__ PlannerParams params,
                     const __grid_constant__ Mask mask) {
  __shared__ Interval<bool> ranges[kPlannerThreads];
  __shared__ u8 undecided[kPlannerThreads];
  __shared__ int undecided_count;
  await_earlier_kernels();
  const Tiling& tiling = params.plan.tiling;
  const u32 row = blockIdx.x, slice = row / tiling.query_tiles;
  const RowBounds row_bounds = static_cast<const RowBounds*>(params.row_bounds)[row];
  const ColumnBounds* column_bounds =
      static_cast<const ColumnBounds*>(params.column_bounds) + slice * tiling.key_tiles;

  int kept_tiles = 0;
  for (u32 first = 0; first < tiling.key_tiles; first += kPlannerThreads) {
    if (threadIdx.x == 0) undecided_count = 0;
    __syncthreads();
    const u32 tile = first + threadIdx.x;
    Interval<bool> range{};
    if (tile < tiling.key_tiles) range = mask.bound(row_bounds, column_bounds[tile]);
    if (!range.point()) undecided[atomicAdd(&undecided_count, 1)] = threadIdx.x;
    __syncthreads();
    for (int i = threadIdx.x / kWarpSize; i < undecided_count; i += kWarps) {
      const auto exact = evaluate_tile(mask, tiling, Slice(tiling, slice), row % tiling.query_tiles,
                                       first + undecided[i]);
      if (lane_index() == 0) ranges[undecided[i]] = exact;
    }
    __syncthreads();
    if (!range.point()) range = ranges[threadIdx.x];
    const TileWord word{__ballot_sync(kAllLanes, range.high), __ballot_sync(kAllLanes, range.low)};
    if (lane_index() == 0 && tile < tiling.key_tiles) {
      params.plan.words[i64{row} * tiling.words_per_row() + tile / kTilesPerWord] = word;
    }
    kept_tiles += __syncthreads_count(range.high);
  }
  if (threadIdx.x == 0) params.plan.kept_tiles[row] = kept_tiles;
}

// One block sorts each run of kPlannerThreads rows by their work. The runs stay whole, since their
// rows share keys in the cache, and start from the slice's heavier end.
FOVEATE_INLINE void order_rows(const PlannerParams& params) {
  __shared__ int work[kPlannerThreads];
  const int tiles = params.plan.tiling.query_tiles;
  const u32 runs = ceil_div(tiles, kPlannerThreads);
  const u32 first_row = blockIdx.x / runs * tiles;
  const int* kept = params.plan.kept_tiles + first_row;
  const int first_tile = blockIdx.x % runs * kPlannerThreads;
  const int count = min(kPlannerThreads, tiles - first_tile), mine = threadIdx.x;
  if (mine < count) work[mine] = kept[first_tile + mine];
  __syncthreads();
  if (mine >= count) return;
  int rank = kept[0] > kept[tiles - 1] ? first_tile : tiles - first_tile - count;
  for (int other = 0; other < count; ++other) {
    rank += work[other] > work[mine] || (work[other] == work[mine] && other > mine);
  }
  params.plan.order[first_row + rank] = first_tile + mine;
}

FOVEATE_INLINE void store_tile(const Mask& mask, const Tiling& tiling, u32 row, int key_tile,
                               u32* words) {
  const Slice at(tiling, row / tiling.query_tiles);
  const int slots = slots_before(tiling.keys_in(key_tile));
  for (int warp = threadIdx.x / kWarpSize; warp * 16 < tiling.tile_queries; warp += kWarps) {
    const u32 first_query = row % tiling.query_tiles * tiling.tile_queries + warp * 16;
    const auto upper = mask.row(at.batch, at.head, first_query + row_in_warp(0));
    const auto lower = mask.row(at.batch, at.head, first_query + row_in_warp(1));
    uint2 bits{};
#pragma unroll(Mask::kUnroll ? 8 : 1)
    for (int slot = 0; slot < slots; ++slot) {
      const Key<1> key{key_tile * tiling.tile_keys + column_in_tile(slot), 0};
      const auto column = mask.column(at.batch, at.head, key);
      bits.x |= u32{mask.element(upper, column, 0)} << slot;
      bits.y |= u32{mask.element(lower, column, 0)} << slot;
    }
    reinterpret_cast<uint2*>(words)[warp * kWarpSize + lane_index()] = bits;
  }
}

// A row's blocks take its partial tiles in turn, from the last, which is how the kernel meets them.
FOVEATE_INLINE void store_bits(const PlannerParams& params, const Mask& mask, u32 block) {
  const Tiling& tiling = params.plan.tiling;
  const StoredBits& stored = params.stored_bits;
  const u32 row = block / params.blocks_per_row;
  int met = 0, mine = block % params.blocks_per_row;
  for (int index = tiling.words_per_row() - 1; index >= 0; --index) {
    const TileWord word = params.plan.words[i64{row} * tiling.words_per_row() + index];
    for (u32 partial = word.kept & ~word.full; partial != 0;
         partial ^= 1U << highest_bit(partial)) {
      if (mine >= stored.tiles_per_row) return;
      if (met++ != mine) continue;
      store_tile(mask, tiling, row, index * kTilesPerWord + highest_bit(partial),
                 stored.of_tile(row * stored.tiles_per_row + mine, tiling.tile_queries));
      mine += params.blocks_per_row;
    }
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
