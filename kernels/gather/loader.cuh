// Three warps bring each step's rows, and one of them each task's query.
#pragma once

#include "kernels/gather/copies.cuh"
#include "kernels/gather/expander.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
FOVEATE_INLINE void load_steps(const GatherParams& params, GatherStorage<Element, kShape>& storage,
                               int warp) {
  QueryCopies<kShape> query;
  const auto load_query = [&](const auto& step) { query.start(params, storage, warp, step); };
  if constexpr (kShape.expands()) {
    Expander<Element, kShape>(storage).run_loader(warp, load_query);
  } else {
    storage.for_each_step([&](const GatherStep<kShape>& step, bool, bool, auto at) {
      const RowCopies copies(warp, [&](int slot) { return step.rows[slot]; });
      Barrier& loaded = storage.key_ring.claim(at);
      copies.start<kShape.columns>(storage.keys[at.stage]);
      if constexpr (GatherStorage<Element, kShape>::kCopiesArrive) {
        loaded.arrive_after_copies();
        load_query(step);
      } else {
        load_query(step);
        await_copies();
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) loaded.arrive();
      }
    });
  }
}

}  // namespace foveate
