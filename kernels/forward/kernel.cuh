// Attention forward on Hopper. The generated source defines Element, kShape, Mask, Score and
// Dropout in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/forward/combine.cuh"
#include "kernels/forward/consumer.cuh"
#include "kernels/forward/loader.cuh"

namespace foveate::instance {

using Storage = ForwardStorage<Element, kShape, Score>;
static_assert(sizeof(Storage) == kShape.shared_bytes());

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm)
    foveate_forward(const __grid_constant__ ForwardParams params, const __grid_constant__ Mask mask,
                    const __grid_constant__ Score score, const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  const int warp = warp_index();
  if (warp == 2 && elected()) {
    prefetch_map(&params.query), prefetch_map(&params.key), prefetch_map(&params.value);
    if constexpr (kShape.stages_output()) prefetch_map(&params.out);
  }
  storage.init();
  await_earlier_kernels(kShape.varlen && params.runs_beside);
  if (warp < 4) {
    if constexpr (kShape.trades_registers()) shrink_registers<kShape.producer_registers()>();
    if (warp >= 2) storage.widening.run(storage, warp - 2);
    if (warp == 0) {
      if (elected()) run_loader(params, score, storage);
    } else if (warp == 1) {
      int begun = 0;
      run_scheduler<kShape.walk()>(params.walk, storage.queue, [&](const Task& task) {
        // Unused segments are skipped, but the consumers need one task.
        if (kShape.varlen) return begun++ == 0 || params.segment<true>(task.batch).queries > 0;
        if (elected()) {
          Storage::QueryTile::prefetch(params.query, {0, task.first_head, task.batch},
                                       runs_of_rows<kShape.order()>(task.first_query));
        }
        return true;
      });
    }
  } else {
    if constexpr (kShape.trades_registers()) {
      grow_registers<lesser(kShape.consumer_registers(), 248)>();
    }
    run_consumer(params, mask, score, dropout, storage, warp - 4);
    // The other blocks still arrive on this one's barriers.
    if constexpr (kShape.cluster > 1) sync_cluster();
  }
}

}  // namespace foveate::instance
