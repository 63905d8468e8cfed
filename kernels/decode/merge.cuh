// Finishes the rows whose keys were in several pieces, or in none. The generated source
// defines Element and kValueSize in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/params/decode.h"
#include "kernels/tile/merge.cuh"

namespace foveate::instance {

// A warp takes kColumns of one head, for some of a request's queries.
template <int kColumns>
FOVEATE_INLINE void merge_pieces(const DecodeParams& params) {
  constexpr u32 kSlices = ceil_div(kValueSize, kColumns);
  const Results& results = params.results;
  const u32 warp = warp_in_grid(), row = warp / kSlices;
  const u32 head = row % params.launch.heads, lane = row / params.launch.heads;
  const int request = lane / params.query_lanes, first_column = warp % kSlices * kColumns;
  if (request >= params.launch.requests.count) return;
  const RequestPlan plan = params.plans[request];
  auto own = params.cuts[request].own, group = decltype(own){};
  if (plan.own_tiles == 0) own = {};
  if (plan.shared_tiles > 0) group = params.cuts[plan.leader].group;
  if (own.pieces == 1 && group.pieces == 0) return;

#pragma unroll 1
  for (int query = lane % params.query_lanes; query < plan.queries; query += params.query_lanes) {
    const Parts of_group = params.parts_of(request, plan, query, head, true, group.first_share);
    const Parts of_own = params.parts_of(request, plan, query, head, false, own.first_share);
    const auto part_of = [&](int index) -> u32 {
      return index < group.pieces ? of_group.of(index) : of_own.of(index - group.pieces);
    };
    const int at = plan.first_row + query;
    merge_parts<kColumns>(
        group.pieces + own.pieces, results.score_factor, first_column, kValueSize,
        results.out.row<Element>(request, head, at),
        [&](int index) {
          return reinterpret_cast<const float2*>(results.split_statistics)[part_of(index)];
        },
        [&](int index, int column) {
          return (results.split_out + u64{part_of(index)} * kValueSize)[column];
        },
        [&](float maximum, float sum) {
          const ResultRow result{params.varlen.lse_index(request, head, at),
                                 static_cast<int>(head)};
          return finish_row(results, result, maximum, sum, first_column + lane_index() == 0);
        });
  }
}

// Few rows have many pieces each. They get more warps, each with more pieces in flight.
extern "C" __global__ void __launch_bounds__(kDecodeMergeThreads, 4)
    foveate_merge_decode(const __grid_constant__ DecodeParams params) {
  await_earlier_kernels();
  if (params.narrow_merge) return merge_pieces<kWarpSize>(params);
  merge_pieces<round_up(kValueSize, kWarpSize)>(params);
}

}  // namespace foveate::instance
