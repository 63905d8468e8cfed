// Finds each request's group, and lists the tiles that it must read itself. The time follows the
// request's length, whatever the table's width. The generated source defines Mask and mask_range in
// namespace `instance`, and then includes this file.
#pragma once

#include "kernels/hw/memory.cuh"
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

  FOVEATE_INLINE Interval<bool> range(const Segment& of, int tile, int tiles = 1) const {
    const int first = tile * kDecodeKeys, count = min(of.keys - first, tiles * kDecodeKeys);
    const Interval<bool> kept =
        mask_range(mask.words, {of.request, of.request}, {0, params.launch.heads - 1},
                   {params.position_of(0, of.queries, of.keys),
                    params.position_of(of.queries - 1, of.queries, of.keys)},
                   {first, first + count - 1});
    return {kept.low && count == tiles * kDecodeKeys, kept.high};
  }
  FOVEATE_INLINE bool keeps_all(const Segment& of, int tiles) const {
    return tiles == 0 || range(of, 0, tiles).low;
  }

  FOVEATE_INLINE void prefetch_entry(int request, u32 key) const {
    const Pages& pages = params.pages;
    prefetch_line(pages.table + request * pages.strides[0] +
                  params.by_page_size.divide(key) * pages.strides[1]);
  }

  // Requests are kin if they have as many queries, and the same page a little way in. Kin form
  // groups in order. Returns the request that follows the leader in the group.
  FOVEATE_INLINE int join_group(const Segment& own, RequestPlan& plan) const {
    __shared__ int kin[kCohort], own_place;
    const int other = own.request / kCohort * kCohort + threadIdx.x;
    const int probe = params.by_page_size.divide(kLeastSharedKeys - 1);
    const int held = min(other, params.launch.requests.count - 1);
    const int page = params.pages.entry(own.request, probe),
              theirs = params.pages.entry(held, probe);
    const Segment of_other = params.short_request(held);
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
    const Segment leading = params.short_request(leader);
    const int most =
        min(min(own.keys, leading.keys), params.short_request(second).keys) / kDecodeKeys;
    if (threadIdx.x == 0) common = most;
    int found = most;
    if (!keeps_all(own, most) || !keeps_all(leading, most)) {
#pragma unroll 1
      for (int tile = threadIdx.x; tile < found; tile += kCohort) {
        if (!range(own, tile).low || !range(leading, tile).low) found = tile;
      }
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

  // Most masks keep all keys before the queries, and then need no list.
  FOVEATE_INLINE void find_own_tiles(const Segment& own, RequestPlan& plan) const {
    const int end = ceil_div(own.keys, kDecodeKeys), first = plan.shared_tiles;
    plan.first_partial = max(own.first_position, 0) / kDecodeKeys, plan.own_tiles = end - first;
    if (end == 0 || keeps_all(own, plan.first_partial)) {
      if (first + threadIdx.x < end)
        prefetch_entry(own.request, (first + threadIdx.x) * kDecodeKeys);
      return;
    }
    ListedTile* list = params.lists + i64{own.request} * params.list_length;
    plan.first_partial = RequestPlan::kListed, plan.own_tiles = 0;
#pragma unroll 1
    for (int tile = first + threadIdx.x; tile - static_cast<int>(threadIdx.x) < end;
         tile += kCohort) {
      const Interval<bool> kept = tile < end ? range(own, tile) : Interval<bool>{};
      const Tally place = tally(kept.high);
      if (kept.high) {
        list[plan.own_tiles + place.before] = ListedTile::of(tile, !kept.low);
        prefetch_entry(own.request, tile * kDecodeKeys);
      }
      plan.own_tiles += place.all;
    }
  }
};

// One block to each request.
extern "C" __global__ void __launch_bounds__(kCohort)
    foveate_plan_decode(const __grid_constant__ DecodeParams params,
                        const __grid_constant__ Mask mask) {
  // In the time of one step, a multiprocessor's tensor cores take this many rows through its tile.
  constexpr float kRowsPerStep = 86, kMostSteps = 0x1p30F;
  await_earlier_kernels();
  const RequestPlanner planner{params, mask};
  const Requests& requests = params.launch.requests;
  if (params.shares_prefixes) {
    const int other = min(blockIdx.x / kCohort * kCohort + threadIdx.x, requests.count - 1);
    planner.prefetch_entry(other, kLeastSharedKeys - 1);
    prefetch_line(requests.lengths + other * requests.length_stride);
  }
  Segment own = params.short_request(blockIdx.x);
  RequestPlan plan = params.plain_plan(own);
  if (params.shares_prefixes) {
    const int second = planner.join_group(own, plan);
    if (plan.members > 1) plan.shared_tiles = planner.count_shared_tiles(own, plan.leader, second);
    if (threadIdx.x == 0) params.members[i64{plan.leader} * kDecodeRows + plan.rank] = own.request;
  }
  // A long request's middle query stands for all.
  const Segment all = requests.whole(blockIdx.x);
  const bool weighs = params.leaves_room && all.queries > params.launch.longest_short;
  if (const int keys = max(all.keys - all.queries / 2, 0); weighs) {
    own = {all.request, 0, 1, keys - 1, keys};
  }
  planner.find_own_tiles(own, plan);
  if (weighs) {
    const float rows = static_cast<float>(all.queries) * params.packed_heads;
    plan.long_steps = fminf(rows / kRowsPerStep * plan.own_tiles, kMostSteps);
    plan.own_tiles = 0;
  }
  if (threadIdx.x == 0) params.plans[own.request] = plan;
}

}  // namespace foveate::instance
