// Dense decode: how a launch's parts share out the batch's keys.
//
// The requests' steps lie end to end, and each part takes as long a stretch of them. Only its first
// and its last piece can be less than a request, so scratch does not grow with the batch. Whoever
// walks a part adds up the lengths itself, which spares a launch.
#pragma once

#include "kernels/params/gather.h"
#include "kernels/tile/merge.cuh"

namespace foveate {

constexpr int kStepsToBegin = 2;  // What a request's query and output cost.
constexpr int kShortestStretch = 2;

FOVEATE_INLINE u32 cost_of(const Requests& requests, i64 request) {
  if (request >= requests.count) return 0;
  return kStepsToBegin + max(ceil_div(requests.whole(request).keys, kStepSlots), 1);
}

FOVEATE_INLINE i64 stretch_of(const GatherParams& params, bool checks) {
  const Requests& requests = params.dense.requests;
  i64 total = 0;
#pragma unroll 4
  for (i64 request = lane_index(); request < requests.count; request += kWarpSize) {
    total += cost_of(requests, request);
  }
  for (i64 request = lane_index(); checks && request < requests.count; request += kWarpSize) {
    requests.check(request, params.dense.alarm);
  }
  return greater<i64>(ceil_div<i64>(sum_lanes<kWarpSize>(total), params.schedule.parts),
                      kShortestStretch);
}

// Whole warps call this. The task's batch is its part.
FOVEATE_INLINE void for_each_piece(const GatherParams& params, auto task, auto take) {
  const DenseKeys& dense = params.dense;
  const int part = task.batch;
  const bool leads = task.query == 0 && task.first_head == 0;
  const i64 stretch = stretch_of(params, leads && part == 0);
  const i64 begin = part * stretch, end = begin + stretch;
  const bool may_split = params.split_requests != nullptr;
  SplitRequest split{};
  for (i64 first = 0, before = 0; first < dense.requests.count && before < end;
       first += kWarpSize) {
    const u32 cost = cost_of(dense.requests, first + lane_index()), sum = running_sum(cost);
    const i64 start = before + sum - cost + kStepsToBegin,
              stop = may_split ? before + sum : start + 1;
    u32 met = __ballot_sync(kAllLanes, cost > 0 && start < end && stop > begin);
    for (; met != 0; met &= met - 1) {
      const int lane = __ffs(met) - 1, steps = __shfl_sync(kAllLanes, cost, lane) - kStepsToBegin;
      const i64 from = before + __shfl_sync(kAllLanes, sum, lane) - steps;
      const int skipped = greater<i64>(begin - from, 0);
      const int reached = may_split ? lesser<i64>(end - from, steps) : steps;
      task.batch = first + lane;
      task.split = skipped > 0 ? 2 * part : (reached < steps ? 2 * part + 1 : kWholeRequest);
      if (task.split == 2 * part + 1) {
        split = {task.batch, static_cast<int>((from + steps - 1) / stretch) - part + 1};
      }
      const Segment request = dense.requests.whole(task.batch);
      const int last_query = task.query + (params.schedule.heads() - 1) / dense.heads_per_query;
      const int keys = lesser<i64>(dense.seen_by(request, last_query), i64{reached} * kStepSlots);
      const int first_key = skipped * kStepSlots;
      task.piece = {first_key, keys > first_key ? keys - first_key : 0,
                    dense.seen_by(request, task.query) - first_key};
      take(task);
    }
    before += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
  if (may_split && leads && lane_index() == 0) params.split_requests[part] = split;
}

// Where a task's heads are those of several queries, the earlier ones see fewer of its last slots.
template <int kSlots>
FOVEATE_INLINE void hide_later_keys(const GatherParams& params, const auto& task, int first_slot,
                                    Accumulator<kSlots>& scores, auto head_in_task) {
  if (task.piece.seen_by_all >= i64{first_slot} + kSlots) return;
  int seen[kThreadRows];
  FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
    const int query = (task.first_head + head_in_task(row)) / params.dense.heads_per_query;
    seen[row] = task.piece.seen_by_all + query - first_slot;
  }
  scores.for_each([&](float& score, int row, int slot) {
    if (column_in_tile(slot) >= seen[row]) score = -infinity();
  });
}

// A warp merges kColumns of one row of the request that a part begins and does not end.
template <class Element, int kColumns>
FOVEATE_INLINE void combine_pieces(const GatherParams& params, u32 row, int first_column) {
  const Results& results = params.results;
  const u32 rows = params.schedule.queries * params.schedule.heads(), part = row / rows;
  if (part >= params.schedule.parts) return;
  const auto [request, count] = params.split_requests[part];
  if (count == 0) return;
  const ResultRow result{i64{request} * rows + row % rows,
                         static_cast<int>(row % params.schedule.heads())};
  const int columns = results.out.columns;
  const auto place = [&](int piece) { return (row + i64{piece} * rows) * 2 + (piece == 0); };
  merge_parts<kColumns>(
      count, results.score_factor, first_column, columns,
      static_cast<Element*>(results.out.data) + result.number * columns,
      [&](int piece) {
        return reinterpret_cast<const float2*>(results.split_statistics)[place(piece)];
      },
      [&](int piece, int column) { return results.split_out[place(piece) * columns + column]; },
      [&](float maximum, float sum) {
        return finish_row(results, result, maximum, sum, first_column + lane_index() == 0);
      });
}

}  // namespace foveate
