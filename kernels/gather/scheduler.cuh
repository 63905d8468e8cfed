// One warp reads the indices, and queues the steps that have a slot in use.
#pragma once

#include "kernels/gather/storage.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class GatherScheduler {
 public:
  using Storage = GatherStorage<Element, kShape>;

  FOVEATE_INLINE GatherScheduler(const GatherParams& params, Storage& storage)
      : params_(params), storage_(storage) {}

  FOVEATE_INLINE void run() {
    const GatherSchedule& schedule = params_.schedule;
    const u32 members = kShape.sums_heads() ? schedule.head_blocks : 1;
    for (u32 ticket = blockIdx.x; ticket < schedule.tasks; ticket += gridDim.x) {
      for (u32 member = 0; member < members; ++member) {
        queue_task(task_of(ticket * members + member));
      }
    }
    push({}, {0, {-1, -1}}, Step::kStop);
  }

 private:
  static constexpr int kEach = kStepSlots / kWarpSize;
  struct Keys {
    u32 first_slot;
    int of_lane[kEach];
  };

  // A query's blocks of heads are neighbours, so that they meet its keys in the cache together.
  FOVEATE_INLINE GatherTask task_of(u32 number) const {
    const GatherSchedule& schedule = params_.schedule;
    const auto take = [&](u32 count) {
      const int digit = number % count;
      number /= count;
      return digit;
    };
    const int head = take(schedule.head_blocks) * kTaskHeads, split = take(schedule.splits);
    const int group = take(schedule.groups), query = take(schedule.queries);
    return {static_cast<int>(number),
            query,
            group,
            group * schedule.heads_per_group + head,
            min(kTaskHeads, schedule.heads_per_group - head),
            split};
  }

  // Each step is held back until it is known whether it is the task's last. A task without keys
  // takes one empty step, which yields its zeros.
  FOVEATE_INLINE void queue_task(const GatherTask& task) {
    constexpr int kStepsPerTrip = 4;
    if (elected()) {
      Storage::Tile::prefetch(params_.query, task.coordinates());
      if constexpr (Storage::kDifferentiates) {
        storage_.d_out.prefetch(params_.d_out, task.coordinates());
      }
    }
    SlotList list = params_.selection.of(task.batch, task.query, task.group);
    const u32 begin = task.split * params_.schedule.slots_per_split;
    list.length = min(static_cast<u32>(list.length), begin + params_.schedule.slots_per_split);
    Keys held{0, {-1, -1}};
    bool holds = false;
    int flags = Step::kFirstOfTask;
    for (u32 first = begin; first < list.length; first += kStepsPerTrip * kStepSlots) {
      Keys read[kStepsPerTrip];
      FOVEATE_UNROLL for (int step = 0; step < kStepsPerTrip; ++step) {
        read[step].first_slot = first + step * kStepSlots;
        FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
          read[step].of_lane[i] = list.key(read[step].first_slot + i * kWarpSize + lane_index());
        }
      }
      FOVEATE_UNROLL for (const Keys& keys : read) {
        if (__all_sync(kAllLanes, (keys.of_lane[0] & keys.of_lane[1]) < 0)) continue;
        if (holds) push(task, held, flags), flags = 0;
        held = keys, holds = true;
      }
    }
    push(task, held, flags | Step::kLastOfTask);
  }

  FOVEATE_INLINE void push(const GatherTask& task, const Keys& keys, int flags) {
    const u8* rows[kEach];
    UsedSlots used;
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
      const int key = keys.of_lane[i];
      rows[i] = key < 0 ? zero_row()
                        : params_.keys.first(task.batch, task.group) + params_.keys.offset(key);
      used.words[i] = __ballot_sync(kAllLanes, key >= 0);
    }
    Barrier& queued = storage_.queue.claim(at_);
    GatherStep<kShape>& step = storage_.steps[at_.stage];
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
      step.rows[i * kWarpSize + lane_index()] = rows[i];
      if constexpr (kShape.job != GatherJob::kAttend) {
        step.keys[i * kWarpSize + lane_index()] = keys.of_lane[i];
      }
    }
    __syncwarp();
    if (lane_index() == 0) {
      step.used = used, step.task = task, step.first_slot = keys.first_slot, step.flags = flags;
      queued.arrive();
    }
    at_.advance();
    // Registers cannot hold enough FP8 rows to hide a trip to memory. Copies need no such help.
    if constexpr (kShape.quantized) {
      FOVEATE_UNROLL for (const u8* row : rows) prefetch_row(row);
    }
  }

  FOVEATE_INLINE static void prefetch_row(const u8* row) {
    constexpr int kLineBytes = 128;
    FOVEATE_UNROLL for (int at = 0; at < sizeof(QuantizedRow); at += kLineBytes) {
      prefetch_line(row + at);
    }
  }

  const GatherParams& params_;
  Storage& storage_;
  Cursor<Storage::kQueuedSteps> at_;
};

}  // namespace foveate
