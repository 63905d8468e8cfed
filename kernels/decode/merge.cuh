// Finishes the rows whose keys were in several pieces, or in none. It is all latency, so each lane
// has many loads in flight, and few rows are spread over many warps. The generated source defines
// Element and kValueSize in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/params/decode.h"
#include "kernels/tile/results.cuh"

namespace foveate::instance {

// Four columns of a row, over some of its pieces.
struct Sums {
  float maximum, sum;
  float4 out;

  FOVEATE_INLINE void add(const Sums& other, float scale) {
    const float top = fmaxf(maximum, other.maximum);
    const float own = approximate(op::Exp2{}, (maximum - top) * scale);
    const float theirs = approximate(op::Exp2{}, (other.maximum - top) * scale);
    const auto both = [&](float a, float b) { return a * own + b * theirs; };
    *this = {top,
             both(sum, other.sum),
             {both(out.x, other.out.x), both(out.y, other.out.y), both(out.z, other.out.z),
              both(out.w, other.out.w)}};
  }

  FOVEATE_INLINE Sums of_lane_at(int distance) const {
    const auto of = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    return {of(maximum), of(sum), {of(out.x), of(out.y), of(out.z), of(out.w)}};
  }
};

// Lanes with the same columns take the pieces in turn.
template <class PartOf>
FOVEATE_INLINE Sums sum_pieces(const DecodeParams& params, int count, int column, PartOf part_of) {
  constexpr int kAtOnce = 8;
  const Results& results = params.results;
  const int lanes = 1 << params.merging_shift, turns = kWarpSize >> params.merging_shift;
  Sums all{kLowestFloat};
#pragma unroll 1
  for (int first = lane_index() >> params.merging_shift; first < count; first += kAtOnce * turns) {
    Sums some[kAtOnce];
    FOVEATE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
      const u64 part = static_cast<u32>(part_of(min(first + at * turns, count - 1)));
      const float2 statistics = reinterpret_cast<const float2*>(results.split_statistics)[part];
      some[at] = {statistics.x, statistics.y,
                  *reinterpret_cast<const float4*>(results.split_out + part * kValueSize + column)};
    }
    FOVEATE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
      if (first + at * turns < count) all.add(some[at], params.exponent_scale);
    }
  }
#pragma unroll 1
  for (int distance = lanes; distance < kWarpSize; distance *= 2) {
    all.add(all.of_lane_at(distance), params.exponent_scale);
  }
  return all;
}

// A warp takes a slice of one head's columns, for some of a request's queries.
extern "C" __global__ void __launch_bounds__(kDecodeMergeThreads, 6)
    foveate_merge_decode(const __grid_constant__ DecodeParams params) {
  // The planner and all before it have ended, so nothing up to the wait needs to wait.
  forget_cached_lines();
  if (constexpr u32 kCheckingBlocks = 32; blockIdx.x < kCheckingBlocks) {
    const u32 thread = blockIdx.x * kDecodeMergeThreads + threadIdx.x;
    const u32 threads = min(gridDim.x, kCheckingBlocks) * kDecodeMergeThreads;
    params.launch.check(thread, threads);
    params.launch.clear_padding(thread, threads);
  }
  const u32 warp = warp_in_grid(), row = warp / params.slices, lanes = 1 << params.merging_shift;
  const int head = row % params.launch.heads, place = row / params.launch.heads;
  const int request = place / params.query_lanes;
  const int column = 4 * (warp % params.slices * lanes + (threadIdx.x & (lanes - 1)));
  const bool exists = request < params.launch.requests.count;
  const RequestPlan plan = exists ? params.plan_of(request) : RequestPlan{};
  await_earlier_kernels();

  const Cut own = plan.own_tiles > 0 ? params.cuts[request].own : Cut{};
  const Cut group = plan.shared_tiles > 0 ? params.cuts[plan.leader].group : Cut{};
  if (own.pieces == 1 && group.pieces == 0) return;
#pragma unroll 1
  for (int query = place % params.query_lanes; query < plan.queries; query += params.query_lanes) {
    const Parts of_group = params.parts_of(request, plan, query, head, true, group.first_share);
    const Parts of_own = params.parts_of(request, plan, query, head, false, own.first_share);
    const Sums all =
        sum_pieces(params, group.pieces + own.pieces, min(column, kValueSize - 4), [&](int index) {
          return index < group.pieces ? of_group.of(index) : of_own.of(index - group.pieces);
        });
    if (lane_index() >= lanes || column >= kValueSize) continue;
    const int at = plan.first_row + query;
    const float factor =
        finish_row(params.results, {params.varlen.lse_index(request, head, at), head}, all.maximum,
                   all.sum, column == 0);
    Element* to = params.results.out.row<Element>(request, head, at) + column;
    store_pair(to, all.out.x * factor, all.out.y * factor);
    store_pair(to + 2, all.out.z * factor, all.out.w * factor);
  }
}

}  // namespace foveate::instance
