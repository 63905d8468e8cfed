// Bounds the hoisted values, and then classifies coarse to fine: words of 32 tiles by their bounds,
// the tiles of undecided words by theirs, and undecided tiles pair by pair.
#pragma once

#include "kernels/plan/cuts.cuh"
#include "kernels/plan/matches.cuh"
#include "kernels/plan/table_scan.cuh"

namespace foveate::instance {

using RowBounds = Mask::Row<Interval>;
using ColumnBounds = Mask::Column<Interval>;
constexpr int kWarps = kPlannerThreads / kWarpSize;

FOVEATE_INLINE RowBounds bound_queries(const Mask& mask, Slice at, TileQueries queries) {
  return bound_hoisted<RowBounds>(
      queries.count, [&](int i) { return mask.row(at.batch, at.head, queries.at(i)); });
}

FOVEATE_INLINE bool is_cut(const PlannerParams& params) {
  return Mask::kMatches > 0 && params.plan.cuts != nullptr;
}

// One warp to each tile of queries and each tile of keys. Tiles that are to be cut are not known
// yet: the first blocks cut them instead.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_bound(const __grid_constant__ PlannerParams params, const __grid_constant__ Mask mask) {
  await_earlier_kernels();
  if (!params.is_needed()) return;
  const Tiling& tiling = params.plan.tiling;
  const u32 cutting_blocks = tiling.slices() * tiling.stretches();
  if (is_cut(params) && blockIdx.x < cutting_blocks) return cut_stretch(params, mask, blockIdx.x);
  const int query_tiles = is_cut(params) ? 0 : tiling.query_tiles;
  const u32 per_slice = query_tiles + tiling.key_tiles;
  const u32 item = warp_in_grid() - cutting_blocks * kWarps, slice = item / per_slice;
  if (slice >= tiling.slices()) return;
  const Slice at(tiling, slice);
  if (int tile = item % per_slice; tile < query_tiles) {
    const u32 row = slice * query_tiles + tile;
    const RowBounds bounds = bound_queries(mask, at, params.plan.queries_of(row));
    if (lane_index() == 0) static_cast<RowBounds*>(params.row_bounds)[row] = bounds;
  } else {
    tile -= query_tiles;
    const auto bounds = bound_hoisted<ColumnBounds>(tiling.keys_in(tile), [&](int i) {
      return mask.column(at.batch, at.head, Key<1>{tile * tiling.tile_keys + i, 0});
    });
    if (lane_index() == 0) {
      static_cast<ColumnBounds*>(params.column_bounds)[slice * tiling.key_tiles + tile] = bounds;
    }
    if (uses_matches(params)) enter_labels(params, mask, slice, tile);
  }
}

// One warp to each word.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_coarsen(const __grid_constant__ PlannerParams params) {
  await_earlier_kernels();
  if (!params.is_needed()) return;
  const Tiling& tiling = params.plan.tiling;
  const u32 item = warp_in_grid(), slice = item / tiling.words_per_row();
  if (slice >= tiling.slices()) return;
  const u32 tile = item % tiling.words_per_row() * kTilesPerWord + lane_index();
  const ColumnBounds bounds = hull_of_lanes(static_cast<const ColumnBounds*>(
      params.column_bounds)[slice * tiling.key_tiles + min(tile, tiling.key_tiles - 1)]);
  if (lane_index() == 0) static_cast<ColumnBounds*>(params.word_bounds)[item] = bounds;
}

