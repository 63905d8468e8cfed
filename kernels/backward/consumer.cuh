// The backward loop, the same for tiles of queries and tiles of keys. A step recomputes the weights
// and their gradients with two matmuls, and adds to the rows' gradients with up to three more.
// While one warpgroup is between those, the other has the tensor cores.
#pragma once

#include "kernels/backward/captured.cuh"
#include "kernels/backward/parts.cuh"
#include "kernels/backward/query_sums.cuh"
#include "kernels/tile/turns.cuh"
#include "kernels/tile/user_functions.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Mask, class Score, class Dropout>
struct BackwardConsumer {
  static constexpr int kColumns = kShape.tile_columns;
  static constexpr bool kMakesAll = kShape.pass == Pass::kAll;
  using Tile = Accumulator<kColumns>;

  const BackwardParams& params;
  const Mask& mask;
  const Score& score;
  const Dropout& dropout;
  BackwardStorage<Element, kShape>& storage;
  int warp;

  FOVEATE_INLINE void run() const {
    const int group_row = warp / 4 * kWarpgroupRows;
    Accumulator<kShape.needs_d_scores() ? kShape.head_size : 16> d_products;
    Accumulator<kShape.makes_d_value() ? kShape.value_size : 16> d_value;
    d_products.clear(), d_value.clear();
    RowTerms row_terms[kThreadRows] = {};
    Shares shares;
    shares.clear();

    QuerySums<Element, kShape> query_sums{storage, warp, {}};
    Cursor<1> row_at;
    const auto release_rows = [&] {
      storage.row_ring.release_for_warp(row_at);
      row_at.advance();
    };
    Cursor<kShape.stages> ahead;
    const auto await_step = [&] {
      storage.column_ring.await(ahead);
      return storage.steps[ahead.stage].for_warp();
    };
    const Turns<kShape.warpgroups> turns{warp / 4};
    turns.begin();
    for (auto next = await_step();;) {
      const auto step = next;
      const Cursor<kShape.stages> at = ahead;
      ahead.advance();
      if (step.is(Step::kStop)) return await_tma_stores();
      const bool first = step.is(Step::kFirstOfTask);
      if (first) storage.row_ring.await(row_at);
      Tile scores{}, d_weights{};  // Left undefined, they would cost ptxas more registers.
      turns.take();
      start_times_transposed(scores, storage.row_products.by_columns(group_row),
                             storage.column_products[at.stage]);
      if constexpr (kShape.needs_d_scores()) {
        start_times_transposed(d_weights, storage.row_values.by_columns(group_row),
                               storage.column_values[at.stage]);
      }
      turns.pass();

      const Task& task = storage.tasks[at.stage];
      if (first && !kShape.by_key()) {
        FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
          const i64 index = terms_at(
              params, task, lesser<u32>(position(task, row).query, params.walk.schedule.queries));
          row_terms[row] = {params.terms.lse[index], params.terms.delta[index]};
        }
      }
      KeptBits<kColumns> kept{{~0U, ~0U}}, undropped;
      if (step.is(Step::kStoredBits)) {
        kept.load(params.walk.stored_bits.of_tile(step.slot(), kShape.tile_rows()),
                  threadIdx.x - 128);
      } else if (step.is(Step::kEvaluateMask)) {
        kept.evaluate(mask, on_rows(mask, task), step.columns, params.walk.schedule.keys);
      }
      if constexpr (kShape.drops) {
        undropped.evaluate(dropout, on_rows(dropout, task), step.columns,
                           params.walk.schedule.keys);
      }
      bool partial = step.is(Step::kStoredBits | Step::kEvaluateMask);
      if (kMakesAll && !is_real(row_of(task, kShape.tile_rows() - 1))) {
        // Keys past the end would reach the query's gradient.
        partial = true;
        FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
          if (!is_real(position(task, row).query)) kept.rows[row] = 0;
        }
      }
      const Pairs pairs{*this, step.columns, partial, kept, undropped, row_terms, at.stage};

      RegisterTile<Element, kColumns> weights, d_scores;
      if constexpr (kShape.plain_score) {
        await_matmul<kShape.needs_d_scores() ? 1 : 0>(scores);
        pairs.weigh_plain(scores);
        // This returns at once. Its branch keeps ptxas from lifting the wait above the powers.
        storage.column_ring.await(at);
        await_matmul<0>(d_weights);
        pairs.differentiate_plain(scores, d_weights);
      } else {
        const OnRows<Score> score_rows = on_rows(score, task);
        await_matmul<0>(scores);
        d_weights.pin();
        pairs.weigh_and_differentiate(scores, d_weights, score_rows, shares);
      }
      if (!kMakesAll && step.is(Step::kLastOfTask)) release_rows();

      if constexpr (kShape.makes_d_value()) weights.round_from(scores);
      if constexpr (kShape.needs_d_scores()) d_scores.round_from(d_weights);
      if constexpr (kMakesAll) query_sums.publish(d_scores);
      turns.take();
      if constexpr (kShape.makes_d_value()) {
        start_times(d_value, weights, storage.column_values[at.stage], !first);
      }
      if constexpr (kShape.needs_d_scores()) {
        start_times(d_products, d_scores, storage.column_products[at.stage], !first);
      }
      // This comes last, since it needs the other warpgroup's half too.
      typename decltype(query_sums)::Patch patch;
      if constexpr (kMakesAll) query_sums.start(patch);
      turns.pass();

