// The tasks of a kernel that gathers single keys.
#pragma once

#include "kernels/gather/pieces.cuh"
#include "kernels/hw/warp.cuh"
#include "kernels/params/gather.h"

namespace foveate {

struct GatherTask {
  int batch, query, group, first_head, heads, split;
  KeyPiece piece{};  // In dense decode.

  FOVEATE_INLINE Coordinates coordinates() const { return {first_head, query, batch}; }
  FOVEATE_INLINE i64 query_number(const GatherSchedule& schedule) const {
    return i64{batch} * schedule.queries + query;
  }
  FOVEATE_INLINE u32 first_slot(const GatherSchedule& schedule) const {
    return split * schedule.slots_per_split;
  }
  // It ends where the task's split does.
  template <GatherShape kShape>
  FOVEATE_INLINE auto slots(const GatherParams& params) const {
    const auto of_split = [&](auto list) {
      list.length =
          lesser<u32>(list.length, first_slot(params.schedule) + params.schedule.slots_per_split);
      return list;
    };
    if constexpr (kShape.selects) {
      return of_split(params.selected.of(batch, query, group));
    } else if constexpr (kShape.is_dense()) {
      return PageSlots{&params.dense, batch, piece.first_key, piece.keys};
    } else if constexpr (kShape.source == SlotSource::kTwoLists) {
      return of_split(TwoLists::of(params.selection, params.second, batch, query));
    } else {
      return of_split(params.selection.of(batch, query, group));
    }
  }
  template <GatherShape kShape>
  FOVEATE_INLINE ListedRow row_of(const GatherParams& params, int key) const {
    if constexpr (kShape.selects) {
      const SelectedKeys& selected = params.selected;
      return {selected.row(selected.keys, batch, selected.key_head(group), key), 0};
    }
    const int in_first = params.selection.horizon.keys;
    const bool of_second = kShape.source == SlotSource::kTwoLists && key >= in_first;
    return ListedRow::of(of_second ? params.second.keys : params.keys, batch, group,
                         of_second ? key - in_first : key);
  }
  FOVEATE_INLINE i64 row_number(const GatherSchedule& schedule, int head_in_task) const {
    return query_number(schedule) * schedule.heads() + first_head + head_in_task;
  }
  FOVEATE_INLINE i64 statistic_number(const GatherSchedule& schedule, int head_in_task) const {
    return schedule.statistic_of(batch, query, first_head + head_in_task);
  }
};

// One row of a task's tile. Those past its heads or queries are not real.
struct TaskRow {
  int batch, query, head;
  bool real;

  FOVEATE_INLINE TaskRow(const GatherTask& task, int head_in_task)
      : batch(task.batch),
        query(task.query),
        head(task.first_head + (head_in_task < task.heads ? head_in_task : 0)),
        real(head_in_task < task.heads) {}

  FOVEATE_INLINE i64 number(const GatherSchedule& schedule) const {
    return (i64{batch} * schedule.queries + query) * schedule.heads() + head;
  }
  FOVEATE_INLINE i64 statistic(const GatherSchedule& schedule) const {
    return schedule.statistic_of(batch, query, head);
  }
};

// A query's blocks of heads are neighbours, so that they meet its keys in the cache together.
template <GatherShape kShape>
FOVEATE_INLINE GatherTask task_of(const GatherSchedule& schedule, u32 number) {
  const auto take = [&](u32 count) {
    const int digit = number % count;
    number /= count;
    return digit;
  };
  const int head = take(schedule.head_blocks) * kShape.task_heads(), split = take(schedule.splits);
  int group, query;
  if constexpr (kShape.unites) {
    // One head's keys at a time fill less of the cache. The first queries have the fewest.
    query = (schedule.query_tiles() - 1 - take(schedule.query_tiles())) * schedule.task_queries;
    group = take(schedule.groups);
  } else {
    group = take(schedule.groups), query = take(schedule.queries);
  }
  return {static_cast<int>(number),
          query,
          group,
          group * schedule.heads_per_group + head,
          min(kShape.task_heads(), schedule.heads_per_group - head),
          split};
}

// A whole warp calls this. The task's heads vote.
FOVEATE_INLINE bool is_doubtful(const GatherParams& params, const GatherTask& task) {
  int alike = 0;
  bool far = false;
  for (int first = 0; first < task.heads; first += kWarpSize) {
    const int head = first + lane_index();
    const u8 doubt =
        head < task.heads ? params.row_doubts[task.row_number(params.schedule, head)] : 0;
    alike += __popc(__ballot_sync(kAllLanes, (doubt & kLikeNeighbour) != 0));
    far |= __any_sync(kAllLanes, (doubt & kFar) != 0);
  }
  return far || are_mostly_alike(alike, task.heads);
}

// The same where a task has several queries: each lane counts the votes of one.
FOVEATE_INLINE bool has_doubtful_query(const GatherParams& params, GatherTask task) {
  const GatherSchedule& schedule = params.schedule;
  task.query += min(lane_index(), min(schedule.task_queries, schedule.queries - task.query) - 1);
  const u8* doubts = params.row_doubts + task.row_number(schedule, 0);
  int alike = 0, all = 0;
  for (int head = 0; head < task.heads; ++head) {
    alike += (doubts[head] & kLikeNeighbour) != 0, all |= doubts[head];
  }
  return __any_sync(kAllLanes, (all & kFar) != 0 || are_mostly_alike(alike, task.heads));
}

// Whole warps call this.
template <GatherShape kShape, class Take>
FOVEATE_INLINE void for_each_task(const GatherParams& params, Take take) {
  const GatherSchedule& schedule = params.schedule;
  const u32 members = kShape.sums_heads() ? schedule.head_blocks : 1;
  for (u32 ticket = blockIdx.x; ticket < schedule.tasks; ticket += gridDim.x) {
    for (u32 member = 0; member < members; ++member) {
      const GatherTask task = task_of<kShape>(schedule, ticket * members + member);
      if constexpr (kShape.is_dense()) {
        for_each_piece(params, task, take);
        continue;
      }
      if (kShape.job != GatherJob::kSumRows ||
          (kShape.unites ? has_doubtful_query(params, task) : is_doubtful(params, task))) {
        take(task);
      }
    }
  }
}

}  // namespace foveate
