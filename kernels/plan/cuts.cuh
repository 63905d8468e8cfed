// Cuts the queries into tiles that start where documents do. Any cuts give the right result: the
// tiles are classified afterwards.
#pragma once

#include "kernels/plan/mask_bits.cuh"

namespace foveate::instance {

// A bit for each of a stretch's rows that has other labels than the row before it.
class DocumentStarts {
 public:
  // The whole block calls this.
  FOVEATE_INLINE void find(const Mask& mask, Slice at, int first_query, int rows) {
#pragma unroll 8
    for (int row = threadIdx.x; row < round_up(rows, kPlannerThreads); row += kPlannerThreads) {
      const int query = first_query + min(row, rows - 1);
      const auto own = mask.row(at.batch, at.head, query),
                 earlier = mask.row(at.batch, at.head, max(query - 1, 0));
      bool differs = false;
      FOVEATE_UNROLL for (int term = 0; term < Mask::kMatches; ++term) {
        differs |= Mask::label(own, term) != Mask::label(earlier, term);
      }
      const u32 word = __ballot_sync(kAllLanes, differs);
      if (lane_index() == 0) words_[row / kWarpSize] = word;
    }
    __syncthreads();
  }

  // The last one up to `row`, or 0 if none is near. A whole warp calls this.
  FOVEATE_INLINE int latest(int row) const {
    const int index = row / kWarpSize - lane_index();
    const u32 word = index < 0 ? 0 : words_[index] & lowest_bits(row + 1 - index * kWarpSize);
    return __reduce_max_sync(kAllLanes, word == 0 ? 0 : index * kWarpSize + highest_bit(word));
  }

 private:
  u32 words_[CutTile::kTilesInStretch * CutTile::kMostQueries / kWarpSize];
};

// A block cuts one stretch. A tile ends at its last start of a document, if that leaves it enough
// rows, and the stretch enough tiles.
FOVEATE_INLINE void cut_stretch(const PlannerParams& params, const Mask& mask, u32 block) {
  __shared__ DocumentStarts starts;
  const Tiling& tiling = params.plan.tiling;
  const u32 slice = block / tiling.stretches(), stretch = block % tiling.stretches();
  const int height = tiling.tile_queries, first_query = stretch * CutTile::kTilesInStretch * height;
  const int rows = min(CutTile::kTilesInStretch * height, tiling.queries - first_query);
  starts.find(mask, Slice(tiling, slice), first_query, rows);
  if (threadIdx.x >= kWarpSize) return;

  const int first_tile = stretch * CutTile::kInStretch;
  CutTile* cut = params.plan.cuts + slice * tiling.query_tiles + first_tile;
  // The keys start on the grid of their runs. Under a diagonal they end with the queries, and would
  // take one more step if those did not end on that grid too.
  const int on_grid = params.has_diagonal ? -tiling.tile_keys : -1;
  int row = 0;
  for (int left = min(CutTile::kInStretch, tiling.query_tiles - first_tile) - 1; left >= 0;
       --left) {
    int end = min((row & on_grid) + height, rows);
    if (end < rows) {
      const int start = starts.latest(end);
      const bool is_tall = 5 * (start - row) >= 2 * height;
      if (is_tall && rows - (start & on_grid) <= left * height) end = start;
    }
    if (lane_index() == 0) *cut++ = {row < rows ? first_query + row : 0, end - row};
    row = end;
  }
}

}  // namespace foveate::instance
