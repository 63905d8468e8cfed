#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/plan.h"

namespace foveate {

// A whole warp calls `visit(tile, whether it is partial)` for each kept tile of a row of a plan.
// The last keys come first: under most masks they score highest, so the maximum settles early.
template <class ReadWord, class Visit>
FOVEATE_INLINE void for_each_kept_tile(int words, ReadWord read_word, Visit visit) {
  for (int top = words - 1; top >= 0; top -= kWarpSize) {
    const TileWord mine = top < lane_index() ? TileWord{} : read_word(top - lane_index());
    for (u32 lanes = __ballot_sync(kAllLanes, mine.kept != 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const u32 full = __shfl_sync(kAllLanes, mine.full, lane);
      for (u32 kept = __shfl_sync(kAllLanes, mine.kept, lane); kept != 0;) {
        const int bit = highest_bit(kept);
        kept ^= 1U << bit;
        visit((top - lane) * kTilesPerWord + bit, (full >> bit & 1) == 0);
      }
    }
  }
}

// The plan's tiles are runs, and a step takes the next `runs` that are kept. This calls
// `visit(start, partial, ragged)` for each step. Lane `run` gets that run's `start`, in ascending
// order, and a missing run starts at `keys`. In a ragged step, not every column is a key.
template <class ReadWord, class Visit>
FOVEATE_INLINE void for_each_step(int words, ReadWord read_word, int runs, int run_keys, int keys,
                                  Visit visit) {
  int start = keys, gathered = 0;
  bool partial = false, ragged = false;
  for_each_kept_tile(words, read_word, [&](int run, bool run_is_partial) {
    const int later = __shfl_up_sync(kAllLanes, start, 1);
    start = runs == 1 || lane_index() == 0 ? run * run_keys : later;
    partial |= run_is_partial, ragged |= keys - run * run_keys < run_keys;
    if (runs > 1 && ++gathered < runs) return;
    visit(start, partial, ragged);
    start = keys, gathered = 0, partial = ragged = false;
  });
  if (gathered > 0) visit(start, partial, true);
}

}  // namespace foveate