// The range of the mask over one tile, found by a warp that stops once it has seen both values.
FOVEATE_INLINE Interval<bool> evaluate_tile(const Mask& mask, const Tiling& tiling, Slice at,
                                            TileQueries rows, int key_tile) {
  const int queries = rows.count, keys = tiling.keys_in(key_tile);
  const auto row = [&](int i) { return mask.row(at.batch, at.head, rows.at(i)); };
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

// What is known of a row of tiles.
struct TileRow {
  Slice at;
  TileQueries queries;
  RowBounds bounds;
  const Reach* reaches;

  FOVEATE_INLINE Interval<bool> bound(const PlannerParams& params, const Mask& mask,
                                      const ColumnBounds& columns, u32 first_tile,
                                      int tiles) const {
    const u32 apart = uses_matches(params) ? terms_apart(reaches, Mask::kMatches,
                                                         params.plan.tiling, first_tile, tiles)
                                           : 0;
    return mask.bound(bounds, columns, apart);
  }

  // A whole warp calls this, for a tile that the bounds leave undecided.
  template <class Functor>
  FOVEATE_INLINE Interval<bool> look_at(const PlannerParams& params, const Functor& mask,
                                        const ColumnBounds& columns, int key_tile) const {
    const Tiling& tiling = params.plan.tiling;
    Interval<bool> range;
    if (can_recall(params) && recall_tile(params, at, queries, key_tile, range)) return range;
    if constexpr (ReadsPairs<Functor>) {
      range = mask.bound(bounds, columns, 0, scan_table(mask, tiling, at, queries, key_tile));
      if (range.point()) return range;
    }
    return evaluate_tile(mask, tiling, at, queries, key_tile);
  }
};

// The whole block calls this, each thread with a tile, which may lie past the end. The warps share
// the tiles that bounds leave undecided.
FOVEATE_INLINE Interval<bool> classify_tiles(const PlannerParams& params, const Mask& mask,
                                             const TileRow& row, u32 tile) {
  __shared__ Interval<bool> ranges[kPlannerThreads];
  __shared__ u32 undecided[kPlannerThreads];
  __shared__ int undecided_count;
  const Tiling& tiling = params.plan.tiling;
  const u32 slice = blockIdx.x / tiling.query_tiles;
  const auto* bounds = static_cast<const ColumnBounds*>(params.column_bounds);
  if (threadIdx.x == 0) undecided_count = 0;
  __syncthreads();
  Interval<bool> range{};
  if (tile < tiling.key_tiles) {
    range = row.bound(params, mask, bounds[slice * tiling.key_tiles + tile], tile, 1);
  }
  const int place = range.point() ? 0 : atomicAdd(&undecided_count, 1);
  if (!range.point()) undecided[place] = tile;
  __syncthreads();
  for (int i = threadIdx.x / kWarpSize; i < undecided_count; i += kWarps) {
    const Interval<bool> exact =
        row.look_at(params, mask, bounds[slice * tiling.key_tiles + undecided[i]], undecided[i]);
    if (lane_index() == 0) ranges[i] = exact;
  }
  __syncthreads();
  return range.point() ? range : ranges[place];
}

FOVEATE_INLINE void clear_row(const Plan& plan, u32 row) {
  const u32 words = plan.tiling.words_per_row();
  for (u32 i = threadIdx.x; i < words; i += kPlannerThreads) plan.words[i64{row} * words + i] = {};
  if (threadIdx.x == 0) plan.kept_tiles[row] = 0;
}

// One block to each row of tiles. A thread bounds a word, and a warp takes each that is undecided.
extern "C" __global__ void __launch_bounds__(kPlannerThreads)
    foveate_classify(const __grid_constant__ PlannerParams params,
                     const __grid_constant__ Mask mask) {
  __shared__ u32 undecided[kPlannerThreads];
  __shared__ int undecided_count, kept_tiles;
  __shared__ Reach reaches[kMostMatches];
  if (threadIdx.x == 0) undecided_count = kept_tiles = 0;
  await_earlier_kernels();
  if (!params.is_needed()) return;
  const Tiling& tiling = params.plan.tiling;
  const u32 row = blockIdx.x, words = tiling.words_per_row();
  const Slice at(tiling, row / tiling.query_tiles);
  const TileQueries queries = params.plan.queries_of(row);
  if (is_cut(params) && queries.count == 0) return clear_row(params.plan, row);
  const TileRow known{at, queries,
                      is_cut(params) ? bound_queries(mask, at, queries)
                                     : static_cast<const RowBounds*>(params.row_bounds)[row],
                      reaches};
  if (uses_matches(params)) find_reaches(params, mask, queries, reaches);
  const auto* word_bounds = static_cast<const ColumnBounds*>(params.word_bounds);
  int kept = 0;
  const auto write = [&](u32 index, TileWord word) {
    params.plan.words[i64{row} * words + index] = word;
    kept += __popc(word.kept);
  };

  int done = 0;
  for (u32 first = 0; first < words; first += kPlannerThreads) {
    __syncthreads();
    if (const u32 index = first + threadIdx.x; index < words) {
      const auto range =
          word_bounds == nullptr
              ? Interval<bool>::any()
              : known.bound(params, mask, word_bounds[row / tiling.query_tiles * words + index],
                            index * kTilesPerWord, kTilesPerWord);
      const u32 all = range.low ? tiling.tiles_in(index) : 0;
      if (range.point()) write(index, {all, all});
      if (!range.point()) undecided[atomicAdd(&undecided_count, 1) - done] = index;
    }
    __syncthreads();
    const int count = undecided_count - done;
    for (int next = 0; next < count; next += kWarps) {
      const int mine = next + threadIdx.x / kWarpSize;
      const u32 index = mine < count ? undecided[mine] : words;
      const auto range = classify_tiles(params, mask, known, index * kTilesPerWord + lane_index());
      const TileWord word{__ballot_sync(kAllLanes, range.high),
                          __ballot_sync(kAllLanes, range.low)};
      if (lane_index() == 0 && index < words) write(index, word);
    }
    done += count;
  }
  kept = sum_lanes<kWarpSize>(kept);
  if (lane_index() == 0) atomicAdd(&kept_tiles, kept);
  __syncthreads();
  if (threadIdx.x == 0) params.plan.kept_tiles[row] = kept_tiles;
}

}  // namespace foveate::instance
