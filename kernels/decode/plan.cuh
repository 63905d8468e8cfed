// Finds each request's group, and lists the tiles that it must read itself. The time follows the
// request's length, whatever the table's width. The generated source defines Mask and mask_range in
// namespace `instance`, and then includes this file.
#pragma once

#include "kernels/hw/warp.cuh"
#include "kernels/params/decode.h"

namespace foveate::instance {

struct Tally {
  int before, all;
};

// Of the block's threads for which `holds`.
FOVEATE_INLINE Tally tally(bool holds) {
  __shared__ int counts[kCohort / kWarpSize];
  const u32 lanes = __ballot_sync(kAllLanes, holds);
  __syncthreads();
  if (lane_index() == 0) counts[threadIdx.x / kWarpSize] = __popc(lanes);
  __syncthreads();
  Tally found{__popc(lanes & lowest_bits(lane_index())), 0};
  FOVEATE_UNROLL for (int warp = 0; warp < kCohort / kWarpSize; ++warp) {
    found.all += counts[warp];
    if (warp < threadIdx.x / kWarpSize) found.before += counts[warp];
  }
  return found;
}

struct RequestPlanner {
  const DecodeParams& params;
  const Mask& mask;

  // A request of an unsound length is reported, and reads nothing.
  FOVEATE_INLINE Segment request(int index) const {
    Segment found = params.short_request(index);
    if (!params.launch.requests.has_sound_length(index)) found.keys = 0;
    return found;
  }

  FOVEATE_INLINE Interval<bool> range(const Segment& of, int tile) const {
    const int first = tile * kDecodeKeys, count = min(of.keys - first, kDecodeKeys);
    const Interval<bool> kept =
        mask_range(mask.words, {of.request, of.request}, {0, params.launch.heads - 1},
                   {params.position_of(0, of.queries, of.keys),
                    params.position_of(of.queries - 1, of.queries, of.keys)},
                   {first, first + count - 1});
    return {kept.low && count == kDecodeKeys, kept.high};
  }

  // Requests are kin if they have as many queries, and the same page a little way in. Kin form
  // groups in order. Returns the request that follows the leader in the group.
  FOVEATE_INLINE int join_group(const Segment& own, RequestPlan& plan) const {
    __shared__ int kin[kCohort], own_place;
    const int other = own.request / kCohort * kCohort + threadIdx.x;
    const int probe = (kLeastSharedKeys - 1) / params.pages.size;
    const int held = min(other, params.launch.requests.count - 1);
    const int page = params.pages.entry(own.request, probe),
              theirs = params.pages.entry(held, probe);
    const Segment of_other = request(held);
    const bool is_kin = other == held && theirs == page && of_other.queries == own.queries &&
                        min(of_other.keys, own.keys) >= kLeastSharedKeys;
    const Tally place = tally(is_kin);
    if (place.all < 2) return own.request;
    if (is_kin) kin[place.before] = other;
    if (other == own.request) own_place = place.before;
    __syncthreads();
    const int most = kDecodeRows / (own.queries * params.packed_heads);
    plan.rank = own_place % most;
    const int first = own_place - plan.rank;
    plan.leader = kin[first], plan.members = min(most, place.all - first);
    return kin[first + min(1, plan.members - 1)];
  }

  // The group reads what its first two members share, as far as the mask keeps all of the leader's
  // pairs. A member follows it as far as the same holds for itself.
  FOVEATE_INLINE int count_shared_tiles(const Segment& own, int leader, int second) const {
    __shared__ int common;
    const Segment leading = request(leader);
    const int most = min(min(own.keys, leading.keys), request(second).keys) / kDecodeKeys;
    if (threadIdx.x == 0) common = most;
    int found = most;
#pragma unroll 1
    for (int tile = threadIdx.x; tile < found; tile += kCohort) {
      if (!range(own, tile).low || !range(leading, tile).low) found = tile;
    }
    __syncthreads();
    atomicMin(&common, found);
    __syncthreads();
    const Pages& pages = params.pages;
    const int entries = ceil_div<u32>(common * kDecodeKeys, pages.size);
#pragma unroll 4
    for (int entry = threadIdx.x; entry < entries; entry += kCohort) {
      const int page = pages.entry(leader, entry);
      const int differs =
          (pages.entry(own.request, entry) ^ page) | (pages.entry(second, entry) ^ page);
      if (differs != 0) found = min(found, static_cast<int>(entry * pages.size / kDecodeKeys));
    }
    __syncthreads();
    atomicMin(&common, found);
    __syncthreads();
    return common;
  }

  FOVEATE_INLINE int list_tiles(const Segment& own, int first) const {
    ListedTile* list = params.lists + i64{own.request} * params.list_length;
    int listed = 0;
    for (const int end = ceil_div(own.keys, kDecodeKeys); first < end; first += kCohort) {
      const int tile = first + threadIdx.x;
      const Interval<bool> kept = tile < end ? range(own, tile) : Interval<bool>{};
      const Tally place = tally(kept.high);
      if (kept.high) list[listed + place.before] = ListedTile::of(tile, !kept.low);
      listed += place.all;
    }
    return listed;
  }
};

// One block to each request.
extern "C" __global__ void __launch_bounds__(kCohort)
    foveate_plan_decode(const __grid_constant__ DecodeParams params,
                        const __grid_constant__ Mask mask) {
  await_earlier_kernels();
  const RequestPlanner planner{params, mask};
  const Segment own = planner.request(blockIdx.x);
  RequestPlan plan{own.first_row, own.queries, own.keys, 0, 0, own.request, 0, 1};
  if (params.shares_prefixes) {
    const int second = planner.join_group(own, plan);
    if (plan.members > 1) plan.shared_tiles = planner.count_shared_tiles(own, plan.leader, second);
    if (threadIdx.x == 0) params.members[i64{plan.leader} * kDecodeRows + plan.rank] = own.request;
  }
  plan.own_tiles = planner.list_tiles(own, plan.shared_tiles);
  if (threadIdx.x == 0) params.plans[own.request] = plan;

  const i64 thread = i64{blockIdx.x} * kCohort + threadIdx.x, threads = i64{gridDim.x} * kCohort;
  params.launch.check(thread, threads);
  params.launch.clear_padding(thread, threads);
}

}  // namespace foveate::instance
