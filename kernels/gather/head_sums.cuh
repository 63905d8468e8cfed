// What the indexer's loss needs: for each slot a sum over the heads, and the gradients of the
// indexer's own sum. One warpgroup does either.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/gather/scatter.cuh"
#include "kernels/gather/storage.cuh"

namespace foveate {

FOVEATE_INLINE i64 first_slot_of(const GatherParams& params, const auto& step) {
  return step.task.query_number(params.schedule) * params.selection.slots + step.first_slot;
}

// Here rows are slots and columns heads, so that most of each sum stays in one thread.
template <class Element, GatherShape kShape>
FOVEATE_INLINE void sum_heads(const GatherParams& params, GatherStorage<Element, kShape>& storage) {
  constexpr bool kOfWeights = kShape.job == GatherJob::kSumWeights;
  using Tile = Accumulator<kTaskHeads>;
  float per_head[Tile::kSlots] = {};
  Cursor<1> query_at;
  storage.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
    if (first) {
      const float* values = params.per_row + step.task.row_number(params.schedule, 0);
      FOVEATE_UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
        const int head = column_in_tile(slot);
        per_head[slot] = head < step.task.heads ? values[head] : (kOfWeights ? infinity() : 0);
      }
      storage.query_ring.await(query_at);
    }
    storage.key_ring.await(at);
    Tile products;
    start_times_transposed(products, storage.keys[at.stage].by_columns(), storage.query);
    await_matmul<0>(products);
    storage.key_ring.release_for_warp(at);
    if (last) storage.query_ring.release_for_warp(query_at), query_at.advance();

    float sums[kThreadRows] = {};
    products.for_each([&](float product, int row, int slot) {
      sums[row] += kOfWeights ? approximate(op::Exp{}, fmaf(product, params.scale, -per_head[slot]))
                              : per_head[slot] * max_or_nan(product, params.index_floor);
    });
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const float sum = sum_lanes<kQuad>(sums[row]) / (kOfWeights ? params.schedule.heads() : 1);
      if (threadIdx.x % kQuad != row || step.keys[row_in_group(row)] < 0) continue;
      float& to = params.per_slot[first_slot_of(params, step) + row_in_group(row)];
      to = step.task.first_head == 0 ? sum : to + sum;
    }
  });
}

template <class Element, GatherShape kShape>
FOVEATE_INLINE void differentiate_scores(const GatherParams& params,
                                         GatherStorage<Element, kShape>& storage) {
  using Tile = Accumulator<kStepSlots>;
  Accumulator<kShape.padded_columns()> d_query;
  d_query.clear();
  float weights[kThreadRows] = {}, d_weights[kThreadRows] = {};
  Cursor<1> query_at;
  storage.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
    const GatherTask& task = step.task;
    const auto number = [&](int row) {
      return task.row_number(params.schedule, row_in_group(row));
    };
    if (first) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        weights[row] = row_in_group(row) < task.heads ? params.per_row[number(row)] : 0;
        d_weights[row] = 0;
      }
      storage.query_ring.await(query_at);
    }
    float d_sums[Tile::kSlots];
    FOVEATE_UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      d_sums[slot] = step.used.has(slot)
                         ? params.d_per_slot[first_slot_of(params, step) + column_in_tile(slot)]
                         : 0;
    }
    storage.key_ring.await(at);
    Tile products;
    start_times_transposed(products, storage.query.by_columns(), storage.keys[at.stage]);
    await_matmul<0>(products);
    products.for_each([&](float& value, int row, int slot) {
      d_weights[row] += d_sums[slot] * max_or_nan(value, params.index_floor);
      value = value <= params.index_floor ? 0 : d_sums[slot] * weights[row];
    });
    RegisterTile<Element, kStepSlots> d_products;
    d_products.round_from(products);
    named_barrier_wait<128>(1);
    storage.weights.write_warp_rows(row_in_group(0) - row_in_warp(0), d_products);
    fence_async_proxy();
    named_barrier_wait<128>(1);
    start_times(d_query, d_products, storage.keys[at.stage], !first);
    await_matmul<0>(d_query);
    storage.key_ring.release_for_warp(at);

    Scatter<Element, kShape> scatter(params, task, step.keys + row_in_group(0) - row_in_warp(0));
    FOVEATE_UNROLL for (int slab = 0; slab < storage.query.kSlabs; ++slab) {
      Accumulator<kSlabColumns> patch;
      start_matmul<Element, kTaskHeads, true, true>(patch, storage.weights.by_rows(),
                                                    storage.query.by_rows(slab), false);
      await_matmul<0>(patch);
      scatter.add(patch, slab);
    }
    scatter.end_step();
    if (!last) return;
    storage.query_ring.release_for_warp(query_at), query_at.advance();
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const float d_weight = sum_lanes<kQuad>(d_weights[row]);
      if (row_in_group(row) >= task.heads) continue;
      if (threadIdx.x % kQuad == 0) params.d_per_row[number(row)] = d_weight;
      d_query.template store_row<true, kSlabColumns>(
          row, static_cast<Element*>(params.d_query) + number(row) * kShape.columns,
          kShape.columns);
    }
  });
}

}  // namespace foveate
