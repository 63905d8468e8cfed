// Where a backward task's tensors and terms lie.
#pragma once

#include "kernels/params/backward.h"
#include "kernels/walk/steps.cuh"

namespace foveate {

template <bool kOfKeys>
FOVEATE_INLINE Coordinates coordinates_of(const BackwardParams& params, const Task& task, int row) {
  const u32 head = task.first_head;
  return {row, static_cast<int>(kOfKeys ? head / params.walk.schedule.heads_per_key_head : head),
          task.batch};
}

template <BackwardShape kShape>
FOVEATE_INLINE const StridedRows& d_products_of(const BackwardParams& params) {
  return kShape.by_key() ? params.d_key : params.d_query;
}

FOVEATE_INLINE i64 terms_at(const BackwardParams& params, const Task& task, u32 query) {
  return (i64{task.batch} * params.query_heads + task.first_head) * params.terms.padded_queries +
         query;
}

FOVEATE_INLINE bool is_doubtful(const BackwardParams& params, const Task& task, u32 query) {
  if (query >= params.walk.schedule.queries) return false;
  const u8* own = params.terms.votes + terms_at(params, task, query) / kVotingRows;
  return (own[query < kVotingRows ? 0 : -1] | own[0] | own[1]) != 0;
}

// A whole warp calls this.
template <BackwardShape kShape>
FOVEATE_INLINE bool has_work(const BackwardParams& params, const Task& task) {
  if constexpr (!kShape.sums_rows()) return true;
  const u32 row = task.first_query + lane_index() * kWarpRows % kShape.tile_rows();
  return __any_sync(kAllLanes, is_doubtful(params, task, kShape.order().query_of(row)));
}

// What to add to the flags of every step.
FOVEATE_INLINE int far_rows_flag(const BackwardParams& params) {
  return (*params.terms.doubts & kSomeFar) != 0 ? Step::kFarRows : 0;
}

// Where the rows are queries.
struct OwnTerms {
  float lse, delta;
};

// Where the columns are queries.
template <int kColumns>
struct alignas(16) ColumnTerms {
  float lse[kColumns], delta[kColumns];
};

}  // namespace foveate
