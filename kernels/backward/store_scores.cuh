// The first launch's part of stored_scores.h.
#pragma once

#include "kernels/backward/places.cuh"

namespace foveate {

// A warp stores a step's gradients of the scores, for its keys from the tile's `first_row` on.
template <class Element, int kColumns>
FOVEATE_INLINE void store_scores(const BackwardParams& params, const Task& task, int first_row,
                                 const auto& columns,
                                 const RegisterTile<Element, kColumns>& d_scores) {
  const u32 key = task.first_query + first_row,
            head = task.batch * params.query_heads + task.first_head;
  u8* const own = as_base(params.stored_scores.first_block(head, key / StoredScores::kKeys) +
                          StoredScores::offset_of(key % StoredScores::kKeys + row_in_warp(0),
                                                  lane_index() % kQuad * 4));
  FOVEATE_UNROLL for (int strip = 0; strip < kColumns / kWarpRows; ++strip) {
    const u32 query = columns.key_in(strip * kWarpRows);
    if (query >= params.walk.schedule.keys) continue;
    u8* const to = own + query * u64{StoredScores::kBytes / kWarpRows};
    const auto& pairs = d_scores.steps[strip];
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      store_once(to + StoredScores::offset_of(8 * row, 0), pairs[row], pairs[row + 2]);
    }
  }
}

}  // namespace foveate
