// The backward loop, the same for tiles of queries and tiles of keys. A step recomputes the weights
// and their gradients with two matmuls, and adds to the rows' gradients with up to three more.
// While one warpgroup is between those, the other has the tensor cores. A step has two turns, or
// one that runs from its gradients straight into the next step's scores.
#pragma once

#include "kernels/backward/query_patches.cuh"
#include "kernels/backward/rows.cuh"
#include "kernels/backward/store_scores.cuh"
#include "kernels/tile/turns.cuh"

namespace foveate {

template <class Element, BackwardShape kShape, class Mask, class Score, class Dropout>
struct BackwardConsumer {
  static constexpr int kColumns = kShape.tile_columns;
  static constexpr bool kMakesAll = kShape.pass == Pass::kAll;
  static constexpr bool kOneTurn = kShape.takes_one_turn();
  // For the next step's stage. The widest tiles do better to wait later, but a relay then spills.
  static constexpr bool kAwaitsMidway = kOneTurn && (kShape.relays || !kShape.publishes_early());
  using Tile = Accumulator<kColumns>;
  using Storage = BackwardStorage<Element, kShape, Score>;
  using Rows = BackwardRows<Element, kShape, Mask, Score, Dropout>;
  using Rounded = RegisterTile<Element, kColumns>;
  // The rounded weights then need registers beside both tiles.
  static constexpr bool kHoldsSlopes =
      !Rows::kWeighsFirst && !Rows::kHasShares && Score::kUnroll && kShape.needs_d_scores() &&
      kShape.spare_registers() >= (kShape.makes_d_value() ? kColumns / 4 : 0);
  static constexpr int kCopiedProducts = lesser(kShape.copied_columns, kShape.head_size);
  static constexpr int kCopiedValues =
      lesser(kShape.copied_columns - kCopiedProducts, kShape.value_size);

  const BackwardParams& params;
  Rows rows;
  Storage& storage;
  int warp;

  FOVEATE_INLINE void run() const {
    Accumulator<kShape.needs_d_scores() ? kShape.head_size : 16> d_products;
    Accumulator<kShape.makes_d_value() ? kShape.value_size : 16> d_value;
    d_products.clear(), d_value.clear();
    typename Rows::Shares shares;
    shares.clear();
    QueryPatches<Element, kShape, Score> query_sums(params, storage, warp);
    const Turns<kShape.warpgroups> turns{warp / 4};
    turns.begin();
    Cursor<kShape.stages> at;
    for (typename Storage::KeptAt kept_at;; kept_at.advance()) {
      auto step = storage.await_step(at);
      if (step.is(Step::kStop)) return await_tma_stores();
      storage.kept_ring.await(kept_at);
      const auto products = copy_of<kCopiedProducts>(storage.row_products, kept_at.stage);
      const auto values = copy_of<kCopiedValues>(storage.row_values, kept_at.stage);
      Tile scores, d_weights;
      turns.take();
      start_scores(scores, kept_at.stage, at, products);
      start_d_weights(d_weights, kept_at.stage, at, values);
      turns.pass();
      OwnTerms row_terms[kThreadRows] = {};
      if constexpr (!kShape.by_key()) rows.load_terms(storage.tasks[at.stage], row_terms);

      for (;;) {
        const bool first = step.is(Step::kFirstOfTask), last = step.is(Step::kLastOfTask);
        const Stage ahead = at.next();
        const Rounded weights = weigh(step, at, row_terms, scores, d_weights, shares);
        if (!kMakesAll && last) storage.kept_ring.release_for_warp(kept_at);
        Rounded d_scores;
        if constexpr (kShape.needs_d_scores()) d_scores.round_from(d_weights);
        if constexpr (kOneTurn) settle();
        if constexpr (kOneTurn && !kAwaitsMidway) await_next(step, at);
        // Beside the matmuls, shared memory is slow to answer. These two are needed much later.
        const Task task = storage.tasks[at.stage];
        const auto next = storage.steps[ahead.stage].of_warp();
        typename decltype(query_sums)::Patch patch;
        if constexpr (kMakesAll) {
          query_sums.begin_step(d_scores, first);
          query_sums.prepare(patch, first);
        }

        turns.take();
        if constexpr (kMakesAll) query_sums.start(patch, kept_at.stage);
        if constexpr (kShape.makes_d_value()) {
          start_times(d_value, weights, storage.column_values[at.stage], !first);
        }
        if constexpr (kShape.needs_d_scores()) {
          start_times(d_products, d_scores, storage.column_products[at.stage], !first);
        }
        if constexpr (kMakesAll) {
          await_matmul<2>(patch);
          query_sums.end_step(patch, d_scores, task, step.columns, last);
        } else if constexpr (!kOneTurn) {
          turns.pass();
        }
        if constexpr (kShape.stores_scores()) {
          store_scores(params, task, rows.first_row, step.columns, d_scores);
        }
        if (last) break;

        // Each new tile needs the registers that a gradient's operand leaves.
        if constexpr (kOneTurn) {
          await_matmul<1>(d_value), start_scores(scores, kept_at.stage, ahead, products);
          step = with_uniform_flags<true>(next);
        } else {
          step = storage.await_step(ahead);
        }
        await_matmul<kOneTurn ? 1 : 0>(d_products);
        d_value.pin();
        if constexpr (!kOneTurn) {
          storage.release_columns(at), turns.take();
          start_scores(scores, kept_at.stage, ahead, products);
        }
        turns.pass();
        start_d_weights(d_weights, kept_at.stage, ahead, values);
        if constexpr (kOneTurn) storage.release_columns(at);
        query_sums.hand_on(), query_sums.await_share();
        at = ahead;
      }

      if constexpr (kOneTurn) turns.pass();
      query_sums.hand_on(), query_sums.await_share();
      const Task task = storage.tasks[at.stage];
      await_matmul<0>(d_products);
      d_value.pin();
      storage.release_columns(at), at.advance();
      typename decltype(query_sums)::Patch patch;
      if constexpr (kMakesAll) {
        query_sums.prepare(patch, false);
        turns.take(), query_sums.start(patch, kept_at.stage), turns.pass();
        await_matmul<0>(patch);
        storage.kept_ring.release_for_warp(kept_at);
      }
      if constexpr (kShape.needs_d_scores()) store<false>(task, d_products);
      if constexpr (kShape.makes_d_value()) store<true>(task, d_value);
      // After the stores, whose fences would wait for it.
      if constexpr (kMakesAll) query_sums.add(patch), query_sums.hand_on();
      shares.flush(params.captured);
    }
  }

