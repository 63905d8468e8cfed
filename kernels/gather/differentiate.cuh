// Sparse MLA backward. One warpgroup makes the weights while the other makes their gradients. Then
// each takes half of the columns: of the query's gradient, which stays in registers, and of the
// keys', which is scattered. The last needs no keys, so the next step's are gathered meanwhile.
#pragma once

#include "kernels/expr/approximate.cuh"
#include "kernels/gather/scatter.cuh"
#include "kernels/gather/storage.cuh"

namespace foveate {

template <class Element, GatherShape kShape, int kGroup>
class Differentiator {
 public:
  FOVEATE_INLINE Differentiator(const GatherParams& params, GatherStorage<Element, kShape>& storage,
                                int warp)
      : params_(params), storage_(storage), first_row_(warp * kWarpRows) {
    d_latent_.clear(), d_rotary_.clear();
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
  static constexpr int kColumns = kLatentSize / 2, kSlabs = kColumns / kSlabColumns;
  static constexpr bool kMakesQuery = kShape.sums != KeySums::kFixed;
  // The rotary slab goes to the first warpgroup for the query, and to the second for the keys.
  static constexpr bool kHasRotary = kShape.columns > kLatentSize;

  // Both warpgroups meet when the last step's squares are read, and when each new one is written.
  FOVEATE_INLINE static void meet() { named_barrier_wait<256>(1); }

  FOVEATE_INLINE void load_terms(const GatherTask& task) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int head = row_in_group(row);
      const RowTerms terms = head < task.heads
                                 ? params_.row_terms[task.row_number(params_.schedule, head)]
                                 : RowTerms::without_weights();
      terms_[row] = kGroup == 0 ? terms.lse : terms.delta;
    }
  }

  FOVEATE_INLINE void make_weights(const UsedSlots used) {
    Accumulator<kStepSlots> scores;
    start_times_transposed(scores, storage_.query.by_columns(), storage_.keys[0]);
    await_matmul<0>(scores);
    const float scale = params_.scale * kLog2E;
    scores.for_each([&](float& value, int row, int slot) {
      value = used.has(slot) ? approximate(op::Exp2{}, fmaf(value, scale, -terms_[row])) : 0;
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
    start_matmul<Element, kLatentSize, false>(d_weights, storage_.d_out.by_columns(),
                                              storage_.keys[0].by_columns(), false);
    await_matmul<0>(d_weights);
    d_weights.for_each(
        [&](float& value, int row, int) { value = (value - terms_[row]) * params_.scale; });
    meet();
    meet();
    RegisterTile<Element, kStepSlots> tile;
    storage_.weights.read_warp_rows(first_row_, tile);
    d_weights.for_each([&](float& value, int row, int slot) { value *= tile.at(row, slot); });
    tile.round_from(d_weights);
    storage_.d_scores.write_warp_rows(first_row_, tile);
    fence_async_proxy();
    meet();
  }

  FOVEATE_INLINE void add_to_query(bool first) {
    const auto d_scores = storage_.d_scores.by_columns();
    start_matmul<Element, kStepSlots, true>(d_latent_, d_scores,
                                            storage_.keys[0].by_rows(kGroup * kSlabs), !first);
    if constexpr (kHasRotary && kGroup == 0) {
      start_matmul<Element, kStepSlots, true>(d_rotary_, d_scores,
                                              storage_.keys[0].by_rows(2 * kSlabs), !first);
      await_matmul<0>(d_rotary_);
    }
    await_matmul<0>(d_latent_);
  }

  FOVEATE_INLINE void add_to_keys(const GatherStep<kShape>& step) {
    Scatter<Element, kShape> scatter(params_, step.task, step.keys + first_row_);
    FOVEATE_UNROLL for (int own = 0; own < kSlabs + (kHasRotary && kGroup == 1); ++own) {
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
      d_latent_.stream_row(row, to + kGroup * kColumns, head < task.heads);
      if constexpr (kHasRotary && kGroup == 0) {
        d_rotary_.stream_row(row, to + kLatentSize, head < task.heads);
      }
    }
  }

  const GatherParams& params_;
  GatherStorage<Element, kShape>& storage_;
  int first_row_;
  float terms_[kThreadRows] = {};
  Accumulator<kColumns> d_latent_;
  Accumulator<kRotarySize> d_rotary_;
};

}  // namespace foveate
