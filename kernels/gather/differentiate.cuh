// Attention on gathered keys, backward. One warpgroup makes the weights while the other makes their
// gradients. Then each takes half of the columns: of the query's gradient, which stays in
// registers, and of the keys', which is scattered. The last needs no keys, so the next step's are
// gathered meanwhile.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/gather/row_sums.cuh"
#include "kernels/gather/scatter.cuh"
#include "kernels/gather/storage.cuh"

namespace foveate {

// One warpgroup does this beforehand.
template <class Element, GatherShape kShape>
FOVEATE_INLINE void sum_rows(const GatherParams& params, GatherStorage<Element, kShape>& storage) {
  GatherRowSums sums(params.scale);
  Cursor<1> query_at;
  storage.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
    if (first) storage.query_ring.await(query_at);
    storage.key_ring.await(at);
    Accumulator<kStepSlots> products, d_weights;
    start_times_transposed(products, storage.query.by_columns(), storage.keys[0]);
    start_matmul<Element, kShape.value_columns, false>(d_weights, storage.d_out.by_columns(),
                                                       storage.keys[0].by_columns(), false);
    await_matmul<0>(products);
    d_weights.pin();
    storage.key_ring.release_for_warp(at);
    if (last) storage.query_ring.release_for_warp(query_at), query_at.advance();
    sums.add(step.used, products, d_weights);
    if (!last) return;
    sums.store(params, step.task, row_in_group(0) - row_in_warp(0));
    sums = GatherRowSums(params.scale);
  });
}

template <class Element, GatherShape kShape, int kGroup>
class Differentiator {
 public:
  FOVEATE_INLINE Differentiator(const GatherParams& params, GatherStorage<Element, kShape>& storage,
                                int warp)
      : params_(params), storage_(storage), first_row_(warp * kWarpRows) {
    d_valued_.clear(), d_rest_.clear();
  }

  FOVEATE_INLINE void run() {
    Cursor<1> query_at;
    storage_.for_each_step([&](const GatherStep<kShape>& step, bool first, bool last, auto at) {
      if (first) {
        load_terms(step.task);
        storage_.query_ring.await(query_at);
      }
      storage_.key_ring.await(at);
      if constexpr (kGroup == 0) {
        make_weights(step.used);
      } else {
        make_d_scores();
      }
      if constexpr (kMakesQuery) add_to_query(first);
      storage_.key_ring.release_for_warp(at);
      add_to_keys(step);
      if (!last) return;
      storage_.query_ring.release_for_warp(query_at), query_at.advance();
      if constexpr (kMakesQuery) store_query(step.task);
    });
  }

 private:
  static constexpr int kColumns = kShape.value_columns / 2, kSlabs = kColumns / kSlabColumns;
  static constexpr bool kMakesQuery = kShape.sums != KeySums::kFixed;
  // A slab past the value goes to the first warpgroup for the query, and to the second for the
  // keys.
  static constexpr bool kHasRest = kShape.columns > kShape.value_columns;

  // Both warpgroups meet when the last step's squares are read, and when each new one is written.
  FOVEATE_INLINE static void meet() { named_barrier_wait<256>(1); }