  // The same steps with the first two matmuls alone.
  FOVEATE_INLINE void sum_rows() const {
    const Turns<kShape.warpgroups> turns{warp / 4};
    turns.begin();
    ThreadRowSums sums{};
    typename Storage::KeptAt kept_at;
    Stage at;
    for (auto step = storage.await_step(at); !step.is(Step::kStop); at.advance()) {
      if (step.is(Step::kFirstOfTask)) storage.kept_ring.await(kept_at);
      const Task task = storage.tasks[at.stage];
      Tile scores, d_weights;
      turns.take();
      start_scores(scores, kept_at.stage, at), start_d_weights(d_weights, kept_at.stage, at);
      turns.pass();
      if (step.is(Step::kFirstOfTask)) sums = rows.begin_sums(task);
      const OwnTerms unused[kThreadRows] = {};
      const auto pairs = rows.pairs_of(task, step, unused, storage.column_terms[at.stage]);
      await_matmul<1>(scores);
      pairs.weigh_for(sums, scores, bias_at(at));
      storage.keep_order(at.next(), scores);
      const auto next = storage.steps[at.next().stage].of_warp();
      await_matmul<0>(d_weights);
      storage.release_columns(at);
      if (step.is(Step::kLastOfTask)) {
        storage.kept_ring.release_for_warp(kept_at), kept_at.advance();
      }
      pairs.add_to(sums, scores, d_weights);
      if (step.is(Step::kLastOfTask)) rows.store_sums(task, sums);
      step = with_uniform_flags<true>(next);
    }
  }

  // The same again, where the rows stream too.
  FOVEATE_INLINE void sum_bias() const {
    const Turns<kShape.warpgroups> turns{warp / 4};
    turns.begin();
    typename Rows::Shares sums;
    sums.clear();
    typename Storage::KeptAt kept_at;
    for (Stage at;; at.advance()) {
      const auto step = storage.await_step(at);
      if (step.is(Step::kStop)) return;
      Tile scores, d_weights;
      turns.take();
      start_scores(scores, at.stage, at), start_d_weights(d_weights, at.stage, at);
      turns.pass();
      if (step.is(Step::kFirstOfTask)) storage.kept_ring.await(kept_at);
      const OwnTerms unused[kThreadRows] = {};
      weigh(step, at, unused, scores, d_weights, sums);
      const Task task = storage.tasks[at.stage];
      storage.release_columns(at);
      if (!step.is(Step::kLastOfTask)) continue;
      storage.kept_ring.release_for_warp(kept_at), kept_at.advance();
      sums.flush(params.captured, rows.score, rows.on_rows(rows.score, task), step.columns);
    }
  }

