// Attention forward on Hopper. The generated source defines Element, kShape, Mask, Score and
// Dropout in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/forward/combine.cuh"
#include "kernels/forward/consumer.cuh"
#include "kernels/forward/loader.cuh"
#include "kernels/selected/schedulers.cuh"

namespace foveate::instance {

using Storage = ForwardStorage<Element, kShape, Score>;
static_assert(sizeof(Storage) <= kShape.shared_bytes());

// These two are templates, so that only what runs is instantiated.
template <ForwardShape kOwn>
FOVEATE_INLINE bool has_tasks(const auto& mask) {
  if constexpr (kOwn.selects()) {
    return mask.is_needed() && (!kOwn.inverted || blockIdx.x < mask.choosers.counts->tasks);
  }
  return true;
}

template <ForwardShape kOwn>
FOVEATE_INLINE void schedule_steps(const ForwardParams& params, const auto& mask, auto& queue) {
  if constexpr (kOwn.selects()) {
    constexpr int kQueries = kOwn.tile_rows() / kOwn.bundle_rows;
    const auto prefetch = [&](const Task& task, int query) {
      Storage::QueryTile::prefetch(params.query,
                                   bundle_at(task, params.walk.schedule.packed_heads, query));
    };
    if constexpr (kOwn.inverted) {
      gather_choosers<kQueries, kOwn.bundle_rows, kOwn.tile_keys>(mask, queue, prefetch);
    } else {
      walk_unions<kQueries, kOwn.bundle_rows, kOwn.run_keys>(
          params.walk, mask, queue, [&](const Task& task) {
            if (lane_index() < kQueries)
              prefetch(task, task.first_query / kOwn.bundle_rows + lane_index());
            return true;
          });
    }
  } else {
    int begun = 0;
    run_scheduler<kOwn.walk()>(params.walk, queue, [&](const Task& task) {
      // Tiles without queries are skipped, but the consumers need one task.
      const bool is_first = begun++ == 0;
      if (kOwn.varlen)
        return is_first || task.first_query < params.segment<true>(task.batch).queries;
      if (kOwn.is_cut && task.queries == 0) return is_first;
      if (elected()) {
        Storage::QueryTile::prefetch(params.query, {0, task.first_head, task.batch},
                                     runs_of_rows<kOwn.order()>(task.first_query));
      }
      return true;
    });
  }
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm)
    foveate_forward(const __grid_constant__ ParamsOf<kShape> params,
                    const __grid_constant__ Mask mask, const __grid_constant__ Score score,
                    const __grid_constant__ Dropout dropout) {
  extern __shared__ Storage shared[];
  Storage& storage = shared[0];
  const int warp = warp_index();
  if (warp == 2 && elected()) {
    prefetch_map(&params.query), prefetch_map(&params.key);
    if constexpr (!kShape.eight_bits) prefetch_map(&params.value);
    if constexpr (kShape.stages_output()) prefetch_map(&params.out);
  }
  storage.init();
  await_earlier_kernels(kShape.varlen && params.runs_beside);
  if (!has_tasks<kShape>(mask)) return;
  if (warp < 4) {
    if constexpr (kShape.trades_registers()) shrink_registers<kShape.producer_registers()>();
    if (warp >= 2) storage.widening.run(storage, warp - 2);
    if (warp == 0) {
      if (elected()) run_loader(params, score, storage);
    } else if (warp == 1) {
      schedule_steps<kShape>(params, mask, storage.queue);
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
