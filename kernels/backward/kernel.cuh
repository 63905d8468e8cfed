// Attention backward on Hopper. The generated source defines Element, kShape, Mask, Score and
// Dropout in namespace `instance`, and then includes this file.
#pragma once

#include "kernels/backward/consumer.cuh"
#include "kernels/backward/parts.cuh"
#include "kernels/walk/scheduler.cuh"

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
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kShape.kProducerRegisters>();
    if (warp == 0) {
      if (elected()) run_loader(params, storage);
    } else if (warp == 1) {
      constexpr WalkShape kWalk{kShape.tile_rows(), kShape.tile_columns,
                                kShape.run_columns, false,
                                kShape.by_key(),    true};
      Scheduler<kWalk>(params.walk, storage.queue).run([&](const Task& task) {
        const Coordinates at = coordinates_of<kShape.by_key()>(params, task, 0);
        const auto rows = runs_of_rows<kShape.order()>(task.first_query);
        Storage::RowProducts::prefetch(params.row_products, at, rows);
        if constexpr (kShape.needs_d_scores()) {
          Storage::RowValues::prefetch(params.row_values, at, rows);
        }
      });
    }
  } else {
    grow_registers<kShape.consumer_registers()>();
    BackwardConsumer<Element, kShape, Mask, Score, Dropout>{params,  mask,    score,
                                                            dropout, storage, warp - 4}
        .run();
  }
}

// kLanesPerRow lanes to each row, padding included.
extern "C" __global__ void __launch_bounds__(kRowTermsThreads)
    foveate_row_terms(const __grid_constant__ RowTermsParams params) {
  await_earlier_kernels();
  const i64 index = (i64{blockIdx.x} * kRowTermsThreads + threadIdx.x) / kLanesPerRow;
  const i64 stream = index / params.terms.padded_queries,
            query = index - stream * params.terms.padded_queries;
  const int batch = static_cast<u32>(stream) / params.heads,
            head = static_cast<u32>(stream) % params.heads;
  const bool real = stream < params.streams && query < params.queries;
  float dot = 0;
  FOVEATE_UNROLL for (int first = 0; first < kShape.value_size; first += 8 * kLanesPerRow) {
    const int column = first + threadIdx.x % kLanesPerRow * 8;
    if (!real || column >= params.out.columns) continue;
    const Element* out = params.out.row<Element>(batch, head, query) + column;
    const Element* d_out = params.d_out.row<Element>(batch, head, query) + column;
    if (column + 8 <= params.out.columns) {
      dot += dot_of_eight(out, d_out);
    } else {
      for (int i = 0; column + i < params.out.columns; ++i) {
        dot += decode(out[i]) * decode(d_out[i]);
      }
    }
  }
  dot = sum_lanes<kLanesPerRow>(dot);
  if (threadIdx.x % kLanesPerRow != 0 || stream >= params.streams) return;
  const RowTerms terms = real ? params.inputs.terms(stream * params.queries + query, head, dot)
                              : RowTerms::without_weights();
  params.terms.lse[index] = terms.lse * params.lse_scale;
  params.terms.delta[index] = terms.delta;
}

extern "C" __global__ void __launch_bounds__(128)
    foveate_finish_query(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  if constexpr (kShape.pass == Pass::kAll) QuerySums<Element, kShape>::finish(params);
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    foveate_merge(const __grid_constant__ BackwardParams params) {
  await_earlier_kernels();
  Parts<Element, kShape>::merge(params);
}

}  // namespace foveate::instance
