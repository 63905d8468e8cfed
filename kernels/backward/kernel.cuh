// Attention backward on Hopper. The generated source defines Element, kShape, Mask, Score and
// Dropout in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/backward/consumer.cuh"
#include "kernels/backward/helpers.cuh"

namespace foveate::instance {

using Storage = BackwardStorage<Element, kShape>;
static_assert(sizeof(Storage) <= kShape.shared_bytes());

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_backward(const __grid_constant__ BackwardParams params,
                     const __grid_constant__ Mask mask, const __grid_constant__ Score score,
                     const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  storage.init();
  await_earlier_kernels();
  if (kShape.sums_rows() && *params.terms.doubts == 0) return;
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kShape.kProducerRegisters>();
    if (warp == 0) {
      if (elected()) run_loader(params, storage);
    } else if (warp == 1) {
      run_scheduler<kShape.walk()>(params.walk, storage.queue, [&](const Task& task) {
        if (!has_work<kShape>(params, task)) return false;
        if (elected()) {
          const Coordinates at = coordinates_of<kShape.by_key()>(params, task, 0);
          const auto rows = runs_of_rows<kShape.order()>(task.first_query);
          Storage::RowProducts::prefetch(params.row_products, at, rows);
          if constexpr (kShape.needs_d_scores()) {
            Storage::RowValues::prefetch(params.row_values, at, rows);
          }
        }
        return true;
      });
    }
  } else {
    grow_registers<kShape.consumer_registers()>();
    const BackwardConsumer<Element, kShape, Mask, Score, Dropout> consumer{
        params, {params, mask, score, dropout, (warp - 4) * kWarpRows}, storage, warp - 4};
    if constexpr (kShape.sums_rows()) {
      consumer.sum_rows();
    } else {
      consumer.run();
    }
  }
}

}  // namespace foveate::instance
