// Tiles whose rows are bundles. The map is of [batch][query][head][column], and its box is the
// heads of one bundle. The padding is never written, and must have been cleared.
#pragma once

#include "kernels/params/lists.h"
#include "kernels/tile/shared_tile.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

FOVEATE_INLINE Coordinates bundle_at(const Task& task, int heads, int query) {
  return {task.first_head * heads, query, task.batch};
}

// As `join_load`. A query past the end arrives as zeros.
template <int kBundleRows, class Element, int kRows, int kColumns>
FOVEATE_INLINE void join_bundles(SharedTile<Element, kRows, kColumns>& tile, const TensorMap& map,
                                 const Task& task, int heads, Barrier& done, auto query_of) {
  constexpr int kBundles = kRows / kBundleRows;
  done.expect(kBundles * heads * tile.kSlabs * tile.kRowBytes);
  FOVEATE_UNROLL for (int bundle = 0; bundle < kBundles; ++bundle) {
    tile.start_copies(map, bundle_at(task, heads, query_of(bundle)), done, bundle * kBundleRows);
  }
}

// For a task's own.
template <int kBundleRows>
FOVEATE_INLINE void join_bundles(auto& tile, const TensorMap& map, const Task& task, int heads,
                                 Barrier& done) {
  join_bundles<kBundleRows>(tile, map, task, heads, done, [&](int bundle) {
    return static_cast<u32>(task.first_query) / kBundleRows + bundle;
  });
}

}  // namespace foveate