  FOVEATE_INLINE void load_terms(const GatherTask& task) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int head = row_in_group(row);
      const RowTerms terms = head < task.heads
                                 ? params_.row_terms[task.row_number(params_.schedule, head)]
                                 : RowTerms{};
      shift_[row] = terms.shift, lse_[row] = terms.lse * kLog2E;
      share_[row] = approximate(op::Exp{}, -terms.sunk), delta_[row] = terms.delta * share_[row];
    }
  }

  // They leave the sink out at first: beside a high one, fp16 would lose them.
  FOVEATE_INLINE void make_weights(const UsedSlots used) {
    Accumulator<kStepSlots> scores;
    start_times_transposed(scores, storage_.query.by_columns(), storage_.keys[0]);
    await_matmul<0>(scores);
    const float scale = params_.scale * kLog2E;
    scores.for_each([&](float& value, int row, int slot) {
      value = used.has(slot) ? approximate(op::Exp2{}, fmaf(value - shift_[row], scale, -lse_[row]))
                             : 0;
    });
    RegisterTile<Element, kStepSlots> weights;
    weights.round_from(scores);
    meet();
    storage_.weights.write_warp_rows(first_row_, weights);
    fence_async_proxy();
    meet();
    meet();
  }

  FOVEATE_INLINE void make_d_scores() {
    Accumulator<kStepSlots> d_weights;
    start_matmul<Element, kShape.value_columns, false>(d_weights, storage_.d_out.by_columns(),
                                                       storage_.keys[0].by_columns(), false);
    await_matmul<0>(d_weights);
    d_weights.for_each([&](float& value, int row, int) {
      value = fmaf(value, share_[row], -delta_[row]) * params_.scale;
    });
    meet();
    meet();
    RegisterTile<Element, kStepSlots> weights, d_scores;
    storage_.weights.read_warp_rows(first_row_, weights);
    d_weights.for_each([&](float& value, int row, int slot) { value *= weights.at(row, slot); });
    d_scores.round_from(d_weights);
    storage_.d_scores.write_warp_rows(first_row_, d_scores);
    if (params_.row_inputs.sinks.given()) {
      d_weights.for_each(
          [&](float& value, int row, int slot) { value = weights.at(row, slot) * share_[row]; });
      weights.round_from(d_weights);
      storage_.weights.write_warp_rows(first_row_, weights);
    }
    fence_async_proxy();
    meet();
  }

  FOVEATE_INLINE void add_to_query(bool first) {
    const auto d_scores = storage_.d_scores.by_columns();
    start_matmul<Element, kStepSlots, true>(d_valued_, d_scores,
                                            storage_.keys[0].by_rows(kGroup * kSlabs), !first);
    if constexpr (kHasRest && kGroup == 0) {
      start_matmul<Element, kStepSlots, true>(d_rest_, d_scores,
                                              storage_.keys[0].by_rows(2 * kSlabs), !first);
      await_matmul<0>(d_rest_);
    }
    await_matmul<0>(d_valued_);
  }

  FOVEATE_INLINE void add_to_keys(const GatherStep<kShape>& step) {
    Scatter<Element, kShape> scatter(params_, step.task, step.keys + first_row_);
    FOVEATE_UNROLL for (int own = 0; own < kSlabs + (kHasRest && kGroup == 1); ++own) {
      const int slab = kGroup * kSlabs + own;
      Accumulator<kSlabColumns> patch;
      start_matmul<Element, kTaskHeads, true, true>(patch, storage_.d_scores.by_rows(),
                                                    storage_.query.by_rows(slab), false);
      if (own < kSlabs) {
        start_matmul<Element, kTaskHeads, true, true>(patch, storage_.weights.by_rows(),
                                                      storage_.d_out.by_rows(slab), true);
      }
      await_matmul<0>(patch);
      scatter.add(patch, slab);
    }
    scatter.end_step();
  }

  FOVEATE_INLINE void store_query(const GatherTask task) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int head = row_in_group(row);
      Element* to = static_cast<Element*>(params_.d_query) +
                    task.row_number(params_.schedule, head) * kShape.columns;
      d_valued_.stream_row(row, to + kGroup * kColumns, head < task.heads);
      if constexpr (kHasRest && kGroup == 0) {
        d_rest_.stream_row(row, to + kShape.value_columns, head < task.heads);
      }
    }
  }

  const GatherParams& params_;
  GatherStorage<Element, kShape>& storage_;
  int first_row_;
  float shift_[kThreadRows] = {}, lse_[kThreadRows] = {};    // For the first warpgroup.
  float share_[kThreadRows] = {}, delta_[kThreadRows] = {};  // For the second.
  Accumulator<kColumns> d_valued_;
  Accumulator<kSlabColumns> d_rest_;
};

}  // namespace foveate
