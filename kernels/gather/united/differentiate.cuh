// Attention of several queries on the union of their keys, backward. Each warpgroup makes the
// gradients of its own rows' scores and query. Then they share out the keys' and the values', which
// are sums over the rows of both. Those need no keys, so the next step's are gathered meanwhile.
#pragma once

#include "kernels/gather/output.cuh"
#include "kernels/gather/row_sums.cuh"
#include "kernels/gather/scatter.cuh"
#include "kernels/gather/united/storage.cuh"
#include "kernels/tile/turns.cuh"

namespace foveate {

// Gives the weights' gradients and the unscaled scores, and frees any values of their own.
template <class Element, GatherShape kShape>
FOVEATE_INLINE KeptPairs make_products(UnitedStorage<Element, kShape>& storage,
                                       const UnitedRows& rows, const UnitedStep& step, auto stages,
                                       Accumulator<kStepSlots>& products,
                                       Accumulator<kStepSlots>& d_weights) {
  start_matmul<Element, round_up(kShape.value_columns, 16), false>(
      d_weights, storage.d_out.by_columns(rows.first_of_group()),
      storage.await_tile(stages.values).by_columns(), false);
  start_matmul<Element, round_up(kShape.columns, 16), false>(
      products, storage.query.by_columns(rows.first_of_group()),
      storage.await_tile(stages.keys).by_columns(), false);
  const KeptPairs kept = rows.kept_in(step);
  await_matmul<1>(d_weights);
  if constexpr (kShape.own_values) storage.tile_ring.release_for_warp(stages.values);
  await_matmul<0>(products);
  return kept;
}

template <class Element, GatherShape kShape>
FOVEATE_INLINE void sum_united_rows(const GatherParams& params,
                                    UnitedStorage<Element, kShape>& storage, int group) {
  const UnitedRows rows(params.schedule, group);
  GatherRowSums sums(params.scale);
  Cursor<1> query_at;
  storage.for_each_step([&](const UnitedStep& step, bool first, bool last, auto& at) {
    if (first) storage.query_ring.await(query_at);
    const auto stages = storage.stages_from(at);
    Accumulator<kStepSlots> products, d_weights;
    const KeptPairs kept = make_products(storage, rows, step, stages, products, d_weights);
    storage.tile_ring.release_for_warp(stages.keys);
    if (last) storage.query_ring.release_for_warp(query_at), query_at.advance();
    sums.add(kept, products, d_weights);
    if (!last) return;
    sums.store(params, [&](int row) { return rows.place(step.task, row); });
    sums = GatherRowSums(params.scale);
  });
}

template <class Element, GatherShape kShape>
class UnitedDifferentiator {
 public:
  FOVEATE_INLINE UnitedDifferentiator(const GatherParams& params,
                                      UnitedStorage<Element, kShape>& storage, int group)
      : params_(params), storage_(storage), rows_(params.schedule, group), squares_{group} {
    d_query_.clear();
  }

  FOVEATE_INLINE void run() {
    Cursor<1> query_at;
    squares_.pass();
    storage_.for_each_step([&](const UnitedStep& step, bool first, bool last, auto& at) {
      if (first) load_terms(step.task), storage_.query_ring.await(query_at);
      const auto stages = storage_.stages_from(at);
      write_squares(step, stages);
      meet();
      squares_.group == 0 ? add_up<0>(step, stages.keys, first)
                          : add_up<1>(step, stages.keys, first);
      squares_.pass();
      if (!last) return;
      storage_.query_ring.release_for_warp(query_at), query_at.advance();
      if constexpr (kMakesQuery) store_query(step.task);
    });
  }

 private:
  using Square = RegisterTile<Element, kStepSlots>;
  static constexpr bool kMakesQuery = kShape.sums != KeySums::kFixed;

  FOVEATE_INLINE static void meet() { named_barrier_wait<256>(3); }

