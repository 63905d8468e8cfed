// The Hopper kernel that gathers single keys. The generated source defines Element and kShape in
// namespace `instance`, and then includes this file.
#pragma once

#include "kernels/gather/attend.cuh"
#include "kernels/gather/differentiate.cuh"
#include "kernels/gather/head_sums.cuh"
#include "kernels/gather/helpers.cuh"
#include "kernels/gather/loader.cuh"
#include "kernels/gather/narrow.cuh"
#include "kernels/gather/scheduler.cuh"
#include "kernels/gather/united/attend.cuh"
#include "kernels/gather/united/differentiate.cuh"
#include "kernels/gather/united/producers.cuh"

namespace foveate {

template <class Element, GatherShape kShape>
FOVEATE_INLINE void run_gather(const GatherParams& params, GatherStorage<Element, kShape>& storage,
                               int warp) {
  constexpr bool kAttends = kShape.job == GatherJob::kAttend;
  if (warp < kGroupWarps) {
    // Of 168 each. Rows in FP8 pass through the loaders' registers.
    if constexpr (kShape.warpgroups() == 2) shrink_registers<kAttends ? 96 : 40>();
    if (warp < kLoaders) {
      load_steps(params, storage, warp);
    } else {
      GatherScheduler<Element, kShape>(params, storage).run();
    }
  } else if constexpr (kShape.narrow_heads > 0) {
    NarrowAttender<Element, kShape>(params, storage).run();
  } else if constexpr (kAttends) {
    if (warp < 2 * kGroupWarps) {
      grow_registers<208>();
      Attender<Element, kShape>(params, storage, warp % kGroupWarps).lead();
    } else {
      grow_registers<200>();
      Attender<Element, kShape>(params, storage, warp % kGroupWarps).follow();
    }
  } else if constexpr (kShape.job == GatherJob::kDifferentiate) {
    grow_registers<232>();
    if (warp < 2 * kGroupWarps) {
      Differentiator<Element, kShape, 0>(params, storage, warp % kGroupWarps).run();
    } else {
      Differentiator<Element, kShape, 1>(params, storage, warp % kGroupWarps).run();
    }
  } else if constexpr (kShape.job == GatherJob::kSumRows) {
    sum_rows(params, storage);
  } else if constexpr (kShape.sums_heads()) {
    sum_heads(params, storage);
  } else {
    differentiate_scores(params, storage);
  }
}

template <class Element, GatherShape kShape>
FOVEATE_INLINE void run_gather(const GatherParams& params, UnitedStorage<Element, kShape>& storage,
                               int warp) {
  constexpr bool kIsTight = kShape.job == GatherJob::kDifferentiate;
  if (warp < kGroupWarps) {
    shrink_registers<kIsTight ? 56 : 88>();  // Of 168 each.
    warp < kLoaders ? load_steps(params, storage, warp) : queue_steps(params, storage);
  } else {
    grow_registers<kIsTight ? 224 : 208>();
    const int group = warp / kGroupWarps - 1;
    if constexpr (kShape.job == GatherJob::kAttend) {
      attend_united(params, storage, group);
    } else if constexpr (kShape.job == GatherJob::kSumRows) {
      sum_united_rows(params, storage, group);
    } else {
      UnitedDifferentiator<Element, kShape>(params, storage, group).run();
    }
  }
}

namespace instance {

using Storage =
    Choose<kShape.unites, UnitedStorage<Element, kShape>, GatherStorage<Element, kShape>>;
static_assert(sizeof(Storage) <= kShape.shared_bytes());

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_gather(const __grid_constant__ GatherParams params) {
  extern __shared__ Storage shared[];
  shared->init(params.schedule);
  await_earlier_kernels();
  run_gather(params, *shared, warp_index());
}

}  // namespace instance
}  // namespace foveate
