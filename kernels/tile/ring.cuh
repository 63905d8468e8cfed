// The barriers of a ring of buffers between their writers and readers.
#pragma once

#include "kernels/hw/sm90_sync.cuh"

namespace foveate {

template <int kStages>
struct Cursor {
  u32 stage = 0, lap = 0;

  FOVEATE_INLINE void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
  FOVEATE_INLINE Cursor next() const {
    Cursor ahead = *this;
    return ahead.advance(), ahead;
  }
};

// In a cluster, a stage is free once the readers of all blocks have released theirs.
template <int kStages, int kCluster = 1>
class Ring {
 public:
  FOVEATE_INLINE void init(int readers, int writers = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled_[stage].init(writers);
      freed_[stage].init(readers * kCluster);
    }
  }

  // Waits for the stage to be free. Each writer arrives on the result when it has filled it.
  FOVEATE_INLINE Barrier& claim(Cursor<kStages> at) {
    freed_[at.stage].wait(at.lap ^ 1);
    return filled_[at.stage];
  }

  FOVEATE_INLINE void await(Cursor<kStages> at) { filled_[at.stage].wait(at.lap); }
  FOVEATE_INLINE bool is_filled(Cursor<kStages> at) { return filled_[at.stage].test(at.lap); }
  FOVEATE_INLINE void release(Cursor<kStages> at) { freed_[at.stage].arrive(); }
  FOVEATE_INLINE void release_for_warp(Cursor<kStages> at) {
    if (lane_index() >= kCluster) return;
    kCluster == 1 ? release(at) : freed_[at.stage].arrive_in(lane_index());
  }
  FOVEATE_INLINE void release_once(Cursor<kStages> at) { freed_[at.stage].arrive_once(); }

 private:
  Barrier filled_[kStages], freed_[kStages];
};

}  // namespace foveate
