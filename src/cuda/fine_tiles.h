// How a mask's grain shapes the tiles of either pass.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "src/plan/work.h"

namespace foveate::cuda {

inline bool is_fine(i64 grain) { return grain > 0 && grain <= kWarpgroupRows; }

// Each run of a tile costs its own copies and registers. Patches skip enough to pay for more.
constexpr int kMostRuns = 4, kMostRunsOfPatch = 8;

constexpr int kShortestRun = 16;

// The runs that a tile is gathered from.
inline int run_for(i64 grain, int tile, int most_runs = kMostRuns) {
  if (!is_fine(grain) || !std::has_single_bit(static_cast<u32>(tile))) return tile;
  return std::max({static_cast<int>(std::gcd<i64>(grain, tile)), kShortestRun, tile / most_runs});
}

// For a tile whose columns are keys.
inline int run_for(const Grain& grain, int tile, int most_runs = kMostRuns) {
  return run_for(grain.loose_ends ? kWarpgroupRows : grain.keys, tile, most_runs);
}

// The lines of a grid of `rows` that can be cut into patches, or 0.
inline int line_for(const Grain& grain, i64 rows) {
  constexpr i64 kMostRows = 1 << 27;  // The last patches' padding fits an int.
  const bool regular =
      grain.line > 0 && grain.line % RowOrder::kStrip == 0 && rows % grain.line == 0;
  return regular && rows >= kFewestLines * grain.line && rows <= kMostRows
             ? static_cast<int>(grain.line)
             : 0;
}

}  // namespace foveate::cuda
