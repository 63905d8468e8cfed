// What the warps of a gathering kernel share. The scheduler queues each step's keys, three loaders
// bring their rows, and the consumers compute.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/tile/matmul.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

constexpr int kLoaders = 3, kGroupWarps = kWarpgroupRows / kWarpRows;

struct UsedSlots {
  u32 words[kStepSlots / 32];

  FOVEATE_INLINE bool all() const { return (words[0] & words[1]) == ~0U; }
  // For one of a thread's columns, where the columns are slots.
  FOVEATE_INLINE bool has(int slot) const {
    return (words[slot / 8] >> column_in_tile(0) & 1U << (slot % 8 / 2 * 8 + slot % 2)) != 0;
  }
};

// Where an unused slot's row lies. A copy of it reads nothing, so it need only hold the FP8 form.
__device__ const uint4 kZeroRow[kLongestPackedRow / sizeof(uint4)] = {};
FOVEATE_INLINE const u8* zero_row() { return reinterpret_cast<const u8*>(kZeroRow); }

template <GatherShape kShape>
struct GatherStep {
  const u8* rows[kStepSlots];
  int keys[kShape.job == GatherJob::kAttend ? 1 : kStepSlots];  // -1 in an unused slot.
  int scales_offsets[kShape.has_v4_rows() ? kStepSlots : 1];
  UsedSlots used;
  GatherTask task;
  int first_slot, flags;
};

template <class Element, GatherShape kShape>
struct GatherStorage {
  static constexpr bool kDifferentiates = kShape.job == GatherJob::kDifferentiate;
  static constexpr int kQueuedSteps = kShape.has_d_out() ? 3 : 4;
  using Tile = SharedTile<Element, kWarpgroupRows, kShape.padded_columns()>;
  using Square = SharedTile<Element, kTaskHeads, kStepSlots>;
  struct NoTile {};

  Tile query, keys[kShape.stages()];
  Choose<kShape.square_tiles() >= 1, Square, NoTile> weights;
  Choose<kDifferentiates, Square, NoTile> d_scores;
  Choose<kShape.has_d_out(), SharedTile<Element, kTaskHeads, kShape.value_columns>, NoTile> d_out;

  GatherStep<kShape> steps[kQueuedSteps];
  float2 factors[kGroupWarps][kWarpSize / kQuad];  // For the rows of the second warpgroup.
  Ring<kQueuedSteps> queue;
  Ring<kShape.stages()> key_ring;
  Ring<1> query_ring, handover[kGroupWarps];

  // All threads call this.
  FOVEATE_INLINE void init(const GatherSchedule& schedule) {
    if (threadIdx.x == 0) {
      constexpr int kConsumers = kShape.warpgroups() * kGroupWarps;
      queue.init(kLoaders + kConsumers);
      key_ring.init(kConsumers, kLoaders + (kShape.expands() ? kGroupWarps : 0));
      query_ring.init(kDifferentiates ? kConsumers : kGroupWarps);
      for (Ring<1>& ring : handover) ring.init(1);
    }
    if (schedule.heads_in_tile() < kTaskHeads) {  // No copy will fill the other rows.
      query.clear();
      if constexpr (kShape.has_d_out()) d_out.clear();
    }
    fence_async_proxy();
    __syncthreads();
  }

  // A warp calls `take(step, first of its task, last of its task, stage of the keys)`.
  template <class Take>
  FOVEATE_INLINE void for_each_step(Take take) {
    Cursor<kShape.stages()> keys_at;
    for (Cursor<kQueuedSteps> at;; at.advance(), keys_at.advance()) {
      queue.await(at);
      const Step kind{uniform(steps[at.stage].flags)};
      if (kind.is(Step::kStop)) return;
      take(steps[at.stage], kind.is(Step::kFirstOfTask), kind.is(Step::kLastOfTask), keys_at);
      __syncwarp();
      queue.release_for_warp(at);
    }
  }
};

// Which of the task's heads one of a thread's rows is.
FOVEATE_INLINE int row_in_group(int row) {
  return threadIdx.x / kWarpSize % kGroupWarps * kWarpRows + row_in_warp(row);
}

}  // namespace foveate
