// For values so wide that a warp's registers hold one strip of output. Two neighbouring warps trade
// their weights, and each makes half of the columns of both strips. So each loads half of the
// values from shared memory, whose bandwidth is the bound.
#pragma once

#include "kernels/hw/sm90_sync.cuh"
#include "kernels/tile/softmax.cuh"

namespace foveate {

// The whole block must meet between two of a warp's steps, and between two of its tasks.
template <int kWarps, int kKeys>
class Trades {
 public:
  // The second of `weights` and of `out` are the other warp's strip.
  template <class Element>
  FOVEATE_INLINE void trade_step(int warp, const OnlineSoftmax& softmax, bool searched,
                                 RegisterTile<Element, kKeys>* weights, auto* out) {
    const int lane = lane_index();
    Offer &own = offers_[warp], &other = offers_[warp ^ 1];
    FOVEATE_UNROLL for (int step = 0; step < kSteps; ++step) {
      const u32* pairs = weights[0].steps[step];
      own.weights[step][lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    own.rescale[lane] = searched ? float2{softmax.rescale[0], softmax.rescale[1]} : float2{1, 1};
    if (meet(warp, searched)) scale(out[1], other.rescale[lane]);
    FOVEATE_UNROLL for (int step = 0; step < kSteps; ++step) {
      const uint4 pairs = other.weights[step][lane];
      u32* to = weights[1].steps[step];
      to[0] = pairs.x, to[1] = pairs.y, to[2] = pairs.z, to[3] = pairs.w;
    }
  }

  FOVEATE_INLINE void trade_normalisers(int warp, const float (&own)[kThreadRows], auto& other) {
    offers_[warp].normalisers[lane_index()] = {own[0], own[1]};
    meet(warp, false);
    scale(other, offers_[warp ^ 1].normalisers[lane_index()]);
  }

 private:
  static constexpr int kSteps = kKeys / 16;
  struct Offer {
    uint4 weights[kSteps][kWarpSize];
    float2 rescale[kWarpSize], normalisers[kWarpSize];
  };

  FOVEATE_INLINE static bool meet(int warp, bool vote) {
    return named_barrier_any<2 * kWarpSize>(1 + warp / 2, vote);
  }
  FOVEATE_INLINE static void scale(auto& out, float2 by) { out.scale_rows({by.x, by.y}); }

  Offer offers_[kWarps];
};

}  // namespace foveate
