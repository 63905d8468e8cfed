// Attention backward on Hopper. The generated source defines Element, kShape, Mask, Score and
// Dropout in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/backward/consumer.cuh"
#include "kernels/backward/helpers.cuh"
#include "kernels/backward/paired_consumer.cuh"
#include "kernels/backward/query_from_scores.cuh"
#include "kernels/selected/schedulers.cuh"

namespace foveate::instance {

using Storage = BackwardStorage<Element, kShape, Score>;
static_assert(sizeof(Storage) <= kShape.shared_bytes());
extern __shared__ Storage shared[];

// These are templates, so that only what runs is instantiated.
template <BackwardShape kOwn>
FOVEATE_INLINE void schedule_steps(const BackwardParams& params, const auto& mask, auto& queue) {
  const auto begin = [&](const Task& task) {
    if (!has_work<kOwn>(params, task)) return false;
    const bool has_plain_rows = !kOwn.sums_bias() && (kOwn.by_key() || !kOwn.selects());
    if (has_plain_rows && elected()) {
      const Coordinates at = coordinates_of<kOwn.by_key()>(params, task, 0);
      const auto rows = runs_of_rows<kOwn.order()>(task.first_query);
      Storage::RowProducts::prefetch(params.row_products, at, rows);
      if constexpr (kOwn.needs_d_scores())
        Storage::RowValues::prefetch(params.row_values, at, rows);
    }
    return true;
  };
  if constexpr (!kOwn.selects()) {
    run_scheduler<kOwn.walk()>(params.walk, queue, begin);
  } else if constexpr (kOwn.by_key()) {
    walk_choosers<kOwn.tile_rows(), kOwn.bundle_rows>(mask, queue, begin);
  } else {
    walk_unions<kOwn.tile_rows() / kOwn.bundle_rows, kOwn.bundle_rows, kOwn.run_columns>(
        params.walk, mask, queue, begin);
  }
}

template <BackwardShape kOwn>
FOVEATE_INLINE void run_relay(const BackwardParams& params,
                              BackwardStorage<Element, kOwn, Score>& storage, int warp) {
  if constexpr (kOwn.relays) {
    if (warp == 2) return storage.relay.grant(params, storage.queue);
    if (elected()) storage.relay.report(params);
  }
}

template <BackwardShape kOwn>
FOVEATE_INLINE void run_consumer(const BackwardParams& params, const Mask& mask, const Score& score,
                                 const Dropout& dropout, Storage& storage, int warp) {
  const BackwardRows<Element, kOwn, Mask, Score, Dropout> rows{
      params,
      mask,
      score,
      dropout,
      (kOwn.paired ? warp % 4 : warp) * kWarpRows,
      !kOwn.paired || warp < 4};
  if constexpr (kOwn.paired) {
    if (warp < 4) {
      PairedConsumer<Element, kOwn, Mask, Score, Dropout, true>{params, rows, storage}.run();
    } else {
      PairedConsumer<Element, kOwn, Mask, Score, Dropout, false>{params, rows, storage}.run();
    }
  } else {
    const BackwardConsumer<Element, kOwn, Mask, Score, Dropout> consumer{params, rows, storage,
                                                                         warp};
    if constexpr (kOwn.sums_rows()) {
      consumer.sum_rows();
    } else if constexpr (kOwn.sums_bias()) {
      consumer.sum_bias();
    } else {
      consumer.run();
    }
  }
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.blocks_per_sm())
    foveate_backward(const __grid_constant__ BackwardParams params,
                     const __grid_constant__ Mask mask, const __grid_constant__ Score score,
                     const __grid_constant__ Dropout dropout) {
  Storage& storage = shared[0];
  storage.init();
  await_earlier_kernels();
  if (kShape.sums_rows() && *params.terms.doubts == 0) return;
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kShape.kProducerRegisters>();
    if (warp == 0) {
      if (elected()) run_loader(params, score, storage);
    } else if (warp == 1) {
      schedule_steps<kShape>(params, mask, storage.queue);
    } else {
      run_relay<kShape>(params, storage, warp);
    }
  } else {
    grow_registers<kShape.consumer_registers()>();
    run_consumer<kShape>(params, mask, score, dropout, storage, warp - 4);
  }
}

extern "C" __global__ void __launch_bounds__(kHelperWarps* kWarpSize)
    foveate_begin_relay(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  if constexpr (kShape.relays) Relay<Element, kShape>::begin(params);
}

template <BackwardShape kOwn>
FOVEATE_INLINE void make_query_from_scores(const FromScoresParams& params) {
  if constexpr (kOwn.stores_scores()) {
    using Block =
        QueryFromScores<Element, kOwn.head_size, kOwn.run_columns, kOwn.aligned_output != 0>;
    reinterpret_cast<Block*>(shared)->run(params);
  }
}

extern "C" __global__ void __launch_bounds__(FromScoresShape::kThreads, 1)
    foveate_query_from_scores(const __grid_constant__ FromScoresParams params) {
  make_query_from_scores<kShape>(params);
}

}  // namespace foveate::instance
