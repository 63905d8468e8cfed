#pragma once

#include "kernels/hw/sm90_sync.cuh"

namespace foveate {

// Warpgroups start their matmuls in turn, so that one's softmax hides behind another's matmuls.
template <int kWarpgroups>
struct Turns {
  int group;

  FOVEATE_INLINE void begin() const {
    if (group == kWarpgroups - 1) pass();
  }
  FOVEATE_INLINE void take() const {
    if constexpr (kWarpgroups > 1) named_barrier_wait<256>(1 + group);
  }
  FOVEATE_INLINE void pass() const {
    if constexpr (kWarpgroups > 1) named_barrier_arrive<256>(1 + (group + 1) % kWarpgroups);
  }
};

}  // namespace foveate
