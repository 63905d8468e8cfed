// The tasks of a kernel that gathers single keys.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/gather.h"

namespace foveate {

struct GatherTask {
  int batch, query, group, first_head, heads, split;

  FOVEATE_INLINE Coordinates coordinates() const { return {first_head, query, batch}; }
  FOVEATE_INLINE i64 query_number(const GatherSchedule& schedule) const {
    return i64{batch} * schedule.queries + query;
  }
  FOVEATE_INLINE u32 first_slot(const GatherSchedule& schedule) const {
    return split * schedule.slots_per_split;
  }
  // It ends where the task's split does.
  template <bool kSelects = false>
  FOVEATE_INLINE auto slots(const GatherParams& params) const {
    Choose<kSelects, BlockSlots, SlotList> list;
    if constexpr (kSelects) {
      list = params.selected.of(batch, query, group);
    } else {
      list = params.selection.of(batch, query, group);
    }
    list.length =
        lesser<u32>(list.length, first_slot(params.schedule) + params.schedule.slots_per_split);
    return list;
  }
  FOVEATE_INLINE i64 row_number(const GatherSchedule& schedule, int head_in_task) const {
    return query_number(schedule) * schedule.heads() + first_head + head_in_task;
  }
  FOVEATE_INLINE i64 statistic_number(const GatherSchedule& schedule, int head_in_task) const {
    return schedule.statistic_of(batch, query, first_head + head_in_task);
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
  const int group = take(schedule.groups), query = take(schedule.queries);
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

// Whole warps call this.
template <GatherShape kShape, class Take>
FOVEATE_INLINE void for_each_task(const GatherParams& params, Take take) {
  const GatherSchedule& schedule = params.schedule;
  const u32 members = kShape.sums_heads() ? schedule.head_blocks : 1;
  for (u32 ticket = blockIdx.x; ticket < schedule.tasks; ticket += gridDim.x) {
    for (u32 member = 0; member < members; ++member) {
      const GatherTask task = task_of<kShape>(schedule, ticket * members + member);
      if (kShape.job != GatherJob::kSumRows || is_doubtful(params, task)) take(task);
    }
  }
}

}  // namespace foveate
