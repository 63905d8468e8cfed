// The small kernels before and after either path's gathering kernel.
#pragma once

#include "kernels/gather/scatter.cuh"
#include "kernels/tile/merge.cuh"
#include "kernels/tile/row_sums.cuh"

namespace foveate::instance {

// From its number.
FOVEATE_INLINE Coordinates place_of_row(const GatherSchedule& schedule, i64 row) {
  const u32 queries = row / schedule.heads();
  return {static_cast<int>(queries % schedule.queries),
          static_cast<int>(row - i64{queries} * schedule.heads()),
          static_cast<int>(queries / schedule.queries)};
}

// One warp to each row.
FOVEATE_INLINE void write_row_terms(const GatherParams& params) {
  const i64 row = warp_in_grid();
  if (row >= params.rows) return;
  const auto [query, head, batch] = place_of_row(params.schedule, row);
  const int neighbour = neighbour_of(query, params.schedule.queries);
  OutputSums output[1];
  sum_outputs<kWarpSize, kShape.value_columns>(
      {params.out_rows.row<Element>(batch, query, head),
       params.out_rows.row<Element>(batch, neighbour, head)},
      {params.d_out_rows.row<Element>(batch, query, head)}, kShape.value_columns, output);
  if (lane_index() != 0) return;
  const i64 statistic = params.schedule.statistic_of(batch, query, head);
  params.row_terms[row] = params.row_inputs.terms(statistic, head, output->dot);
  params.row_doubts[row] = (output->is_like_neighbour(sizeof(Element)) ? kLikeNeighbour : 0) |
                           (is_far(params.row_inputs.lse[statistic]) ? kFar : 0);
}

extern "C" __global__ void __launch_bounds__(kGatherHelperThreads)
    foveate_prepare(const __grid_constant__ GatherParams params) {
  await_earlier_kernels();
  if constexpr (kShape.job == GatherJob::kSumRows) write_row_terms(params);
}

// Combines the splits, or rounds the keys' gradients. Aiming at more blocks, ptxas would keep too
// few registers for the loads.
extern "C" __global__ void __launch_bounds__(kGatherHelperThreads, 4)
    foveate_finish(const __grid_constant__ GatherParams params) {
  await_earlier_kernels();
  if constexpr (kShape.job == GatherJob::kAttend) {
    constexpr int kColumns = round_up(kShape.value_columns / kWarpsToCombine, kWarpSize);
    const u32 row = warp_in_grid() / kWarpsToCombine;
    if constexpr (kShape.is_dense()) {
      return combine_pieces<Element, kColumns>(params, row,
                                               warp_in_grid() % kWarpsToCombine * kColumns);
    }
    if (row >= params.rows) return;
    ResultRow result{row, static_cast<int>(row % params.schedule.heads())};
    if constexpr (kShape.selects) {
      const auto [query, head, batch] = place_of_row(params.schedule, row);
      result.number = params.schedule.statistic_of(batch, query, head);
    }
    combine_splits<kColumns>(
        params.results, result, params.schedule.splits, warp_in_grid() % kWarpsToCombine * kColumns,
        static_cast<Element*>(params.results.out.data) + i64{row} * kShape.value_columns);
  } else if constexpr (!kShape.sums_heads() && kShape.job != GatherJob::kSumRows) {
    const i64 number = warp_in_grid();
    if (number < params.key_rows) {
      Scatter<Element, kShape>::finish(params, number);
    } else if constexpr (kShape.own_values) {
      if (number < 2 * params.key_rows)
        Scatter<Element, kShape, true>::finish(params, number - params.key_rows);
    }
  }
}

}  // namespace foveate::instance
