// Sums a warp's rows of a tile along the diagonals, where a relative bias is the same entry.
#pragma once

#include "kernels/tile/register_tile.cuh"

namespace foveate {

template <int kColumns>
class DiagonalSums {
 public:
  FOVEATE_INLINE void add(int row, int slot, float amount) {
    sums_[slot / 2 + kBefore - row][slot % 2] += amount;
  }

  // Calls `take(column, sum)` for each diagonal in one lane. It meets that lane's first row in
  // `column`, which may lie before the tile.
  template <class Take>
  FOVEATE_INLINE void collect(Take take) {
    const int row = row_in_warp(0);
    fold<1, 0>(row % 2 == 0 ? 1 : 0);
    fold<2, 1>(1);
    fold<4, 1>(2);
    if (row >= 2) return;
    FOVEATE_UNROLL for (int group = 0; group < kGroups; ++group) {
      take(8 * (group - kBefore) + column_in_tile(1), sums_[group][1]);
    }
  }

 private:
  // Groups of 8 columns. The lower rows' diagonals cross the first row before the tile starts.
  static constexpr int kBefore = 2, kGroups = kColumns / 8 + kBefore;

  // Adds to the odd columns those of the row kRows away, from `lanes` further on in its quad.
  template <int kRows, int kFrom>
  FOVEATE_INLINE void fold(int lanes) {
    const int own = lane_index() % kQuad;
    const int source = (row_in_warp(0) ^ kRows) * kQuad + (own + lanes) % kQuad;
    // The start of a quad serves the end of the group before.
    const bool wraps = (row_in_warp(0) & kRows) != 0 && own < ceil_div(kRows, 2);
    FOVEATE_UNROLL for (int group = 0; group < kGroups; ++group) {
      const float next = group + 1 < kGroups ? sums_[group + 1][kFrom] : 0;
      sums_[group][1] += __shfl_sync(kAllLanes, wraps ? next : sums_[group][kFrom], source);
    }
  }

  float sums_[kGroups][2] = {};
};

}  // namespace foveate