  FOVEATE_INLINE void load_terms(const GatherTask& task) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const TaskRow place = rows_.place(task, row);
      const RowTerms terms =
          place.real ? params_.row_terms[place.number(params_.schedule)] : RowTerms{};
      shift_[row] = terms.shift, lse_[row] = (terms.lse + terms.sunk) * kLog2E;
      delta_[row] = terms.delta * params_.scale;
    }
  }

  FOVEATE_INLINE void write_squares(const UnitedStep& step, auto stages) {
    Accumulator<kStepSlots> products, d_weights;
    const KeptPairs kept = make_products(storage_, rows_, step, stages, products, d_weights);
    d_weights.for_each(
        [&](float& value, int row, int) { value = fmaf(value, params_.scale, -delta_[row]); });
    const float scale = params_.scale * kLog2E;
    products.for_each([&](float& value, int row, int slot) {
      const float weight = approximate(op::Exp2{}, fmaf(value - shift_[row], scale, -lse_[row]));
      value = kept.has(row, slot) ? weight : 0;
      d_weights.at(row, slot) *= value;
    });
    squares_.take();
    Square rounded;
    rounded.round_from(products), storage_.weights.write_warp_rows(rows_.first_of_warp(), rounded);
    rounded.round_from(d_weights),
        storage_.d_scores.write_warp_rows(rows_.first_of_warp(), rounded);
    fence_async_proxy();
  }

  template <bool kOfValues>
  FOVEATE_INLINE void start_patch(Accumulator<kSlabColumns>& patch, int slab) {
    constexpr int kRows = kShape.task_rows();
    if constexpr (!kOfValues) {
      start_matmul<Element, kRows, true, true>(patch, storage_.d_scores.by_rows(),
                                               storage_.query.by_rows(slab), false);
    }
    if constexpr (kOfValues || !kShape.own_values) {
      start_matmul<Element, kRows, true, true>(patch, storage_.weights.by_rows(),
                                               storage_.d_out.by_rows(slab), !kOfValues);
    }
  }

  // If the values have rows of their own, the second warpgroup takes those. If not, each takes
  // half of the slabs. The additions are the bound, so a matmul runs beside each slab's: first the
  // query's, and then the next slab's.
  template <int kGroup>
  FOVEATE_INLINE void add_up(const UnitedStep& step, Cursor<kShape.stages()> keys_at, bool first) {
    constexpr bool kOfValues = kShape.own_values && kGroup == 1;
    constexpr int kSlabs =
        ceil_div(kOfValues ? kShape.value_columns : kShape.columns, kSlabColumns);
    constexpr int kFirst = kShape.own_values ? 0 : kGroup * kSlabs / 2;
    constexpr int kEnd = kShape.own_values ? kSlabs : (kGroup + 1) * kSlabs / 2;
    const auto start_query = [&] {
      if constexpr (kMakesQuery) {
        start_matmul<Element, kStepSlots, true>(
            d_query_, storage_.d_scores.by_columns(rows_.first_of_group()),
            storage_.tiles[keys_at.stage].by_rows(), !first);
      }
    };
    const auto end_query = [&] {
      if constexpr (kMakesQuery) await_matmul<0>(d_query_);
      storage_.tile_ring.release_for_warp(keys_at);
    };
    if constexpr (kFirst == kEnd) {
      start_query(), end_query();
    } else {
      Accumulator<kSlabColumns> patches[2];
      start_patch<kOfValues>(patches[kFirst % 2], kFirst);
      start_query();
      Scatter<Element, kShape, kOfValues> scatter(params_, step.task,
                                                  step.keys + row_in_group(0) - row_in_warp(0));
      FOVEATE_UNROLL for (int slab = kFirst; slab < kEnd; ++slab) {
        auto& patch = patches[slab % 2];
        slab == kFirst ? await_matmul<kMakesQuery>(patch) : await_matmul<0>(patch);
        if (slab + 1 < kEnd) start_patch<kOfValues>(patches[(slab + 1) % 2], slab + 1);
        scatter.add(patch, slab);
        if (slab == kFirst) end_query();
      }
      scatter.end_step();
    }
  }

  FOVEATE_INLINE void store_query(const GatherTask task) {
    FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const TaskRow place = rows_.place(task, row);
      Element* to =
          static_cast<Element*>(params_.d_query) + place.number(params_.schedule) * kShape.columns;
      write_row<kShape.columns>(d_query_, row, to, place.real);
    }
  }

  const GatherParams& params_;
  UnitedStorage<Element, kShape>& storage_;
  UnitedRows rows_;
  Turns<2> squares_;  // Passed when the squares are read, and taken to write them again.
  float shift_[kThreadRows] = {}, lse_[kThreadRows] = {}, delta_[kThreadRows] = {};
  Accumulator<round_up(kShape.columns, 16)> d_query_;
};

}  // namespace foveate
