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
  return (i64{task.batch} * params.query_heads + task.first_head) * params.terms.padded_rows +
         query;
}

template <BackwardShape kShape>
FOVEATE_INLINE Bundles bundles_of(const BackwardParams& params) {
  return {greater(kShape.bundle_rows, 1), kShape.selects() ? params.walk.schedule.packed_heads : 1};
}

// Of a task's row, where those are queries.
template <BackwardShape kShape>
FOVEATE_INLINE bool is_real_query(const BackwardParams& params, u32 row) {
  return row < params.walk.schedule.queries && bundles_of<kShape>(params).is_head(row);
}
template <BackwardShape kShape>
FOVEATE_INLINE Coordinates query_in_tensors(const BackwardParams& params, const Task& task,
                                            int row) {
  return bundles_of<kShape>(params).in_tensors({row, task.first_head, task.batch});
}
template <BackwardShape kShape>
FOVEATE_INLINE i64 stream_of(const BackwardParams& params, Coordinates query) {
  return i64{query.batch} * params.query_heads * bundles_of<kShape>(params).heads + query.head;
}

template <BackwardShape kShape>
FOVEATE_INLINE bool is_doubtful(const BackwardParams& params, const Task& task, u32 row) {
  if (!is_real_query<kShape>(params, row)) return false;
  const Coordinates at = query_in_tensors<kShape>(params, task, row);
  const u32 query = at.row;
  const u8* own =
      params.terms.votes +
      (stream_of<kShape>(params, at) * params.terms.padded_queries + query) / kVotingRows;
  return (own[query < kVotingRows ? 0 : -1] | own[0] | own[1]) != 0;
}

// A whole warp calls this.
template <BackwardShape kShape>
FOVEATE_INLINE bool has_work(const BackwardParams& params, const Task& task) {
  if constexpr (!kShape.sums_rows()) return true;
  // A bundle's heads each have their own votes.
  constexpr int kApart = kShape.selects() ? 1 : kWarpRows;
  bool any = false;
  for (int row = lane_index() * kApart; row < kShape.tile_rows(); row += kWarpSize * kApart) {
    any |= is_doubtful<kShape>(params, task, kShape.order().query_of(task.first_query + row));
  }
  return __any_sync(kAllLanes, any);
}

// What to add to the flags of every step.
FOVEATE_INLINE int far_rows_flag(const BackwardParams& params) {
  return (*params.terms.doubts & kSomeFar) != 0 ? Step::kFarRows : 0;
}

// Whether it has keys past the end that would reach the query's gradient, or the bias's.
template <BackwardShape kShape>
FOVEATE_INLINE bool has_ragged_rows(const BackwardParams& params, const Task& task) {
  constexpr bool kMatters =
      kShape.pass == Pass::kAll || kShape.stores_scores() || kShape.sums_bias();
  const u32 last = kShape.order().query_of(task.first_query + kShape.tile_rows() - 1);
  return kMatters && !kShape.selects() && last >= params.walk.schedule.queries;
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
