// One warp reads the indices, and queues the steps that have a slot in use.
#pragma once

#include "kernels/gather/copies.cuh"
#include "kernels/gather/storage.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
class GatherScheduler {
 public:
  using Storage = GatherStorage<Element, kShape>;

  FOVEATE_INLINE GatherScheduler(const GatherParams& params, Storage& storage)
      : params_(params), storage_(storage) {}

  FOVEATE_INLINE void run() {
    for_each_task<kShape>(params_, [&](const GatherTask& task) { queue_task(task); });
    push({}, {0, {-1, -1}}, Step::kStop);
  }

 private:
  static constexpr int kEach = kStepSlots / kWarpSize;
  struct Keys {
    u32 first_slot;
    int of_lane[kEach];
  };

  // Each step is held back until it is known whether it is the task's last. A task without keys
  // takes one empty step, which yields its zeros.
  FOVEATE_INLINE void queue_task(const GatherTask& task) {
    constexpr int kStepsPerTrip = kShape.selects ? 2 : 4;  // As registers allow.
    QueryCopies<kShape>::prefetch(params_, task);
    const auto list = task.slots<kShape>(params_);
    Keys held{0, {-1, -1}};
    bool holds = false;
    int flags = Step::kFirstOfTask;
    for (u32 first = task.first_slot(params_.schedule); first < list.length;
         first += kStepsPerTrip * kStepSlots) {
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
    ListedRow rows[kEach];
    UsedSlots used;
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
      const int key = keys.of_lane[i];
      rows[i] = key < 0 ? ListedRow{zero_row(), 0} : task.row_of<kShape>(params_, key);
      used.words[i] = __ballot_sync(kAllLanes, key >= 0);
    }
    Barrier& queued = storage_.queue.claim(at_);
    GatherStep<kShape>& step = storage_.steps[at_.stage];
    FOVEATE_UNROLL for (int i = 0; i < kEach; ++i) {
      step.rows[i * kWarpSize + lane_index()] = rows[i].data;
      if constexpr (kShape.has_v4_rows()) {
        step.scales_offsets[i * kWarpSize + lane_index()] = rows[i].scales_offset;
      }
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
    if constexpr (kShape.expands()) {
      FOVEATE_UNROLL for (const ListedRow row : rows) prefetch_row(row);
    }
  }

  FOVEATE_INLINE static void prefetch_row(ListedRow row) {
    constexpr int kLineBytes = 128;
    constexpr int kBytes = kShape.has_v4_rows() ? sizeof(V4Row) : sizeof(QuantizedRow);
    if constexpr (kShape.has_v4_rows()) prefetch_line(row.data + row.scales_offset);
    FOVEATE_UNROLL for (int at = 0; at < kBytes; at += kLineBytes) { prefetch_line(row.data + at); }
  }

  const GatherParams& params_;
  Storage& storage_;
  Cursor<Storage::kQueuedSteps> at_;
};

}  // namespace foveate
