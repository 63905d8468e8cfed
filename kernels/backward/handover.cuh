#pragma once

#include "kernels/tile/register_tile.cuh"
#include "kernels/tile/ring.cuh"

namespace foveate {

// Takes a tile from the registers of one warpgroup to the same registers of another.
template <int kColumns>
class Handover {
 public:
  FOVEATE_INLINE void init() { ring_.init(kWarps, kWarps); }

  FOVEATE_INLINE void give(Cursor<1> at, const Accumulator<kColumns>& tile) {
    Barrier& given = ring_.claim(at);
    FOVEATE_UNROLL for (int i = 0; i < kFours; ++i) {
      const float* from = tile.values + 4 * i;
      own(i) = {from[0], from[1], from[2], from[3]};
    }
    __syncwarp();
    if (lane_index() == 0) given.arrive();
  }

  FOVEATE_INLINE void take(Cursor<1> at, Accumulator<kColumns>& tile) {
    ring_.await(at);
    FOVEATE_UNROLL for (int i = 0; i < kFours; ++i) {
      const float4 four = own(i);
      float* to = tile.values + 4 * i;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    __syncwarp();
    ring_.release_for_warp(at);
  }

 private:
  static constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kFours = kColumns / 8;

  FOVEATE_INLINE float4& own(int i) { return fours_[i][threadIdx.x % kThreads]; }

  float4 fours_[kFours][kThreads];
  Ring<1> ring_;
};

}  // namespace foveate
