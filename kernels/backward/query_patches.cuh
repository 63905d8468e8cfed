// How Hopper makes a step's share of the query's gradient. The scores' gradients go through shared
// memory, which transposes them and joins the two warpgroups' keys. Each warp then makes one patch.
#pragma once

#include "kernels/backward/query_sums.cuh"
#include "kernels/backward/storage.cuh"
#include "kernels/tile/matmul.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Score>
struct QueryPatches {
  using Sums = QuerySums<Element, kShape>;
  using Patch = typename Sums::Patch;
  static constexpr bool kSplitsQueries = kShape.tile_columns > kSlabColumns;  // Or else the head.

  BackwardStorage<Element, kShape, Score>& storage;
  int warp;
  u32 buffer = 0;
  // The strips of this step's patch and the last.
  u32 noted = Sums::kNowhere, due = Sums::kNowhere;

  FOVEATE_INLINE void note(const BackwardParams& params, const Task& task, const auto& columns) {
    buffer = uniform(buffer);
    noted = Sums::strip_at(params, task,
                           columns.key_in((kSplitsQueries ? warp : warp % 4) * kWarpRows));
  }

  // In a warpgroup's turn, it starts the last step's patch and publishes this step's half. So the
  // turns alone order all accesses to the two buffers. A task's first patch is of stale memory, and
  // is not added: ptxas would serialise a matmul that ran only sometimes.
  FOVEATE_INLINE void start(Patch& patch, u32 row_stage) const {
    // A lone warpgroup takes no turns.
    if constexpr (kShape.warpgroups == 1) named_barrier_wait<128>(1);
    const int group = warp / 4;
    start_matmul<Element, kShape.tile_rows(), true, true>(
        patch, storage.d_scores[buffer].by_rows(kSplitsQueries ? group : 0),
        storage.row_products[row_stage].by_rows(kSplitsQueries ? 0 : group), false);
  }

  FOVEATE_INLINE void publish(const RegisterTile<Element, kShape.tile_columns>& d_scores) {
    storage.d_scores[buffer ^= 1].write_warp_rows(warp * kWarpRows, d_scores);
    fence_async_proxy();
  }

  FOVEATE_INLINE void add(const BackwardParams& params, Patch& patch) {
    Sums::add(params, due, kShape.slabs() == 1 ? 0 : warp / 4, patch);
    due = noted, noted = Sums::kNowhere;
  }
};

}  // namespace foveate
