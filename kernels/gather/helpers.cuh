// The small kernels before and after either path's gathering kernel.
#pragma once

#include "kernels/gather/scatter.cuh"
#include "kernels/tile/results.cuh"

namespace foveate::instance {

// One warp to each row.
FOVEATE_INLINE void write_row_terms(const GatherParams& params) {
  const i64 row = warp_in_grid();
  if (row >= params.rows) return;
  const u32 queries = row / params.schedule.heads();
  const int batch = queries / params.schedule.queries, query = queries % params.schedule.queries;
  const int head = row - i64{queries} * params.schedule.heads();
  float dot = 0;
  FOVEATE_UNROLL for (int first = 0; first < kLatentSize; first += 8 * kWarpSize) {
    const int column = first + 8 * lane_index();
    dot += dot_of_eight(params.out_rows.row<Element>(batch, query, head) + column,
                        params.d_out_rows.row<Element>(batch, query, head) + column);
  }
  dot = sum_lanes<kWarpSize>(dot);
  if (lane_index() != 0) return;
  const RowTerms terms = params.row_inputs.terms(row, head, dot);
  params.row_terms[row] = {terms.lse * kLog2E, terms.delta};
}

extern "C" __global__ void __launch_bounds__(kGatherHelperThreads)
    foveate_prepare(const __grid_constant__ GatherParams params) {
  await_earlier_kernels();
  if constexpr (kShape.job == GatherJob::kDifferentiate) write_row_terms(params);
}

// Combines the splits, or rounds the keys' gradients. Aiming at more blocks, ptxas would keep too
// few registers for the loads.
extern "C" __global__ void __launch_bounds__(kGatherHelperThreads, 4)
    foveate_finish(const __grid_constant__ GatherParams params) {
  await_earlier_kernels();
  if constexpr (kShape.job == GatherJob::kAttend) {
    constexpr int kColumns = kLatentSize / kWarpsToCombine;
    const u32 row = warp_in_grid() / kWarpsToCombine;
    if (row >= params.rows) return;
    combine_splits<kColumns>(
        params.results, {row, static_cast<int>(row % params.schedule.heads())},
        params.schedule.splits, warp_in_grid() % kWarpsToCombine * kColumns,
        static_cast<Element*>(params.results.out.data) + i64{row} * kLatentSize);
  } else if constexpr (!kShape.sums_heads()) {
    Scatter<Element, kShape>::finish(params);
  }
}

}  // namespace foveate::instance
