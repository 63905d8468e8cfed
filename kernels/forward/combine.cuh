// Merges the splits of either forward kernel.
#pragma once

#include "kernels/forward/epilogue.cuh"
#include "kernels/tile/merge.cuh"

namespace foveate::instance {

// One warp to each row.
extern "C" __global__ void __launch_bounds__(kCombineThreads, 4)
    foveate_combine(const __grid_constant__ ForwardParams params) {
  if constexpr (kShape.may_split()) {
    await_earlier_kernels();
    const Schedule& schedule = params.walk.schedule;
    const i64 row = warp_in_grid();
    if (row >= i64{schedule.batches} * schedule.heads * schedule.queries) return;
    const int stream = static_cast<u32>(row) / schedule.queries;
    const RowPosition at{stream / schedule.heads, stream % schedule.heads,
                         static_cast<int>(static_cast<u32>(row) % schedule.queries)};
    const RowPlaces<kShape> places{params};
    if (!places.is_real(at)) return;
    combine_splits<round_up(kShape.value_size, kWarpSize)>(
        params.results, places.result_row(at), schedule.splits, 0,
        places.row<Element>(params.results.out, at));
  }
}

}  // namespace foveate::instance