 private:
  using Stage = Cursor<kShape.stages>;

  FOVEATE_INLINE auto bias_at(Stage at) const {
    return storage.bias.strip(kShape.sums_bias() ? 0 : at.stage, rows.first_row);
  }

  FOVEATE_INLINE void await_next(const Step& step, Stage at) const {
    if (!step.is(Step::kLastOfTask)) storage.column_ring.await(at.next());
  }

  // The last columns of the warp's rows.
  template <int kWidth>
  FOVEATE_INLINE auto copy_of(const auto& tiles, u32 stage) const {
    HeldColumns<Element, kWidth> copy;
    if constexpr (kWidth > 0) tiles[stage].read_warp_rows(rows.first_row, copy);
    return copy;
  }

  // These two clear first, which costs nothing and tells ptxas that the old values are dead.
  template <class Held = NoColumns>
  FOVEATE_INLINE void start_scores(Tile& scores, u32 row_stage, Stage at,
                                   const Held& held = {}) const {
    scores.clear();
    start_times_transposed(scores,
                           storage.row_products[row_stage].by_columns(warp / 4 * kWarpgroupRows),
                           storage.column_products[at.stage], held);
  }
  template <class Held = NoColumns>
  FOVEATE_INLINE void start_d_weights(Tile& d_weights, u32 row_stage, Stage at,
                                      const Held& held = {}) const {
    d_weights.clear();
    if constexpr (kShape.needs_d_scores()) {
      start_times_transposed(d_weights,
                             storage.row_values[row_stage].by_columns(warp / 4 * kWarpgroupRows),
                             storage.column_values[at.stage], held);
    }
  }

  // Masks while the step's two matmuls run, and does what it can before the second has ended. It
  // returns the weights, and leaves the scores' gradients in `d_weights`.
  FOVEATE_INLINE Rounded weigh(const auto& step, Stage at, const OwnTerms (&row_terms)[kThreadRows],
                               Tile& scores, Tile& d_weights, typename Rows::Shares& shares) const {
    const Task& task = storage.tasks[at.stage];
    const auto pairs = rows.pairs_of(task, step, row_terms, storage.column_terms[at.stage]);
    const OnRows<Score> score_rows = rows.on_rows(rows.score, task);
    Rounded weights;
    if constexpr (Rows::kWeighsFirst || kHoldsSlopes) {
      await_matmul<kShape.needs_d_scores() ? 1 : 0>(scores);
      if constexpr (kHoldsSlopes) {
        pairs.weigh_with_slopes(scores, weights, score_rows, bias_at(at));
      } else {
        pairs.weigh(scores, score_rows, bias_at(at));
      }
      if constexpr (kAwaitsMidway) {
        scores.pin(), await_next(step, at);
      } else if constexpr (kShape.needs_d_scores()) {
        storage.keep_order(at, scores);
      }
      await_matmul<0>(d_weights);
      pairs.differentiate(scores, d_weights);
    } else {
      if constexpr (kAwaitsMidway) await_next(step, at);
      await_matmul<0>(scores);
      d_weights.pin();
      pairs.weigh_and_differentiate(scores, d_weights, score_rows, shares, bias_at(at));
    }
    if constexpr (!kHoldsSlopes) weights.round_from(scores);
    if constexpr (kHoldsSlopes && kShape.makes_d_value()) pairs.scale_far_rows(weights);
    return weights;
  }

  template <bool kOfValue, int kWidth>
  FOVEATE_INLINE void store(const Task& task, Accumulator<kWidth>& gradient) const {
    rows.template store<kOfValue>(task, gradient, 0, [&](Coordinates at) {
      if constexpr (kShape.stages_output()) {
        storage.staging.store_warp_rows(rows.first_row, gradient,
                                        kOfValue ? params.d_value_map : params.d_products_map, at);
      }
    });
  }
};

}  // namespace foveate
