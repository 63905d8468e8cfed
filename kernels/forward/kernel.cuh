// Attention forward on Hopper. The generated source defines Element, kShape, Mask, Score and
// Dropout in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/forward/consumer.cuh"
#include "kernels/forward/loader.cuh"
#include "kernels/walk/scheduler.cuh"

namespace foveate::instance {

using Storage = ForwardStorage<Element, kShape>;
static_assert(sizeof(Storage) == kShape.shared_bytes());

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm)
    foveate_forward(const __grid_constant__ ForwardParams params, const __grid_constant__ Mask mask,
                    const __grid_constant__ Score score, const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  storage.init();
  await_earlier_kernels();
  const int warp = warp_index();
  if (warp < 4) {
    if constexpr (kShape.trades_registers()) shrink_registers<kShape.producer_registers()>();
    if (warp == 0) {
      if (elected()) run_loader(params, storage);
    } else if (warp == 1) {
      constexpr WalkShape kWalk{kShape.tile_queries(),
                                kShape.tile_keys,
                                kShape.run_keys,
                                kShape.packs_and_splits(),
                                false,
                                false};
      Scheduler<kWalk>(params.walk, storage.queue).run([&](const Task& task) {
        Storage::QueryTile::prefetch(params.query, {0, task.first_head, task.batch},
                                     runs_of_rows<kShape.order()>(task.first_query));
      });
    }
  } else {
    if constexpr (kShape.trades_registers()) {
      grow_registers<lesser(kShape.consumer_registers(), 248)>();
    }
    run_consumer(params, mask, score, dropout, storage, warp - 4);
  }
}

// One warp to each row.
extern "C" __global__ void __launch_bounds__(kCombineThreads, 4)
    foveate_combine(const __grid_constant__ ForwardParams params) {
  if constexpr (kShape.packs_and_splits()) {
    await_earlier_kernels();
    const Schedule& schedule = params.walk.schedule;
    const i64 row = warp_in_grid();
    if (row >= i64{schedule.batches} * schedule.heads * schedule.queries) return;
    const u32 stream = static_cast<u32>(row) / schedule.queries;
    const int head = stream % schedule.heads;
    combine_splits<round_up(kShape.value_size, kWarpSize)>(
        params.results, {row, head}, schedule.splits, 0,
        params.results.out.row<Element>(stream / schedule.heads, head,
                                        static_cast<u32>(row) % schedule.queries));
  }
}

}  // namespace foveate::instance
