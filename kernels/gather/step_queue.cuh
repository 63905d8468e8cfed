// A scheduler queues each step's keys, three loaders bring their rows, and consumers compute.
#pragma once

#include "kernels/gather/task.cuh"
#include "kernels/tile/matmul.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/walk/steps.cuh"

namespace foveate {

constexpr int kLoaders = 3, kGroupWarps = kWarpgroupRows / kWarpRows;

struct NoTile {};
template <bool kThere, class Tile>
using Maybe = Choose<kThere, Tile, NoTile>;

template <class QueuedStep, int kDepth, int kStages>
struct StepQueue {
  static constexpr int kQueuedSteps = kDepth;

  QueuedStep steps[kDepth];
  Ring<kDepth> queue;

  // A warp calls `take(step, first of its task, last of its task, stage of the keys)`. One that
  // needs more stages than one moves the cursor on to its last.
  template <class Take>
  FOVEATE_INLINE void for_each_step(Take take) {
    Cursor<kStages> keys_at;
    for (Cursor<kDepth> at;; at.advance(), keys_at.advance()) {
      queue.await(at);
      const Step kind{uniform(steps[at.stage].flags)};
      if (kind.is(Step::kStop)) return;
      take(steps[at.stage], kind.is(Step::kFirstOfTask), kind.is(Step::kLastOfTask), keys_at);
      __syncwarp();
      queue.release_for_warp(at);
    }
  }
};

// Where an unused slot's row lies. A copy of it reads nothing, so it need only hold the FP8 form.
__device__ const uint4 kZeroRow[kLongestPackedRow / sizeof(uint4)] = {};
FOVEATE_INLINE const u8* zero_row() { return reinterpret_cast<const u8*>(kZeroRow); }

// Which of its warpgroup's 64 rows one of a thread's rows is.
FOVEATE_INLINE int row_in_group(int row) {
  return threadIdx.x / kWarpSize % kGroupWarps * kWarpRows + row_in_warp(row);
}

}  // namespace foveate
