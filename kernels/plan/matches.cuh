// Fills and reads the tables of a mask's labels.
#pragma once

#include "kernels/plan/mask_bits.cuh"

namespace foveate::instance {

FOVEATE_INLINE bool uses_matches(const PlannerParams& params) {
  return Mask::kMatches > 0 && params.matches.terms > 0;
}

FOVEATE_INLINE void raise_atomically(u32& field, u32 value) { atomicMax(&field, value); }

// A warp enters a tile's keys. Only the ends of a run can widen its label's reach.
FOVEATE_INLINE void enter_labels(const PlannerParams& params, const Mask& mask, u32 slice,
                                 int tile) {
  const Tiling& tiling = params.plan.tiling;
  const Slice at(tiling, slice);
  for (u32 i = lane_index(); i < tiling.keys_in(tile); i += kWarpSize) {
    const int key = tile * tiling.tile_keys + i;
    FOVEATE_UNROLL for (int term = 0; term < Mask::kMatches; ++term) {
      const auto label_at = [&](int place) {
        return Mask::label(mask.column(at.batch, at.head, Key<1>{place, 0}), term);
      };
      const u64 label = label_at(key);
      if (key > 0 && key + 1 < tiling.keys && label_at(key - 1) == label &&
          label_at(key + 1) == label) {
        continue;
      }
      params.matches.enter(
          slice, term, label, key, [](u32& field, u32 tag) { return atomicCAS(&field, 0U, tag); },
          raise_atomically);
    }
  }
}

// The whole block finds each term's reach for its row of tiles. `reaches` is in shared memory.
FOVEATE_INLINE void find_reaches(const PlannerParams& params, const Mask& mask, TileQueries queries,
                                 Reach* reaches) {
  const Tiling& tiling = params.plan.tiling;
  const u32 slice = blockIdx.x / tiling.query_tiles;
  const Slice at(tiling, slice);
  if (threadIdx.x < kMostMatches) reaches[threadIdx.x] = {};
  __syncthreads();
  for (u32 i = threadIdx.x; i < queries.count; i += kPlannerThreads) {
    const auto row = mask.row(at.batch, at.head, queries.at(i));
    FOVEATE_UNROLL for (int term = 0; term < Mask::kMatches; ++term) {
      reaches[term].include(params.matches.find(slice, term, Mask::label(row, term)),
                            raise_atomically);
    }
  }
  __syncthreads();
}

}  // namespace foveate::instance