      const Task finished = task;
      next = await_step();
      await_matmul<kMakesAll ? 1 : 0>(d_products);
      d_value.pin();
      __syncwarp();
      storage.column_ring.release_for_warp(at);
      if constexpr (kMakesAll) {
        await_matmul<0>(patch);
        if (step.is(Step::kLastOfTask)) release_rows();
        query_sums.add(params, finished, step.columns, patch);
      }

      if (step.is(Step::kLastOfTask)) {
        if constexpr (kShape.needs_d_scores()) {
          store(d_products_of<kShape>(params), params.d_products_map, 0, finished, d_products,
                params.factor);
        }
        if constexpr (kShape.makes_d_value()) {
          store(params.d_value, params.d_value_map, kShape.d_value_column(), finished, d_value,
                params.kept_scale);
        }
        shares.flush(params.captured);
      }
    }
  }

 private:
  using Shares = CapturedShares<Score, kColumns, kShape.exact_sums != 0>;

  // A step's arithmetic. It leaves the weights in `scores`, and the scores' gradients in
  // `d_weights`.
  struct Pairs {
    const BackwardConsumer& self;
    Columns<kColumns, kShape.run_columns> columns;
    bool partial;
    const KeptBits<kColumns>&kept, &undropped;
    const RowTerms (&row_terms)[kThreadRows];
    u32 stage;

    FOVEATE_INLINE static float of_column(const float* values, int slot) {
      const float2 two = *reinterpret_cast<const float2*>(values + column_in_tile(slot & ~1));
      return slot % 2 == 0 ? two.x : two.y;
    }
    FOVEATE_INLINE float lse(int row, int slot) const {
      return kShape.by_key() ? of_column(self.storage.column_lse[stage], slot) : row_terms[row].lse;
    }
    FOVEATE_INLINE float delta(int row, int slot) const {
      return kShape.by_key() ? of_column(self.storage.column_delta[stage], slot)
                             : row_terms[row].delta;
    }

    FOVEATE_INLINE float d_score(float& weight, float d_weight, int row, int slot) const {
      const bool dropped = kShape.drops && !undropped.has(row, slot);
      if constexpr (kShape.drops) d_weight = dropped ? 0 : d_weight * self.params.kept_scale;
      const float result = weight * (d_weight - delta(row, slot));
      if (dropped) weight = 0;
      return result;
    }

    // Here lse is in base 2.
    FOVEATE_INLINE void weigh_plain(Tile& scores) const {
      if (partial) kept.apply(scores);
      const float scale = self.params.factor * kLog2E;
      scores.for_each([&](float& value, int row, int slot) {
        value = approximate(op::Exp2{}, fmaf(value, scale, -lse(row, slot)));
      });
      scores.pin();
    }

    FOVEATE_INLINE void differentiate_plain(Tile& weights, Tile& d_weights) const {
      d_weights.for_each([&](float& value, int row, int slot) {
        value = d_score(weights.at(row, slot), value, row, slot);
      });
    }

    FOVEATE_INLINE void weigh_and_differentiate(Tile& scores, Tile& d_weights,
                                                const OnRows<Score>& on, Shares& shares) const {
      typename Shares::Diagonals diagonals;
      update_pairs<Score::kUnroll>(
          scores, d_weights, [&](float& value, float& gradient, int row, int slot) {
            const auto derived = on.evaluate(self.score, row, columns.key(slot), value);
            value =
                kept.has(row, slot) ? approximate(op::Exp{}, derived.score - lse(row, slot)) : 0;
            const float d = d_score(value, gradient, row, slot);
            if constexpr (kShape.makes_d_query()) {
              shares.add(self.params.captured, diagonals, row, slot, d, derived);
            }
            gradient = d == 0 ? 0 : d * derived.slope;  // A masked pair's slope may be NaN.
          });
      if constexpr (kShape.makes_d_query()) {
        shares.end_step(self.params.captured, diagonals, self.score, on, columns.starts[0]);
      }
    }
  };

  FOVEATE_INLINE static int row_of(const Task& task, u32 in_tile) {
    return kShape.order().query_of(task.first_query + in_tile);
  }

  FOVEATE_INLINE RowPosition position(const Task& task, int row) const {
    return {task.batch, task.first_head, row_of(task, warp * kWarpRows + row_in_warp(row))};
  }

  FOVEATE_INLINE bool is_real(u32 row) const { return row < params.walk.schedule.queries; }

  template <class Functor>
  FOVEATE_INLINE OnRows<Functor> on_rows(const Functor& functor, const Task& task) const {
    return OnRows<Functor>::at(functor, [&](int row) { return position(task, row); });
  }

  template <int kWidth>
  FOVEATE_INLINE void store(const StridedRows& to, const TensorMap& map, int part_column,
                            const Task& task, Accumulator<kWidth>& gradient, float factor) const {
    gradient.scale_rows({factor, factor});
    if (task.split != Task::kWhole) {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        float* part =
            Parts<Element, kShape>::row(params, task.split, warp * kWarpRows + row_in_warp(row));
        gradient.template store_row<true, 0>(row, part + part_column, kWidth);
      }
      return;
    }
    Coordinates at = coordinates_of<kShape.by_key()>(params, task, row_of(task, warp * kWarpRows));
    if (params.walk.schedule.member_batches > 1) at.batch = 0;
    if constexpr (kShape.stages_output()) {
      storage.staging.store_warp_rows(warp * kWarpRows, gradient, map, at);
    } else {
      FOVEATE_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const int index = position(task, row).query;
        if (!is_real(index)) continue;
        gradient.template store_row<kShape.aligned_output != 0>(
            row, to.row<Element>(at.batch, at.head, index), to.columns);
      }
    }
  }
};

}  // namespace foveate
