// A task's steps, for warps that each walk the plan themselves.
#pragma once

#include "kernels/walk/task_walk.cuh"

namespace foveate {

// The walk is a long chain of dependent instructions, so a stretch of full tiles is counted off.
template <WalkShape kShape>
class Steps {
 public:
  FOVEATE_INLINE Steps(const Walk& walk, u32 ticket) : walk_(walk, ticket) {}

  FOVEATE_INLINE bool exist() const { return walk_.exists(); }
  FOVEATE_INLINE const Task& task() const { return walk_.task(); }
  FOVEATE_INLINE const auto& latest() const { return latest_; }

  FOVEATE_INLINE void advance() {
    if (full_steps_ > 0) {
      --full_steps_, latest_.flags = 0, latest_.columns.starts[0] -= kShape.tile_keys;
    } else {
      latest_ = walk_.next().for_all_lanes();
      full_steps_ = uniform(walk_.take_full_steps(latest_.columns.starts[0]));
    }
  }

 private:
  TaskWalk<kShape> walk_;
  TileStep<typename TaskWalk<kShape>::TileColumns> latest_;
  int full_steps_ = 0;
};

}  // namespace foveate
