// The generated source defines Element in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/tile/merge.cuh"

namespace foveate::instance {

extern "C" __global__ void __launch_bounds__(MergeParams::kThreads, 4)
    foveate_merge_states(const __grid_constant__ MergeParams params) {
  await_earlier_kernels();
  const i64 row = warp_in_grid() / params.warps_per_row();
  if (row >= params.rows) return;
  const int first_column = warp_in_grid() % params.warps_per_row() * MergeParams::kWarpColumns;
  const auto lse_of = [&](int part) { return params.lses[part * params.rows + row]; };
  merge_parts<MergeParams::kWarpColumns>(
      params.parts, 1, first_column, params.columns,
      static_cast<Element*>(params.out) + row * params.columns,
      [&](int part) { return float2{lse_of(part), 1}; },
      [&](int part, int column) {
        const auto* outs = static_cast<const Element*>(params.outs);
        const float entry =
            column < 0 ? 0 : decode(outs[(part * params.rows + row) * params.columns + column]);
        return lse_of(part) == -infinity() ? 0 : entry;
      },
      [&](float maximum, float sum) {
        if (first_column + lane_index() == 0) params.lse[row] = maximum + logf(sum);
        return sum == 0 ? 0 : 1 / sum;
      });
}

}  // namespace foveate::instance
