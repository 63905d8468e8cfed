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

}  // namespace foveate
