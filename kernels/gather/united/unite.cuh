// Unites the sets of each tile's queries. A block marks their users in a table, and reads it back
// in order. If the keys' blocks are more than the table holds, it does so for each stretch that has
// one.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/united.h"

namespace foveate {

class Uniter {
 public:
  static constexpr u32 kStretch = 8192, kWarps = kUniteThreads / kWarpSize, kNone = ~0U;
  struct Shared {
    u32 users[kStretch];
    u32 taken[kMostUnitedQueries];  // Of each set, by earlier stretches.
    u32 counts[kWarps], beyond[kWarps];
  };

  FOVEATE_INLINE Uniter(const UniteParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEATE_INLINE void run() {
    const UnitedSets& united = params_.united;
    UnitedBlock* to = united.entries + i64{blockIdx.x} * united.capacity;
    if (threadIdx.x < kMostUnitedQueries) shared_.taken[threadIdx.x] = 0;
    u32 length = 0;
    for (u32 first = 0; first != kNone;) {
      // Each warp reads back a share of this size.
      const u32 share =
          ceil_div<u32>(min(params_.blocks - first, kStretch), kUniteThreads) * kWarpSize;
      u32* own = shared_.users + warp_ * share + lane_index();
      for (u32 at = 0; at < share; at += kWarpSize) own[at] = 0;
      __syncthreads();
      const u32 beyond = mark(first);
      __syncthreads();
      u32 count = 0;
      for (u32 at = 0; at < share; at += kWarpSize) count += own[at] != 0;
      shared_.counts[warp_] = __reduce_add_sync(kAllLanes, count), shared_.beyond[warp_] = beyond;
      __syncthreads();
      u32 place = length, next = kNone;
      for (u32 warp = 0; warp < kWarps; ++warp) {
        place += warp < warp_ ? shared_.counts[warp] : 0;
        length += shared_.counts[warp], next = min(next, shared_.beyond[warp]);
      }
      for (u32 at = 0; at < share; at += kWarpSize) {
        const u32 users = own[at], marked = __ballot_sync(kAllLanes, users != 0);
        if (users != 0) {
          to[place + __popc(marked & lowest_bits(lane_index()))] = {
              first + warp_ * share + at + lane_index(), users};
        }
        place += __popc(marked);
      }
      __syncthreads();
      first = next;
    }
    if (threadIdx.x == 0) united.lengths[blockIdx.x] = length;
  }

 private:
  // A warp takes a set at a time. Returns the least block of its sets beyond the stretch.
  FOVEATE_INLINE u32 mark(u32 first) {
    constexpr int kAtOnce = 8;
    const BlockSets& sets = params_.sets;
    const UnitedSets& united = params_.united;
    const int first_query = blockIdx.x % united.tiles * united.tile_queries;
    const i64 first_set = i64{blockIdx.x / united.tiles} * sets.queries + first_query;
    u32 beyond = kNone;
    for (int query = warp_; query < min(united.tile_queries, sets.queries - first_query);
         query += kWarps) {
      const int* set = sets.blocks + (first_set + query) * sets.count;
      u32 taken = shared_.taken[query];
      for (u32 inside = kAtOnce * kWarpSize; inside == kAtOnce * kWarpSize; taken += inside) {
        u32 blocks[kAtOnce];  // A set's padding reads as kNone.
        FOVEATE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
          const u32 entry = taken + i * kWarpSize + lane_index();
          blocks[i] = entry < static_cast<u32>(sets.count) ? set[entry] : kNone;
        }
        inside = 0;
        FOVEATE_UNROLL for (const u32 block : blocks) {
          if (block - first < kStretch) {
            atomicOr(shared_.users + (block - first), 1U << query), ++inside;
          } else {
            beyond = min(beyond, block);
          }
        }
        inside = __reduce_add_sync(kAllLanes, inside);
      }
      shared_.taken[query] = taken;
    }
    return __reduce_min_sync(kAllLanes, beyond);
  }

  const UniteParams& params_;
  Shared& shared_;
  u32 warp_ = warp_index();
};

extern "C" __global__ void __launch_bounds__(kUniteThreads)
    foveate_unite(const __grid_constant__ UniteParams params) {
  __shared__ Uniter::Shared shared;
  await_earlier_kernels();
  Uniter(params, shared).run();
}

}  // namespace foveate
